"""How well scores rank positive cases above negative ones."""

import numpy as np
from numpy.typing import ArrayLike

from nnunet_ext.evaluation.overlap import Floats, ratio
from nnunet_ext.evaluation.summary import number


def areas_under_curve(scores: ArrayLike, is_positive: ArrayLike, copies: Floats) -> Floats:
    """The ROC AUC for each row of `copies`, which says how often each case counts. NaN without both kinds of case."""
    order = np.argsort(scores)
    ties = np.unique(np.asarray(scores)[order], return_index=True)[1]
    is_ranked_positive, ranked = np.asarray(is_positive, bool)[order], copies[:, order]
    positives, negatives = (
        np.add.reduceat(ranked * kind, ties, axis=1) for kind in (is_ranked_positive, ~is_ranked_positive)
    )
    # A positive case beats the negative ones below it, and half of those that it ties with.
    wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return ratio(wins, positives.sum(1) * negatives.sum(1))


def area_under_curve(scores: ArrayLike, is_positive: ArrayLike) -> float | None:
    """The ROC AUC, or None unless there are both positive and negative cases."""
    count = np.size(scores)
    return number(areas_under_curve(scores, is_positive, np.ones((1, count)))[0]) if count else None
