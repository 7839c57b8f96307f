"""One grid of windows over a whole image, blended with Gaussian weights."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from nnunet_ext.errors import UserError
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.normalizing import Channels, WholeImage
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.borders import without_borders
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.recipes.schema import PredictionSettings
from nnunet_ext.slides.geometry import LEVEL_TOLERANCE, Box, Frame, Resolution

NNUNET_OVERLAP = 0.5
DEFAULT_OVERLAP = PredictionSettings().overlap
Cut = Callable[[Box], Channels]
# Is shown each batch's logits, as (windows, folds, outputs, height, width) without any padding.
Watch = Callable[[Tensor], None]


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

        def starts(origin: int, length: int, side: int) -> list[int]:
            if length < side:
                return [origin - (side - length) // 2]
            return [origin + step for step in compute_steps_for_sliding_window([length], [side], 1 - overlap)[0]]

        height, width = patch_size
        tops, lefts = starts(region.top, region.height, height), starts(region.left, region.width, width)
        return cls(region, tops, lefts, height, width, overlap)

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
            first = bisect.bisect_left(starts, low) if low else 0
            return starts[first : bisect.bisect_left(starts, high)]

        lefts = between(self.lefts, block.left, block.right)
        return [
            Box(left, top, self.width, self.height)
            for top in between(self.tops, block.top, block.bottom)
            for left in lefts
        ]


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
    def sums(
        self, canvas: Box, grid: WindowGrid, windows: Sequence[Box], cut: Cut, watch: Watch | None = None
    ) -> Tensor:
        """`cut` gives the normalised pixels of a box inside the grid's region."""
        device = self.backend.device
        weights = grid.weights.to(device)
        sums = torch.zeros((self.planes + 1, canvas.height, canvas.width), device=device)
        done = 0
        while done < len(windows):
            batch = windows[done : done + self.backend.batch_size]
            done += len(batch)
            inputs = self._padded([cut(window.overlap(grid.region)) for window in batch], batch, grid)
            logits = self.backend.logits(inputs, self.card.mirror_axes if self.mirror else ())
            if watch:
                watch(logits[..., *batch[0].overlap(grid.region).within(batch[0])])
            for planes, window in zip(logits.flatten(1, 2) if self.keeps_folds else logits.mean(1), batch, strict=True):
                part = window.overlap(grid.region)
                target, source = part.within(canvas), part.within(window)
                sums[:-1, *target].addcmul_(planes[:, *source], weights[source])
                sums[-1, *target] += weights[source]
        # Once for all batches, since a GPU has to finish its work to answer.
        if not sums.sum().isfinite():
            raise UserError(
                f"The model {self.card.name} gave numbers that are not finite. Try `segment --exact`, or --device cpu."
            )
        return sums

    def _padded(self, parts: Sequence[Channels], windows: Sequence[Box], grid: WindowGrid) -> Tensor:
        """Channels-last and, for a GPU, pinned, so that it travels while the previous batch is computed."""
        inputs = torch.zeros(
            (len(parts), grid.height, grid.width, 3),
            dtype=torch.uint8 if parts[0].dtype == np.uint8 else torch.float32,
            pin_memory=self.backend.device.type == "cuda",
        ).permute(0, 3, 1, 2)
        for pixels, part, window in zip(inputs.numpy(), parts, windows, strict=True):
            pixels[:, *window.overlap(grid.region).within(window)] = part
        return inputs

    def logits(self, sums: Tensor) -> Tensor:
        """(folds or 1, outputs, height, width). Pixels that no window reached are surely background."""
        logits = (sums[:-1] / sums[-1]).unflatten(0, (-1, len(self.card.output_labels)))
        background = torch.tensor([-30.0 if label else 30.0 for label in self.card.output_labels], device=sums.device)
        return torch.where(sums[-1] > 0, logits, background[:, None, None])

    def image_logits(self, pixels: NDArray[np.uint8], overlap: float) -> Tensor:
        """(outputs, height, width) for an image at the model's resolution."""
        image, whole = WholeImage(pixels, self.card), Box(0, 0, pixels.shape[1], pixels.shape[0])
        return self.region_logits(whole, image.region, image.cut, overlap)

    def region_logits(self, whole: Box, region: Box, cut: Cut, overlap: float) -> Tensor:
        """For all of `whole`, which is background outside `region`."""
        grid = WindowGrid.over(region, self.card.patch_size, overlap)
        return self.logits(self.sums(whole, grid, grid.starting_in(whole), cut)).mean(0)

    def resampled_logits(self, pixels: NDArray[np.uint8], resolution: Resolution | None, overlap: float) -> Tensor:
        """(outputs, height, width) for an image at `resolution`. Without one, it is taken for the model's."""
        height, width = pixels.shape[:2]
        wanted = self.card.resolution
        scales = (wanted.x / resolution.x, wanted.y / resolution.y) if wanted and resolution else (1, 1)
        if all(abs(scale - 1) <= LEVEL_TOLERANCE for scale in scales):
            return self.image_logits(pixels, overlap)
        frame = Frame.over(Box(0, 0, width, height), *scales)
        resampled = Image.fromarray(pixels).resize((frame.width, frame.height), Image.Resampling.BILINEAR)
        logits = self.image_logits(np.asarray(resampled), overlap)
        return functional.interpolate(logits[None].cpu(), (height, width), mode="bilinear", antialias=True)[0]


def probabilities_of(logits: Tensor, card: ModelCard) -> Tensor:
    """A plane for each of `card.class_outputs`. A class's probability includes its border's."""
    if card.region_labels:
        return logits.sigmoid()
    probabilities, classes = logits.softmax(0), len(card.classes)
    if card.has_borders:
        probabilities[1:classes] += probabilities[classes:]
    return probabilities[:classes]


def labels_of(logits: Tensor, card: ModelCard, cleanup: Cleanup | None = None) -> tuple[Tensor, Tensor]:
    """The label of each pixel under the thresholds of `cleanup`, and the plane of probabilities that decided it."""
    if cleanup and (offsets := cleanup.offsets(card.output_labels)).any():
        logits = logits - torch.from_numpy(offsets).to(logits.device)
    if card.region_labels is None:
        labels = logits.max(0).indices
        outputs = without_borders(labels, len(card.class_names)) if card.has_borders else labels
        return labels.to(torch.uint8), outputs
    labels = torch.zeros(logits.shape[1:], dtype=torch.uint8, device=logits.device)
    outputs = torch.zeros_like(labels, dtype=torch.long)
    for output, label in enumerate(card.region_labels):
        labels[logits[output] > 0], outputs[logits[output] > 0] = label, output
    return labels, outputs
