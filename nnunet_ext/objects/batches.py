"""Gathers a mask that arrives strip by strip into batches of whole objects. This is the one place where strips join.

Every later step gives the same for a batch on its own as it would within the whole mask. So no step knows of blocks,
batches can be worked on side by side, and only the runs of unfinished objects stay in memory.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_ext.objects.runs import NO_RUNS, ROW, VAST, Flags, Runs, groups
from nnunet_ext.slides.geometry import Box
from nnunet_ext.slides.tile_store import TILE, TiledPlane

_MIN_RUNS = 2**16


class Strip(NamedTuple):
    """The runs in some whole rows of a mask, which end before the row `bottom`."""

    runs: Runs
    bottom: int


class Batch(NamedTuple):
    """Whole objects with all that touches them. No later batch has a run above the row `settled`."""

    runs: Runs
    settled: int


def strips_of(box: Box) -> list[Box]:
    """A mask's strips, which are its rows of tiles."""
    return [Box(0, top, box.width, min(TILE, box.height - top)) for top in range(0, box.height, TILE)]


def strips_under(runs: Runs, box: Box) -> Iterator[tuple[Box, slice]]:
    """Each strip of a mask that has any of these runs, and which those are."""
    for strip in strips_of(box):
        own = runs.in_rows(strip.top, strip.bottom)
        if own.start < own.stop:
            yield strip, own


def read_strip(plane: TiledPlane, strip: Box) -> Strip:
    """One strip of a stored mask."""
    box = plane.occupied(strip)
    return Strip(NO_RUNS if box.is_empty else Runs.of(plane.pixels(box), box.left, box.top), strip.bottom)


def in_batches(strips: Iterable[Strip], max_hole: float = 0) -> Iterator[Batch]:
    """The runs of `strips`, which come from the top down. The last batch settles every row, and may be empty.

    Whatever lies in a hole of up to `max_hole` pixels stays with the object around it.
    """
    unfinished, arrived, bottom = NO_RUNS, [], 0
    for runs, bottom in strips:
        arrived.append(runs)
        # Waiting for as many new runs as old ones keeps the work linear, however far an object reaches.
        if sum(part.size for part in arrived) < max(_MIN_RUNS, unfinished.size):
            continue
        runs, arrived = Runs.joined(unfinished, *arrived), []
        goes_on = _may_go_on(runs, bottom, max_hole)
        unfinished = runs.where(goes_on)
        if not goes_on.all():
            yield Batch(runs.where(~goes_on), int(unfinished.starts[0] // ROW) if unfinished.size else bottom)
    yield Batch(Runs.joined(unfinished, *arrived), bottom)


def _may_go_on(runs: Runs, bottom: int, max_hole: float) -> Flags:
    """Which runs are tied to the last row: by touching, even at a corner, or across background that may be a hole."""
    solid = runs.valued(1).merged()
    above, below = solid.overlaps(solid, ROW, reach=1)
    gaps = solid.gaps()
    # What lies below the last row is not known yet.
    gaps.ends[-1] = min(gaps.ends[-1], bottom * ROW)
    areas = gaps.objects()
    small = np.flatnonzero(gaps.areas(areas)[areas] <= min(max_hole, VAST)).astype(np.int32)
    clusters = groups(solid.size, np.concatenate([above, small - 1]), np.concatenate([below, small]))
    reaches_last_row = np.zeros(solid.size, bool)
    reaches_last_row[clusters[solid.in_rows(bottom - 1, bottom)]] = True
    return reaches_last_row[clusters][runs.overlaps(solid)[1]]


class StripSorter:
    """Puts the runs of finished batches back into strips. Until a strip is whole, its runs wait in `folder`."""

    def __init__(self, box: Box, folder: Path) -> None:
        self._box, self._folder = box, folder
        self._waiting = deque(strips_of(box))

    def add(self, batch: Batch) -> Iterator[tuple[Box, Runs]]:
        """Yields the strips that are whole with this batch."""
        own = dict(strips_under(batch.runs, self._box))
        while self._waiting and self._waiting[0].bottom <= batch.settled:
            strip = self._waiting.popleft()
            file = self._folder / f"{strip.top}.runs"
            parts = [batch.runs.where(own.pop(strip, slice(0)))]
            if file.exists():
                starts, ends, values = np.fromfile(file, np.int64).reshape(-1, 3).T
                parts.append(Runs(starts, ends, values.astype(np.int32)))
                file.unlink()
            runs = Runs.joined(*parts)
            yield strip, runs.where(np.argsort(runs.starts, kind="stable"))
        for strip, chosen in own.items():
            with (self._folder / f"{strip.top}.runs").open("ab") as waiting:
                np.column_stack(batch.runs.where(chosen)).tofile(waiting)
