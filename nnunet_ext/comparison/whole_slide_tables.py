"""A report's figures for whole slides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_ext.comparison.scored_models import SET_TITLES
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.object_counts import ObjectCounts
from nnunet_ext.evaluation.summary import Summary, number, spread
from nnunet_ext.pages.tables import Table, figure, with_deviation


@dataclass(frozen=True)
class SlideScore:
    """One model's score on one whole slide. `areas` are the pixel counts by class, in square millimetres."""

    set: str
    model: str
    slide: str
    patient: str
    folds: str
    areas: overlap.Counts
    objects: ObjectCounts


def whole_slide_figures(scores: Sequence[SlideScore]) -> Summary:
    """The figures that `report.json` has of whole slides, by set and model."""
    grouped: dict[str, dict[str, list[SlideScore]]] = {}
    for score in scores:
        grouped.setdefault(score.set, {}).setdefault(score.model, []).append(score)
    return {key: {model: _figures(own) for model, own in by_model.items()} for key, by_model in grouped.items()}


def _figures(scores: Sequence[SlideScore]) -> Summary:
    areas = np.array([score.areas for score in scores])
    annotated, found, false_positives = np.sum([score.objects for score in scores], axis=0).tolist()
    return {
        "slides": len(scores),
        "pooled_dice": number(overlap.foreground_dice(areas.sum(0))),
        "dice_by_slide": spread(overlap.dice(areas)[:, 1:]),
        # The stored keys call objects lesions.
        "lesions": annotated,
        "lesion_sensitivity": found / annotated if annotated else None,
        "false_positives_a_slide": false_positives / len(scores),
    }


def whole_slide_tables(figures: Summary) -> list[Table]:
    """A table for each set of `whole_slide_figures`."""
    note = (
        "Each slide is segmented whole. An annotated object is found if any of its pixels gets its class, and a "
        "false positive is a predicted object that meets no annotated one of its class."
    )
    columns = ["Model", "Slides", "Dice, pooled", "Dice by slide", "Objects", "Found", "False positives a slide"]
    tables = []
    for key, by_model in figures.items():
        rows = [[model, *_cells(own)] for model, own in by_model.items()]
        tables.append(Table(f"{SET_TITLES[key]}: whole slides", note, columns, rows))
    return tables


def _cells(figures: Summary) -> list[str]:
    return [
        f"{figures['slides']:,}",
        figure(figures["pooled_dice"]),
        with_deviation(figures["dice_by_slide"]),
        f"{figures['lesions']:,}",
        figure(figures["lesion_sensitivity"], ".1%"),
        figure(figures["false_positives_a_slide"], ".2f"),
    ]


def whole_slide_rows(
    scores: Sequence[SlideScore], classes: Sequence[str], has_patients: bool
) -> Iterator[dict[str, object]]:
    """The rows of `whole_slides.csv`."""
    for score in scores:
        row = {key: getattr(score, key) for key in ("set", "model", "slide", "patient", "folds")}
        row["patient"] = score.patient if has_patients else None
        counts = dict(zip(("lesions", "found", "false_positives"), score.objects, strict=True))
        yield row | dice_cells(score.areas, classes) | counts


def dice_cells(counts: overlap.Counts, classes: Sequence[str]) -> dict[str, object]:
    """A CSV row's foreground Dice, and each class's, since a few stray pixels of an absent class halve the mean."""
    columns = ["dice", *(f"dice_{name}" for name in classes)]
    scores = map(number, [overlap.foreground_dice(counts), *overlap.dice(counts)[1:]])
    return {column: "absent" if dice is None else dice for column, dice in zip(columns, scores, strict=True)}
