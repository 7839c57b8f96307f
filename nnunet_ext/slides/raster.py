"""Between polygons in level-0 pixels and label arrays. A pixel belongs to the polygon that holds its centre."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import rasterio.features
import shapely
from numpy.typing import NDArray
from rasterio.transform import Affine
from shapely.geometry.base import BaseGeometry

from nnunet_ext.slides.geometry import Box, Frame

# Whole-number outlines often run exactly through pixel centres. This gives each such pixel to one side.
_NUDGE = 1e-4
# rasterio changes the warning filters, which all threads share, while it rasterises.
_ONE_AT_A_TIME = threading.Lock()


def _to_level0(frame: Frame, box: Box, nudge: float = 0) -> Affine:
    extent = frame.extent(box)
    return Affine(frame.scale_x, 0, extent.left + nudge, 0, frame.scale_y, extent.top + nudge)


def burn(canvas: NDArray[Any], shapes: Sequence[tuple[BaseGeometry, int]], frame: Frame, box: Box) -> None:
    """Paints the shapes in order onto `canvas`, which holds `box`."""
    around = frame.extent(Box(box.left - 1, box.top - 1, box.width + 2, box.height + 2))
    clipped = [(shapely.clip_by_rect(geometry, *around), value) for geometry, value in shapes]
    # Clipping can leave lines and points, which would be painted too.
    parts = [(part, value) for geometry, value in clipped for part in shapely.get_parts(geometry) if part.area > 0]
    if parts:
        with _ONE_AT_A_TIME:
            rasterio.features.rasterize(parts, out=canvas, transform=_to_level0(frame, box, _NUDGE))


def trace(values: NDArray[np.int32], frame: Frame, box: Box) -> Iterator[tuple[BaseGeometry, int]]:
    """A valid polygon along pixel edges, with its value, for each 4-connected part of `values` that is not 0."""
    if values.min() == values.max():
        if values[0, 0]:
            yield shapely.box(*frame.extent(box)), int(values[0, 0])
        return
    for outline, value in rasterio.features.shapes(values, mask=values != 0, transform=_to_level0(frame, box)):
        shell, *holes = (shapely.linearrings(np.array(ring)) for ring in outline["coordinates"])
        polygon = shapely.polygons(shell, holes or None)
        yield (
            polygon if polygon.is_valid else shapely.make_valid(polygon, method="structure", keep_collapsed=False),
            int(value),
        )
