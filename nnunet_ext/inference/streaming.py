"""Predicts a slide block by block, in bounded memory, so that a killed run can go on where it was.

A block runs the windows that start in it. What they predict beyond its right and lower edge waits on disk for
the neighbouring blocks, so no window runs twice and the result does not depend on the size of the blocks.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from threading import Event

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.inference.disagreement import class_of, marked_and_dissenting, sample_of
from nnunet_ext.inference.normalizing import WholeImage, network_input
from nnunet_ext.inference.windows import Blender, Canvas, Cut, WindowGrid, labels_of, mean_of_folds, probabilities_of
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.workers import in_order
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.regions import Regions
from nnunet_ext.slides.tile_store import LOG_ODDS_STEP, TILE, TileStore
from nnunet_ext.slides.tissue import Tissue
from nnunet_ext.storage.files import read_json, write_json

PROGRESS_FILE = "progress.json"
_LARGEST_WHOLE_IMAGE = 2**26
_MAX_WRITERS = 4


@dataclass
class Progress:
    """How far a slide has been predicted, and the figures so far."""

    blocks: int = 0
    windows: int = 0
    seconds: float = 0.0
    peak_probability: float = 0.0
    marked: float = 0.0
    dissenting: float = 0.0

    def add(self, other: "Progress") -> None:
        """Adds one block's figures."""
        self.windows += other.windows
        self.marked += other.marked
        self.dissenting += other.dissenting
        self.peak_probability = max(self.peak_probability, other.peak_probability)


@dataclass(frozen=True)
class Planes:
    """What is kept of a prediction. `labels` are not cleaned up yet. `probabilities` has a store a class, or none."""

    labels: TileStore
    confidence: TileStore
    probabilities: list[TileStore]
    disagreement: TileStore | None

    @classmethod
    def inside(cls, folder: Path, box: Box, probabilities: int, disagreement: bool) -> "Planes":
        """New planes in `folder`."""
        return cls(
            TileStore(folder / "labels", box),
            TileStore(folder / "confidence", box),
            [TileStore(folder / f"probability{output}", box) for output in range(probabilities)],
            TileStore(folder / "disagreement", box) if disagreement else None,
        )


@dataclass
class _Predicted:
    """A block on its way to the disk. `earlier` tell when the blocks before it have saved their overhangs."""

    block: Box
    canvas: Box
    windows: list[Box]
    earlier: list[Event]
    sums: Tensor | None = None
    samples: list[Tensor] = field(default_factory=list)
    overhang_saved: Event = field(default_factory=Event)

    def watch(self, logits: Tensor) -> None:
        self.samples.append(sample_of(logits))


class SlideStream:
    """Runs a model over one slide, and writes what it predicts into `planes`."""

    def __init__(
        self,
        slide: Slide,
        frame: Frame,
        tissue: Tissue,
        blender: Blender,
        planes: Planes,
        work: Path,
        overlap: float,
        block_size: int,
        as_nnunet: bool = False,
        cleanup: Cleanup | None = None,
        regions: Regions | None = None,
    ) -> None:
        """`as_nnunet` leaves a plain image's glass to the model, as nnU-Net's own predictor does.

        Of `cleanup`, which is as `ModelCard.cleanup_in_pixels` gives it, only the thresholds are applied. All outside
        `regions` is background.
        """
        self.slide, self.frame, self.tissue, self.regions = slide, frame, tissue, regions
        self.blender, self.planes, self.work, self.cleanup = blender, planes, work, cleanup
        card = blender.card
        # A block must be whole tiles, and so large that its windows reach only its direct neighbours.
        self.side = math.ceil(max(block_size, *card.patch_size) / TILE) * TILE
        is_whole = slide.is_plain_image and frame.width * frame.height <= _LARGEST_WHOLE_IMAGE
        self.image = WholeImage(slide.read(frame, frame.box), card) if is_whole else None
        self.keeps_glass = as_nnunet and is_whole
        self.grid = WindowGrid.over(self.image.region if self.image else frame.box, card.patch_size, overlap)

    def run(self, show_progress: bool, rows_done: Callable[[int], None] | None = None) -> Progress:
        """Predicts the blocks that are left. Threads read ahead, this one runs the network, and others write.

        `rows_done` is told each time how many rows of the planes are final.
        """
        record = self.work / PROGRESS_FILE
        progress = Progress(**read_json(record)) if record.exists() else Progress()
        is_all_glass = not (self.tissue.mask.any() or self.tissue.is_crop)
        blocks = [] if is_all_glass else list(self.frame.box.tiles(self.side))[progress.blocks :]
        started = time.perf_counter() - progress.seconds
        # Closing waits for the reads that are under way, which must end before the slide is closed.
        with (
            closing(in_order(self._prepare, blocks)) as prepared,
            closing(in_order(self._finish, self._predicted(prepared), _MAX_WRITERS)) as finished,
        ):
            for block, gained in track(finished, self.slide.path.name, len(blocks)) if show_progress else finished:
                progress.blocks += 1
                if gained:
                    progress.add(gained)
                    progress.seconds = time.perf_counter() - started
                    write_json(record, asdict(progress))
                    # This block was the last to need it.
                    self._overhangs_into(block)[0].unlink(missing_ok=True)
                if rows_done and block.right == self.frame.width:
                    rows_done(block.bottom)
        return progress

    def _prepare(self, block: Box) -> tuple[Box, list[Box], Cut]:
        windows = self.grid.starting_in(block)
        if self.regions:
            windows = [window for window in windows if self.regions.meeting(self.frame, window)]
        if self.image:
            return block, windows, self.image.cut
        if not self.tissue.is_crop:
            windows = [window for window in windows if self.tissue.share_of(self.frame.extent(window)) > 0]
        area = Box.around(windows).overlap(self.frame.box) if windows else Box(0, 0, 0, 0)
        pixels = self.slide.read(self.frame, area)
        return block, windows, lambda box: network_input(pixels[box.within(area)], self.blender.card)

    def _overhang_file(self, left: int, top: int) -> Path:
        return self.work / f"overhang_{left}_{top}.npz"

    def _overhangs_into(self, block: Box) -> list[Path]:
        return [
            self._overhang_file(block.left - x * self.side, block.top - y * self.side)
            for x, y in ((1, 1), (0, 1), (1, 0))
        ]

    def _predicted(self, prepared: Iterable[tuple[Box, list[Box], Cut]]) -> Iterator[_Predicted]:
        # At most this many blocks wait for a writer thread.
        recent: deque[Event] = deque(maxlen=_MAX_WRITERS + 1)
        has_folds = len(self.blender.card.folds) > 1
        for block, windows, cut in prepared:
            predicted = _Predicted(block, Box.around([block, *windows]).overlap(self.frame.box), windows, list(recent))
            if windows:
                canvas = Canvas(predicted.canvas, self.grid, windows, cut)
                (predicted.sums,) = self.blender.sums([canvas], predicted.watch if has_folds else None)
            recent.append(predicted.overhang_saved)
            yield predicted

    @torch.inference_mode()
    def _finish(self, predicted: _Predicted) -> tuple[Box, Progress | None]:
        """The block and, if any window reached it, what it adds."""
        block, canvas, sums = predicted.block, predicted.canvas, predicted.sums
        try:
            if sums is not None and canvas != block:
                self._save_overhang(block, canvas, sums)
        finally:
            predicted.overhang_saved.set()
        for earlier in predicted.earlier:
            earlier.wait()
        arriving = list(filter(Path.exists, self._overhangs_into(block)))
        if sums is None and not arriving:
            return block, None
        if sums is None:
            sums = torch.zeros((self.blender.planes + 1, block.height, block.width), device=self.blender.backend.device)
        gained = Progress(windows=len(predicted.windows))
        if predicted.samples:
            gained.marked, gained.dissenting = marked_and_dissenting(predicted.samples, self.blender.card, self.cleanup)
        for file in arriving:
            _add_overhang(file, block, canvas, sums)
        # A CPU is fastest on arrays that fit its cache, and a GPU with few trips.
        parts = block.tiles(TILE) if sums.is_cpu else [block]
        gained.peak_probability = max(self._keep(part, sums[:, *part.within(canvas)]) for part in parts)
        return block, gained

    def _save_overhang(self, block: Box, canvas: Box, sums: Tensor) -> None:
        beside = Box(block.right, canvas.top, canvas.right - block.right, canvas.height)
        below = Box(block.left, block.bottom, block.width, canvas.bottom - block.bottom)
        strips = [sums[:, *strip.within(canvas)].contiguous().cpu().numpy() for strip in (beside, below)]
        np.savez(self._overhang_file(block.left, block.top), *strips, boxes=[astuple(beside), astuple(below)])

    def _keep(self, part: Box, sums: Tensor) -> float:
        """Returns the highest probability of any class."""
        card, planes = self.blender.card, self.planes
        # Glass becomes as if no window had reached it, which is background.
        masks = [] if self.keeps_glass else [~self.tissue.glass(self.frame, part)]
        masks += [self.regions.within(self.frame, part)] if self.regions else []
        for mask in (mask for mask in masks if not mask.all()):
            sums[-1] *= torch.from_numpy(mask).to(sums.device)
        by_fold = self.blender.logits(sums)
        logits = mean_of_folds(by_fold)
        probabilities, (labels, outputs) = probabilities_of(logits, card), labels_of(logits, card, self.cleanup)
        foreground = [output for output, label in enumerate(card.class_outputs) if label]
        own = probabilities[foreground[0]] if len(foreground) == 1 else probabilities.gather(0, outputs[None].long())[0]
        log_odds = own.logit(eps=1e-7)
        confidence = _in_bytes(log_odds.div_(LOG_ODDS_STEP).add_(128))
        # Background has no confidence, which keeps its tiles empty.
        confidence.mul_(labels.clamp_max(1))
        kept = [(planes.labels, labels), (planes.confidence, confidence)]
        kept += [(store, _in_bytes(255 * probabilities[output])) for output, store in enumerate(planes.probabilities)]
        if planes.disagreement:
            agreed = class_of(logits, card, self.cleanup)
            dissent = torch.stack([class_of(fold, card, self.cleanup) != agreed for fold in by_fold])
            kept.append((planes.disagreement, _in_bytes(255 * dissent.float().mean(0))))
        for store, values in kept:
            store.write(part, values.cpu().numpy())
        return float(torch.stack([probabilities[output].max() for output in foreground]).max())


def _add_overhang(file: Path, block: Box, canvas: Box, sums: Tensor) -> None:
    with np.load(file) as overhang:
        for number, strip in enumerate(Box(*box) for box in overhang["boxes"].tolist()):
            if not (shared := strip.overlap(block)).is_empty:
                arriving = overhang[f"arr_{number}"][:, *shared.within(strip)]
                sums[:, *shared.within(canvas)] += torch.from_numpy(arriving).to(sums.device)


def _in_bytes(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255).to(torch.uint8)
