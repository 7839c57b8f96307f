"""Pixel counts of a whole slide's mask against its annotations."""

from contextlib import closing
from pathlib import Path

import numpy as np

from nnunet_ext.evaluation.overlap import Counts, count_pixels
from nnunet_ext.objects.borders import without_borders
from nnunet_ext.slides.geometry import Frame
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.sources.tiff import TiffLevels


def count_slide(mask: Path, frame: Frame, truth: SlideLabels) -> Counts:
    """Over the whole slide, so that foreground in tissue that was missed counts as missed.

    nnU-Net's own mask can hold borders, which count as their class.
    """
    classes = truth.ignore_label
    counts = np.zeros((classes, 3), np.int64)
    with closing(TiffLevels(mask)) as levels:
        for block, pixels in levels.blocks(0, 2048):
            reference = truth.rasterize(frame, block)
            predicted = np.where(reference == classes, reference, without_borders(pixels[..., 0], classes - 1))
            counts += count_pixels(reference, predicted, classes)
    return counts
