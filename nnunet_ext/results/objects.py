"""Turns a slide's lesions into numbered, measured objects, and keeps their totals."""

from collections.abc import Iterable, Iterator

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.results.lesions import Lesions
from nnunet_ext.results.measuring import Measurements, measure
from nnunet_ext.results.outline_files import Objects
from nnunet_ext.results.simplifying import with_corners
from nnunet_ext.results.walks import Geometries, Indices
from nnunet_ext.runtime.workers import in_order
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.raster import pixel_centres
from nnunet_ext.slides.regions import Regions


class ObjectCensus:
    """The totals have a column for each label. Their first row is of the slide, and the others of its regions.

    `longest` is the greatest long axis, and `axis_of_largest` that of the object with most area, in micrometres.
    """

    def __init__(self, frame: Frame, level0: Resolution, origin: tuple[int, int], regions: Regions | None) -> None:
        self._frame, self._resolution, self._origin, self._regions = frame, frame.resolution(level0), origin, regions
        shape = (1 + len(regions.members if regions else ()), 256)
        self.counts, self.longest = np.zeros(shape, np.int64), np.zeros(shape)
        self.axis_of_largest, self._largest_area = np.zeros((2, 256))

    def objects(self, found: Iterable[Lesions]) -> Iterator[Objects]:
        for lesions, sizes, outlines in in_order(self._shaped, found):
            first_id = 1 + self.counts[0].sum()
            x, y = (self._frame.to_level0(sizes.centre) - self._origin).round(2).T
            places, members = self._places(lesions)
            columns = {
                "id": first_id + np.arange(len(outlines)),
                "area_um2": sizes.area.round(3),
                "perimeter_um": sizes.perimeter.round(3),
                "long_axis_um": sizes.long_axis.round(3),
                "x": x,
                "y": y,
                "probability": lesions.mean_probability.round(4),
                "region": self._region_names(places, members, len(outlines)),
                "major_axis_um": sizes.major_axis.round(3),
                "minor_axis_um": sizes.minor_axis.round(3),
                "circularity": sizes.circularity.round(4),
                "solidity": sizes.solidity.round(4),
                "touches_edge": self._touches_edge(lesions.polygons).astype(int),
            }
            self._add(lesions.labels, sizes, places, members)
            yield Objects(lesions, outlines, columns)

    def _shaped(self, lesions: Lesions) -> tuple[Lesions, Measurements, Geometries]:
        outlines = shapely.transform(with_corners(lesions.polygons, lesions.kept), self._frame.to_level0)
        return lesions, measure(lesions.polygons, self._resolution), outlines

    def _places(self, lesions: Lesions) -> tuple[Indices, Indices]:
        """Pairs of a region and an object in it. The centre of a curved object can lie outside it, so is no guide."""
        if not self._regions:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        points = pixel_centres(shapely.get_coordinates(shapely.point_on_surface(lesions.polygons)), self._frame)
        places, members = shapely.STRtree(points).query(self._regions.geometries, predicate="intersects")
        return places, members

    def _region_names(self, places: Indices, members: Indices, count: int) -> NDArray[np.object_]:
        """Of the smallest region that each lies in."""
        names = np.full(count, "", object)
        if self._regions:
            order = np.argsort(shapely.area(self._regions.geometries)[places], kind="stable")
            placed, smallest = np.unique(members[order], return_index=True)
            names[placed] = [self._regions.members[place].name for place in places[order][smallest]]
        return names

    def _touches_edge(self, polygons: Geometries) -> NDArray[np.bool_]:
        """Of the slide, or of the part of it that was segmented."""
        frame = self._frame
        touches = (shapely.bounds(polygons) == (0, 0, frame.width, frame.height)).any(axis=1)
        if self._regions:
            on_slide, pixel = shapely.transform(polygons, frame.to_level0), max(frame.scale_x, frame.scale_y)
            touches |= shapely.dwithin(self._regions.edge, on_slide, pixel / 2)
        return np.asarray(touches)

    def _add(self, labels: Indices, sizes: Measurements, places: Indices, members: Indices) -> None:
        rows, members = np.append(np.zeros_like(labels), places + 1), np.append(np.arange(len(labels)), members)
        np.add.at(self.counts, (rows, labels[members]), 1)
        np.maximum.at(self.longest, (rows, labels[members]), sizes.long_axis[members])
        for label in np.unique(labels):
            largest = np.argmax(sizes.area * (labels == label))
            if sizes.area[largest] > self._largest_area[label]:
                self._largest_area[label], self.axis_of_largest[label] = sizes.area[largest], sizes.long_axis[largest]
