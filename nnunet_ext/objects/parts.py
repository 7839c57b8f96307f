"""Connected parts of a mask that may be too large for memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from nnunet_ext.objects.sizes import connected_areas, labels_by_number, runs_of
from nnunet_ext.runtime.workers import in_order
from nnunet_ext.slides.geometry import Box

Values = NDArray[Any]
# Gives the pixels that may form one part the same value, and the others 0.
Key = Callable[[Values], Values]


class ReadablePlane(Protocol):
    """An image that is read in blocks."""

    @property
    def box(self) -> Box: ...

    def blocks(self) -> list[Box]:
        """Row by row, the blocks of one grid that hold anything but zeros."""

    def pixels(self, box: Box) -> Values: ...


class Plane(ReadablePlane, Protocol):
    def write(self, block: Box, pixels: Values) -> None: ...

    def blank(self, dtype: DTypeLike) -> Self:
        """A new plane of zeros, of the same size and grid."""


AnyPlane = TypeVar("AnyPlane", bound=Plane)


@dataclass(frozen=True)
class ArrayPlane:
    """A plane in memory, as one block."""

    array: Values

    @property
    def box(self) -> Box:
        return Box(0, 0, self.array.shape[1], self.array.shape[0])

    def blocks(self) -> list[Box]:
        return [self.box] if self.array.any() else []

    def pixels(self, box: Box) -> Values:
        return self.array[box.within(self.box)].copy()

    def write(self, block: Box, pixels: Values) -> None:
        self.array[block.within(self.box)] = pixels

    def blank(self, dtype: DTypeLike) -> "ArrayPlane":
        return ArrayPlane(np.zeros(self.array.shape, dtype))


@dataclass(frozen=True)
class Parts:
    """The 4-connected parts in one block. `numbers` gives each pixel's index into the other arrays, or 0.

    Those describe each part as a whole: `ids` tell parts apart over the plane, and a part `is_open` if it reaches
    the plane's edge, an empty block or a pixel of the value `opening`.
    """

    block: Box
    values: Values
    numbers: NDArray[np.int32]
    ids: NDArray[np.int64]
    areas: NDArray[np.int64]
    is_open: NDArray[np.bool_]
    runs: tuple[NDArray[np.intp], NDArray[np.intp]]

    @property
    def labels(self) -> Values:
        """The value of each part, where a part has only one."""
        return labels_by_number(self.numbers.take(self.runs[0]), self.values.take(self.runs[0]))

    def painted(self, by_part: Values) -> Values:
        """Each pixel gets its part's entry."""
        starts, lengths = self.runs
        return np.repeat(by_part[self.numbers.take(starts)], lengths).reshape(self.numbers.shape)


def connected_parts(plane: ReadablePlane, key: Key, opening: int | None = None) -> Iterator[Parts]:
    """Goes over the plane twice, and holds only a few blocks and the parts that reach a block's edge."""
    blocks = plane.blocks()
    reader = _BlockReader(plane, key, opening, blocks)
    if len(blocks) < 2:
        yield from map(reader.parts, blocks)
        return
    groups, areas, is_open = _joined(reader, blocks)
    start, last_id = 0, len(areas)
    for parts in in_order(reader.parts, blocks):
        rim = _on_rim(parts.numbers)
        own = groups[start : start + len(rim)]
        parts.ids[1:] += last_id
        parts.ids[rim], parts.areas[rim], parts.is_open[rim] = own + 1, areas[own], is_open[own]
        start, last_id = start + len(rim), last_id + len(parts.ids)
        yield parts


def _sides(values: Values) -> list[Values]:
    """Left, top, right and bottom."""
    return [values[:, 0], values[0], values[:, -1], values[-1]]


def _on_rim(numbers: NDArray[np.int32]) -> NDArray[np.int32]:
    rim = np.unique(np.concatenate(_sides(numbers)))
    return rim[rim > 0]


class _BlockReader:
    def __init__(self, plane: ReadablePlane, key: Key, opening: int | None, blocks: list[Box]) -> None:
        self.plane, self.key, self.opening = plane, key, opening
        self._edges = Counter(edge for block in blocks for edge in _edges(block))

    def is_shared(self, edge: Box) -> bool:
        return self._edges[edge] == 2

    def parts(self, block: Box) -> Parts:
        """As far as this block shows them."""
        values = self.plane.pixels(block)
        numbers = connected_areas(self.key(values))
        starts, lengths = runs_of(numbers)
        areas = np.bincount(numbers.take(starts), lengths).astype(np.int64)
        is_open = np.zeros(len(areas), bool)
        for edge, side in zip(_edges(block), _sides(numbers), strict=True):
            is_open[side] |= not self.is_shared(edge)
        if self.opening is not None:
            is_open[numbers[values == self.opening]] = True
        return Parts(block, values, numbers, np.arange(len(areas)), areas, is_open, (starts, lengths))


def _edges(block: Box) -> list[Box]:
    """In the order of `_sides`, as boxes without area that two neighbours have in common."""
    upright = [Box(x, block.top, 0, block.height) for x in (block.left, block.right)]
    level = [Box(block.left, y, block.width, 0) for y in (block.top, block.bottom)]
    return [upright[0], level[0], upright[1], level[1]]


def _joined(reader: _BlockReader, blocks: list[Box]) -> tuple[Values, Values, Values]:
    """The group of each part on a block's rim, in the order of the blocks; and each group's area and openness."""
    waiting: dict[Box, tuple[Values, Values]] = {}
    links, areas, is_open, count = [np.empty((2, 0), np.int64)], [], [], 0
    for parts in in_order(reader.parts, blocks):
        block, rim = parts.block, _on_rim(parts.numbers)
        for edge, numbers, values in zip(_edges(block), _sides(parts.numbers), _sides(parts.values), strict=True):
            nodes, keys = count + np.searchsorted(rim, numbers), np.array(reader.key(values))
            if edge in waiting:
                other_nodes, other_keys = waiting.pop(edge)
                meets = (keys == other_keys) & (keys != 0)
                links.append(np.unique([nodes[meets], other_nodes[meets]], axis=1))
            elif reader.is_shared(edge):
                waiting[edge] = nodes, keys
        areas.append(parts.areas[rim])
        is_open.append(parts.is_open[rim])
        count += len(rim)
    pairs = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    groups = connected_components(graph, directed=False)[1]
    return groups, np.bincount(groups, np.concatenate(areas)), np.bincount(groups, np.concatenate(is_open)) > 0
