"""Several models scored on one set of cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.comparison.options import ReportOptions
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError, some_of
from nnunet_ext.evaluation.bootstrap import class_intervals, intervals, paired_differences
from nnunet_ext.evaluation.detection_scores import detection_summary
from nnunet_ext.evaluation.rules import Prediction, Rules
from nnunet_ext.evaluation.scoring import Scores, score_models
from nnunet_ext.evaluation.summary import Summary, summarise
from nnunet_ext.models.chosen_cleanup import ChosenCleanup
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.objects.cleanup import Cleanup

SET_TITLES = {"cross_validation": "Cross-validation", "test": "Test set", "external": "External test"}


@dataclass(frozen=True)
class Predictions:
    """A model's prediction for each case and, in cross-validation, the fold that predicted it."""

    by_case: Mapping[str, Prediction]
    fold_of: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Entry:
    """One model in a comparison."""

    name: str
    predictions: Predictions
    scores: Scores
    summary: Summary


@dataclass(frozen=True)
class Comparison:
    """Several models scored on the set of cases `key`. `unit` is what the page calls a case: a tile, or an image."""

    key: str
    note: str
    rules: Rules
    baseline: str
    entries: list[Entry]
    unit: str

    @property
    def title(self) -> str:
        return SET_TITLES[self.key]

    @property
    def has_types(self) -> bool:
        """Whether objects of several classes were scored."""
        return all("types" in entry.summary.get("detection", {}) for entry in self.entries)

    @property
    def summaries(self) -> dict[str, Summary]:
        return {entry.name: entry.summary for entry in self.entries}


@dataclass
class Contest:
    """The models that a report compares, all trained on `dataset`, and the warnings that it has gathered so far."""

    options: ReportOptions
    dataset: RawDataset
    models: Sequence[TrainedModel]
    baseline: str
    warnings: list[str]


def compare(
    key: str,
    note: str,
    cases: Sequence[Reference],
    models: Mapping[str, Predictions],
    rules: Rules,
    unit: str,
    baseline: str,
) -> Comparison:
    """Scores each model's predictions of `cases`, with and without clean-up, and against the `baseline`'s."""
    shipped = [predictions.by_case for predictions in models.values()]
    plain = [{case: each.without_cleanup() for case, each in by_case.items()} for by_case in shipped]
    both = score_models(cases, [*shipped, *plain], rules)
    scored = dict(zip(models, both[: len(models)], strict=True))
    entries = []
    for (name, scores), uncleaned in zip(scored.items(), both[len(models) :], strict=True):
        summary = summarise(scores, rules, models[name].fold_of) | {"intervals": intervals(scores)}
        summary["intervals"]["classes"] = class_intervals(scores, rules.class_names[1:])
        other = None if name == baseline else scored.get(baseline)
        if other:
            summary["difference"] = paired_differences(scores, other)
        summary |= detection_summary(scores, rules, other)
        summary["without_cleanup"] = summarise(uncleaned, rules, models[name].fold_of)
        summary["without_cleanup"] |= detection_summary(uncleaned, rules)
        entries.append(Entry(name, models[name], scores, summary))
    return Comparison(key, note, rules, baseline, entries, unit)


def cross_validation(
    dataset: RawDataset, models: Mapping[str, Predictions], baseline: str = "", tolerance: float | None = None
) -> Comparison:
    """Scores the predictions that each model's folds made of their held-out cases."""
    cases = dataset.in_split("train")
    note = f"Each {dataset.unit} is predicted by the fold that did not train on it."
    rules = Rules.for_dataset(dataset, cases, tolerance)
    return compare("cross_validation", note, cases, models, rules, dataset.unit, baseline)


def validation_predictions(model: TrainedModel, dataset: RawDataset, chosen: ChosenCleanup | None) -> Predictions:
    """The predictions that a model's folds made of their held-out cases.

    Each case gets a clean-up that was not chosen on it. A case that several folds validated counts once.
    """
    known = {case.name: case for case in dataset.in_split("train")}
    ending = dataset.description["file_ending"]
    default = Cleanup.of_specks(dataset.class_names, dataset.resolution)
    by_case, fold_of = {}, {}
    for fold in reversed(model.folds):
        if unknown := sorted(set(fold.cases) - known.keys() - dataset.manifest.keys()):
            raise FileError(
                fold.validation, f"holds {some_of(unknown)}, which {dataset.folder} lacks. Move this model away."
            )
        for case in known.keys() & fold.cases:
            mask = f"{fold.validation}/{case}{ending}"
            logits = f"{fold.logits}/{case}.png" if fold.logits else None
            resolution = known[case].resolution or dataset.resolution
            cleanup = chosen.for_scoring(fold.number, known[case].patient) if chosen else default
            by_case[case] = Prediction(
                mask, logits, cleanup.in_pixels(resolution), dataset.has_borders, resolution=resolution
            )
            fold_of[case] = fold.number
    return Predictions(by_case, fold_of)
