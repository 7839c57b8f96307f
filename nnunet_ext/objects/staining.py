"""The mean density of each stain in each object, from the slide's pixels under its runs."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.imaging.stains import DENSITY_OF_LEVEL, STAINS
from nnunet_ext.objects.measurements import Floats
from nnunet_ext.objects.runs import ROW, Indices, Keys, Runs, compiled
from nnunet_ext.slides.geometry import Box

# Gives the RGB pixels in a box of the mask.
ReadPixels = Callable[[Box], NDArray[np.uint8]]
# A smaller block decodes more of the tiles on its edge twice, and a larger one more of those between its objects.
_BLOCK = 1024


def mean_stains(runs: Runs, objects: Indices, read: ReadPixels) -> Floats:
    """As (objects, stains), the means over all the pixels of each numbered object."""
    areas = runs.areas(objects)
    sums = np.zeros((len(areas), len(STAINS)))
    for box, own in _by_block(runs.valued(objects)):
        _add_stains(*own, np.ascontiguousarray(read(box)), box.top * ROW + box.left, DENSITY_OF_LEVEL, sums)
    return np.asarray(sums / areas[:, None])


def _by_block(runs: Runs) -> Iterator[tuple[Box, Runs]]:
    """The runs cut to the blocks of one grid, with the box around those of each block."""
    for top in np.unique(runs.starts // (ROW * _BLOCK)) * _BLOCK:
        band = runs.where(runs.in_rows(top, top + _BLOCK))
        rows, lefts = np.divmod(band.starts, ROW)
        rights = lefts + band.lengths
        for left in range(lefts.min() // _BLOCK * _BLOCK, rights.max(), _BLOCK):
            own = np.flatnonzero((lefts < left + _BLOCK) & (rights > left))
            if len(own):
                y, first, last = rows[own], np.maximum(lefts[own], left), np.minimum(rights[own], left + _BLOCK)
                box = Box(int(first.min()), int(y[0]), int(last.max() - first.min()), int(y[-1] - y[0]) + 1)
                yield box, Runs(y * ROW + first, y * ROW + last, band.values[own])


@compiled
def _add_stains(
    starts: Keys, ends: Keys, objects: Indices, pixels: NDArray[np.uint8], origin: int, table: Floats, sums: Floats
) -> None:
    """Adds each pixel's densities, of which none is negative, to the `sums` of its object."""
    for run in range(len(starts)):
        y, left = divmod(starts[run] - origin, ROW)
        haematoxylin = eosin = 0.0
        for x in range(left, left + ends[run] - starts[run]):
            red, green, blue = pixels[y, x, 0], pixels[y, x, 1], pixels[y, x, 2]
            haematoxylin += max(table[0, red, 0] + table[1, green, 0] + table[2, blue, 0], 0.0)
            eosin += max(table[0, red, 1] + table[1, green, 1] + table[2, blue, 1], 0.0)
        sums[objects[run], 0] += haematoxylin
        sums[objects[run], 1] += eosin
