"""How many of a whole slide's objects were found, and how many predicted objects are false."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from nnunet_ext.objects.parts import ReadablePlane, connected_parts


class ObjectCounts(NamedTuple):
    """A slide's annotated objects, those of them that were found, and the predicted objects that are false."""

    annotated: int
    found: int
    false_positives: int


def count_objects(reference: ReadablePlane, prediction: ReadablePlane, ignored: int) -> ObjectCounts:
    """Counts a slide's objects, which are the connected areas of one class, block by block.

    An annotated object is found if a pixel of it gets its class. A predicted one is false if it has no such pixel, and
    at least half of it lies in what is scored.
    """
    annotated, found = set(), set()
    for parts in connected_parts(reference, lambda mask: mask * (mask < ignored)):
        annotated.update(parts.ids[1:].tolist())
        is_hit = (parts.numbers > 0) & (parts.values == prediction.pixels(parts.block))
        found.update(parts.ids[np.unique(parts.numbers[is_hit])].tolist())
    right, scored_minus_half = set(), Counter[int]()
    for parts in connected_parts(prediction, lambda mask: mask):
        truth = reference.pixels(parts.block)
        right.update(parts.ids[np.unique(parts.numbers[(parts.numbers > 0) & (parts.values == truth)])].tolist())
        balance = np.bincount(parts.numbers.ravel(), np.where(truth == ignored, -1, 1).ravel())
        for number, surplus in zip(parts.ids[1:].tolist(), balance[1:].tolist(), strict=True):
            scored_minus_half[number] += surplus
    wrong = sum(number not in right and surplus >= 0 for number, surplus in scored_minus_half.items())
    return ObjectCounts(len(annotated), len(found), wrong)
