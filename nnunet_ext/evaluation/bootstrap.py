"""95% intervals from resampling patients, since the cases of one patient are not independent.

Where no patients are named, slides or images stand in for them.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.overlap import Floats
from nnunet_ext.evaluation.scoring import Scores
from nnunet_ext.evaluation.summary import Summary, number, pooled_by

RESAMPLES = 2000
# Two or three patients who happen to score alike would give an interval of almost no width.
MIN_GROUPS = 5
_FEW_GROUPS = 10
STATISTICS = ("per_case_dice", "pooled_dice", "mdice")
_OF_A_CLASS = ("dice", "recall", "precision", "area_error")
_AT_ONCE = 50


def bootstrap(groups: int, statistics: Callable[[Floats], Floats]) -> Floats:
    """The bounds of each statistic's interval, as (statistics, 2). NaN with too few groups or no value in any draw.

    `statistics` takes how often each group was drawn, as (draws, groups), and returns (draws, statistics).
    """
    bounds = np.full((statistics(np.ones((1, groups))).shape[1], 2), np.nan)
    if groups < MIN_GROUPS:
        return bounds
    generator, batches = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _AT_ONCE):
        copies = [np.bincount(generator.integers(groups, size=groups), minlength=groups) for _ in range(_AT_ONCE)]
        batches.append(statistics(np.array(copies, float)))
    for statistic, drawn in enumerate(np.concatenate(batches).T):
        if not np.isnan(drawn).all():
            bounds[statistic] = np.nanpercentile(drawn, [2.5, 97.5])
    return bounds


def estimates(names: Sequence[str], groups: int, statistics: Callable[[Floats], Floats]) -> Summary:
    """The `value`, `low` and `high` of each named statistic. The other arguments are those of `bootstrap`."""
    values = statistics(np.ones((1, groups)))[0]
    return {
        name: {"value": number(value), "low": number(low), "high": number(high)}
        for name, value, (low, high) in zip(names, values, bootstrap(groups, statistics), strict=True)
    }


def about_intervals(title: str, count: int, group: str) -> list[str]:
    """Warns where `count` is too few for good intervals. `group` says whether they are patients, slides or images."""
    if count < MIN_GROUPS:
        return [f"{title}: an interval needs at least {MIN_GROUPS} {group}s, and this has {count}."]
    if count < _FEW_GROUPS:
        return [f"{title}: with {count} {group}s, the intervals are rough and tend to be too narrow."]
    return []


def intervals(scores: Scores) -> Summary:
    """One model's Dice by case, pooled Dice and mDice, each with its interval."""
    return _resampled(
        [reference.patient for reference in scores.references], [_summable(scores.counts, scores.weights)]
    )


def dice_intervals(patients: Sequence[str], counts: overlap.Counts) -> Summary:
    """As `intervals`, from the `counts` of cases that all weigh the same, and their `patients`."""
    return _resampled(patients, [_summable(counts)])


def class_intervals(scores: Scores, names: Sequence[str]) -> Summary:
    """Each foreground class's pooled figures with their intervals, and the number of `groups` that have the class."""
    _, sums = pooled_by([case.patient for case in scores.references], scores.weighted_counts[:, 1:])

    def statistics(copies: Floats) -> Floats:
        counts = np.tensordot(copies, sums, 1)
        area_error = overlap.ratio(overlap.predicted_pixels(counts), overlap.reference_pixels(counts)) - 1
        return np.hstack([overlap.dice(counts), overlap.recall(counts), overlap.precision(counts), area_error])

    found = estimates([f"{key} of {name}" for key in _OF_A_CLASS for name in names], len(sums), statistics)
    having = np.count_nonzero(overlap.reference_pixels(sums), axis=0).tolist()
    return {
        name: {"groups": groups} | of_class(found, _OF_A_CLASS, name, groups)
        for name, groups in zip(names, having, strict=True)
    }


def of_class(found: Summary, keys: Iterable[str], name: str, groups: int) -> Summary:
    """One class's entries of `estimates`, which are named "KEY of NAME". `groups` is how many have the class.

    Resampling a class of one patient would give an interval of no width, however many others there are.
    """
    no_bounds = {"low": None, "high": None} if groups < MIN_GROUPS else {}
    return {key: found[f"{key} of {name}"] | no_bounds for key in keys}


def paired_differences(scores: Scores, baseline: Scores) -> Summary | None:
    """The model minus the baseline, on the cases that both have and with the same patients drawn for both."""
    shared = {case.name for case in scores.references} & {case.name for case in baseline.references}
    if not shared:
        return None
    sums = [
        _summable(model.counts, model.weights)[[case.name in shared for case in model.references]]
        for model in (scores, baseline)
    ]
    patients = [case.patient for case in scores.references if case.name in shared]
    return _resampled(patients, sums) | {"cases": len(shared)}


def _resampled(patients: Sequence[str], models: Sequence[Floats]) -> Summary:
    """Of one model's statistics, or of the first model's minus the second's."""
    sums = [pooled_by(patients, each)[1] for each in models]

    def statistics(weights: Floats) -> Floats:
        first, *baseline = (_statistics(np.tensordot(weights, each, 1)) for each in sums)
        return first - baseline[0] if baseline else first

    return estimates(STATISTICS, len(sums[0]), statistics)


def _summable(counts: overlap.Counts, weights: Floats | float = 1) -> Floats:
    """A row for each case, times its weight: its Dice, whether it has one, and the three counts of each class."""
    dice = overlap.foreground_dice(counts)
    columns = [np.nan_to_num(dice), ~np.isnan(dice), counts.reshape(len(dice), -1)]
    return np.column_stack(columns) * np.reshape(weights, (-1, 1))


def _statistics(sums: Floats) -> Floats:
    per_case, counts = overlap.ratio(sums[:, 0], sums[:, 1]), sums[:, 2:].reshape(len(sums), -1, 3)
    return np.stack([per_case, overlap.foreground_dice(counts), overlap.class_means(counts)["mdice"]], axis=1)
