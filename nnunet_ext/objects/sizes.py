"""How large the annotated objects are, from which borders, the working scale and the clean-up are set."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import cc3d
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Item = TypeVar("Item")
Areas = NDArray[np.int64]
_MAX_SURVEYED = 2000


def surveyed(cases: Sequence[Item]) -> Sequence[Item]:
    """The cases to measure objects in: all of them, or an even spread of a large dataset's."""
    return cases[:: max(1, math.ceil(len(cases) / _MAX_SURVEYED))]


def connected_areas(labels: NDArray[Any]) -> NDArray[np.int32]:
    """Numbers each 4-connected area of one value, other than 0."""
    # cc3d takes no read-only array, such as Pillow gives.
    return cc3d.connected_components(
        np.require(labels, requirements=["C", "W"]), connectivity=4, out_dtype=np.uint32
    ).view(np.int32)


def labels_by_number(objects: NDArray[Any], mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The label in `mask` of each numbered object, after a 0 for what is no object."""
    labels = np.zeros(int(objects.max()) + 1, np.uint8)
    labels[objects] = mask
    labels[0] = 0
    return labels


def areas_of(objects: NDArray[Any], without_cut: bool = False) -> Areas:
    """The pixels of each numbered object. `without_cut` leaves out those that the image's edge cuts."""
    areas = np.bincount(objects.ravel())
    areas[0] = 0
    if without_cut:
        areas[np.concatenate([objects[0], objects[-1], objects[:, 0], objects[:, -1]])] = 0
    return areas[areas > 0]


def areas_around_strokes(strokes: NDArray[Any]) -> Areas:
    """The areas that stroked objects probably have. A stroke is about as long as its object is wide."""
    lengths = [max(side.stop - side.start for side in box) for box in ndimage.find_objects(strokes)]
    return (np.square(lengths) * math.pi / 4).astype(np.int64)


def typical_diameter(areas: Areas) -> float:
    """The diameter of the object, as a disc, in which the median foreground pixel lies. Crumbs do not count."""
    if not len(areas):
        return 0.0
    return 2 * math.sqrt(np.quantile(areas, 0.5, weights=areas, method="inverted_cdf") / math.pi)
