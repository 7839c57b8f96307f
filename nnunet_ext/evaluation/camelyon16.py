"""The Camelyon16 challenge's lesion FROC, as its evaluation script computes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage import measure

from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.labels import SlideLabels

FALSE_POSITIVE_RATES = (0.25, 0.5, 1, 2, 4, 8)
# The script works on cells of 32 level-0 pixels, and takes every slide for 0.243 um/px, whatever it records.
_CELL = 32
_CELL_MICROMETRES = 0.243 * _CELL
_MERGING_GAP_MICROMETRES = 75
_ISOLATED_CELLS_MICROMETRES = 275


@dataclass(frozen=True)
class LesionHits:
    """The best probability for each true lesion (0 if none), and that of each detection outside all of them."""

    lesions: list[float]
    false_positives: list[float]
    has_isolated_cells: bool = False


def match_detections(detections: NDArray[np.float64], truth: SlideLabels, slide: Box) -> LesionHits:
    """Matches a slide's detections to its lesions.

    `detections` are rows of probability, x and y in level-0 pixels. Isolated cells are neither hit nor missed.
    """
    frame = Frame(math.ceil(slide.width / _CELL), math.ceil(slide.height / _CELL), _CELL, _CELL)
    labels = truth.rasterize(frame, frame.box)
    tumour = (labels > 0) & (labels < truth.ignore_label)
    reach = _MERGING_GAP_MICROMETRES / 2 / _CELL_MICROMETRES
    offsets = np.hypot(*np.ogrid[-int(reach) : int(reach) + 1, -int(reach) : int(reach) + 1])
    grown = ndimage.binary_fill_holes(ndimage.binary_dilation(tumour, offsets < reach))
    lesions, count = measure.label(grown, connectivity=2, return_num=True)
    best = {
        region.label: 0.0
        for region in measure.regionprops(lesions)
        if region.axis_major_length * _CELL_MICROMETRES >= _ISOLATED_CELLS_MICROMETRES
    }
    false_positives = []
    for probability, x, y in detections.tolist():
        lesion = lesions[min(int(y // _CELL), frame.height - 1), min(int(x // _CELL), frame.width - 1)]
        if lesion in best:
            best[lesion] = max(best[lesion], probability)
        elif not lesion:
            false_positives.append(probability)
    return LesionHits(list(best.values()), false_positives, has_isolated_cells=count > len(best))


def froc_sensitivities(slides: Sequence[LesionHits]) -> list[float] | None:
    """The share of lesions found at each of `FALSE_POSITIVE_RATES` a slide; None without a lesion."""
    lesions = np.sort([each for slide in slides for each in slide.lesions])
    false = np.sort([each for slide in slides for each in slide.false_positives])
    if not len(lesions):
        return None
    # The script drops the lowest probability as a threshold. That is 0 as soon as a lesion is missed or isolated.
    zero = [0.0] if any(slide.has_isolated_cells for slide in slides) else []
    thresholds = np.unique([*zero, *lesions, *false, np.inf])[1:][::-1]
    rates = (len(false) - np.searchsorted(false, thresholds)) / len(slides)
    found = (len(lesions) - np.searchsorted(lesions, thresholds)) / len(lesions)
    return [float(each) for each in np.interp(FALSE_POSITIVE_RATES, rates, found)]
