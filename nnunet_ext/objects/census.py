"""Turns a slide's traced outlines into numbered, measured objects, and keeps their totals."""

from collections.abc import Iterable, Iterator

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.objects.measurements import Measurements, measure
from nnunet_ext.objects.outline_files import Objects
from nnunet_ext.objects.region_membership import Placed, RegionPlaces
from nnunet_ext.objects.rings import Geometries, Indices
from nnunet_ext.objects.simplification import with_corners
from nnunet_ext.objects.tracing import TracedObjects
from nnunet_ext.runtime.workers import in_order
from nnunet_ext.slides.geometry import Box, Frame, Resolution


class ObjectCensus:
    """Numbers and measures a slide's objects, and keeps their totals.

    The totals have a column for each label. Their first row is of the slide, and the others of its regions. `longest`
    is the greatest long axis, and `axis_of_largest` that of the object with most area, in micrometres.
    """

    def __init__(self, frame: Frame, level0: Resolution, scanned: Box, places: RegionPlaces | None) -> None:
        """`scanned` is the slide's scanned area in level-0 pixels, from whose corner QuPath counts."""
        self._frame, self._resolution, self._scanned, self._places = frame, frame.resolution(level0), scanned, places
        self._regions, self._next_id = places.regions if places else None, 1
        shape = (1 + len(self._regions.members if self._regions else ()), 256)
        self.counts, self.longest = np.zeros(shape, np.int64), np.zeros(shape)
        self.axis_of_largest, self._largest_area = np.zeros((2, 256))

    def objects(self, found: Iterable[TracedObjects]) -> Iterator[Objects]:
        """The traced objects with their simplified outlines and their rows of `objects.csv`."""
        for traced, sizes, outlines in in_order(self._shaped, found):
            first_id = self._next_id
            self._next_id += len(outlines)
            x, y = (self._frame.to_level0(sizes.centre) - (self._scanned.left, self._scanned.top)).round(2).T
            placed = self._places.place(traced.polygons, sizes.long_axis) if self._places else None
            columns = {
                "id": first_id + np.arange(len(outlines)),
                "area_um2": sizes.area.round(3),
                "perimeter_um": sizes.perimeter.round(3),
                "long_axis_um": sizes.long_axis.round(3),
                "x": x,
                "y": y,
                "probability": traced.mean_probability.round(4),
                "region": self._region_names(placed, len(outlines)),
                "major_axis_um": sizes.major_axis.round(3),
                "minor_axis_um": sizes.minor_axis.round(3),
                "circularity": sizes.circularity.round(4),
                "solidity": sizes.solidity.round(4),
                "touches_edge": self._touches_edge(traced.polygons).astype(int),
            }
            self._add(traced.labels, sizes, placed)
            yield Objects(traced, outlines, columns)

    def _shaped(self, traced: TracedObjects) -> tuple[TracedObjects, Measurements, Geometries]:
        outlines = shapely.transform(with_corners(traced.polygons, traced.kept), self._frame.to_level0)
        return traced, measure(traced.polygons, self._resolution), outlines

    def _region_names(self, placed: Placed | None, count: int) -> NDArray[np.object_]:
        """Of the smallest region that each counts in."""
        names = np.full(count, "", object)
        if self._regions and placed:
            places, members = placed.counted.T
            order = np.argsort(shapely.area(self._regions.geometries)[places], kind="stable")
            named, smallest = np.unique(members[order], return_index=True)
            names[named] = [self._regions.members[place].name for place in places[order][smallest]]
        return names

    def _touches_edge(self, polygons: Geometries) -> NDArray[np.bool_]:
        """Of the scanned area, or of the part of it that was segmented."""
        frame, scanned = self._frame, self._scanned
        scale = np.array([frame.scale_x, frame.scale_y])
        first, last = (scanned.left, scanned.top) / scale, (scanned.right, scanned.bottom) / scale
        # The mask's outermost pixels may lie partly outside the scanned area, or fall a little short of it.
        bounds = shapely.bounds(polygons)
        touches = ((bounds[:, :2] < first + 1) | (bounds[:, 2:] > last - 1)).any(axis=1)
        if self._regions:
            on_slide, pixel = shapely.transform(polygons, frame.to_level0), max(frame.scale_x, frame.scale_y)
            touches |= shapely.dwithin(self._regions.edge, on_slide, pixel / 2)
        return np.asarray(touches)

    def _add(self, labels: Indices, sizes: Measurements, placed: Placed | None) -> None:
        np.add.at(self.counts[0], labels[np.unique(placed.counted[:, 1])] if placed else labels, 1)
        np.maximum.at(self.longest[0], labels, sizes.long_axis)
        if placed:
            np.add.at(self.counts, (placed.counted[:, 0] + 1, labels[placed.counted[:, 1]]), 1)
            np.maximum.at(self.longest, (placed.reached[:, 0] + 1, labels[placed.reached[:, 1]]), placed.long_axes)
        for label in np.unique(labels):
            largest = np.argmax(sizes.area * (labels == label))
            if sizes.area[largest] > self._largest_area[label]:
                self._largest_area[label], self.axis_of_largest[label] = sizes.area[largest], sizes.long_axis[largest]
