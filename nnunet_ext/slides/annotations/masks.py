"""Mask images, flat or pyramidal, traced block by block into outlines along pixel edges."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from nnunet_ext.errors import FileError
from nnunet_ext.images import Pixels, decode
from nnunet_ext.mask_images import shown_values, spell_value
from nnunet_ext.slides.annotations.shapes import Annotations
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.levels import Size, downsample_of, is_rounded_from
from nnunet_ext.slides.raster import trace
from nnunet_ext.slides.sources import TiffLevels, is_tiff

MOST_VALUES = 32
_BLOCK = 2048


def read_mask(path: Path, slide: Box) -> Annotations:
    """Only the finest level is read, since coarser ones may be averaged and lose small lesions."""
    if not is_tiff(path):
        pixels, palette = decode(path)
        whole = Box(0, 0, pixels.shape[1], pixels.shape[0])
        return _traced(
            path, _frame(path, (whole.width, whole.height), slide, 1), lambda box: pixels[box.within(whole)], palette
        )
    levels = TiffLevels(path)
    with closing(levels.file):
        array = levels.arrays(fill=0)[0]
        return _traced(
            path, _frame(path, levels.sizes[0], slide, levels.tile), lambda box: levels.region(array, box), None
        )


def _frame(path: Path, size: Size, slide: Box, tile: int) -> Frame:
    full = (slide.width, slide.height)
    scale_x, scale_y = slide.width / size[0], slide.height / size[1]
    if is_rounded_from(full, size, scale_x) or is_rounded_from(full, size, scale_y):
        whole = round(scale_x)
        # A mask made from a pyramid's level has that level's whole-number scale, whatever its rounded size says.
        return (
            Frame(*size, whole, whole)
            if whole and is_rounded_from(full, size, whole)
            else Frame(*size, scale_x, scale_y)
        )
    power = downsample_of(full, size, tile, above=0.5)
    if tile > 1 and all(side % tile == 0 and side - each / power < tile for side, each in zip(size, full, strict=True)):
        return Frame(*size, power, power)
    raise FileError(
        path,
        f"is {size[0]} x {size[1]}, which is not the shape of its slide, {full[0]} x {full[1]}. Export the whole mask.",
    )


def _traced(path: Path, frame: Frame, read: Callable[[Box], Pixels], palette: Pixels | None) -> Annotations:
    annotations = Annotations(from_mask=True)
    seen: set[int] = set()
    for box, values in _blocks(path, frame, read, palette):
        present = np.unique(values[:, :1]).tolist() if values.min() == values.max() else np.unique(values).tolist()
        seen.update(present)
        if len(seen) > MOST_VALUES:
            raise FileError(
                path,
                f"has over {MOST_VALUES} values, as JPEG or resizing leave behind. Export it with one value a class.",
            )
        for value in filter(None, present):
            for polygon, _ in trace((values == value).astype(np.int32), frame, box):
                annotations.add(spell_value(int(value)), polygon)
    return annotations


def _blocks(
    path: Path, frame: Frame, read: Callable[[Box], Pixels], palette: Pixels | None
) -> Iterator[tuple[Box, Pixels]]:
    for box in frame.box.tiles(_BLOCK):
        pixels = read(box)
        if palette is not None or pixels.any():
            is_plain = palette is None and pixels.shape[2] == 1 and pixels.dtype.kind in "iu"
            yield box, pixels[..., 0] if is_plain else shown_values(path, pixels, palette)
