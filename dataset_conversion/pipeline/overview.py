"""`overview.html`: what a converted dataset holds, to be looked at before training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataset_conversion.pipeline.cases import Case, case_files
from dataset_conversion.pipeline.cohort import Cohort
from nnunet_ext.imaging.colours import label_colours
from nnunet_ext.imaging.images import read_labels, read_rgb
from nnunet_ext.imaging.overlays import data_url, labels_overlay
from nnunet_ext.pages.rendering import write_page

_SAMPLE_COUNT = 12


@dataclass(frozen=True)
class _Figure:
    url: str
    caption: str


def write_overview(path: Path, title: str, cohort: Cohort, mpp: tuple[float, float] | None) -> None:
    """Writes the page for the dataset in the same folder: its counts, warnings and sample overlays."""
    colours = label_colours(cohort.labels)
    total = _pixels(cohort.cases)
    classes = [
        {
            "name": name,
            "value": value,
            "colour": colours.get(value, (255, 255, 255)),
            "share": sum(case.content.count(value) for case in cohort.cases) / total,
            "cases": sum(case.content.count(value) > 0 for case in cohort.cases),
        }
        for name, value in cohort.labels.items()
    ]
    units = "Tiles" if cohort.slides else "Images"
    slides = [_Figure(record.picture, record.caption) for record in cohort.slides.values()]
    galleries = {"Slides": slides, f"Sample {units.lower()}": _samples(path.parent, cohort)}
    write_page(
        path,
        "overview.html",
        units=units,
        title=title,
        cohort=cohort,
        mpp=mpp,
        parts=_parts(cohort),
        classes=classes,
        galleries=galleries,
    )


def _pixels(cases: Sequence[Case], labels: Sequence[int] | None = None) -> int:
    if labels is None:
        return sum(sum(case.content.pixel_counts) for case in cases)
    return sum(case.content.count(label) for case in cases for label in labels)


def _parts(cohort: Cohort) -> list[dict[str, object]]:
    by_name = {case.name: case for case in cohort.cases}
    parts = {
        "Training set": cohort.in_split("train"),
        "of which sampled, never scored": [case for case in cohort.cases if case.role == "sampled"],
        **{
            f"Fold {number}, validation": [by_name[name] for name in fold["val"]]
            for number, fold in enumerate(cohort.folds)
        },
        "Test set": cohort.in_split("test"),
    }
    return [
        {
            "name": name,
            "cases": len(cases),
            "patients": len({case.patient for case in cases}),
            "foreground": _pixels(cases, cohort.foreground_labels) / _pixels(cases),
            "by_label": [sum(case.content.count(label) > 0 for case in cases) for label in cohort.labels.values()],
        }
        for name, cases in parts.items()
        if cases
    ]


def _samples(dataset: Path, cohort: Cohort) -> list[_Figure]:
    """Cases from the least to the most foreground, with at most one that has none."""
    labels = cohort.foreground_labels
    ranked = sorted(cohort.cases, key=lambda case: _pixels([case], labels) / _pixels([case]))
    empty = sum(not _pixels([case], labels) for case in ranked)
    ranked = ranked[max(empty - 1, 0) :]
    figures = []
    for index in np.unique(np.linspace(0, len(ranked) - 1, _SAMPLE_COUNT).round().astype(int)):
        case = ranked[index]
        image, mask = case_files(dataset, case.name, case.split)
        picture = labels_overlay(read_rgb(image), read_labels(mask), cohort.labels, 384)
        figures.append(_Figure(data_url(picture), f"{case.name} ({case.split}, patient {case.patient})"))
    return figures
