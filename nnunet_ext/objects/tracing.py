"""Traces objects along the edges of their pixels."""

from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.objects.runs import ROW, Flags, Indices, Keys, Runs, compiled

Geometries = NDArray[np.object_]


class Outlines(NamedTuple):
    """Some objects' rings, as the keys of their `corners`. Each object's outer ring comes before those of its holes.

    `rings` has the index of each ring's first corner, and `objects` that of each object's first ring. Both end with
    the total. A corner `is_node` if three areas meet there, or two at their tips.
    """

    corners: Keys
    is_node: Flags
    rings: Keys
    objects: Keys

    def keeping(self, is_kept: Flags) -> "Outlines":
        """The same rings with only some of their corners."""
        kept_before = np.concatenate([[0], np.cumsum(is_kept)])
        return Outlines(self.corners[is_kept], self.is_node[is_kept], kept_before[self.rings], self.objects)

    def closed(self) -> tuple[NDArray[np.float64], Keys]:
        """The (x, y) of the corners with each ring's first one again at its end, and where each ring then begins.

        These run against the clock. People's rectangles run with it, and so are not taken for copies of a model's.
        """
        corners = np.insert(self.corners, self.rings[1:], self.corners[self.rings[:-1]])
        rings = self.rings + np.arange(len(self.rings))
        backwards = np.repeat(rings[:-1] + rings[1:] - 1, np.diff(rings)) - np.arange(len(corners))
        y, x = np.divmod(corners[backwards], ROW)
        return np.column_stack([x, y]).astype(np.float64), rings

    def bounds(self) -> Keys:
        """Each object's left, top, right and bottom."""
        y, x = np.divmod(self.corners, ROW)
        firsts = self.rings[self.objects[:-1]]
        return np.column_stack([end.reduceat(axis, firsts) for end in (np.minimum, np.maximum) for axis in (x, y)])

    def areas(self) -> NDArray[np.float64]:
        """The area within each object's rings, in pixels."""
        points, rings = self.closed()
        strips = -(points[:-1, 0] + points[1:, 0]) / 2 * np.diff(points[:, 1])
        # No edge leads from one ring to the next.
        strips[rings[1:-1] - 1] = 0
        return np.add.reduceat(strips, rings[self.objects[:-1]])

    def polygons(self) -> Geometries:
        """A valid polygon for each object, in the mask's pixels."""
        points, rings = self.closed()
        return shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, (rings, self.objects))


def trace(runs: Runs, objects: Indices) -> Outlines:
    """The outlines of a batch's objects, for which `objects` is `runs.objects()`."""
    above, below = runs.overlaps(runs, ROW, reach=1)
    # Where an object touches itself at a corner, its rings pass straight through. That keeps each of them simple.
    is_own = objects[above] == objects[below]
    following = _following_edges(runs.size, above[is_own], below[is_own])
    first_edges = _first_edges(following)
    owners = objects[first_edges // 2]
    first_edges = first_edges[np.argsort(owners, kind="stable")]
    corners, is_node, rings = _walk(runs.starts, runs.ends, following, first_edges, np.unique(_nodes(*runs)))
    return Outlines(corners, is_node, rings, np.concatenate([[0], np.cumsum(np.bincount(owners))]))


@compiled
def _following_edges(count: int, above: Indices, below: Indices) -> Indices:
    """The next edge on each one's ring. Run `n` has the edge `2n` up its left end, and `2n + 1` down its right end."""
    following = np.empty(2 * count, np.int32)
    for edge in range(2 * count):
        following[edge] = edge ^ 1
    last_above, last_below = np.full(count, -1, np.int32), np.full(count, -1, np.int32)
    for pair in range(len(above)):
        upper, lower = above[pair], below[pair]
        if last_above[lower] >= 0:
            # Through the dip between two runs that stand on the lower one.
            following[2 * last_above[lower] + 1] = 2 * upper
        elif last_below[upper] >= 0:
            # Through the arch between two runs that hang from the upper one.
            following[2 * lower] = 2 * last_below[upper] + 1
        else:
            following[2 * lower] = 2 * upper
        following[2 * upper + 1] = 2 * lower + 1
        last_above[lower], last_below[upper] = upper, lower
    return following


@compiled
def _first_edges(following: Indices) -> Indices:
    """One edge of each ring. An object's first is on its outer ring."""
    is_seen, firsts, count = np.zeros(len(following), np.bool_), np.empty(len(following) // 2, np.int32), 0
    for first in range(len(following)):
        if not is_seen[first]:
            firsts[count] = edge = first
            count += 1
            while not is_seen[edge]:
                is_seen[edge] = True
                edge = following[edge]
    return firsts[:count]


@compiled
def _nodes(starts: Keys, ends: Keys, values: Indices) -> Keys:
    """The corners from which more than two edges run. Each is at an end of some run, on the line above or below it."""
    nodes = [np.int64(0) for _ in range(0)]
    # For the row above, the row itself and the row below: how far the search has come, and the two pixels there.
    cursors, pixels = np.zeros(3, np.int64), np.zeros((3, 2), np.int32)
    for end in range(2 * len(starts)):
        key = ends[end // 2] if end % 2 else starts[end // 2]
        if end % 2 and end // 2 + 1 < len(starts) and starts[end // 2 + 1] == key:
            continue
        for row in range(3):
            for side in range(2):
                pixel, run = key + (row - 1) * ROW + side - 1, cursors[row]
                while run < len(starts) and ends[run] <= pixel:
                    run += 1
                cursors[row] = run
                pixels[row, side] = values[run] if run < len(starts) and starts[run] <= pixel else 0
        for row in range(2):
            upright = (pixels[row, 0] != pixels[row, 1]) + (pixels[row + 1, 0] != pixels[row + 1, 1])
            level = (pixels[row, 0] != pixels[row + 1, 0]) + (pixels[row, 1] != pixels[row + 1, 1])
            if upright + level > 2:
                nodes.append(key + row * ROW)
    return np.array(nodes, np.int64)


@compiled
def _walk(starts: Keys, ends: Keys, following: Indices, first_edges: Indices, nodes: Keys) -> tuple[Keys, Flags, Keys]:
    """Each ring's turns, and the nodes that it passes. From one edge to the next, a ring runs along a row's line."""
    room = 2 * len(following) + 2 * len(nodes)
    corners, is_node, rings = (
        np.empty(room, np.int64),
        np.zeros(room, np.bool_),
        np.zeros(len(first_edges) + 1, np.int64),
    )
    count = 0
    for ring, first in enumerate(first_edges):
        edge = first
        while True:
            here = ends[edge // 2] + ROW if edge % 2 else starts[edge // 2]
            edge = following[edge]
            there = ends[edge // 2] if edge % 2 else starts[edge // 2] + ROW
            begun, low, high = count, min(here, there), max(here, there)
            node = np.searchsorted(nodes, low)
            if low < high and (node == len(nodes) or nodes[node] != low):
                corners[count] = low
                count += 1
            while node < len(nodes) and nodes[node] <= high:
                corners[count], is_node[count] = nodes[node], True
                count += 1
                node += 1
            if low < high and corners[count - 1] != high:
                corners[count] = high
                count += 1
            if here > there:
                for step in range((count - begun) // 2):
                    one, other = begun + step, count - 1 - step
                    corners[one], corners[other] = corners[other], corners[one]
                    is_node[one], is_node[other] = is_node[other], is_node[one]
            if edge == first:
                break
        rings[ring + 1] = count
    return corners[:count], is_node[:count], rings
