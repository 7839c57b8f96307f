"""Outlines along pixel edges as plain arrays, so that thousands of them are handled at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

Geometries = NDArray[np.object_]
Indices = NDArray[np.int64]
_STEPS_AT_A_TIME = 2**18


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """The ranges of these starts and lengths, one after the other."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


@dataclass(frozen=True)
class Walks:
    """The (x, y) of every pixel corner along some rings, ring after ring. `lengths` counts each ring's corners."""

    points: Indices
    lengths: Indices

    @classmethod
    def along(cls, rings: Geometries) -> "Walks":
        """The walks along shapely rings that follow pixel edges."""
        vertices, ring_of = shapely.get_coordinates(rings, return_index=True)
        vertices = vertices.astype(np.int64)
        sides = np.diff(vertices, axis=0)
        steps = np.abs(sides).sum(axis=1) * (np.diff(ring_of) == 0)
        gone = ranges(np.zeros_like(steps), steps)[:, None]
        points = np.repeat(vertices[:-1], steps, axis=0) + gone * np.repeat(np.sign(sides), steps, axis=0)
        return cls(points, np.bincount(ring_of[:-1], steps, len(rings)).astype(np.int64))

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def ring_of(self) -> Indices:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def following(self) -> Indices:
        """The index of the next point on each point's ring."""
        following = np.arange(1, len(self.points) + 1)
        following[self.starts + self.lengths - 1] = self.starts
        return following

    @cached_property
    def keys(self) -> Indices:
        """One number for each corner of the mask, whichever ring passes it."""
        return self.points[:, 1] << 32 | self.points[:, 0]

    def sums(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Over each ring, of `values` that have a row for each point."""
        return np.add.reduceat(values, self.starts)


def in_portions(rings: Geometries) -> Iterator[tuple[slice, Walks]]:
    """Some rings at a time, since one object can have a million holes."""
    portion = np.cumsum(shapely.length(rings)) // _STEPS_AT_A_TIME
    starts = np.unique(portion, return_index=True)[1].tolist()
    for start, end in zip(starts, [*starts[1:], len(rings)], strict=True):
        yield slice(start, end), Walks.along(rings[start:end])
