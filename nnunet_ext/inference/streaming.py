"""Predicts a slide block by block, in bounded memory, so that a killed run can go on where it was.

A block runs the windows that start in it. What they predict beyond its right and lower edge waits on disk for
the neighbouring blocks, so no window runs twice and the result does not depend on the size of the blocks.
"""

import math
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.inference.doubts import class_of, doubts_of, save_doubts
from nnunet_ext.inference.normalizing import WholeImage, network_input
from nnunet_ext.inference.tile_store import LOG_ODDS_STEP, TILE, TileStore
from nnunet_ext.inference.windows import Blender, Cut, WindowGrid, labels_of, probabilities_of
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.runtime.progress import track
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.regions import Regions
from nnunet_ext.slides.tissue import Tissue
from nnunet_ext.storage.files import read_json, write_json

BLOCK_SIZE = 2048
PROGRESS_FILE = "progress.json"
_LARGEST_WHOLE_IMAGE = 2**26


@dataclass
class Progress:
    blocks: int = 0
    windows: int = 0
    seconds: float = 0.0
    peak_probability: float = 0.0


@dataclass(frozen=True)
class Planes:
    """What is kept of a prediction. `labels` are not cleaned up yet. `probabilities` has a store a class, or none."""

    labels: TileStore
    confidence: TileStore
    probabilities: list[TileStore]
    disagreement: TileStore | None

    @classmethod
    def inside(cls, folder: Path, box: Box, probabilities: int, disagreement: bool) -> "Planes":
        return cls(
            TileStore(folder / "labels", box),
            TileStore(folder / "confidence", box),
            [TileStore(folder / f"probability{output}", box) for output in range(probabilities)],
            TileStore(folder / "disagreement", box) if disagreement else None,
        )


class SlideStream:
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

    def run(self, show_progress: bool) -> Progress:
        record = self.work / PROGRESS_FILE
        progress = Progress(**read_json(record)) if record.exists() else Progress()
        blocks = list(self.frame.box.tiles(self.side))[progress.blocks :] if self.tissue.mask.any() else []
        started = time.perf_counter() - progress.seconds
        # Closing waits for the read that is under way, which must end before the slide is closed.
        with closing(self._reading_ahead(blocks)) as prepared:
            for block, windows, cut in (
                track(prepared, self.slide.path.name, len(blocks)) if show_progress else prepared
            ):
                progress.blocks += 1
                if windows or any(file.exists() for file in self._overhangs_into(block)):
                    self._keep(block, self._sums(block, windows, cut), progress)
                    progress.windows += len(windows)
                    progress.seconds = time.perf_counter() - started
                    write_json(record, asdict(progress))
                    # This block was the last to need it.
                    self._overhangs_into(block)[0].unlink(missing_ok=True)
        return progress

    def _reading_ahead(self, blocks: list[Box]) -> Generator[tuple[Box, list[Box], Cut], None, None]:
        with ThreadPoolExecutor(1) as reader:
            previous = None
            for block in blocks:
                upcoming = reader.submit(self._prepare, block)
                if previous:
                    yield previous.result()
                previous = upcoming
            if previous:
                yield previous.result()

    def _prepare(self, block: Box) -> tuple[Box, list[Box], Cut]:
        windows = self.grid.starting_in(block)
        if self.regions:
            windows = [window for window in windows if self.regions.meeting(self.frame, window)]
        if self.image:
            return block, windows, self.image.cut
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

    @torch.inference_mode()
    def _sums(self, block: Box, windows: list[Box], cut: Cut) -> Tensor:
        canvas = Box.around([block, *windows]).overlap(self.frame.box)
        card = self.blender.card
        doubts: list[Tensor] = []
        sums = self.blender.sums(
            canvas, self.grid, windows, cut, lambda logits: doubts.append(doubts_of(logits, card, self.cleanup))
        )
        if windows:
            save_doubts(self.work, block, [window.overlap(self.grid.region) for window in windows], doubts)
        if canvas != block:
            beside = Box(block.right, canvas.top, canvas.right - block.right, canvas.height)
            below = Box(block.left, block.bottom, block.width, canvas.bottom - block.bottom)
            strips = [sums[:, *strip.within(canvas)].cpu().numpy() for strip in (beside, below)]
            np.savez(self._overhang_file(block.left, block.top), *strips, boxes=[astuple(beside), astuple(below)])
        for file in filter(Path.exists, self._overhangs_into(block)):
            with np.load(file) as overhang:
                for number, strip in enumerate(Box(*box) for box in overhang["boxes"].tolist()):
                    if not (shared := strip.overlap(block)).is_empty:
                        arriving = overhang[f"arr_{number}"][:, *shared.within(strip)]
                        sums[:, *shared.within(canvas)] += torch.from_numpy(arriving).to(sums.device)
        return sums[:, *block.within(canvas)]

    @torch.inference_mode()
    def _keep(self, block: Box, sums: Tensor, progress: Progress) -> None:
        card, planes = self.blender.card, self.planes
        foreground = [output for output, label in enumerate(card.class_outputs) if label]
        # Tile by tile, which keeps the many temporary arrays small.
        for tile in block.tiles(TILE):
            tile_sums = sums[:, *tile.within(block)]
            if not self.keeps_glass:
                # Glass becomes as if no window had reached it, which is background.
                near_tissue = self.tissue.within(self.frame, tile, with_margin=True)
                tile_sums[-1] *= torch.from_numpy(near_tissue).to(sums.device)
            if self.regions:
                tile_sums[-1] *= torch.from_numpy(self.regions.within(self.frame, tile)).to(sums.device)
            by_fold = self.blender.logits(tile_sums)
            logits = by_fold.mean(0)
            probabilities, (labels, outputs) = probabilities_of(logits, card), labels_of(logits, card, self.cleanup)
            log_odds = probabilities.gather(0, outputs[None])[0].logit(eps=1e-7)
            kept = [(planes.labels, labels), (planes.confidence, (log_odds / LOG_ODDS_STEP + 128) * (labels > 0))]
            kept += [(store, 255 * probabilities[output]) for output, store in enumerate(planes.probabilities)]
            if planes.disagreement:
                agreed = class_of(logits, card, self.cleanup)
                dissent = torch.stack([class_of(fold, card, self.cleanup) != agreed for fold in by_fold])
                kept.append((planes.disagreement, 255 * dissent.float().mean(0)))
            for store, values in kept:
                store.write(tile, values.float().round().clamp(0, 255).to(torch.uint8).cpu().numpy())
            progress.peak_probability = max(progress.peak_probability, probabilities[foreground].max().item())
