"""The size and shape of objects. `docs/tables.md` defines each measurement."""

import itertools
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.objects.rings import Geometries, Walks, in_portions
from nnunet_ext.slides.geometry import Resolution

Floats = NDArray[np.float64]
# The smooth shape is a running mean of three pixel corners along an outline, and then one of four of those.
_SMOOTHING = (3, 4)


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


def measure(polygons: Geometries, resolution: Resolution) -> Measurements:
    """Measures objects whose `polygons` run along the pixel edges of a mask at `resolution`."""
    rings, owners = shapely.get_rings(shapely.orient_polygons(polygons), return_index=True)
    is_outer = np.diff(owners, prepend=-1) > 0
    # Powers of a slide's coordinates would lose a small object's digits.
    origins = shapely.bounds(polygons)[:, :2]
    integrals, hulls = np.zeros((len(polygons), 6)), []
    perimeter, smooth_area = np.zeros((2, len(polygons)))
    for portion, walks in in_portions(rings):
        points = (walks.points - origins[owners[portion]][walks.ring_of]) * resolution
        np.add.at(integrals, owners[portion], _integrals(walks, points))
        smooth = _smoothed(walks, points)
        run, rise = (smooth.take(walks.following, axis=0) - smooth).T
        np.add.at(perimeter, owners[portion], walks.sums(np.hypot(run, rise)))
        np.add.at(smooth_area, owners[portion], walks.sums((smooth[:, 0] + run / 2) * rise))
        lines = np.asarray(shapely.linestrings(smooth, indices=walks.ring_of))
        hulls.append(shapely.convex_hull(lines[is_outer[portion]]))
    hull = np.concatenate(hulls)
    hull_area = shapely.area(hull)

    area = integrals[:, 0]
    x, y, xx, yy, xy = integrals[:, 1:].T / area
    xx, yy, xy = xx - x**2, yy - y**2, xy - x * y
    mean, difference = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    # Smoothing shrinks an object of a few pixels. Nothing is shorter, or has less perimeter, than a disc of its area.
    diameter = 2 * np.sqrt(area / np.pi)
    perimeter = np.maximum(perimeter, np.pi * diameter)
    return Measurements(
        area,
        perimeter,
        long_axis=np.maximum(_greatest_distances(hull), diameter),
        major_axis=4 * np.sqrt(mean + difference),
        minor_axis=4 * np.sqrt(mean - difference),
        circularity=4 * np.pi * area / perimeter**2,
        solidity=np.divide(smooth_area, hull_area, out=np.ones_like(area), where=hull_area > area / 100).clip(0, 1),
        centre=origins + np.column_stack([x, y]) / resolution,
    )


def long_axes(geometries: Geometries, resolution: Resolution) -> Floats:
    """The greatest distance within each of any shapes that have an area, whose pixels are of that `resolution`."""
    if not len(geometries):
        return np.empty(0)
    return _greatest_distances(shapely.convex_hull(shapely.transform(geometries, lambda points: points * resolution)))


def _integrals(walks: Walks, points: Floats) -> Floats:
    """Of 1, x, y, xx, yy and xy over each ring's inside, by Green's theorem. Only upright steps add to them."""
    x, rise = points[:, 0], points[walks.following, 1] - points[:, 1]
    y, strip = points[:, 1] + rise / 2, x * rise
    factors = (1, x / 2, y, x * x / 3, y * y + rise * rise / 12, x * y / 2)
    return np.column_stack([walks.sums(strip * factor) for factor in factors])


def _smoothed(walks: Walks, points: Floats) -> Floats:
    for length in _SMOOTHING:
        total, ahead = points.copy(), points
        for _ in range(length - 1):
            ahead = ahead.take(walks.following, axis=0)
            total += ahead
        points = total / length
    return points


def _greatest_distances(hulls: Geometries) -> Floats:
    """By rotating calipers: each corner is farthest from those opposite its two edges, or between them."""
    points, hull_of = shapely.get_coordinates(shapely.orient_polygons(hulls), return_index=True)
    corners = points[:, 0] + 1j * points[:, 1]
    # The hull of a straight line has two points, and is its own edge.
    edges = np.flatnonzero(np.diff(hull_of) == 0)
    angles = np.angle(corners[edges + 1] - corners[edges]) % (2 * np.pi)
    # Each hull's edges in the order of their angles, twice around, so that one search serves all.
    keys = hull_of[edges] * 16 + angles
    order = np.argsort(np.concatenate([keys, keys + 2 * np.pi]))
    twice = np.concatenate([keys, keys + 2 * np.pi])[order]
    opposite = np.tile(edges, 2)[order][np.searchsorted(twice, keys + np.pi)]
    distances = np.zeros(len(hulls))
    for own, other in itertools.product((edges, edges + 1), (opposite, opposite + 1)):
        np.maximum.at(distances, hull_of[edges], np.abs(corners[own] - corners[other]))
    return distances
