"""Several models scored on one set of cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError, some_of
from nnunet_ext.evaluation.bootstrap import intervals, paired_differences
from nnunet_ext.evaluation.rules import Prediction, Rules
from nnunet_ext.evaluation.scoring import Scores, score_models
from nnunet_ext.evaluation.summary import Summary, summarise
from nnunet_ext.models.chosen_cleanup import ChosenCleanup
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.objects.cleanup import Cleanup


@dataclass(frozen=True)
class Predictions:
    """A model's prediction for each case and, in cross-validation, the fold that predicted it."""

    by_case: Mapping[str, Prediction]
    fold_of: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    predictions: Predictions
    scores: Scores
    summary: Summary


@dataclass(frozen=True)
class Comparison:
    """`unit` is what a case is called on the page: a tile of a slide, or an image."""

    key: str
    title: str
    note: str
    rules: Rules
    baseline: str
    entries: list[Entry]
    unit: str


def compare(
    key: str,
    title: str,
    note: str,
    references: Sequence[Reference],
    models: Mapping[str, Predictions],
    rules: Rules,
    baseline: str,
    unit: str,
) -> Comparison:
    shipped = [each.by_case for each in models.values()]
    plain = [{case: each.without_cleanup() for case, each in by_case.items()} for by_case in shipped]
    both = score_models(references, [*shipped, *plain], rules)
    scored, uncleaned = (dict(zip(models, half, strict=True)) for half in (both[: len(models)], both[len(models) :]))
    entries = []
    for name, scores in scored.items():
        summary = summarise(scores, rules, models[name].fold_of) | {"intervals": intervals(scores)}
        if baseline in scored and name != baseline:
            summary["difference"] = paired_differences(scores, scored[baseline])
        summary["without_cleanup"] = summarise(uncleaned[name], rules, models[name].fold_of)
        entries.append(Entry(name, models[name], scores, summary))
    return Comparison(key, title, note, rules, baseline, entries, unit)


def validation_predictions(model: TrainedModel, dataset: RawDataset, chosen: ChosenCleanup | None) -> Predictions:
    """Each case gets a clean-up that was not chosen on it. A case that several folds validated counts once."""
    known, ending = {case.name: case for case in dataset.in_split("train")}, dataset.description["file_ending"]
    default = Cleanup.of_specks(dataset.class_names, dataset.resolution)
    by_case, fold_of = {}, {}
    for fold in reversed(model.folds):
        if unknown := sorted(set(fold.cases) - known.keys() - dataset.manifest.keys()):
            raise FileError(
                fold.validation, f"holds {some_of(unknown)}, which {dataset.folder} lacks. Move this model away."
            )
        for case in known.keys() & fold.cases:
            mask, logits = f"{fold.validation}/{case}{ending}", f"{fold.logits}/{case}.png" if fold.logits else None
            resolution = known[case].resolution or dataset.resolution
            cleanup = chosen.for_scoring(fold.number, known[case].patient) if chosen else default
            by_case[case] = Prediction(
                mask, logits, cleanup.in_pixels(resolution), dataset.has_borders, resolution=resolution
            )
            fold_of[case] = fold.number
    return Predictions(by_case, fold_of)
