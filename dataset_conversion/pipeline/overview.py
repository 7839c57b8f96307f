"""`overview.html`: what a converted dataset holds, to be looked at before training."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from dataset_conversion.pipeline.cases import Case, case_files
from dataset_conversion.pipeline.cohort import Cohort
from dataset_conversion.pipeline.slide_pictures import TILE_COLOURS, TISSUE_COLOUR, slide_pictures
from nnunet_ext.imaging.colours import IGNORED_COLOUR, Colour, label_colours
from nnunet_ext.imaging.images import read_labels, read_rgb
from nnunet_ext.imaging.label_names import IGNORE_NAME, class_names
from nnunet_ext.imaging.overlays import data_url, labels_overlay
from nnunet_ext.pages.rendering import write_page
from nnunet_ext.pages.tables import Table, figure
from nnunet_ext.runtime.workers import in_order

_Places = Mapping[str, set[str]]
_SAMPLE_COUNT = 12


@dataclass(frozen=True)
class _Figure:
    urls: list[str]
    caption: str


def write_overview(path: Path, title: str, cohort: Cohort, mpp: tuple[float, float] | None) -> None:
    """Writes the page for the dataset in the same folder: its counts, warnings, folds and sample overlays."""
    colours, places = _colours(cohort), _places(cohort)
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
    write_page(
        path,
        "overview.html",
        units=units,
        skipped=Table("", "", ["Input", "Why"], cohort.skipped),
        title=title,
        cohort=cohort,
        mpp=mpp,
        parts=_parts(cohort, units),
        patients=_patients(cohort, places),
        classes=classes,
        class_key={name: colours[label] for name, label in _classes(cohort).items()},
        slide_key={"tissue's edge": TISSUE_COLOUR, "ignored (hatched)": IGNORED_COLOUR},
        tile_key={"grid tile": TILE_COLOURS["grid"], "sampled tile": TILE_COLOURS["sampled"]},
        slides=_slides(cohort, colours, places),
        samples=_samples(path.parent, cohort, colours, places),
    )


def _classes(cohort: Cohort) -> dict[str, int]:
    return {name: cohort.labels[name] for name in class_names(cohort.labels, "border_pixels" in cohort.settings)}


def _colours(cohort: Cohort) -> dict[int, Colour]:
    """The colours that the dataset's models and results will have too. A border has that of its class."""
    colours = label_colours(_classes(cohort), cohort.colours)
    with_borders = dict(zip(cohort.foreground_labels, itertools.cycle(colours.values())))
    return label_colours(cohort.labels) | with_borders


def _places(cohort: Cohort) -> _Places:
    """The folds that hold each case out, or else what becomes of it. A sampled tile goes with its patient."""
    patient_of = {case.name: case.patient for case in cohort.cases}
    of_cases, of_patients = defaultdict(set), defaultdict(set)
    for number, fold in enumerate(cohort.folds):
        for name in fold["val"]:
            of_cases[name].add(f"fold {number}")
            of_patients[patient_of[name]].add(f"fold {number}")
    return {
        case.name: {"test set"}
        if case.split == "test"
        else of_cases[case.name] or of_patients[case.patient] or {"training only"}
        for case in cohort.cases
    }


def _folds_first(places: Iterable[str]) -> list[str]:
    return sorted(places, key=lambda place: (not place.startswith("fold"), len(place), place))


def _patients(cohort: Cohort, places: _Places) -> dict[str, list[str]]:
    """The patients of each fold and of the test set. One is in several only where a split is not by patient."""
    patients = defaultdict(set)
    for case in cohort.cases:
        for place in places[case.name]:
            patients[place].add(case.patient)
    return {place: sorted(patients[place]) for place in _folds_first(patients)}


def _whose(cases: Sequence[Case], cohort: Cohort, places: _Places) -> str:
    where = ", ".join(_folds_first({place for case in cases for place in places[case.name]}))
    return f"patient {cases[0].patient}, {where}" if cohort.grouped_by == "patient" else where


def _slides(cohort: Cohort, colours: Mapping[int, Colour], places: _Places) -> list[_Figure]:
    tiles = defaultdict(list)
    for case in cohort.cases:
        tiles[case.slide].append(case)

    def shown(name: str) -> _Figure:
        record, own = cohort.slides[name], tiles.get(name, [])
        whose = f" ({_whose(own, cohort, places)})" if own else ""
        urls = slide_pictures(record, own, cast(int, cohort.settings["side"]), colours)
        return _Figure(urls, name + whose + record.caption.removeprefix(name))

    return list(in_order(shown, list(cohort.slides)))


def _pixels(cases: Sequence[Case], labels: Sequence[int] | None = None) -> int:
    if labels is None:
        return sum(sum(case.content.pixel_counts) for case in cases)
    return sum(case.content.count(label) for case in cases for label in labels)


def _parts(cohort: Cohort, units: str) -> Table:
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
    rows = [
        [
            name,
            f"{len(cases):,}",
            f"{len({case.patient for case in cases}):,}",
            figure(_pixels(cases, cohort.foreground_labels) / _pixels(cases), ".1%"),
            *(f"{sum(case.content.count(label) > 0 for case in cases):,}" for label in cohort.labels.values()),
        ]
        for name, cases in parts.items()
        if cases
    ]
    return Table("", "", ["Part", units, "Patients", "Foreground", *(f"With {name}" for name in cohort.labels)], rows)


def _samples(dataset: Path, cohort: Cohort, colours: Mapping[int, Colour], places: _Places) -> list[_Figure]:
    """Cases from the least to the most foreground, with at most one that has none."""
    labels = cohort.foreground_labels
    ranked = sorted(cohort.cases, key=lambda case: _pixels([case], labels) / _pixels([case]))
    empty = sum(not _pixels([case], labels) for case in ranked)
    ranked = ranked[max(empty - 1, 0) :]
    figures = []
    for index in np.unique(np.linspace(0, len(ranked) - 1, _SAMPLE_COUNT).round().astype(int)):
        case = ranked[index]
        image, mask = case_files(dataset, case.name, case.split)
        picture = labels_overlay(read_rgb(image), read_labels(mask), colours, cohort.labels.get(IGNORE_NAME, -1), 384)
        figures.append(_Figure([data_url(picture)], f"{case.name} ({_whose([case], cohort, places)})"))
    return figures
