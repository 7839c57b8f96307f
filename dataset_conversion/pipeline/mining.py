"""`--mine`: the places on a slide at which a model is most wrong."""

import itertools
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_ext.errors import FileError
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.segmentation.summary import read_summary
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.labels import SlideLabels

# In the model's pixels. Thinner errors are the rim of an object that was found.
_MIN_ERROR_WIDTH = 5
_BLOCK = 2048


def worst_places(result_folder: Path, labels: SlideLabels, frame: Frame, side: int) -> list[Box]:
    """The places where a model's result differs most from `labels`, as boxes of `frame`.

    They are half a tile of `side` wide at most. False positives and misses take turns, largest first.
    """
    if (summary := read_summary(result_folder)) is None:
        raise FileError(result_folder, "has gone since it was segmented. Run again.")
    result = StoredResult(result_folder, summary)
    own = result.frame
    scale = min(frame.scale_x / own.scale_x, frame.scale_y / own.scale_y)
    cell = max(_MIN_ERROR_WIDTH, int((side // 2 - 2) * scale))
    false_positives: list[tuple[int, Box]] = []
    misses: list[tuple[int, Box]] = []
    for block in own.box.tiles(max(1, _BLOCK // cell) * cell):
        predicted = result.classes_in(block)
        truth = labels.rasterize(own, block)
        is_wrong = (predicted != truth) & (truth != labels.ignore_label)
        if not is_wrong.any():
            continue
        is_wrong = ndimage.minimum_filter(is_wrong, _MIN_ERROR_WIDTH)
        for found, is_of_kind in ((false_positives, is_wrong & (predicted > 0)), (misses, is_wrong & (predicted == 0))):
            sizes = ((np.count_nonzero(is_of_kind[box.within(block)]), box) for box in block.tiles(cell))
            found += [(int(size), box) for size, box in sizes if size]
    in_turns = itertools.zip_longest(sorted(false_positives, reverse=True), sorted(misses, reverse=True))
    return [frame.covering(own.extent(place[1])) for place in itertools.chain.from_iterable(in_turns) if place]
