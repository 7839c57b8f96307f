"""The GlaS challenge's object metrics (Sirinukunwattana et al., 2017)."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from skimage.segmentation import relabel_sequential, watershed

Instances = NDArray[Any]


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
    """Adds up over images, since the challenge pools the objects of a whole test set."""

    hits: int = 0
    reference: Side = Side()
    predicted: Side = Side()

    def __add__(self, other: "ObjectSums") -> "ObjectSums":
        return ObjectSums(self.hits + other.hits, self.reference + other.reference, self.predicted + other.predicted)

    def scores(self) -> dict[str, float]:
        sides = [side for side in (self.reference, self.predicted) if side.count]
        if not sides:
            return dict.fromkeys(("f1", "dice", "hausdorff"), math.nan)
        return {
            "f1": 2 * self.hits / sum(side.count for side in sides),
            "dice": sum(side.dice / side.area for side in sides) / 2,
            "hausdorff": sum(side.hausdorff / side.area for side in sides) / len(sides),
        }


def predicted_instances(labels: NDArray[np.uint8], shape: tuple[int, ...], border: int | None) -> Instances:
    """Connected foreground at the reference's `shape`. Pixels of the label `border` go to the gland they adjoin."""
    labels = np.asarray(Image.fromarray(labels).resize((shape[1], shape[0]), Image.Resampling.NEAREST))
    cores = ndimage.label((labels > 0) & (labels != border))[0]
    return cores if border is None else watershed(np.zeros(shape, np.uint8), cores, mask=labels > 0)


def compare_objects(reference: Instances, predicted: Instances) -> ObjectSums:
    reference, predicted = (relabel_sequential(each.astype(np.int64))[0] for each in (reference, predicted))
    shape = (int(reference.max()) + 1, int(predicted.max()) + 1)
    overlaps = np.bincount((reference * shape[1] + predicted).ravel(), minlength=math.prod(shape)).reshape(shape)
    areas, shared = overlaps.sum(1)[1:], overlaps[1:, 1:]
    most = shared.argmax(0) if len(shared) else []
    hit = {int(row) for column, row in enumerate(most) if 2 * shared[row, column] >= areas[row]}
    truth, guess = _Objects(reference), _Objects(predicted)
    return ObjectSums(len(hit), _side(truth, guess, overlaps), _side(guess, truth, overlaps.T))


class _Objects:
    def __init__(self, instances: Instances) -> None:
        self.instances = instances
        spans = ndimage.find_objects(instances)
        self.boxes = np.array(
            [(rows.start, columns.start, rows.stop, columns.stop) for rows, columns in spans]
        ).reshape(-1, 4)


def _side(own: _Objects, others: _Objects, overlaps: NDArray[np.int64]) -> Side:
    total, other_areas = Side(), overlaps.sum(0)[1:]
    for index, row in enumerate(overlaps[1:]):
        area, shared = int(row.sum()), row[1:]
        if shared.any():
            match = int(shared.argmax())
            dice, distance = 2 * shared[match] / (area + other_areas[match]), _hausdorff(own, index, others, match)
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
