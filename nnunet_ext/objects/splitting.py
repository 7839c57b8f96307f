"""Parts touching objects at their predicted borders."""

from functools import partial
from itertools import compress, product

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.objects.borders import Mask, without_borders
from nnunet_ext.objects.parts import AnyPlane, Parts, repaint
from nnunet_ext.runtime.workers import Map, do_all
from nnunet_ext.slides.geometry import Box

# In a plane of several blocks, cores grow by so many pixels at a time: three times the widest border.
_STEPS_A_ROUND = 48
GAP = 255
_SIDE_BY_SIDE = ((np.s_[:, :-1], np.s_[:, 1:]), (np.s_[:-1], np.s_[1:]))
_CORNER_TO_CORNER = ((np.s_[:-1, :-1], np.s_[1:, 1:]), (np.s_[:-1, 1:], np.s_[1:, :-1]))


def split_at_borders(plane: AnyPlane, least_cores: NDArray[np.float64], each: Map) -> AnyPlane:
    """Each border pixel joins the nearest core, and a line of `GAP` parts touching objects of one class.

    `least_cores` has an area for background and each class. Smaller cores count as border.
    """
    classes = len(least_cores) - 1

    def ids_of_cores(parts: Parts) -> NDArray[np.int32]:
        is_core = parts.areas >= least_cores[parts.labels]
        return parts.painted((parts.ids * is_core).astype(np.int32))

    cores = repaint(ids_of_cores, plane, lambda mask: mask * (mask <= classes), each, dtype=np.int32)
    labels, objects = _grown_through_foreground(plane, cores, classes, each)
    result = plane.blank(np.uint8)

    def split(block: Box) -> None:
        around = block.grown(2).overlap(plane.box)
        result.write(block, _with_gaps(labels.pixels(around), objects.pixels(around))[block.within(around)])

    do_all(each(split, plane.blocks()))
    return result


def _grown_through_foreground(plane: AnyPlane, cores: AnyPlane, classes: int, each: Map) -> tuple[AnyPlane, AnyPlane]:
    """Each pixel's class and object. All blocks grow in step, so the result does not depend on where they lie."""

    def grow(source: tuple[AnyPlane, AnyPlane], target: tuple[AnyPlane, AnyPlane], block: Box) -> bool:
        steps = _STEPS_A_ROUND if block != plane.box else block.width * block.height
        around = block.grown(steps).overlap(plane.box)
        mask = without_borders(source[0].pixels(around), classes)
        mask, objects, is_growing = _grown(mask, source[1].pixels(around), steps)
        target[0].write(block, mask[block.within(around)])
        target[1].write(block, objects[block.within(around)])
        return is_growing

    def keep(block: Box) -> None:
        for kept, new in zip(grown, further, strict=True):
            kept.write(block, new.pixels(block))

    grown, further = ((plane.blank(np.uint8), plane.blank(np.int32)) for _ in range(2))
    blocks = plane.blocks()
    growing = list(compress(blocks, each(partial(grow, (plane, cores), grown), blocks)))
    # Only a long stretch of border, such as a gland's thin tail, needs more than one round.
    while growing:
        corners = set().union(*map(_corners, growing))
        nearby = [block for block in blocks if corners & _corners(block)]
        are_growing = list(each(partial(grow, grown, further), nearby))
        do_all(each(keep, nearby))
        growing = list(compress(nearby, are_growing))
    return grown


def _corners(block: Box) -> set[tuple[int, int]]:
    return set(product((block.left, block.right), (block.top, block.bottom)))


def _grown(mask: Mask, cores: NDArray[np.int32], steps: int) -> tuple[Mask, NDArray[np.int32], bool]:
    """The classes and ids after so many steps, and whether the last step gained any. Ties go by direction, not id."""
    mask, objects = np.pad(mask, 1), np.pad(cores, 1)
    labels, ids, width = mask.ravel(), objects.ravel(), mask.shape[1]
    free = np.flatnonzero((labels > 0) & (ids == 0))
    for _ in range(steps):
        source = free.copy()
        for step in (-1, 1, -width, width):
            np.copyto(source, free + step, where=ids[free + step] > 0)
        reached = source != free
        if not reached.any():
            break
        ids[free[reached]], labels[free[reached]] = ids[source[reached]], labels[source[reached]]
        free = free[~reached]
    return mask[1:-1, 1:-1], objects[1:-1, 1:-1], bool(reached.any())


def _with_gaps(mask: Mask, objects: NDArray[np.int32]) -> Mask:
    """Not even corners touch, so any program finds the same objects in the mask."""
    for neighbours in (_SIDE_BY_SIDE, _CORNER_TO_CORNER):
        before, mask = mask, mask.copy()
        for own, other in neighbours:
            mask[own][(objects[own] != objects[other]) & (before[own] == before[other])] = GAP
    return mask
