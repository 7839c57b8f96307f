"""Simplifies outlines so that neighbours still share their edge exactly, and no two cross.

Rings are cut into arcs at their nodes, and each arc is simplified by Douglas and Peucker's method. That gives the same
from either end, so two neighbours agree without knowing of each other. A chord stays within less than a pixel of its
arc, which leaves no room between them for a corner of another outline.
"""

import numpy as np

from nnunet_ext.objects.runs import ROW, Flags, Keys, compiled
from nnunet_ext.objects.tracing import Outlines

# Just under a pixel, so that a spur of one pixel stays.
_TOLERANCE = 0.99
# Corners on the lines of this grid end an arc too, since a long arc can take time with the square of its length.
_CELL = 256


def simplified(outlines: Outlines) -> Outlines:
    """The outlines without the corners that a straight line passes within a pixel."""
    y, x = np.divmod(outlines.corners, ROW)
    is_kept = outlines.is_node | (x % _CELL == 0) | (y % _CELL == 0)
    _keep_corners(outlines.corners, outlines.rings, is_kept)
    return outlines.keeping(is_kept)


@compiled
def _keep_corners(corners: Keys, rings: Keys, is_kept: Flags) -> None:
    """Marks the further corners to keep, where the ends of arcs are marked already."""
    # Each entry has an arc's two ends, counted on round the ring, and how many more times it must be cut.
    arcs = [(0, 0, 0) for _ in range(0)]
    for ring in range(len(rings) - 1):
        own, own_is_kept = corners[rings[ring] : rings[ring + 1]], is_kept[rings[ring] : rings[ring + 1]]
        size = len(own)
        if not own_is_kept.any():
            own_is_kept[own.argmin()] = True
        start = first = int(own_is_kept.argmax())
        for last in range(start + 1, start + size + 1):
            if own_is_kept[last if last < size else last - size]:
                # Two arcs between the same ends must not become one line, nor a whole ring a line or a point.
                arcs.append((first, last, 2 if last - first == size else 1))
                first = last
        while arcs:
            first, last, cuts = arcs.pop()
            if last - first < 2:
                continue
            farthest, distance = _farthest(own, first, last)
            if cuts > 0 or distance > _TOLERANCE**2:
                own_is_kept[farthest if farthest < size else farthest - size] = True
                arcs.append((first, farthest, cuts - 1))
                arcs.append((farthest, last, cuts - 1))


@compiled
def _farthest(ring: Keys, first: int, last: int) -> tuple[int, float]:
    """The corner of an arc that is farthest from its chord, and its squared distance. The lowest key wins a tie."""
    size = len(ring)
    one, other = ring[first if first < size else first - size], ring[last if last < size else last - size]
    (y0, x0), (y1, x1) = divmod(min(one, other), ROW), divmod(max(one, other), ROW)
    run, rise = x1 - x0, y1 - y0
    length = max(run * run + rise * rise, 1)
    # Distances are times the chord's squared length, so that they are whole numbers and ties are exact.
    best, best_key, most = first, 0, -1.0
    for place in range(first + 1, last):
        key = ring[place if place < size else place - size]
        x, y = key % ROW - x0, key // ROW - y0
        along = x * run + y * rise
        if along <= 0:
            distance = float(x * x + y * y) * length
        elif along >= length:
            distance = float((x - run) ** 2 + (y - rise) ** 2) * length
        else:
            distance = float(x * rise - y * run) ** 2
        if distance > most or (distance == most and key < best_key):
            best, best_key, most = place, key, distance
    return best, most / length
