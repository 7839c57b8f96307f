"""The report of a classifier, from the predictions that each fold made for the images it never saw."""

import json
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pandas import DataFrame

from nnunet_ext.classification import figures
from nnunet_ext.classification.classifier import ClassifierCard, ImagePrediction
from nnunet_ext.classification.patches import Layers
from nnunet_ext.classification.scores import CHART_FILES, Scored, ScoredReport, of_images, page_values, summarise
from nnunet_ext.classification.sources import Collection, LabelledImage
from nnunet_ext.datasets.splits import FOLD_COUNT
from nnunet_ext.errors import some_of
from nnunet_ext.evaluation.bootstrap import about_intervals
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.pages.charts import publish, svg_file
from nnunet_ext.pages.rendering import ReportFolder
from nnunet_ext.pages.tables import Table, figure
from nnunet_ext.storage.files import flattened, read_json
from nnunet_ext.storage.outputs import read_our_json
from nnunet_ext.storage.tables import read_frame

_LOSSES_FILE = svg_file("losses")
_TEXT_FILES = ("report.html", "metrics.json", "held_out.csv")


def claim_report_folder(path: Path) -> ReportFolder:
    """The folder that gets a classifier's report. Refuses at once if writing it would replace somebody's file."""
    holds_report = read_our_json(path / "metrics.json", "classes", "split_by")
    return ReportFolder(path, [*_TEXT_FILES, *CHART_FILES, _LOSSES_FILE], _TEXT_FILES if holds_report else ())


class ClassifierReport(ScoredReport):
    """A classifier's scores on the held-out images of its finished folds."""

    @property
    def held_out(self) -> DataFrame:
        """A row for each held-out image."""
        return read_frame(self.page.with_name("held_out.csv"), numbers="fold|patches|probability_.*|votes_.*")


def record_file(folder: Path, fold: int) -> Path:
    """The file with a finished fold's losses and held-out predictions."""
    return folder / f"fold_{fold}.json"


def write_report(
    output: ReportFolder,
    card: ClassifierCard,
    collection: Collection,
    fold_of: Sequence[int],
    layers: Callable[[LabelledImage], Layers],
) -> ClassifierReport:
    """Scores the finished folds from their records, and writes the report. `layers` reads an image to show."""
    classes = card.classes
    records = {fold: read_json(record_file(output.path, fold)) for fold in card.folds}
    scored, scored_by = [], {}
    for image, fold in zip(collection.images, fold_of, strict=True):
        if fold in records:
            kept = records[fold]["held_out"][image.digest]
            prediction = ImagePrediction(np.array(kept["patches"]), kept["attention"])
            scored.append(Scored(image, classes.index(image.label), prediction))
            scored_by[image] = fold
    summary = summarise(scored, classes)
    summary |= {
        "attention": {name: _mean_attention([s for s in scored if s.image.label == name]) for name in classes},
        "folds": {
            str(fold): {key: record[key] for key in ("steps", "seconds")}
            | {"images": of_images([s for s in scored if scored_by[s.image] == fold]).summary(classes)}
            for fold, record in records.items()
        },
        "warnings": _warnings(card, collection, fold_of, summary),
    }
    output.write_csv("held_out.csv", [each.row(classes, fold=scored_by[each.image]) for each in scored])
    output.write_json("metrics.json", summary)
    settings = flattened(
        card.recipe.model_dump(mode="json", exclude={"description": True, "network": {"backbone_weights"}})
    )
    losses = {fold: record["losses"] for fold, record in records.items()}
    page = output.write_page(
        "report.html",
        "classifier.html",
        title=f"DANet: {', '.join(classes)}",
        credit=collection.credit,
        **page_values(scored, summary, output),
        attention=_attention_table(summary["attention"]),
        examples=[
            (title, each.prediction.attention, figures.network_inputs(layers(each.image), card.recipe))
            for title, each in _examples(scored, classes)
        ],
        folds=_fold_table(summary["folds"]),
        losses=publish(figures.loss_curves(losses), output, _LOSSES_FILE),
        mpp=card.mpp,
        network=card.recipe.network,
        settings=", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items()),
        versions={package: version(package) for package in ("nnunet-ext", "torch", "timm")},
    )
    return ClassifierReport(page, summary, scored)


def _mean_attention(scored: Sequence[Scored]) -> dict[str, float]:
    weights = [each.prediction.attention for each in scored]
    branches = weights[0] if weights else {}
    return {branch: float(np.mean([each[branch] for each in weights])) for branch in branches}


def _warnings(card: ClassifierCard, collection: Collection, fold_of: Sequence[int], summary: Summary) -> list[str]:
    warnings = list(collection.warnings)
    if not collection.has_patients:
        warnings.append(
            "Folds are by image, not by patient. If a patient has several images, the split leaks and the scores "
            "are too high."
        )
    warnings += about_intervals("Cross-validation", summary["groups"], summary["split_by"])
    if max(fold_of) + 1 < FOLD_COUNT:
        warnings.append(f"The rarest class allows only {max(fold_of) + 1} folds, so its figures are rough.")
    if missing := sorted(set(fold_of) - set(card.folds)):
        warnings.append(f"Missing folds: {some_of(missing)}. The figures are of the finished folds.")
    return warnings


def _attention_table(attention: dict[str, dict[str, float]]) -> Table | None:
    rows = [[name, *map(figure, weights.values())] for name, weights in attention.items() if weights]
    branches = max(attention.values(), key=len)
    note = "Each branch's mean weight on the held-out images of a class. The weights of a patch add up to 1."
    return Table("Attention", note, ["Class", *branches], rows) if rows else None


def _fold_table(folds: dict[str, Summary]) -> Table:
    rows = []
    for number, fold in folds.items():
        images = fold["images"]
        scores = [str(images["count"]), figure(images["accuracy"]), figure(images["auc"])]
        rows.append([number, *scores, f"{fold['steps']:,}", f"{fold['seconds'] / 60:.1f}"])
    note = "Each fold keeps its last epoch. Nothing was chosen on held-out images."
    return Table("Folds", note, ["Fold", "Images", "Accuracy", "AUC", "Steps", "Minutes"], rows)


def _examples(scored: Sequence[Scored], classes: Sequence[str]) -> list[tuple[str, Scored]]:
    """Of each class, the images that were given the median and the lowest probability of it."""
    examples = []
    for label, name in enumerate(classes):
        ranked = sorted((s for s in scored if s.truth == label), key=lambda s: s.prediction.probabilities[s.truth])
        if not ranked:
            continue
        for rank, example in (("Median", ranked[len(ranked) // 2]), ("Worst", ranked[0])):
            prediction = example.prediction
            called = f"called {classes[prediction.winner]}; {name} at {figure(prediction.probabilities[label], '.2f')}"
            examples.append((f"{rank} of {name}: {example.image.name}, {called}", example))
    return examples
