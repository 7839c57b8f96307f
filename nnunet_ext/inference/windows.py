"""One grid of windows over a whole image, blended with Gaussian weights."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ext.errors import UserError
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.model import ModelCard
from nnunet_ext.slides.geometry import Box

NNUNET_OVERLAP = 0.5
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class WindowGrid:
    """Spaced evenly as nnU-Net spaces them. A region smaller than a window lies in the middle of one."""

    region: Box
    tops: list[int]
    lefts: list[int]
    height: int
    width: int
    overlap: float

    @classmethod
    def over(cls, region: Box, patch_size: tuple[int, int], overlap: float) -> "WindowGrid":
        starts = [
            [origin + step for step in compute_steps_for_sliding_window([length], [side], 1 - overlap)[0]]
            if length >= side
            else [origin - (side - length) // 2]
            for origin, length, side in zip(
                (region.top, region.left), (region.height, region.width), patch_size, strict=True
            )
        ]
        return cls(region, starts[0], starts[1], *patch_size, overlap)

    @cached_property
    def weights(self) -> Tensor:
        """nnU-Net's Gaussian from its own overlap upwards.

        With less overlap that one hands over to the next window within a few pixels, which shows as a seam where
        they disagree. One of twice the width, lowered to reach zero at the rim, fades over the whole overlap.
        """
        if self.overlap >= NNUNET_OVERLAP:
            return compute_gaussian((self.height, self.width), 1 / 8, dtype=torch.float32, device=torch.device("cpu"))
        offsets = ((torch.arange(side) + 0.5) / side - 0.5 for side in (self.height, self.width))
        return torch.outer(*((-8 * each**2).exp() - math.exp(-2) for each in offsets))

    def starting_in(self, block: Box) -> list[Box]:
        """Each window starts in exactly one block of any tiling from (0, 0). Padding counts for the first."""

        def between(starts: list[int], low: int, high: int) -> list[int]:
            return starts[bisect.bisect_left(starts, low) if low else 0 : bisect.bisect_left(starts, high)]

        lefts = between(self.lefts, block.left, block.right)
        return [
            Box(left, top, self.width, self.height)
            for top in between(self.tops, block.top, block.bottom)
            for left in lefts
        ]


def normalized(pixels: NDArray[np.uint8], card: ModelCard) -> Floats:
    """(3, height, width), by nnU-Net's own normalisers."""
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


class WholeImage:
    """An image prepared as nnU-Net prepares it: without its black margins, and normalised as one."""

    def __init__(self, pixels: NDArray[np.uint8], card: ModelCard) -> None:
        whole = Box(0, 0, pixels.shape[1], pixels.shape[0])
        rows, columns = np.flatnonzero(pixels.any(axis=(1, 2))), np.flatnonzero(pixels.any(axis=(0, 2)))
        self.region = (
            Box(int(columns[0]), int(rows[0]), int(np.ptp(columns)) + 1, int(np.ptp(rows)) + 1) if len(rows) else whole
        )
        self._channels = normalized(pixels[self.region.within(whole)], card)

    def cut(self, box: Box) -> Floats:
        return self._channels[:, *box.within(self.region)]


@dataclass(frozen=True)
class Blender:
    """Sums of weighted logits are (planes + 1, height, width), with the sum of the weights last.

    The planes are the outputs of each fold if `keeps_folds`, and else of the folds' mean.
    """

    card: ModelCard
    backend: Backend
    mirror: bool
    keeps_folds: bool = False

    @property
    def planes(self) -> int:
        return len(self.card.output_labels) * (len(self.card.folds) if self.keeps_folds else 1)

    @torch.inference_mode()
    def sums(self, canvas: Box, grid: WindowGrid, windows: Sequence[Box], cut: Callable[[Box], Floats]) -> Tensor:
        """`cut` gives the normalised pixels of a box inside the grid's region."""
        device = self.backend.device
        weights = grid.weights.to(device)
        sums = torch.zeros((self.planes + 1, canvas.height, canvas.width), device=device)
        done = 0
        while done < len(windows):
            batch = windows[done : done + self.backend.batch_size]
            done += len(batch)
            inputs = np.zeros((len(batch), 3, grid.height, grid.width), np.float32)
            for pixels, window in zip(inputs, batch, strict=True):
                pixels[:, *window.overlap(grid.region).within(window)] = cut(window.overlap(grid.region))
            logits = self.backend.logits(torch.from_numpy(inputs), self.card.mirror_axes if self.mirror else ())
            if not logits.sum().isfinite():
                raise UserError(f"The model {self.card.name} gave numbers that are not finite. Try --device cpu.")
            for planes, window in zip(logits.flatten(1, 2) if self.keeps_folds else logits.mean(1), batch, strict=True):
                part = window.overlap(grid.region)
                target, source = part.within(canvas), part.within(window)
                sums[:-1, *target].addcmul_(planes[:, *source], weights[source])
                sums[-1, *target] += weights[source]
        return sums

    def logits(self, sums: Tensor) -> Tensor:
        """(folds or 1, outputs, height, width). Pixels that no window reached are surely background."""
        logits = (sums[:-1] / sums[-1]).unflatten(0, (-1, len(self.card.output_labels)))
        background = torch.tensor([-30.0 if label else 30.0 for label in self.card.output_labels], device=sums.device)
        return torch.where(sums[-1] > 0, logits, background[:, None, None])

    def image_logits(self, pixels: NDArray[np.uint8], overlap: float) -> Tensor:
        """(outputs, height, width) for an image at the model's resolution."""
        image, whole = WholeImage(pixels, self.card), Box(0, 0, pixels.shape[1], pixels.shape[0])
        grid = WindowGrid.over(image.region, self.card.patch_size, overlap)
        return self.logits(self.sums(whole, grid, grid.starting_in(whole), image.cut)).mean(0)


def probabilities_of(logits: Tensor, card: ModelCard) -> Tensor:
    return logits.sigmoid() if card.region_labels else logits.softmax(0)


def labels_of(logits: Tensor, card: ModelCard) -> tuple[Tensor, Tensor]:
    """The label of each pixel, and the output that decided it."""
    if card.region_labels is None:
        outputs = logits.max(0).indices
        return outputs.to(torch.uint8), outputs
    labels = torch.zeros(logits.shape[1:], dtype=torch.uint8, device=logits.device)
    outputs = torch.zeros_like(labels, dtype=torch.long)
    for output, label in enumerate(card.region_labels):
        labels[logits[output] > 0], outputs[logits[output] > 0] = label, output
    return labels, outputs
