"""Traces a stored mask into polygons, holding in memory only those that are not yet complete."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ext.inference.streaming import LOG_ODDS_STEP, Planes
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.raster import trace

_BLOCK = 1024


Ring = NDArray[np.float64]


@dataclass(frozen=True)
class Lesion:
    """A 4-connected part of one label, along pixel edges, in the mask's pixels. `peak` is its surest point.

    The holes are kept apart from the `filled` outline, so that joining pieces need not go over them again.
    """

    label: int
    filled: shapely.Polygon
    holes: list[Ring]
    area: float
    probability: float
    peak: tuple[float, float]

    @property
    def rings(self) -> list[Ring]:
        return [shapely.get_coordinates(self.filled), *self.holes]

    def long_axis(self, resolution: Resolution) -> float:
        """The greatest distance between two of its points, in micrometres."""
        corners = shapely.get_coordinates(self.filled.convex_hull) * resolution
        return max(float(np.hypot(*(corners - corner).T).max()) for corner in corners)


def _outline_and_holes(polygon: shapely.Polygon) -> tuple[shapely.Polygon, list[Ring]]:
    outer, *holes = shapely.get_rings(polygon)
    return shapely.polygons(outer) if holes else polygon, [shapely.get_coordinates(hole) for hole in holes]


def find_lesions(planes: Planes, labels: Sequence[int]) -> Iterator[Lesion]:
    whole = planes.labels.box
    unfinished: list[Lesion] = []
    for _, row in itertools.groupby(whole.tiles(_BLOCK), key=lambda block: block.top):
        for block in row:
            for piece in _pieces(planes, block, labels):
                left, top, right, bottom = piece.filled.bounds
                if left > block.left and top > block.top and right < block.right and bottom < block.bottom:
                    yield piece
                else:
                    unfinished.append(piece)
        joined = [
            lesion for label in labels for lesion in _joined([each for each in unfinished if each.label == label])
        ]
        unfinished = []
        for lesion in joined:
            reaches_next_row = block.bottom < whole.bottom and lesion.filled.bounds[3] == block.bottom
            if reaches_next_row:
                unfinished.append(lesion)
            else:
                yield lesion


def _pieces(planes: Planes, block: Box, labels: Sequence[int]) -> Iterator[Lesion]:
    if (mask := planes.labels.read(block)) is None:
        return
    confidence = planes.confidence.pixels(block)
    for label in labels:
        parts, count = ndimage.label(mask == label)
        if count:
            levels, positions = _peaks(parts, count, confidence)
            for polygon, part in trace(parts, Frame(block.right, block.bottom, 1, 1), block):
                row, column = divmod(int(positions[part]), block.width)
                probability = 1 / (1 + math.exp((128 - int(levels[part])) * LOG_ODDS_STEP))
                yield Lesion(
                    label,
                    *_outline_and_holes(polygon),
                    polygon.area,
                    probability,
                    (block.left + column + 0.5, block.top + row + 0.5),
                )


def _peaks(
    parts: NDArray[np.int32], count: int, confidence: NDArray[np.uint8]
) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Each part's highest confidence, and the flat position of a pixel that has it."""
    inside = np.flatnonzero(parts)
    owners, values = parts.ravel()[inside], confidence.ravel()[inside]
    levels, positions = np.zeros(count + 1, np.uint8), np.zeros(count + 1, np.intp)
    np.maximum.at(levels, owners, values)
    is_peak = values == levels[owners]
    positions[owners[is_peak]] = inside[is_peak]
    return levels, positions


def _joined(pieces: Sequence[Lesion]) -> Iterator[Lesion]:
    if not pieces:
        return
    peaks = shapely.STRtree(shapely.points([piece.peak for piece in pieces]))
    for polygon in shapely.get_parts(shapely.union_all([piece.filled for piece in pieces])):
        members = [pieces[index] for index in sorted(peaks.query(polygon, predicate="contains"))]
        # Simplifying by nothing drops the corners that the blocks' edges left in straight lines.
        filled, holes = _outline_and_holes(polygon.simplify(0, preserve_topology=False))
        holes += itertools.chain.from_iterable(piece.holes for piece in members)
        surest = max(members, key=lambda piece: piece.probability)
        yield replace(surest, filled=filled, holes=holes, area=sum(piece.area for piece in members))
