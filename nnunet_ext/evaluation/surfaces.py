"""Distances between the outlines of two masks."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from nnunet_ext.slides.geometry import Resolution


class Outline:
    """The pixels of one label that have a 4-neighbour of another.

    Where a case or its annotation ends is no outline, so the image's edge and ignored neighbours make none.
    """

    def __init__(self, labels: NDArray[np.uint8], label: int, ignored: int, resolution: Resolution) -> None:
        inside = labels == label
        outside = ~inside & (labels != ignored)
        self.mask = np.zeros_like(inside)
        self.mask[1:] = outside[:-1]
        self.mask[:-1] |= outside[1:]
        self.mask[:, 1:] |= outside[:, :-1]
        self.mask[:, :-1] |= outside[:, 1:]
        self.mask &= inside
        self.pixels = np.flatnonzero(self.mask)
        rows, columns = np.divmod(self.pixels, labels.shape[1])
        self.points = np.column_stack([columns * resolution.x, rows * resolution.y])

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points, leafsize=24, balanced_tree=False, compact_nodes=False)

    def distances_to(self, other: "Outline") -> NDArray[np.float64]:
        """The distance from each pixel to the nearest of the `other` outline, in ascending order."""
        apart = ~other.mask.ravel()[self.pixels]
        distances = np.zeros(len(self.pixels))
        if apart.any():
            distances[apart] = other._tree.query(self.points[apart])[0]
        return np.sort(distances)


def surface_scores(reference: Outline, prediction: Outline, tolerance: float) -> tuple[float, float]:
    """HD95 and surface Dice. With one outline only, HD95 is undefined and surface Dice is 0."""
    if not len(reference.pixels) or not len(prediction.pixels):
        return math.nan, 0.0 if len(reference.pixels) or len(prediction.pixels) else math.nan
    both = (reference.distances_to(prediction), prediction.distances_to(reference))
    hd95 = max(np.interp(0.95 * (len(each) - 1), np.arange(len(each)), each) for each in both)
    return float(hd95), float(np.mean(np.concatenate(both) <= tolerance + 1e-9))
