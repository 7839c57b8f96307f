"""One grid of windows over a whole image, blended with Gaussian weights."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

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
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.recipes.schema import PredictionSettings
from nnunet_ext.slides.geometry import LEVEL_TOLERANCE, Box, Frame, Resolution

NNUNET_OVERLAP = 0.5
DEFAULT_OVERLAP = PredictionSettings().overlap
Cut = Callable[[Box], Channels]
Key = TypeVar("Key")
# Is shown each window's logits, as (folds, outputs, height, width) without any padding.
Watch = Callable[[Tensor], None]


@dataclass(frozen=True)
class WindowGrid:
    """The windows over a region, spaced evenly as nnU-Net spaces them. A smaller region lies in the middle of one."""

    region: Box
    tops: list[int]
    lefts: list[int]
    height: int
    width: int
    overlap: float

    @classmethod
    def over(cls, region: Box, patch_size: tuple[int, int], overlap: float) -> "WindowGrid":
        """The grid for windows of `patch_size`."""

        def starts(origin: int, length: int, side: int) -> list[int]:
            if length < side:
                return [origin - (side - length) // 2]
            return [origin + step for step in compute_steps_for_sliding_window([length], [side], 1 - overlap)[0]]

        height, width = patch_size
        tops, lefts = starts(region.top, region.height, height), starts(region.left, region.width, width)
        return cls(region, tops, lefts, height, width, overlap)

    def starting_in(self, block: Box) -> list[Box]:
        """The windows that start in `block`, or in padding before it. In a tiling from (0, 0), each has one block."""

        def between(starts: list[int], low: int, high: int) -> list[int]:
            first = bisect.bisect_left(starts, low) if low else 0
            return starts[first : bisect.bisect_left(starts, high)]

        lefts = between(self.lefts, block.left, block.right)
        return [
            Box(left, top, self.width, self.height)
            for top in between(self.tops, block.top, block.bottom)
            for left in lefts
        ]


@lru_cache(maxsize=8)
def window_weights(height: int, width: int, overlap: float, device: torch.device) -> Tensor:
    """The weight of each pixel of a window in the blend.

    From nnU-Net's own overlap upwards it is nnU-Net's Gaussian. With less overlap that one hands over to the next
    window within a few pixels, which shows as a seam where they disagree. One of twice the width, lowered to reach zero
    at the rim, fades over the whole overlap.
    """
    if overlap >= NNUNET_OVERLAP:
        return compute_gaussian((height, width), 1 / 8, dtype=torch.float32, device=torch.device("cpu")).to(device)
    offsets = ((torch.arange(side) + 0.5) / side - 0.5 for side in (height, width))
    return torch.outer(*((-8 * each**2).exp() - math.exp(-2) for each in offsets)).to(device)


@dataclass(frozen=True)
class Canvas:
    """Some `windows` of a grid, to be blended over `box`. `cut` gives the normalised pixels of a box in the grid."""

    box: Box
    grid: WindowGrid
    windows: Sequence[Box]
    cut: Cut


@dataclass(frozen=True)
class Blender:
    """Runs windows through a model and blends their logits.

    Sums of weighted logits are (planes + 1, height, width), with the sum of the weights last. The planes are the
    outputs of each fold if `keeps_folds`, and else of the folds' mean.
    """

    card: ModelCard
    backend: Backend
    mirror: bool
    keeps_folds: bool = False

    @property
    def planes(self) -> int:
        return len(self.card.output_labels) * (len(self.card.folds) if self.keeps_folds else 1)

    @torch.inference_mode()
    def sums(self, canvases: Sequence[Canvas], watch: Watch | None = None) -> list[Tensor]:
        """The weighted sums of each canvas. Canvases share batches, and nothing here waits for a GPU."""
        device = self.backend.device
        sums = [torch.zeros((self.planes + 1, each.box.height, each.box.width), device=device) for each in canvases]
        waiting = [(each, own, window) for each, own in zip(canvases, sums, strict=True) for window in each.windows]
        done = 0
        while done < len(waiting):
            batch = waiting[done : done + self.backend.batch_size]
            done += len(batch)
            inputs = self._padded([(canvas, window) for canvas, _, window in batch])
            logits = self.backend.logits(inputs, self.card.mirror_axes if self.mirror else ())
            planes = logits.flatten(1, 2) if self.keeps_folds or logits.shape[1] == 1 else logits.mean(1)
            for number, (canvas, own, window) in enumerate(batch):
                part = window.overlap(canvas.grid.region)
                target, source = own[:, *part.within(canvas.box)], part.within(window)
                weights = window_weights(window.height, window.width, canvas.grid.overlap, device)[source]
                target[:-1].addcmul_(planes[number, :, *source], weights)
                target[-1].add_(weights)
                if watch:
                    watch(logits[number, ..., *source])
        return sums

    def _padded(self, windows: Sequence[tuple[Canvas, Box]]) -> Tensor:
        """Channels-last and, for a GPU, pinned, so that it travels while the previous batch is computed."""
        boxes = [window.overlap(canvas.grid.region) for canvas, window in windows]
        parts = [canvas.cut(box) for (canvas, _), box in zip(windows, boxes, strict=True)]
        inputs = torch.zeros(
            (len(parts), windows[0][1].height, windows[0][1].width, 3),
            dtype=torch.uint8 if parts[0].dtype == np.uint8 else torch.float32,
            pin_memory=self.backend.device.type == "cuda",
        )
        for pixels, part, box, (_, window) in zip(inputs.numpy(), parts, boxes, windows, strict=True):
            pixels[box.within(window)] = part.transpose(1, 2, 0)
        return inputs.permute(0, 3, 1, 2)

    def logits(self, sums: Tensor) -> Tensor:
        """Blended logits, as (folds or 1, outputs, height, width). Pixels that no window reached are background."""
        logits = (sums[:-1] / sums[-1]).unflatten(0, (-1, len(self.card.output_labels)))
        total, least_weight = torch.stack([sums.sum(), sums[-1].min()]).tolist()
        if not math.isfinite(total):
            raise UserError(
                f"The model {self.card.name} gave numbers that are not finite. Try `segment --exact`, or --device cpu."
            )
        if least_weight > 0:
            return logits
        background = torch.tensor([-30.0 if label else 30.0 for label in self.card.output_labels], device=sums.device)
        return torch.where(sums[-1] > 0, logits, background[:, None, None])

    def canvas(self, whole: Box, region: Box, cut: Cut, overlap: float) -> Canvas:
        """A canvas for all of `whole`, which is background outside `region`."""
        grid = WindowGrid.over(region, self.card.patch_size, overlap)
        return Canvas(whole, grid, grid.starting_in(whole), cut)

    def image_canvas(self, pixels: NDArray[np.uint8], resolution: Resolution | None, overlap: float) -> Canvas:
        """A canvas at the model's resolution, for an image at `resolution`. Without one, it has the model's."""
        whole, wanted = Box(0, 0, pixels.shape[1], pixels.shape[0]), self.card.resolution
        scales = (wanted.x / resolution.x, wanted.y / resolution.y) if wanted and resolution else (1, 1)
        if any(abs(scale - 1) > LEVEL_TOLERANCE for scale in scales):
            whole = Frame.over(whole, *scales).box
            pixels = np.asarray(Image.fromarray(pixels).resize((whole.width, whole.height), Image.Resampling.BILINEAR))
        image = WholeImage(pixels, self.card)
        return self.canvas(whole, image.region, image.cut, overlap)

    def each_logits(self, canvases: Iterable[tuple[Key, Canvas]]) -> Iterator[tuple[Key, Tensor]]:
        """The logits of each canvas in turn, as (outputs, height, width). Small ones fill a batch together."""
        group: list[tuple[Key, Canvas]] = []
        for key, canvas in canvases:
            if sum(len(each.windows) for _, each in group) + len(canvas.windows) > self.backend.batch_size:
                yield from self._group_logits(group)
                group = []
            group.append((key, canvas))
        yield from self._group_logits(group)

    def _group_logits(self, group: Sequence[tuple[Key, Canvas]]) -> Iterator[tuple[Key, Tensor]]:
        for (key, _), sums in zip(group, self.sums([canvas for _, canvas in group]), strict=True):
            yield key, mean_of_folds(self.logits(sums))

    def image_logits(self, pixels: NDArray[np.uint8], overlap: float, resolution: Resolution | None = None) -> Tensor:
        """An image's logits as (outputs, height, width), at its own size."""
        ((_, logits),) = self.each_logits([(None, self.image_canvas(pixels, resolution, overlap))])
        return resized(logits, pixels.shape[:2])


def mean_of_folds(logits: Tensor) -> Tensor:
    """The ensemble's logits, from (folds, outputs, height, width)."""
    return logits.mean(0) if len(logits) > 1 else logits[0]


def resized(logits: Tensor, shape: Sequence[int]) -> Tensor:
    """Logits at another (height, width)."""
    if tuple(logits.shape[1:]) == tuple(shape):
        return logits
    return functional.interpolate(logits[None].cpu(), tuple(shape), mode="bilinear", antialias=True)[0]


def probabilities_of(logits: Tensor, card: ModelCard) -> Tensor:
    """The probability of each of `card.class_outputs`. A class's includes its border's."""
    if card.region_labels:
        return logits.sigmoid()
    probabilities, classes = logits.softmax(0), len(card.classes)
    if card.has_borders:
        probabilities[1:classes] += probabilities[classes:]
    return probabilities[:classes]


def labels_of(logits: Tensor, card: ModelCard, cleanup: Cleanup | None = None) -> tuple[Tensor, Tensor]:
    """`Segmenter.labels` for tensors, on the device where they lie."""
    segmenter = card.segmenter(cleanup)
    if not logits.is_cpu:
        return segmenter.labels(logits, torch)
    # numpy's comparisons are vectorised, which torch's are not.
    labels, outputs = segmenter.labels(logits.numpy())
    return torch.from_numpy(labels), torch.from_numpy(outputs)
