"""Simplifies outlines so that neighbours still share their edge exactly, and no two cross.

Outlines are cut into arcs at nodes: where three areas meet, and on the lines of a fixed grid. Each arc is simplified
once, together with the others in its cell of the grid. A ring then keeps the pixel corners that its arcs kept.
"""

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.objects.rings import Geometries, Indices, Walks, in_portions, ranges
from nnunet_ext.slides.geometry import Box

# Just under a pixel, so that a spur of one pixel stays.
_TOLERANCE = 0.99
# Keeping arcs from crossing takes time with the square of their number.
_CELL = 256
Flags = NDArray[np.bool_]


def corners_to_keep(walks: Walks, own_labels: Indices, mask: NDArray[np.uint8], around: Box) -> Flags:
    """Which points of `walks` stay. They are all the rings in one block, of which `own_labels` has each one's label.

    `mask` holds `around`, which is that block and a pixel more on every side.
    """
    x, y = (walks.points - (around.left, around.top)).T
    north_west, north_east, south_west, south_east = mask[y - 1, x - 1], mask[y - 1, x], mask[y, x - 1], mask[y, x]
    up, down = north_west != north_east, south_west != south_east
    left, right = north_west != south_west, north_east != south_east
    on_column, on_row = (walks.points % _CELL == 0).T
    is_node = up.astype(np.uint8) + down + left + right > 2
    is_node |= (on_column & (left | right)) | (on_row & (up | down)) | (on_column & on_row)
    turns = (up | down) & (left | right)

    # An edge between two objects is walked twice. The walk of the higher label is the one that is simplified.
    step_x, step_y = (walks.points[walks.following] - walks.points).T
    ways = [step_x > 0, step_x < 0, step_y > 0]
    one_side = np.select(ways, [north_east, north_west, south_west], north_west)
    other_side = np.select(ways, [south_east, south_west, south_east], north_east)
    leads = own_labels[walks.ring_of] > np.minimum(one_side, other_side)

    kept = np.zeros((around.height, around.width), bool)
    kept[y[is_node], x[is_node]] = True
    corners = _simplified(*_arcs(walks, is_node, turns, leads)) - (around.left, around.top)
    kept[corners[:, 1], corners[:, 0]] = True
    return np.asarray(kept[y, x])


def _arcs(walks: Walks, is_node: Flags, turns: Flags, leads: Flags) -> tuple[Indices, Indices, Indices]:
    """Some corners, and the index of each arc's first and last one. A ring without a node is one arc."""
    corners = np.flatnonzero(is_node | turns)
    counts = np.bincount(walks.ring_of[corners])
    starts = np.cumsum(counts) - counts
    # Each ring goes from its first node round to that node again.
    first_nodes = np.lexsort((~is_node[corners], walks.ring_of[corners]))[starts]
    ring = np.repeat(np.arange(len(counts)), counts + 1)
    gone = ranges(np.zeros_like(counts), counts + 1)
    path = corners[starts[ring] + ((first_nodes - starts)[ring] + gone) % counts[ring]]
    begins, ends = gone == 0, gone == counts[ring]
    firsts = np.flatnonzero(begins | (is_node[path] & ~ends))
    lasts = np.flatnonzero(ends | (is_node[path] & ~begins))
    wanted = leads[path[firsts]]
    return walks.points[path], firsts[wanted], lasts[wanted]


def _simplified(corners: Indices, firsts: Indices, lasts: Indices) -> Indices:
    if not len(firsts):
        return np.empty((0, 2), np.int64)
    # An arc that leaves a grid line and returns to it must not fall onto that line, where the next cell's may lie.
    returns = ((corners[firsts] == corners[lasts]) & (corners[firsts] % _CELL == 0)).any(axis=1) & (lasts - firsts > 1)
    middles = (firsts + lasts) // 2
    firsts, lasts = np.append(firsts, middles[returns]), np.append(np.where(returns, middles, lasts), lasts[returns])
    column, row = ((corners[firsts] + corners[firsts + 1]) // (2 * _CELL)).T
    cells = np.unique(row << 32 | column, return_inverse=True)[1]
    order, lengths = np.argsort(cells, kind="stable"), lasts - firsts + 1
    arcs = shapely.linestrings(corners[ranges(firsts, lengths)], indices=np.repeat(np.arange(len(firsts)), lengths))
    by_cell = shapely.multilinestrings(np.asarray(arcs)[order], indices=cells[order])
    return shapely.get_coordinates(shapely.simplify(by_cell, _TOLERANCE)).astype(np.int64)


def with_corners(polygons: Geometries, kept: Indices) -> Geometries:
    """The polygons, with only the corners whose keys are among `kept`."""
    rings, owners = shapely.get_rings(polygons, return_index=True)
    kept = np.sort(kept)
    for portion, walks in in_portions(rings):
        stays = kept[np.searchsorted(kept, walks.keys).clip(max=len(kept) - 1)] == walks.keys
        rings[portion] = shapely.linearrings(walks.points[stays], indices=walks.ring_of[stays])
    return np.asarray(shapely.polygons(rings, indices=owners))
