"""How many of a whole slide's lesions were found, and how many predicted objects are none."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from nnunet_ext.objects.parts import ReadablePlane, connected_parts


class LesionCounts(NamedTuple):
    lesions: int
    found: int
    false_positives: int


def count_lesions(reference: ReadablePlane, prediction: ReadablePlane, ignored: int) -> LesionCounts:
    """A lesion is found if a pixel of it has its class. A false positive is an object with no such pixel, of which at
    least half lies in what is scored. Lesions and objects are the connected parts of one class.
    """
    lesions, found = set(), set()
    for parts in connected_parts(reference, lambda mask: mask * (mask < ignored)):
        lesions.update(parts.ids[1:].tolist())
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
    return LesionCounts(len(lesions), len(found), wrong)
