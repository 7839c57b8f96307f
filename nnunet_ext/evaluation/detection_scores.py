"""Detection, types and counts over a set of cases, with intervals. `docs/metrics.md` gives each figure's source."""

from collections.abc import Sequence

import numpy as np

from nnunet_ext.datasets.raw import Reference
from nnunet_ext.evaluation.bootstrap import estimates, of_class
from nnunet_ext.evaluation.overlap import Floats, mean_of_present, ratio
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.evaluation.scoring import Scores
from nnunet_ext.evaluation.summary import Summary, pooled_by

# Arrays with a row for each case, patient or resample.
_Columns = dict[str, Floats]


def detection_summary(scores: Scores, rules: Rules, baseline: Scores | None = None) -> Summary:
    """The entry `detection` of a model's summary, or nothing where the cases have no instance masks.

    With a `baseline` it has the paired `difference`, on the cases that both models predicted.
    """
    cases = [case for case in scores.references if case.name in scores.detections]
    if not cases:
        return {}
    names = rules.class_names[1:]
    confusion = np.sum([scores.detections[case.name].confusion for case in cases], axis=0)
    summary = {"reference_objects": int(confusion[1:].sum()), "predicted_objects": int(confusion[:, 1:].sum())}
    figures: Summary = summary | _estimated(cases, [scores], names)
    if len(names) > 1:
        figures["confusion"] = confusion.tolist()
        for label, name in enumerate(names, start=1):
            counts = {"reference_objects": confusion[label].sum(), "predicted_objects": confusion[:, label].sum()}
            figures["types"][name] |= {key: int(count) for key, count in counts.items()}
    if baseline and (shared := [case for case in cases if case.name in baseline.detections]):
        figures["difference"] = _estimated(shared, [scores, baseline], names) | {"cases": len(shared)}
    return {"detection": figures}


def _estimated(cases: Sequence[Reference], models: Sequence[Scores], names: Sequence[str]) -> Summary:
    """Each figure of one model, or of the first model minus the second, with its interval over the patients."""
    patients = [case.patient for case in cases]
    sums = [{key: pooled_by(patients, rows)[1] for key, rows in _summable(cases, model).items()} for model in models]

    def statistics(copies: Floats) -> Floats:
        drawn = (_figures({key: np.tensordot(copies, rows, 1) for key, rows in model.items()}) for model in sums)
        first, *baseline = (np.column_stack([*overall.values(), *by_type.values()]) for overall, by_type in drawn)
        return first - baseline[0] if baseline else first

    overall, by_type = _figures(sums[0])
    keys = [*overall, *(f"{key} of {name}" for key in by_type for name in names)]
    found = estimates(keys, len(set(patients)), statistics)
    having = np.count_nonzero(sums[0]["reference"][:, 1:], axis=0).tolist()
    types = {name: of_class(found, by_type, name, groups) for name, groups in zip(names, having, strict=True)}
    return {key: found[key] for key in overall} | ({"types": types} if by_type else {})


def _summable(cases: Sequence[Reference], scores: Scores) -> _Columns:
    """What adds up over cases. Counts have a column for all objects, and then one for each type."""
    detections = [scores.detections[case.name] for case in cases]
    sums_of = {name: sums for by_case in scores.objects.values() for name, sums in by_case.items()}
    objects = [sums_of[case.name] for case in cases]
    matched_iou = np.array([image.matched_iou for image in detections])
    reference = np.array([image.reference_counts for image in detections], float)
    predicted = np.array([image.predicted_counts for image in detections], float)
    # PanNuke scores a type only in the images whose reference has it.
    quality = np.where(reference > 0, ratio(2 * matched_iou, reference + predicted), np.nan)
    reference, predicted = (np.column_stack([counts.sum(1), counts]) for counts in (reference, predicted))
    return {
        "cases": np.ones((len(cases), 1)),
        "confusion": np.array([image.confusion for image in detections], float),
        "matched_iou": matched_iou,
        "reference": reference,
        "predicted": predicted,
        "squared_reference": reference**2,
        "absolute_error": abs(predicted - reference),
        "squared_error": (predicted - reference) ** 2,
        "type_quality": np.nan_to_num(quality),
        "mean_type_quality": np.nan_to_num(mean_of_present(quality)),
        "has_reference": (reference > 0).astype(float),
        "has_objects": np.array([image.images for image in objects], float),
        "aji": np.array([image.aji for image in objects], float),
        "panoptic_quality": np.array([image.panoptic_quality for image in objects], float),
    }


def _figures(sums: _Columns) -> tuple[_Columns, _Columns]:
    """The figures of all objects, and those with a column for each type, of which one class has none."""
    reference, predicted, confusion = sums["reference"], sums["predicted"], sums["confusion"]
    pairs = confusion[:, 1:, 1:]
    paired = pairs.sum((1, 2))
    variation = sums["squared_reference"] - reference**2 / sums["cases"]
    counts = {
        "count_error": ratio(predicted - reference, reference),
        "absolute_count_error": ratio(sums["absolute_error"], reference),
        "count_r2": 1 - ratio(sums["squared_error"], variation),
    }
    overall = {
        "f1": ratio(2 * paired, reference[:, 0] + predicted[:, 0]),
        "precision": ratio(paired, predicted[:, 0]),
        "recall": ratio(paired, reference[:, 0]),
        **{key: ratio(sums[key], sums["has_objects"]) for key in ("aji", "panoptic_quality")},
        **{key: values[:, 0] for key, values in counts.items()},
    }
    if pairs.shape[1] == 1:
        return overall, {}
    right = np.diagonal(pairs, axis1=1, axis2=2)
    mistyped = pairs.sum(1) + pairs.sum(2) - 2 * right
    unpaired = confusion[:, 0, 1:] + confusion[:, 1:, 0]
    by_type = {
        # HoVer-Net counts a wrong type twice as much as an object that is missed or false.
        "f_score": ratio(2 * right, 2 * right + 2 * mistyped + unpaired),
        "pq_pooled": ratio(2 * sums["matched_iou"], (reference + predicted)[:, 1:]),
        "pq_per_case": ratio(sums["type_quality"], sums["has_reference"][:, 1:]),
        **{key: values[:, 1:] for key, values in counts.items()},
    }
    overall |= {
        "type_accuracy": ratio(right.sum(1), paired),
        "mpq_pooled": mean_of_present(by_type["pq_pooled"]),
        "mpq_per_case": ratio(sums["mean_type_quality"], sums["has_reference"][:, 0]),
        "mean_count_r2": mean_of_present(by_type["count_r2"]),
    }
    return overall, by_type
