"""Pixels as a model's networks expect them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ext.models.card import ModelCard
from nnunet_ext.slides.geometry import Box

# (3, height, width): normalised floats, or 8-bit values that the back end divides by 255.
Channels = NDArray[Any]


def normalized(pixels: NDArray[np.uint8], card: ModelCard) -> NDArray[np.float32]:
    """An RGB image as (3, height, width), normalised by nnU-Net's own normalisers."""
    # Slow to import, and most models take bytes.
    from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
    from nnunetv2.preprocessing.normalization import default_normalization_schemes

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


def takes_bytes(card: ModelCard) -> bool:
    """Whether the model only divides its pixels by 255, which the back end does."""
    return set(card.normalization) == {"RGBTo01Normalization"}


def normalized_windows(windows: Tensor, card: ModelCard) -> Tensor:
    """Bytes of (windows, height, width, 3) as the back end takes them, each window normalised on its own."""
    if takes_bytes(card):
        return windows
    if (
        not windows.is_cpu
        and set(card.normalization) == {"ZScoreNormalization"}
        and not any(card.normalize_without_black)
    ):
        return z_scored(windows)
    channels = np.stack([normalized(window, card) for window in windows.cpu().numpy()])
    return torch.from_numpy(channels).to(windows.device).permute(0, 2, 3, 1)


def z_scored(windows: Tensor) -> Tensor:
    """The z-score of each channel of each of (windows, height, width, 3), on the device where they lie."""
    values = windows.float()
    deviation, mean = torch.std_mean(values, (1, 2), correction=0, keepdim=True)
    return (values - mean) / deviation.clamp_min(1e-8)


class WholeImage:
    """An image prepared as nnU-Net prepares it: without its black margins, and normalised as one."""

    def __init__(self, pixels: NDArray[np.uint8], card: ModelCard) -> None:
        whole = Box(0, 0, pixels.shape[1], pixels.shape[0])
        rows, columns = np.flatnonzero(pixels.max(axis=(1, 2))), np.flatnonzero(pixels.max(axis=0).max(axis=1))
        self.region = (
            Box(int(columns[0]), int(rows[0]), int(np.ptp(columns)) + 1, int(np.ptp(rows)) + 1) if len(rows) else whole
        )
        inside = pixels[self.region.within(whole)]
        self._channels = np.moveaxis(inside, 2, 0) if takes_bytes(card) else normalized(inside, card)

    def cut(self, box: Box) -> Channels:
        """The prepared pixels in `box`."""
        return self._channels[:, *box.within(self.region)]
