"""Labelled images with their predictions, and the figures, tables and charts that every report has of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ext.classification import figures
from nnunet_ext.classification.classifier import ImagePrediction
from nnunet_ext.classification.metrics import BY_CLASS, Decisions
from nnunet_ext.classification.sources import LabelledImage
from nnunet_ext.evaluation.bootstrap import MIN_GROUPS
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.pages.charts import publish, svg_file
from nnunet_ext.pages.tables import Table, figure, with_interval
from nnunet_ext.storage.outputs import OutputFolder

CHART_FILES = (svg_file("confusion"), svg_file("roc"))
HEADINGS = ("Sensitivity", "Specificity", "F-score", "AUC")


@dataclass(frozen=True)
class Scored:
    """A labelled image with its prediction. `truth` is the number of its class."""

    image: LabelledImage
    truth: int
    prediction: ImagePrediction

    def row(self, classes: Sequence[str], **further: object) -> dict[str, object]:
        """The image's row in a CSV file, with any `further` cells."""
        labels = {"label": classes[self.prediction.winner], "reference": classes[self.truth]}
        cells = {"image": self.image.name, **labels, "patient": self.image.patient, **further}
        return cells | self.prediction.columns(classes)


@dataclass(frozen=True)
class ScoredReport:
    """A written report of a classifier's scores. `summary` is the whole of its JSON file."""

    page: Path
    summary: Summary
    scored: Sequence[Scored] = field(repr=False)

    @property
    def warnings(self) -> list[str]:
        return list(self.summary["warnings"])

    @property
    def accuracy(self) -> float:
        """The share of the scored images that got the right class."""
        return float(self.summary["images"]["accuracy"])

    @property
    def auc(self) -> float | None:
        """The images' AUC, as the mean over the classes. None if a class has no scored image."""
        return self.summary["images"]["auc"]


def of_images(scored: Sequence[Scored]) -> Decisions:
    """The decisions on whole images, each by its patches' vote."""
    return Decisions(
        np.array([each.truth for each in scored]),
        np.array([each.prediction.winner for each in scored]),
        np.array([each.prediction.probabilities for each in scored]),
    )


def _levels(scored: Sequence[Scored]) -> dict[str, Decisions]:
    probabilities = np.concatenate([each.prediction.patches for each in scored])
    truth = np.repeat([each.truth for each in scored], [len(each.prediction.patches) for each in scored])
    return {"patches": Decisions(truth, probabilities.argmax(1), probabilities), "images": of_images(scored)}


def summarise(scored: Sequence[Scored], classes: Sequence[str]) -> Summary:
    """The figures of patches and of images, with the images' intervals."""
    levels, groups = _levels(scored), [each.image.group for each in scored]
    return {
        "format_version": 2,
        "classes": classes,
        "split_by": "patient" if scored[0].image.patient else "image",
        "groups": len(set(groups)),
        **{level: decisions.summary(classes) for level, decisions in levels.items()},
        "image_intervals": levels["images"].intervals(groups),
        "class_intervals": levels["images"].class_intervals(groups, classes),
    }


def page_values(scored: Sequence[Scored], summary: Summary, output: OutputFolder) -> dict[str, Any]:
    """What `classifier_scores.html` shows. The charts are also written as files."""
    levels, classes = _levels(scored), summary["classes"]
    return {
        "summary": summary,
        "scores": _score_tables(summary),
        "confusion": publish(figures.confusion_matrices(levels, classes), output, svg_file("confusion")),
        "roc": publish(figures.roc_curves(levels, classes), output, svg_file("roc")),
    }


def _score_tables(summary: Summary) -> list[Table]:
    def cell(level: str, key: str) -> str:
        interval = summary["image_intervals"].get(key) if level == "images" else None
        return figure(summary[level][key]) + (" ({} to {})".format(*map(figure, interval)) if interval else "")

    levels, group = ("patches", "images"), summary["split_by"]
    return [
        Table(
            "Each class against the rest",
            f"Of whole images. In brackets, 95% intervals from a bootstrap over {group}s, if at least {MIN_GROUPS} "
            "of them have the class. With two classes, quote the row of the class that you call positive.",
            ["Class", "Images", *HEADINGS],
            [
                [name, f"{summary['images']['classes'][name]['count']:,}", *(with_interval(own[k]) for k in BY_CLASS)]
                for name, own in summary["class_intervals"].items()
            ],
        ),
        Table(
            "All classes",
            "Sensitivity, specificity, F-score and AUC are means over the classes. In brackets, 95% intervals from "
            f"a bootstrap over {group}s. An image's class is its patches' majority vote, and its AUC "
            "goes by their mean probability.",
            ["Of", "Count", "Accuracy", *HEADINGS],
            [
                [level.capitalize(), f"{summary[level]['count']:,}", *(cell(level, k) for k in ("accuracy", *BY_CLASS))]
                for level in levels
            ],
        ),
        Table(
            "Each class, by patch",
            "A patch has its image's class.",
            ["Class", "Patches", *HEADINGS],
            [
                [name, f"{each['count']:,}", *(figure(each[key]) for key in BY_CLASS)]
                for name, each in summary["patches"]["classes"].items()
            ],
        ),
    ]
