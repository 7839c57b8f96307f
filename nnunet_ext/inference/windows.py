"""One grid of windows over a whole image, blended with Gaussian weights."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
from nnunet_ext.inference.arrays import Array, array_of, beside, library_of, sent, staged
from nnunet_ext.inference.backend import Backend, Outputs
from nnunet_ext.inference.normalizing import Channels, WholeImage, normalized_windows
from nnunet_ext.inference.window_batches import add_windows, cut_windows
from nnunet_ext.inference.working_scale import enlarged, enlarged_box, shrunk, shrunk_box
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.recipes.schema import PredictionSettings
from nnunet_ext.slides.geometry import LEVEL_TOLERANCE, Box, Frame, Resolution

NNUNET_OVERLAP = 0.5
DEFAULT_OVERLAP = PredictionSettings().overlap
Cut = Callable[[Box], Channels]
Key = TypeVar("Key")
# Is shown the outputs of each batch, whose logits are without any padding.
Watch = Callable[[Outputs], None]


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
    """Some `windows` of a grid, to be blended over `box`. The grid and the boxes are in working pixels.

    `part` is what the canvas is for, in the model's pixels. `pixels` are those of `area`, as (height, width, 3) and
    `staged`. If they are `raw`, each window is normalised on its own.
    """

    part: Box
    box: Box
    grid: WindowGrid
    windows: Sequence[Box]
    area: Box
    pixels: Tensor
    raw: bool = False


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

    def grid(self, region: Box, overlap: float) -> WindowGrid:
        """The windows over a region of the model's pixels, in working pixels."""
        scale, (height, width) = self.backend.scale, self.card.patch_size
        return WindowGrid.over(shrunk_box(region, scale), (height // scale, width // scale), overlap)

    @torch.inference_mode()
    def sums(self, canvases: Sequence[Canvas], watch: Watch | None = None) -> list[Tensor]:
        """The weighted sums of each canvas. Canvases share batches, and nothing here waits for a GPU."""
        device = self.backend.device
        sums = [_zeros((self.planes + 1, canvas.box.height, canvas.box.width), device) for canvas in canvases]
        canvases = [replace(canvas, pixels=sent(canvas.pixels, device)) for canvas in canvases]
        waiting = ((number, window) for number, canvas in enumerate(canvases) for window in canvas.windows)
        while batch := list(itertools.islice(waiting, self.backend.batch_size)):
            shares: dict[int, list[Box]] = {}
            for number, window in batch:
                shares.setdefault(number, []).append(window)
            inputs = [self._inputs(canvases[number], windows) for number, windows in shares.items()]
            joined = torch.cat(inputs) if len(inputs) > 1 else inputs[0]
            mirror_axes = self.card.mirror_axes if self.mirror else ()
            outputs = self.backend.run(joined.permute(0, 3, 1, 2), mirror_axes, self.card.typed_cores)
            logits, figures = (tensor.split(list(map(len, inputs))) for tensor in outputs)
            for (number, windows), *own in zip(shares.items(), logits, figures, strict=True):
                self._add(sums[number], canvases[number], windows, Outputs(*own), watch)
        return sums

    def _inputs(self, canvas: Canvas, windows: Sequence[Box]) -> Tensor:
        """Normalised and padded, as (windows, height, width, 3). All windows of a grid have the same padding."""
        parts = [window.overlap(canvas.grid.region) for window in windows]
        inputs = cut_windows(canvas.pixels, canvas.area, parts)
        inputs = normalized_windows(inputs, self.card) if canvas.raw else inputs
        window, part = windows[0], parts[0]
        if part == window:
            return inputs
        margins = (
            part.left - window.left,
            window.right - part.right,
            part.top - window.top,
            window.bottom - part.bottom,
        )
        return functional.pad(inputs, (0, 0, *margins))

    def _add(self, sums: Tensor, canvas: Canvas, windows: Sequence[Box], own: Outputs, watch: Watch | None) -> None:
        grid = canvas.grid
        parts = [window.overlap(grid.region) for window in windows]
        unpadded = parts[0].within(windows[0])
        logits = own.logits[..., *unpadded]
        weights = window_weights(grid.height, grid.width, grid.overlap, self.backend.device)[unpadded]
        planes = logits.flatten(1, 2) if self.keeps_folds or logits.shape[1] == 1 else logits.mean(1)
        add_windows(sums, canvas.box, parts, planes, weights)
        if watch:
            watch(Outputs(logits, own.figures))

    def logits(self, sums: Tensor, box: Box, part: Box, allowed: NDArray[np.bool_] | None = None) -> Array:
        """The blended logits of `part`, as (folds or 1, outputs, height, width), from the `sums` of a canvas's `box`.

        Pixels that no window reached, or that are not `allowed`, are background.
        """
        scale = self.backend.scale
        # Enlarging looks one working pixel beyond the part.
        source = shrunk_box(part, scale).grown(int(scale > 1)).overlap(box)
        totals, inside = array_of(sums)[:, *source.within(box)], part.within(enlarged_box(source, scale))
        library, weights = library_of(totals), totals[-1:]
        reached = None if weights.min() > 0 else weights > 0
        logits = totals[:-1] / (weights if reached is None else library.where(reached, weights, 1))
        if not library.isfinite(logits).all():
            raise UserError(
                f"The model {self.card.name} gave numbers that are not finite. Try `segment --exact`, or --device cpu."
            )
        if scale > 1:
            logits = enlarged(logits, scale)[:, *inside]
            if reached is not None:
                # What was not reached must not leak into its neighbours.
                share = enlarged(reached * library.ones_like(weights), scale)[:, *inside]
                logits, reached = logits / share.clip(0.5, 1), share > 0.5
        logits = logits.reshape(-1, len(self.card.output_labels), part.height, part.width)
        if allowed is not None:
            reached = beside(allowed, logits) if reached is None else reached & beside(allowed, logits)
        if reached is None:
            return logits
        background = np.array([-30 if label else 30 for label in self.card.output_labels], np.float32)
        return library.where(reached, logits, beside(background[:, None, None], logits))

    def ensemble(self, by_fold: Array, as_nnunet: bool = False) -> Array:
        """The model's logits, from what `logits` gives.

        Folds, windows or flips that dispute an object's type lower every type's mean logit. Background is lowered by as
        much, which equals averaging the heads for shapes and types apart. nnU-Net does not do that.
        """
        logits = by_fold.mean(0) if len(by_fold) > 1 else by_fold[0]
        if as_nnunet or not (cores := self.card.typed_cores):
            return logits
        library = library_of(logits)
        return library.concatenate([logits[:1] + library.amax(logits[cores], 0), logits[1:]])

    def canvas(self, whole: Box, region: Box, cut: Cut, overlap: float) -> Canvas:
        """A canvas for all of `whole`, which is background outside `region`. `cut` gives a box's normalised pixels."""
        scale, grid = self.backend.scale, self.grid(region, overlap)
        pixels = staged(shrunk(np.moveaxis(cut(region), 0, 2), region, scale), self.backend.device)
        box = shrunk_box(whole, scale)
        return Canvas(whole, box, grid, grid.starting_in(box), grid.region, pixels)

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
        for (key, canvas), sums in zip(group, self.sums([canvas for _, canvas in group]), strict=True):
            yield key, torch.as_tensor(self.ensemble(self.logits(sums, canvas.box, canvas.part))).contiguous()

    def image_logits(self, pixels: NDArray[np.uint8], overlap: float, resolution: Resolution | None = None) -> Tensor:
        """An image's logits as (outputs, height, width), at its own size."""
        ((_, logits),) = self.each_logits([(None, self.image_canvas(pixels, resolution, overlap))])
        return resized(logits, pixels.shape[:2])


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    # numpy asks the system for large pages, which are zero already.
    return torch.from_numpy(np.zeros(shape, np.float32)) if device.type == "cpu" else torch.zeros(shape, device=device)


def resized(logits: Tensor, shape: Sequence[int]) -> Tensor:
    """Logits at another (height, width)."""
    if tuple(logits.shape[1:]) == tuple(shape):
        return logits
    return functional.interpolate(logits[None].cpu(), tuple(shape), mode="bilinear", antialias=True)[0]


def labels_of(logits: Tensor, card: ModelCard, cleanup: Cleanup | None = None) -> tuple[Tensor, Tensor]:
    """`Segmenter.labels` for tensors, on the device where they lie."""
    planes = array_of(logits)
    labels, outputs = card.segmenter(cleanup).labels(planes, library_of(planes))
    return torch.as_tensor(labels), torch.as_tensor(outputs)
