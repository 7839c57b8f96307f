"""How well figures agree with the reference's: Bland and Altman's limits, the intraclass correlation and kappa."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from nnunet_ext.evaluation.overlap import Floats
from nnunet_ext.evaluation.summary import Summary

_MIN_FOR_CORRELATION = 3
_MIN_FOR_INTERVAL = 5


def agreement(predicted: ArrayLike, reference: ArrayLike) -> Summary:
    """The bias, its 95% limits of agreement and the ICC of paired figures. The bias is predicted minus reference."""
    pairs = np.column_stack([predicted, reference]).astype(float)
    differences = pairs[:, 0] - pairs[:, 1]
    bias = float(differences.mean()) if len(pairs) else None
    reach = 1.96 * float(differences.std(ddof=1)) if len(pairs) > 1 else None
    return {
        "n": len(pairs),
        "bias": bias,
        "limits": None if bias is None or reach is None else [bias - reach, bias + reach],
        "icc": _intraclass_correlation(pairs),
    }


def kappa(predicted: Sequence[int], reference: Sequence[int], ranks: int = 0) -> float | None:
    """Cohen's kappa, with quadratic weights if there are `ranks`. None where all are of one category."""
    if len({*predicted, *reference}) < 2:
        return None
    weighting = {"weights": "quadratic", "labels": list(range(ranks))} if ranks else {}
    return float(cohen_kappa_score(predicted, reference, **weighting))


def _intraclass_correlation(pairs: Floats) -> Summary:
    """McGraw and Wong's ICC(A,1), of absolute agreement, with their 95% interval."""
    count, sums, differences = len(pairs), pairs.sum(axis=1), pairs[:, 0] - pairs[:, 1]
    if count < _MIN_FOR_CORRELATION or not np.ptp(sums):
        return {"value": None, "low": None, "high": None}
    # With two raters, the mean squares of subjects, raters and error follow from sums and differences.
    subjects, raters, error = sums.var(ddof=1) / 2, count * differences.mean() ** 2 / 2, differences.var(ddof=1) / 2
    value = float((subjects - error) / (subjects + error + 2 * (raters - error) / count))
    if count < _MIN_FOR_INTERVAL or value >= 1:
        return {"value": value, "low": None, "high": None}
    # Satterthwaite's degrees of freedom for the mix of the raters' and the error's mean square.
    of_raters, of_error = 2 * value * raters, (count * (1 + value) - 2 * value) * error
    freedom = (of_raters + of_error) ** 2 / (of_raters**2 + of_error**2 / (count - 1))
    quantiles = np.array([1 / stats.f.ppf(0.975, count - 1, freedom), stats.f.ppf(0.975, freedom, count - 1)])
    bounds = count * (quantiles * subjects - error) / (2 * raters + (count - 2) * error + count * quantiles * subjects)
    low, high = (float(each) if np.isfinite(each) else None for each in bounds)
    return {"value": value, "low": low, "high": high}
