"""Pixels as a model's networks expect them."""

from typing import Any

import numpy as np
from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from numpy.typing import NDArray

from nnunet_ext.models.card import ModelCard
from nnunet_ext.slides.geometry import Box

# (3, height, width): normalised floats, or 8-bit values that the back end divides by 255.
Channels = NDArray[Any]


def normalized(pixels: NDArray[np.uint8], card: ModelCard) -> NDArray[np.float32]:
    """An RGB image as (3, height, width), normalised by nnU-Net's own normalisers."""
    channels = np.moveaxis(pixels, 2, 0).astype(np.float32, order="C")
    inside = np.where(create_nonzero_mask(channels), 0, -1) if any(card.normalize_without_black) else None
    if inside is not None and inside.max() < 0:
        return channels
    for index, scheme in enumerate(card.normalization):
        normalizer = getattr(default_normalization_schemes, scheme)
        channels[index] = normalizer(card.normalize_without_black[index], card.intensities[str(index)]).run(
            channels[index], inside
        )
    return channels


def network_input(pixels: NDArray[np.uint8], card: ModelCard) -> Channels:
    """An RGB image as the back end takes it: as bytes where the model only divides them by 255."""
    is_unit_rgb = set(card.normalization) == {"RGBTo01Normalization"}
    return np.moveaxis(pixels, 2, 0) if is_unit_rgb else normalized(pixels, card)


class WholeImage:
    """An image prepared as nnU-Net prepares it: without its black margins, and normalised as one."""

    def __init__(self, pixels: NDArray[np.uint8], card: ModelCard) -> None:
        whole = Box(0, 0, pixels.shape[1], pixels.shape[0])
        rows, columns = np.flatnonzero(pixels.any(axis=(1, 2))), np.flatnonzero(pixels.any(axis=(0, 2)))
        self.region = (
            Box(int(columns[0]), int(rows[0]), int(np.ptp(columns)) + 1, int(np.ptp(rows)) + 1) if len(rows) else whole
        )
        self._channels = network_input(pixels[self.region.within(whole)], card)

    def cut(self, box: Box) -> Channels:
        """The prepared pixels in `box`."""
        return self._channels[:, *box.within(self.region)]
