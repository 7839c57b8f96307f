"""95% intervals from resampling patients, since the cases of one patient are not independent.

Where no patients are named, slides or images stand in for them.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.overlap import Floats
from nnunet_ext.evaluation.scoring import Scores
from nnunet_ext.evaluation.summary import Summary, number, pooled_by

RESAMPLES = 2000
# Two or three patients who happen to score alike would give an interval of almost no width.
FEWEST_PATIENTS = 5
STATISTICS = ("per_case_dice", "pooled_dice", "mdice")
_AT_ONCE = 50


def bootstrap(groups: int, statistics: Callable[[Floats], Floats]) -> Floats:
    """(statistics, 2): the bounds of each interval, which are NaN with too few groups or no value in any draw.

    `statistics` takes how often each group was drawn, as (draws, groups), and returns (draws, statistics).
    """
    bounds = np.full((statistics(np.ones((1, groups))).shape[1], 2), np.nan)
    if groups < FEWEST_PATIENTS:
        return bounds
    generator, batches = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _AT_ONCE):
        copies = [np.bincount(generator.integers(groups, size=groups), minlength=groups) for _ in range(_AT_ONCE)]
        batches.append(statistics(np.array(copies, float)))
    for statistic, drawn in enumerate(np.concatenate(batches).T):
        if not np.isnan(drawn).all():
            bounds[statistic] = np.nanpercentile(drawn, [2.5, 97.5])
    return bounds


def intervals(scores: Scores) -> Summary:
    return _resampled([reference.patient for reference in scores.references], [_summable(scores)])


def paired_differences(scores: Scores, baseline: Scores) -> Summary | None:
    """The model minus the baseline, on the cases that both have and with the same patients drawn for both."""
    shared = {each.name for each in scores.references} & {each.name for each in baseline.references}
    if not shared:
        return None
    sums = [
        _summable(each)[np.isin([case.name for case in each.references], list(shared))] for each in (scores, baseline)
    ]
    patients = [reference.patient for reference in scores.references if reference.name in shared]
    return _resampled(patients, sums) | {"cases": len(shared)}


def _resampled(patients: Sequence[str], models: Sequence[Floats]) -> Summary:
    """Of one model's statistics, or of the first model's minus the second's."""
    sums = [pooled_by(patients, each)[1] for each in models]
    count = len(sums[0])

    def statistics(weights: Floats) -> Floats:
        first, *baseline = (_statistics(np.tensordot(weights, each, 1)) for each in sums)
        return first - baseline[0] if baseline else first

    values, bounds = statistics(np.ones((1, count)))[0], bootstrap(count, statistics)
    return {
        name: {"value": number(value), "low": number(low), "high": number(high)}
        for name, value, (low, high) in zip(STATISTICS, values, bounds, strict=True)
    }


def _summable(scores: Scores) -> Floats:
    """A row for each case, times its weight: its Dice, whether it has one, and the three counts of each class."""
    dice = overlap.foreground_dice(scores.counts)
    columns = [np.nan_to_num(dice), ~np.isnan(dice), scores.counts.reshape(len(dice), -1)]
    return np.column_stack(columns) * scores.weights[:, None]


def _statistics(sums: Floats) -> Floats:
    per_case, counts = overlap.ratio(sums[:, 0], sums[:, 1]), sums[:, 2:].reshape(len(sums), -1, 3)
    return np.stack([per_case, overlap.foreground_dice(counts), overlap.class_means(counts)["mdice"]], axis=1)
