"""Pixel counts, and the metrics made of them. NaN means absent. `docs/metrics.md` defines each metric."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# The last axis holds true positives, false positives and false negatives; the one before it, the classes.
Counts = NDArray[Any]
HITS, FALSE_POSITIVES, MISSES = range(3)


def count_pixels(reference: NDArray[np.uint8], prediction: NDArray[np.uint8], classes: int) -> Counts:
    """Each class's hits, false positives and misses. Pixels of the value `classes`, in both masks, are ignored."""
    counts = np.zeros((classes, 3), np.int64)
    for label in range(classes):
        truth, guess = reference == label, prediction == label
        hits = np.count_nonzero(truth & guess)
        counts[label] = hits, np.count_nonzero(guess) - hits, np.count_nonzero(truth) - hits
    return counts


def confusion(reference: NDArray[np.uint8], prediction: NDArray[np.uint8], counts: Counts) -> Counts:
    """The confusion matrix of the masks that gave `counts`, with a row for each reference class."""
    classes, wrong = len(counts), reference != prediction
    pairs = reference[wrong].astype(np.intp) * classes + prediction[wrong]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes) + np.diag(counts[:, HITS])


def ratio(numerator: Any, denominator: Any) -> Floats:
    """Divides, and gives NaN where the denominator is 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)


def mean_of_present(values: Floats, axis: int = -1, weights: Any = 1) -> Floats:
    """The weighted mean of the values that are not NaN."""
    return ratio(np.nansum(values * weights, axis), (~np.isnan(values) * weights).sum(axis))


def deviation_of_present(values: Floats, weights: Any = 1) -> Floats:
    """The sample standard deviation of each column."""
    count = (~np.isnan(values)).sum(0)
    variance = mean_of_present((values - mean_of_present(values, 0, weights)) ** 2, 0, weights)
    return np.sqrt(variance * ratio(count, count - 1))


def reference_pixels(counts: Counts) -> Counts:
    """Each class's pixels in the reference."""
    return counts[..., HITS] + counts[..., MISSES]


def predicted_pixels(counts: Counts) -> Counts:
    """Each class's pixels in the prediction."""
    return counts[..., HITS] + counts[..., FALSE_POSITIVES]


def has_foreground(counts: Counts) -> Any:
    """Whether the reference has any pixel of a class other than background."""
    return reference_pixels(counts)[..., 1:].any(axis=-1)


def dice(counts: Counts) -> Floats:
    """Each class's Dice."""
    return ratio(2 * counts[..., HITS], reference_pixels(counts) + predicted_pixels(counts))


def iou(counts: Counts) -> Floats:
    """Each class's intersection over union."""
    return ratio(counts[..., HITS], counts.sum(-1))


def recall(counts: Counts) -> Floats:
    """The share of each class's reference pixels that were found."""
    return ratio(counts[..., HITS], reference_pixels(counts))


def precision(counts: Counts) -> Floats:
    """The share of each class's predicted pixels that are right."""
    return ratio(counts[..., HITS], predicted_pixels(counts))


def counted_pixels(counts: Counts) -> Counts:
    """The number of pixels that are not ignored."""
    return reference_pixels(counts).sum(-1)


def accuracy(counts: Counts) -> Floats:
    """The share of the pixels that have the right label."""
    return ratio(counts[..., HITS].sum(-1), counted_pixels(counts))


def foreground_dice(counts: Counts) -> Floats:
    """The mean Dice of the classes that are not absent, without background."""
    return mean_of_present(dice(counts)[..., 1:])


def class_means(counts: Counts) -> dict[str, Floats]:
    """mDice, mIoU, mRecall and mPrecision, with background, as in HT-Net. A class in only one mask scores 0."""
    present = counts.sum(-1) > 0
    metrics = {"mdice": dice, "miou": iou, "mrecall": recall, "mprecision": precision}
    return {
        name: mean_of_present(np.where(present, np.nan_to_num(metric(counts)), np.nan))
        for name, metric in metrics.items()
    }
