"""Decodes a TIFF's JPEG tiles directly, and at a half, a quarter or an eighth of their size for less work."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPage

from nnunet_ext.slides.geometry import Box
from nnunet_ext.slides.levels import Size

REDUCTIONS = (1, 2, 4, 8)
_COLOUR_SPACES = {PHOTOMETRIC.RGB: "RGB", PHOTOMETRIC.YCBCR: "YCbCr"}
_START_OF_IMAGE = b"\xff\xd8"
# Adobe's marker. Without it, libjpeg takes the RGB tiles of Aperio's scanners for YCbCr.
NOT_TRANSFORMED = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class JpegTiles:
    """The JPEG tiles of one level of a file. Threads can share it."""

    def __init__(self, path: Path, page: TiffPage) -> None:
        self._path = path
        self._offsets, self._lengths = np.array(page.dataoffsets), np.array(page.databytecounts)
        self._side, self._columns = page.tilewidth, math.ceil(page.imagewidth / page.tilewidth)
        self._colour_space = _COLOUR_SPACES[PHOTOMETRIC(page.photometric)]
        # The tables that the tiles share are a JPEG file of their own, whose first and last marker go.
        marker = NOT_TRANSFORMED if self._colour_space == "RGB" else b""
        self._opening = _START_OF_IMAGE + marker + (page.jpegtables or b"")[2:-2]

    def read(self, box: Box, reduction: int, background: tuple[int, ...]) -> NDArray[np.uint8] | None:
        """Decodes `box`, in reduced pixels. None at an unusual or damaged tile, which the format's reader judges."""
        side = self._side // reduction
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        with self._path.open("rb", buffering=0) as file:
            for row, column, tile in box.grid_tiles(side, side):
                number = row * self._columns + column
                shared = tile.overlap(box)
                if not self._lengths[number]:
                    pixels[shared.within(box)] = background
                    continue
                file.seek(self._offsets[number])
                if (decoded := self._decoded(file.read(self._lengths[number]), side)) is None:
                    return None
                pixels[shared.within(box)] = decoded[shared.within(tile)]
        return pixels

    def _decoded(self, data: bytes, side: int) -> NDArray[np.uint8] | None:
        stream = self._opening + data[2:]
        try:
            if simplejpeg.decode_jpeg_header(stream)[:3] != (self._side, self._side, self._colour_space):
                return None
            pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(stream, min_height=side, min_width=side, strict=True)
        except (ValueError, KeyError):
            return None
        return pixels if pixels.shape == (side, side, 3) else None


def jpeg_levels(path: Path, pages: Sequence[TiffPage], sizes: Sequence[Size]) -> dict[int, JpegTiles]:
    """The tiles of each level in `sizes` that is exactly one of the `pages`, in square JPEG tiles of 8-bit colour."""
    levels = {}
    for level, size in enumerate(sizes):
        alike = [page for page in pages if page.is_tiled and (page.imagewidth, page.imagelength) == size]
        if len(alike) == 1 and _is_usual(alike[0]):
            levels[level] = JpegTiles(path, alike[0])
    return levels


def jpeg_levels_of_file(path: Path, sizes: Sequence[Size], is_aperio: bool) -> dict[int, JpegTiles]:
    """`jpeg_levels` for a TIFF file that OpenSlide reads."""
    with TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        if is_aperio:
            # OpenSlide draws an empty tile from the finer level, and so too the coarser tiles above it, which can be
            # corrupt. So the levels from the first empty tile on are left to it.
            tiled = [page for page in pages if page.is_tiled]
            pages = list(itertools.takewhile(lambda page: all(page.databytecounts), tiled)) or tiled[:1]
        return jpeg_levels(path, pages, sizes)


def _is_usual(page: TiffPage) -> bool:
    is_colour = page.photometric in _COLOUR_SPACES and page.shape[2:] == (3,) and page.dtype == np.uint8
    return page.compression == COMPRESSION.JPEG and is_colour and page.tilewidth == page.tilelength
