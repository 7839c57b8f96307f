"""Connected parts of a mask that may be too large for memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from nnunet_ext.objects.sizes import connected_areas, labels_by_number, runs_of
from nnunet_ext.runtime.workers import Map, Result, do_all, in_order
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

    def pixels(self, box: Box) -> Values:
        """The values in `box`."""


class Plane(ReadablePlane, Protocol):
    """An image that is read and written in blocks."""

    def write(self, block: Box, pixels: Values) -> None:
        """Replaces the values in one block."""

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


def connected_parts(plane: ReadablePlane, key: Key) -> Iterator[Parts]:
    """The connected parts of each block."""
    return from_parts(lambda parts: parts, plane, key)


def from_parts(
    work: Callable[[Parts], Result], plane: ReadablePlane, key: Key, opening: int | None = None, each: Map = in_order
) -> Iterator[Result]:
    """What `work` makes of each block's parts.

    It goes over the plane twice, and holds only a few blocks and the parts that reach a block's edge.
    """
    boxes = plane.blocks()
    edges = Counter(edge for box in boxes for edge in _edges(box))
    blocks = [_Block(box, [edges[edge] == 2 for edge in _edges(box)]) for box in boxes]
    reader = _BlockReader(plane, key, opening)
    if len(blocks) < 2:
        return (work(reader.parts(block)) for block in blocks)
    return each(partial(_on_whole_parts, work, reader), _joined(blocks, each(reader.rim, blocks)))


@dataclass(frozen=True)
class _Block:
    """`is_shared` tells for each of its edges whether another block lies beyond it."""

    box: Box
    is_shared: list[bool]


@dataclass(frozen=True)
class _Rim:
    """The parts that reach a block's edge. Along each side, `indices` point into `areas` and `is_open`."""

    indices: list[Values]
    keys: list[Values]
    areas: Values
    is_open: Values
    parts_in_block: int


@dataclass(frozen=True)
class _Joined:
    """The parts on a block's rim as wholes. The ids of the block's other parts come after `last_id`."""

    block: _Block
    ids: Values
    areas: Values
    is_open: Values
    last_id: int


def _sides(values: Values) -> list[Values]:
    """Left, top, right and bottom."""
    return [values[:, 0], values[0], values[:, -1], values[-1]]


def _on_rim(numbers: NDArray[np.int32]) -> NDArray[np.int32]:
    rim = np.unique(np.concatenate(_sides(numbers)))
    return rim[rim > 0]


@dataclass(frozen=True)
class _BlockReader:
    plane: ReadablePlane
    key: Key
    opening: int | None

    def parts(self, block: _Block) -> Parts:
        """As far as this block shows them."""
        values = self.plane.pixels(block.box)
        numbers = connected_areas(self.key(values))
        starts, lengths = runs_of(numbers)
        areas = np.bincount(numbers.take(starts), lengths).astype(np.int64)
        is_open = np.zeros(len(areas), bool)
        for is_shared, side in zip(block.is_shared, _sides(numbers), strict=True):
            is_open[side] |= not is_shared
        if self.opening is not None:
            is_open[numbers[values == self.opening]] = True
        return Parts(block.box, values, numbers, np.arange(len(areas)), areas, is_open, (starts, lengths))

    def rim(self, block: _Block) -> _Rim:
        parts = self.parts(block)
        rim = _on_rim(parts.numbers)
        indices = [np.searchsorted(rim, side) for side in _sides(parts.numbers)]
        keys = [np.array(self.key(side)) for side in _sides(parts.values)]
        return _Rim(indices, keys, parts.areas[rim], parts.is_open[rim], len(parts.ids))


def _on_whole_parts(work: Callable[[Parts], Result], reader: _BlockReader, joined: _Joined) -> Result:
    parts = reader.parts(joined.block)
    rim = _on_rim(parts.numbers)
    parts.ids[1:] += joined.last_id
    parts.ids[rim], parts.areas[rim], parts.is_open[rim] = joined.ids, joined.areas, joined.is_open
    return work(parts)


def _edges(block: Box) -> list[Box]:
    """In the order of `_sides`, as boxes without area that two neighbours have in common."""
    upright = [Box(x, block.top, 0, block.height) for x in (block.left, block.right)]
    level = [Box(block.left, y, block.width, 0) for y in (block.top, block.bottom)]
    return [upright[0], level[0], upright[1], level[1]]


def _joined(blocks: list[_Block], rims: Iterator[_Rim]) -> Iterator[_Joined]:
    waiting: dict[Box, tuple[Values, Values]] = {}
    links, areas, is_open, counts, starts = [np.empty((2, 0), np.int64)], [], [], [], [0]
    for block, rim in zip(blocks, rims, strict=True):
        for edge, is_shared, indices, keys in zip(
            _edges(block.box), block.is_shared, rim.indices, rim.keys, strict=True
        ):
            nodes = starts[-1] + indices
            if edge in waiting:
                other_nodes, other_keys = waiting.pop(edge)
                meets = (keys == other_keys) & (keys != 0)
                # Neighbouring pixels mostly repeat a link.
                pairs = np.unique(nodes[meets] << 32 | other_nodes[meets])
                links.append(np.array(np.divmod(pairs, 2**32)))
            elif is_shared:
                waiting[edge] = nodes, keys
        areas.append(rim.areas)
        is_open.append(rim.is_open)
        counts.append(rim.parts_in_block)
        starts.append(starts[-1] + len(rim.areas))
    pairs = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (starts[-1], starts[-1]))
    last_id, groups = connected_components(graph, directed=False)
    whole_areas, openings = (np.bincount(groups, np.concatenate(each)) for each in (areas, is_open))
    for block, own, count in zip(blocks, np.split(groups, starts[1:-1]), counts, strict=True):
        yield _Joined(block, own + 1, whole_areas[own], openings[own] > 0, last_id)
        last_id += count


def repaint(
    paint: Callable[[Parts], Values],
    plane: AnyPlane,
    key: Key,
    each: Map,
    opening: int | None = None,
    dtype: DTypeLike = np.uint8,
) -> AnyPlane:
    """A new plane, with what `paint` makes of each block's parts."""
    result = plane.blank(dtype)
    do_all(from_parts(lambda parts: result.write(parts.block, paint(parts)), plane, key, opening, each))
    return result
