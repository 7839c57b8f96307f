"""How many of a whole slide's objects were found, and how many predicted objects are false."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.objects.batches import Strip, in_batches, strips_of
from nnunet_ext.objects.runs import Runs
from nnunet_ext.slides.geometry import Box
from nnunet_ext.slides.tile_store import TiledPlane


class ObjectCounts(NamedTuple):
    """A slide's annotated objects, those of them that were found, and the predicted objects that are false."""

    annotated: int
    found: int
    false_positives: int


def count_objects(reference: TiledPlane, prediction: TiledPlane, ignored: int) -> ObjectCounts:
    """Counts a slide's objects, which are the connected areas of one class, batch by batch.

    An annotated object is found if a pixel of it gets its class. A predicted one is false if it has no such pixel, and
    at least half of it lies in what is scored.
    """

    def both(strip: Box) -> Strip:
        truth, predicted = reference.pixels(strip), prediction.pixels(strip)
        # What is not scored matters only under a prediction.
        truth[(truth == ignored) & (predicted == 0)] = 0
        return Strip(Runs.of(truth * np.uint16(256) + predicted, top=strip.top), strip.bottom)

    counts = np.zeros(3, np.int64)
    for runs, _ in in_batches(map(both, strips_of(reference.box))):
        truth, predicted = np.divmod(runs.values, 256)
        hits = runs.where(truth == predicted)
        annotated = runs.valued(truth).where((truth > 0) & (truth < ignored)).merged()
        objects = runs.valued(predicted).where(predicted > 0).merged()
        unscored = runs.where(truth == ignored)
        is_scored = 2 * _pixels_under(objects, unscored) <= _pixels_under(objects, objects)
        is_found, is_right = (_pixels_under(side, hits) > 0 for side in (annotated, objects))
        counts += len(is_found), is_found.sum(), (is_scored & ~is_right).sum()
    return ObjectCounts(*counts.tolist())


def _pixels_under(runs: Runs, other: Runs) -> NDArray[Any]:
    """For each object in `runs`, how many of its pixels `other` has too."""
    objects = runs.objects()
    own, theirs = runs.overlaps(other)
    return np.bincount(objects[own], runs.shared(other, own, theirs).lengths, objects.max(initial=-1) + 1)
