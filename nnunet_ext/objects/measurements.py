"""The size and shape of objects. `docs/tables.md` defines each measurement."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.objects.runs import ROW, Keys, compiled
from nnunet_ext.objects.tracing import Geometries, Outlines
from nnunet_ext.slides.geometry import Resolution

Floats = NDArray[np.float64]
# The smooth shape is a running mean of three pixel corners along an outline, and then one of four of those.
_WEIGHTS = (1, 2, 3, 3, 2, 1)
_TWELFTHS = sum(_WEIGHTS)


@dataclass(frozen=True)
class Measurements:
    """Some objects' sizes and shapes, in micrometres. `centre` is an (x, y) in the mask's pixels."""

    area: Floats
    perimeter: Floats
    long_axis: Floats
    major_axis: Floats
    minor_axis: Floats
    circularity: Floats
    solidity: Floats
    centre: Floats


def measure(outlines: Outlines, resolution: Resolution) -> Measurements:
    """Measures objects whose outlines run along the pixel edges of a mask at `resolution`."""
    shape = (outlines.corners, outlines.rings, outlines.objects, float(resolution.x), float(resolution.y))
    area, *moments = _integrals(*shape).T
    perimeter, smooth_area, hull_area, long_axis = _of_smooth_shapes(*shape).T
    x, y, xx, yy, xy = moments / area
    xx, yy, xy = xx - x**2, yy - y**2, xy - x * y
    mean, difference = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    # Smoothing shrinks an object of a few pixels. Nothing is shorter, or has less perimeter, than a disc of its area.
    diameter = 2 * np.sqrt(area / np.pi)
    perimeter = np.maximum(perimeter, np.pi * diameter)
    top, left = np.divmod(outlines.corners[outlines.rings[outlines.objects[:-1]]], ROW)
    return Measurements(
        area,
        perimeter,
        long_axis=np.maximum(long_axis, diameter),
        major_axis=4 * np.sqrt(mean + difference),
        minor_axis=4 * np.sqrt(mean - difference),
        circularity=4 * np.pi * area / perimeter**2,
        solidity=np.divide(smooth_area, hull_area, out=np.ones_like(area), where=hull_area > area / 100).clip(0, 1),
        centre=np.column_stack([left + x / resolution.x, top + y / resolution.y]),
    )


def long_axes(geometries: Geometries, resolution: Resolution) -> Floats:
    """The greatest distance within each of any shapes that have an area, whose pixels are of that `resolution`."""
    hulls = (shapely.get_coordinates(hull) * resolution for hull in shapely.convex_hull(geometries))
    return np.array([_greatest_distance(hull) for hull in hulls], np.float64)


@compiled
def _integrals(corners: Keys, rings: Keys, objects: Keys, width: float, height: float) -> Floats:
    """Of 1, x, y, xx, yy and xy over each object, by Green's theorem. Only upright edges add to them."""
    integrals = np.zeros((len(objects) - 1, 6))
    for number in range(len(objects) - 1):
        # From the object's first corner, since powers of a slide's coordinates would lose a small object's digits.
        top, left = divmod(corners[rings[objects[number]]], ROW)
        for ring in range(objects[number], objects[number + 1]):
            before = corners[rings[ring + 1] - 1]
            for corner in corners[rings[ring] : rings[ring + 1]]:
                rise = (corner // ROW - before // ROW) * height
                if rise != 0:
                    x, y = (corner % ROW - left) * width, (corner // ROW - top) * height - rise / 2
                    for column, factor in enumerate((1.0, x / 2, y, x * x / 3, y * y + rise * rise / 12, x * y / 2)):
                        integrals[number, column] += x * rise * factor
                before = corner
    return integrals


@compiled
def _of_smooth_shapes(corners: Keys, rings: Keys, objects: Keys, width: float, height: float) -> Floats:
    """Each smooth shape's perimeter and area, and the area and the greatest length of its convex hull."""
    figures = np.zeros((len(objects) - 1, 4))
    width, height = width / _TWELFTHS, height / _TWELFTHS
    for number in range(len(objects) - 1):
        for ring in range(objects[number], objects[number + 1]):
            points = _smoothed(corners[rings[ring] : rings[ring + 1]])
            length, area = _length_and_area(points, width, height)
            figures[number, 0] += length
            figures[number, 1] += area
            if ring == objects[number]:
                hull = _convex_hull(points)
                in_micrometres = np.empty((len(hull), 2))
                for place, key in enumerate(hull):
                    in_micrometres[place, 0], in_micrometres[place, 1] = key % ROW * width, key // ROW * height
                figures[number, 2] = abs(_length_and_area(hull, width, height)[1])
                figures[number, 3] = _greatest_distance(in_micrometres)
    return figures


@compiled
def _smoothed(ring: Keys) -> Keys:
    """A point for each pixel corner along a ring, as a key in twelfths of a pixel."""
    steps, before = 0, ring[-1]
    for corner in ring:
        steps += abs(corner // ROW - before // ROW) + abs(corner % ROW - before % ROW)
        before = corner
    points, count = np.empty(steps + len(_WEIGHTS), np.int64), 0
    for corner in ring:
        step = (1 if corner // ROW == before // ROW else ROW) * (1 if corner > before else -1)
        while before != corner:
            points[count] = before
            before += step
            count += 1
    for place in range(steps, len(points)):
        points[place] = points[place - steps]
    for place in range(steps):
        total = 0
        for ahead, weight in enumerate(_WEIGHTS):
            total += weight * points[place + ahead]
        points[place] = total
    return points[:steps]


@compiled
def _length_and_area(ring: Keys, width: float, height: float) -> tuple[float, float]:
    """The area of a hole's ring is negative."""
    length, twice_area, before = 0.0, 0, ring[-1]
    for key in ring:
        run, rise = key % ROW - before % ROW, key // ROW - before // ROW
        length += math.sqrt((run * width) ** 2 + (rise * height) ** 2)
        twice_area += (key % ROW + before % ROW) * rise
        before = key
    return length, twice_area * width * height / 2


@compiled
def _convex_hull(ring: Keys) -> Keys:
    """By Andrew's monotone chain, through the outermost two points of each height."""
    top = ring.min() // ROW
    heights = ring.max() // ROW - top + 1
    outermost = np.full(2 * heights, -1, np.int64)
    for key in ring:
        # Down the right side, and then up the left one.
        right, left = key // ROW - top, 2 * heights - 1 - (key // ROW - top)
        outermost[right] = max(outermost[right], key)
        outermost[left] = key if outermost[left] < 0 else min(outermost[left], key)
    count = floor = 0
    for place in range(2 * heights):
        key = outermost[place]
        floor = count if place == heights else floor
        if key < 0:
            continue
        while count > floor + 1:
            (y0, x0), (y1, x1) = divmod(outermost[count - 2], ROW), divmod(outermost[count - 1], ROW)
            if (x1 - x0) * (key // ROW - y0) > (y1 - y0) * (key % ROW - x0):
                break
            count -= 1
        outermost[count] = key
        count += 1
    return outermost[:count]


@compiled
def _greatest_distance(points: Floats) -> float:
    most = 0.0
    for one in range(len(points)):
        for other in range(one):
            most = max(most, (points[one, 0] - points[other, 0]) ** 2 + (points[one, 1] - points[other, 1]) ** 2)
    return math.sqrt(most)
