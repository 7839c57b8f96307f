"""Object metrics: the GlaS challenge's (Sirinukunwattana et al., 2017), AJI and panoptic quality."""

import math
from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from skimage.segmentation import relabel_sequential

from nnunet_ext.imaging.images import resized_labels
from nnunet_ext.objects.sizes import connected_areas

Instances = NDArray[Any]
METRICS = ("f1", "dice", "hausdorff", "aji", "panoptic_quality")


@dataclass(frozen=True)
class Side:
    """Sums over the objects of the reference or of the prediction. Dice and Hausdorff are weighted by area."""

    count: float = 0
    area: float = 0
    dice: float = 0
    hausdorff: float = 0

    def __add__(self, other: "Side") -> "Side":
        return Side(*(first + second for first, second in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class ObjectSums:
    """The sums behind the object metrics. They add up over images, since the challenge pools a whole test set.

    AJI and panoptic quality are means over the `images` that have an object, as in papers on nuclei.
    """

    hits: int = 0
    reference: Side = Side()
    predicted: Side = Side()
    images: int = 0
    aji: float = 0
    panoptic_quality: float = 0

    def __add__(self, other: "ObjectSums") -> "ObjectSums":
        return ObjectSums(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def scores(self) -> dict[str, float]:
        """Each of `METRICS`, which are NaN if neither mask has an object."""
        sides = [side for side in (self.reference, self.predicted) if side.count]
        if not sides:
            return dict.fromkeys(METRICS, math.nan)
        return {
            "f1": 2 * self.hits / sum(side.count for side in sides),
            "dice": sum(side.dice / side.area for side in sides) / 2,
            "hausdorff": sum(side.hausdorff / side.area for side in sides) / len(sides),
            "aji": self.aji / self.images,
            "panoptic_quality": self.panoptic_quality / self.images,
        }


@dataclass(frozen=True)
class Overlaps:
    """Each pair of objects that share pixels, as indices into the areas of one's `own` objects and the `others`."""

    own: NDArray[np.intp]
    others: NDArray[np.intp]
    shared: NDArray[np.int64]
    own_areas: NDArray[np.int64]
    other_areas: NDArray[np.int64]

    @classmethod
    def between(cls, own: Instances, others: Instances) -> "Overlaps":
        """Finds the pairs of two instance masks. Both are numbered from 1 without gaps."""
        areas = [np.bincount(each.ravel())[1:] for each in (own, others)]
        both = (own > 0) & (others > 0)
        ones = np.ones(np.count_nonzero(both), np.int64)
        pairs = sparse.csr_array(
            (ones, (own[both] - 1, others[both] - 1)), (len(areas[0]) + 1, len(areas[1]) + 1)
        ).tocoo()
        return cls(pairs.row, pairs.col, pairs.data, *areas)

    def swapped(self) -> "Overlaps":
        """The same pairs, seen from the other mask."""
        return Overlaps(self.others, self.own, self.shared, self.other_areas, self.own_areas)

    @property
    def unions(self) -> NDArray[np.int64]:
        return self.own_areas[self.own] + self.other_areas[self.others] - self.shared

    @property
    def are_matches(self) -> NDArray[np.bool_]:
        """Which pairs have an IoU above one half, which no object can have with two others."""
        return 2 * self.shared > self.unions

    def best_pairs(self, measure: NDArray[Any]) -> NDArray[np.intp]:
        """For each own object that meets another, its pair with the highest `measure`; of equals, the first."""
        order = np.lexsort((self.others, -measure, self.own))
        return order[np.unique(self.own[order], return_index=True)[1]]


def aggregated_jaccard(overlaps: Overlaps) -> float:
    """The aggregated Jaccard index (Kumar et al., 2017).

    Each reference object takes the prediction of highest IoU, and the unused predictions count against.
    """
    best = overlaps.best_pairs(overlaps.shared / overlaps.unions)
    missed = np.delete(overlaps.own_areas, overlaps.own[best]).sum()
    unused = np.delete(overlaps.other_areas, overlaps.others[best]).sum()
    return float(overlaps.shared[best].sum() / (overlaps.unions[best].sum() + missed + unused))


def panoptic_quality(overlaps: Overlaps) -> float:
    """Panoptic quality (Kirillov et al., 2019), without regard to classes."""
    matched = (overlaps.shared / overlaps.unions)[overlaps.are_matches]
    return float(2 * matched.sum() / (len(overlaps.own_areas) + len(overlaps.other_areas)))


def predicted_instances(labels: NDArray[np.uint8], shape: tuple[int, ...]) -> Instances:
    """The connected areas of each class, at the reference's `shape`."""
    return connected_areas(resized_labels(labels, shape))


def compare_objects(reference: Instances, predicted: Instances) -> ObjectSums:
    """The sums of one image, from its two instance masks."""
    if not reference.any() and not predicted.any():
        return ObjectSums()
    reference, predicted = (relabel_sequential(each.astype(np.int64))[0] for each in (reference, predicted))
    overlaps = Overlaps.between(reference, predicted)
    most = overlaps.swapped().best_pairs(overlaps.shared)
    covers_half = 2 * overlaps.shared[most] >= overlaps.own_areas[overlaps.own[most]]
    truth, guess = _Objects(reference), _Objects(predicted)
    return ObjectSums(
        hits=len(np.unique(overlaps.own[most][covers_half])),
        reference=_side(truth, guess, overlaps),
        predicted=_side(guess, truth, overlaps.swapped()),
        images=1,
        aji=aggregated_jaccard(overlaps),
        panoptic_quality=panoptic_quality(overlaps),
    )


class _Objects:
    def __init__(self, instances: Instances) -> None:
        self.instances = instances
        spans = ndimage.find_objects(instances)
        self.boxes = np.array(
            [(rows.start, columns.start, rows.stop, columns.stop) for rows, columns in spans]
        ).reshape(-1, 4)


def _side(own: _Objects, others: _Objects, overlaps: Overlaps) -> Side:
    pair_of = {int(overlaps.own[pair]): pair for pair in overlaps.best_pairs(overlaps.shared)}
    total = Side()
    for index, area in enumerate(overlaps.own_areas.tolist()):
        if index in pair_of:
            match, shared = int(overlaps.others[pair_of[index]]), overlaps.shared[pair_of[index]]
            dice, distance = 2 * shared / (area + overlaps.other_areas[match]), _hausdorff(own, index, others, match)
        else:
            dice, distance = 0, _to_nearest(own, index, others)
        total += Side(1, area, area * dice, area * distance)
    return total


def _to_nearest(own: _Objects, index: int, others: _Objects) -> float:
    """The least Hausdorff distance to any of `others`; with none, the image's diagonal."""
    nearest = math.hypot(*own.instances.shape)
    # Two shapes are at least as far apart as any two like sides of their bounding boxes.
    bounds = np.abs(others.boxes - own.boxes[index]).max(axis=1, initial=0)
    for other in np.argsort(bounds):
        if bounds[other] < nearest:
            nearest = min(nearest, _hausdorff(own, index, others, int(other)))
    return nearest


def _hausdorff(own: _Objects, index: int, others: _Objects, other: int) -> float:
    boxes = np.stack([own.boxes[index], others.boxes[other]])
    around = tuple(map(slice, boxes[:, :2].min(0), boxes[:, 2:].max(0)))
    first, second = own.instances[around] == index + 1, others.instances[around] == other + 1
    return float(
        max(ndimage.distance_transform_edt(~to)[start].max() for start, to in ((first, second), (second, first)))
    )
