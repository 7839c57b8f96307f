"""The map of a slide's objects per square millimetre, which the viewer shows from afar."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_ext.segmentation.object_places import ObjectPlaces
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.slides.geometry import Frame

# In micrometres: the side of the map's pixels, and the standard deviation of the blur.
_PIXEL, _BLUR = 25, 50


def density_map(
    result: StoredResult, objects: ObjectPlaces, hidden: Collection[int]
) -> tuple[Frame, NDArray[np.float32]]:
    """The map's grid and its densities, without the classes whose labels are `hidden`."""
    slide, scale = result.summary.slide, _PIXEL / np.array(result.level0)
    grid = Frame(math.ceil(slide.width / scale[0]), math.ceil(slide.height / scale[1]), *scale)
    is_shown = np.array([result.labels[name] not in hidden for name in result.summary.classes])[objects.classes]
    x, y = np.clip(objects.centres[is_shown] / scale, 0, (grid.width - 1, grid.height - 1)).astype(np.intp).T
    counts = np.bincount(y * grid.width + x, minlength=grid.height * grid.width).reshape(grid.height, grid.width)
    densities = (counts / grid.resolution(result.level0).pixel_mm2).astype(np.float32)
    return grid, ndimage.gaussian_filter(densities, _BLUR / _PIXEL)
