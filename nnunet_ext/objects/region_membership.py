"""Which regions an object counts in. One that a region's edge cuts counts where its whole shape's centre lies."""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.objects.measurements import long_axes
from nnunet_ext.objects.tracing import Geometries
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.raster import pixel_centres
from nnunet_ext.slides.regions import Regions

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Placed:
    """Some objects among the regions. `counted` has rows of a region and an object that counts in it.

    `reached` has such rows for each region that holds a part of an object, and `long_axes` those parts' lengths.
    """

    counted: Indices
    reached: Indices
    long_axes: NDArray[np.float64]


class RegionPlaces:
    """Places a batch of objects that was cut to its `regions`. `uncut` are its polygons from before that."""

    def __init__(self, regions: Regions, frame: Frame, level0: Resolution, uncut: Geometries) -> None:
        self.regions, self._frame, self._level0 = regions, frame, level0
        self._index = shapely.STRtree(regions.geometries)
        edges = shapely.boundary(regions.geometries)
        shapely.prepare(edges)
        polygons = shapely.transform(uncut, frame.to_level0)
        self._whole = polygons[np.unique(shapely.STRtree(polygons).query(edges, predicate="intersects")[1])]
        self._whole_index = shapely.STRtree(self._whole)
        self._is_counted = np.zeros(len(self._whole), bool)

    def place(self, polygons: Geometries, lengths: NDArray[np.float64]) -> Placed:
        """`polygons` are in the mask's pixels, and `lengths` are their long axes."""
        # The centre of a curved object can lie outside it, so one that no edge cuts goes by a point of its own.
        points = pixel_centres(shapely.get_coordinates(shapely.point_on_surface(polygons)), self._frame)
        pieces, wholes = self._whole_index.query(points, predicate="intersects")
        members, places = self._index.query(points, predicate="intersects")
        uncut = np.column_stack([places, members])[~np.isin(members, pieces)]
        counted, reached, axes = [uncut], [uncut], [lengths[uncut[:, 1]]]
        for piece, whole in zip(pieces.tolist(), wholes.tolist(), strict=True):
            # Edges can cut an object into several pieces, and it counts once.
            if not self._is_counted[whole]:
                self._is_counted[whole] = True
                counted.append(_rows(self._counting(self._whole[whole]), piece))
            on_slide = shapely.transform(polygons[piece], self._frame.to_level0)
            places = self._index.query(on_slide, predicate="intersects")
            parts = shapely.intersection(on_slide, self.regions.geometries[places])
            has_area, is_all = shapely.area(parts) > 0, shapely.covers(self.regions.geometries[places], on_slide)
            reached.append(_rows(places[has_area], piece))
            cut_lengths = np.minimum(long_axes(parts[has_area], self._level0), lengths[piece])
            axes.append(np.where(is_all[has_area], lengths[piece], cut_lengths))
        return Placed(np.concatenate(counted), np.concatenate(reached), np.concatenate(axes))

    def _counting(self, whole: shapely.Polygon) -> Indices:
        """The regions that hold its centre, or all of it but for holes of their own."""
        frame = self._frame
        (centre,) = pixel_centres(shapely.get_coordinates(whole.centroid) / (frame.scale_x, frame.scale_y), frame)
        around = self._index.query(whole.exterior, predicate="covered_by")
        return np.union1d(self._index.query(centre, predicate="intersects"), around)


def _rows(places: Indices, member: int) -> Indices:
    return np.column_stack([places, np.full(len(places), member)]).astype(np.int64)
