"""Scores whole-slide results: pixel counts, and the Camelyon16 challenge's lesion FROC and slide AUC."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, stats
from skimage import measure

from nnunet_ext.evaluation.overlap import Counts, count_pixels
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.sources import TiffLevels

FALSE_POSITIVE_RATES = (0.25, 0.5, 1, 2, 4, 8)
# The challenge works at level 5 of its 0.243 um slides, and its lengths are in micrometres.
_CHALLENGE_MPP = 0.243 * 32
_MERGING_GAP = 75
_ISOLATED_CELLS = 275


def count_slide(mask: Path, frame: Frame, truth: SlideLabels) -> Counts:
    """Over the whole slide, so that foreground in tissue that was missed counts as missed."""
    classes, levels = truth.ignore_label, TiffLevels(mask)
    counts = np.zeros((classes, 3), np.int64)
    with closing(levels.file):
        array = levels.arrays(fill=0)[0]
        for block in frame.box.tiles(2048):
            reference = truth.rasterize(frame, block)
            predicted = np.where(reference == classes, reference, levels.region(array, block)[..., 0])
            counts += count_pixels(reference, predicted, classes)
    return counts


@dataclass(frozen=True)
class LesionHits:
    """The best probability for each true lesion (0 if none), and that of each detection outside all of them."""

    lesions: list[float]
    false_positives: list[float]


def match_detections(detections: NDArray[np.float64], truth: SlideLabels, slide: Box, level0: Resolution) -> LesionHits:
    """`detections` are rows of probability, x and y. Isolated tumour cells are neither hit nor missed."""
    frame = Frame.over(slide, _CHALLENGE_MPP / level0.x, _CHALLENGE_MPP / level0.y)
    labels = truth.rasterize(frame, frame.box)
    tumour = (labels > 0) & (labels < truth.ignore_label)
    reach = _MERGING_GAP / 2 / _CHALLENGE_MPP
    offsets = np.hypot(*np.ogrid[-int(reach) : int(reach) + 1, -int(reach) : int(reach) + 1])
    lesions = measure.label(ndimage.binary_fill_holes(ndimage.binary_dilation(tumour, offsets < reach)), connectivity=2)
    best = {
        each.label: 0.0
        for each in measure.regionprops(lesions)
        if each.axis_major_length * _CHALLENGE_MPP >= _ISOLATED_CELLS
    }
    false_positives = []
    for probability, x, y in detections:
        position = min(int(y / frame.scale_y), frame.height - 1), min(int(x / frame.scale_x), frame.width - 1)
        if (lesion := lesions[position]) in best:
            best[lesion] = max(best[lesion], probability)
        elif not lesion and labels[position] != truth.ignore_label:
            false_positives.append(probability)
    return LesionHits(list(best.values()), false_positives)


def froc_sensitivities(slides: Sequence[LesionHits]) -> list[float] | None:
    """The share of lesions found at each of `FALSE_POSITIVE_RATES` a slide; None without a lesion."""
    lesions = np.sort([each for slide in slides for each in slide.lesions])
    false = np.sort([each for slide in slides for each in slide.false_positives])
    if not len(lesions):
        return None
    thresholds = np.unique([*lesions[lesions > 0], *false, np.inf])[::-1]
    rates = (len(false) - np.searchsorted(false, thresholds)) / len(slides)
    found = (len(lesions) - np.searchsorted(lesions, thresholds)) / len(lesions)
    return [float(each) for each in np.interp(FALSE_POSITIVE_RATES, rates, found)]


def area_under_curve(scores: Sequence[float], is_positive: Sequence[bool]) -> float | None:
    """None unless there are both kinds."""
    values, positive = np.array(scores), np.array(is_positive, bool)
    if positive.all() or not positive.any():
        return None
    return float(stats.mannwhitneyu(values[positive], values[~positive]).statistic / positive.sum() / (~positive).sum())
