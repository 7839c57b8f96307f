"""From the scores of single cases to the figures that a paper reports."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.objects import ObjectSums
from nnunet_ext.evaluation.overlap import Counts, Floats
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.evaluation.scoring import Scores

Summary = dict[str, Any]
FORMAT_VERSION = 2
_CLASS_METRICS = {"dice": overlap.dice, "iou": overlap.iou, "recall": overlap.recall, "precision": overlap.precision}


def number(value: Any) -> float | None:
    """A figure as JSON can hold it, with None for NaN."""
    return None if math.isnan(value) else float(value)


def spread(values: Floats, weights: Floats | float = 1) -> Summary:
    """The mean and deviation behind every figure "by image", "by tile", "by slide", "by patient" or "by fold".

    `values` has a row for each of those and a column for each class. A row's score is the mean over its classes that
    have one, as `overlap.foreground_dice` gives it to the CSV files and plots, and the figure is of those scores.
    """
    scores = overlap.mean_of_present(values)
    return {
        "mean": number(overlap.mean_of_present(scores, 0, weights)),
        "sd": number(overlap.deviation_of_present(scores, weights)),
        "n": int((~np.isnan(scores)).sum()),
    }


def pooled_by(keys: Sequence[Any], values: Any) -> tuple[list[Any], Any]:
    """The distinct keys in order, and the sum of the rows of `values` for each."""
    names, rows = np.unique(keys, return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]), values.dtype)
    np.add.at(sums, rows, values)
    return names.tolist(), sums


def summarise(scores: Scores, rules: Rules, fold_of: Mapping[str, int] | None = None) -> Summary:
    """Every figure of one model on one set of cases. With `fold_of`, the fold of each case, also those by fold."""
    counts, weights = scores.weighted_counts, scores.weights
    total = counts.sum(0)
    by_class = {name: metric(counts)[:, 1:] for name, metric in _CLASS_METRICS.items()}
    by_class |= {"hd95": scores.hd95, "surface_dice": scores.surface_dice}
    summary: Summary = {
        "cases": len(counts),
        "patients": len({reference.patient for reference in scores.references}),
        "distance_unit": "um" if rules.in_micrometres else "px",
        "surface_tolerance": rules.tolerance,
        "grouped_by": rules.group,
        "slides": len({reference.slide for reference in scores.references}),
        "pooled": {name: number(value) for name, value in overlap.class_means(total).items()}
        | {"dice": number(overlap.foreground_dice(total)), "accuracy": number(overlap.accuracy(total))},
        "per_case": {name: spread(values, weights) for name, values in by_class.items()}
        | {"accuracy": spread(overlap.accuracy(counts)[:, None], weights)},
        "classes": {
            name: {
                "absent": not total[label].any(),
                "pooled": {key: number(metric(total)[label]) for key, metric in _CLASS_METRICS.items()},
                "per_case": {key: spread(values[:, [label - 1]], weights) for key, values in by_class.items() if label},
            }
            for label, name in enumerate(rules.class_names)
        },
        "confusion": scores.confusion.tolist(),
        "cases_with_one_outline": int((np.isnan(scores.hd95) & ~np.isnan(scores.surface_dice)).any(axis=1).sum()),
        "foreground_free": _false_positives(counts),
        "objects": _objects(scores),
    }
    for unit in ("slide", "patient"):
        _, pooled = pooled_by([getattr(reference, unit) for reference in scores.references], counts)
        summary[f"per_{unit}"] = {"dice": spread(overlap.dice(pooled)[:, 1:])}
    if fold_of is not None:
        folds, pooled = pooled_by([fold_of[reference.name] for reference in scores.references], counts)
        summary["folds"] = folds
        summary["per_fold"] = over_folds(pooled)
    return summary


def over_folds(counts: Counts) -> Summary:
    """The mean and deviation of the class means, from each fold's pooled counts."""
    return {name: spread(values[:, None]) for name, values in overlap.class_means(counts).items()}


def counts_by(unit: str, scores: Scores) -> dict[str, Counts]:
    """The weighted counts of each `unit`, which is "slide" or "patient"."""
    names, pooled = pooled_by([getattr(reference, unit) for reference in scores.references], scores.weighted_counts)
    return dict(zip(names, pooled, strict=True))


def dice_by(unit: str, scores: Scores) -> dict[str, float | None]:
    """The foreground Dice of each `unit`, which is "slide" or "patient"."""
    return {name: number(overlap.foreground_dice(counts)) for name, counts in counts_by(unit, scores).items()}


def _false_positives(counts: Counts) -> Summary:
    free = counts[~overlap.has_foreground(counts) & (overlap.counted_pixels(counts) > 0)]
    # What a model misses of the background, it has marked as a class.
    wrong = free[:, 0, overlap.MISSES]
    return {
        "cases": len(free),
        "cases_with_false_positives": int(np.count_nonzero(wrong)),
        "false_positive_share": number(overlap.ratio(wrong.sum(), overlap.counted_pixels(free).sum())),
    }


def _objects(scores: Scores) -> list[Summary]:
    rows = []
    for part in sorted({reference.part for reference in scores.references}):
        for method, by_case in scores.objects.items():
            total = sum((by_case[case.name] for case in scores.references if case.part == part), ObjectSums())
            figures = {name: number(value) for name, value in total.scores().items()}
            rows.append({"part": part, "method": method, **figures})
    return rows
