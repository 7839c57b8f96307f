"""A slide-sized 8-bit image on disk as compressed tiles, and its way into a pyramidal OME-TIFF and back."""

import itertools
import math
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.reader import naming_failures

TILE = 512
# Confidence is stored as log-odds, in steps of an eighth around 128, since probabilities crowd at 1.
LOG_ODDS_STEP = 1 / 8
_BLOCK = 2 * TILE
_LEVEL = 2
_EMPTY_TILE = zlib.compress(bytes(TILE * TILE))


class TiledPlane(ABC):
    """Reads compressed tiles, wherever they are kept. All is zero outside `box`."""

    box: Box

    @abstractmethod
    def _has(self, tile: Box) -> bool:
        """False for a tile of zeros."""

    @abstractmethod
    def _compressed(self, tile: Box) -> bytes: ...

    def holds_any(self, box: Box) -> bool:
        """Whether a tile under `box` is not all zeros."""
        return bool(self._tiles_under(box))

    def occupied(self, box: Box) -> Box:
        """The part of `box` around the tiles that are not all zeros."""
        tiles = self._tiles_under(box)
        return Box.around(tiles).overlap(box) if tiles else Box(0, 0, 0, 0)

    def pixels(self, box: Box) -> NDArray[np.uint8]:
        """The values in `box`."""
        pixels = np.zeros((box.height, box.width), np.uint8)
        for tile in self._tiles_under(box):
            stored = np.empty((TILE, TILE), np.uint8)
            imagecodecs.deflate_decode(self._compressed(tile), out=stored.data.cast("B"))
            shared = tile.overlap(box)
            pixels[shared.within(box)] = stored[shared.within(tile)]
        return pixels

    def _tiles_under(self, box: Box) -> list[Box]:
        box = box.overlap(self.box)
        tops, lefts = range(box.top // TILE * TILE, box.bottom, TILE), range(box.left // TILE * TILE, box.right, TILE)
        return list(filter(self._has, (Box(left, top, TILE, TILE) for top, left in itertools.product(tops, lefts))))

    def blocks(self) -> list[Box]:
        """Row by row, the blocks of one grid that hold anything but zeros."""
        return list(filter(self.holds_any, self.box.tiles(_BLOCK)))


@dataclass(frozen=True)
class TileStore(TiledPlane):
    """A plane on disk, with a file for each tile that is not all zeros. They are a TIFF's tiles, ready compressed."""

    folder: Path
    box: Box

    def _file(self, tile: Box) -> Path:
        return self.folder / f"{tile.top // TILE}_{tile.left // TILE}"

    def write(self, block: Box, pixels: NDArray[np.uint8]) -> None:
        """Writes the pixels of `block`, which starts on a tile's corner."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for tile in block.tiles(TILE):
            part = pixels[tile.within(block)]
            if part.any():
                padded = np.zeros((TILE, TILE), np.uint8)
                padded[: tile.height, : tile.width] = part
                self._file(tile).write_bytes(imagecodecs.zlibng_encode(padded.tobytes(), level=_LEVEL))
            else:
                self._file(tile).unlink(missing_ok=True)

    def _has(self, tile: Box) -> bool:
        return self._file(tile).exists()

    def _compressed(self, tile: Box) -> bytes:
        return self._file(tile).read_bytes()

    def blank(self) -> "TileStore":
        """A new plane of zeros beside this one, which goes when their common folder does."""
        return TileStore(Path(tempfile.mkdtemp(dir=self.folder.parent)), self.box)

    def encoded(self) -> Iterator[bytes]:
        """Every tile, compressed, in the order of a TIFF."""
        for tile in self.box.tiles(TILE):
            yield self._compressed(tile) if self._has(tile) else _EMPTY_TILE

    def pyramid(self, are_labels: bool) -> list["TileStore"]:
        """This level and its halvings, down to one tile and at least once. Labels are sampled, not averaged."""
        levels = [self]
        while len(levels) == 1 or max(levels[-1].box.width, levels[-1].box.height) > TILE:
            finer = levels[-1]
            coarser = TileStore(self.folder / f"level{len(levels)}", _halved(finer.box))
            for block in finer.blocks():
                pixels = finer.pixels(block)
                halved = pixels[::2, ::2] if are_labels else np.asarray(Image.fromarray(pixels).reduce(2))
                coarser.write(_halved(block), halved)
            levels.append(coarser)
        return levels


def _halved(box: Box) -> Box:
    return Box(box.left // 2, box.top // 2, (box.width + 1) // 2, (box.height + 1) // 2)


def write_ome_tiff(
    path: Path, channels: Mapping[str, list[TileStore]], resolution: Resolution, description: str
) -> None:
    """Writes a pyramidal OME-TIFF. `channels` are pyramids by name."""
    levels = list(zip(*channels.values(), strict=True))
    metadata = {
        "axes": "CYX" if len(channels) > 1 else "YX",
        "Description": description,
        "Channel": {"Name": list(channels)},
        "PhysicalSizeX": resolution.x,
        "PhysicalSizeY": resolution.y,
    }
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as file:
        for number, stores in enumerate(levels):
            plane = (stores[0].box.height, stores[0].box.width)
            file.write(
                (tile for store in stores for tile in store.encoded()),
                shape=plane if len(stores) == 1 else (len(stores), *plane),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="zlib",
                photometric="minisblack",
                resolution=(1e4 / resolution.x / 2**number, 1e4 / resolution.y / 2**number),
                resolutionunit="CENTIMETER",
                subifds=None if number else len(levels) - 1,
                subfiletype=1 if number else 0,
                metadata=None if number else metadata,
            )


class StoredPlane(TiledPlane):
    """One level of one channel of a file from `write_ome_tiff`. It holds no file open, so threads can share it."""

    def __init__(self, path: Path, page: Any) -> None:
        self.path, self.box = path, Box(0, 0, page.shape[1], page.shape[0])
        self._offsets, self._sizes = page.dataoffsets, page.databytecounts

    def _number(self, tile: Box) -> int:
        return tile.top // TILE * math.ceil(self.box.width / TILE) + tile.left // TILE

    def _has(self, tile: Box) -> bool:
        return self._sizes[self._number(tile)] != len(_EMPTY_TILE) or self._compressed(tile) != _EMPTY_TILE

    def _compressed(self, tile: Box) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self._offsets[self._number(tile)])
            return file.read(self._sizes[self._number(tile)])


def read_pyramid(path: Path, channel: int = 0) -> list[StoredPlane]:
    """The levels of one channel of a file from `write_ome_tiff`."""
    with naming_failures(path), tifffile.TiffFile(path) as file:
        return [StoredPlane(path, level.pages[channel]) for level in file.series[0].levels]


def count_channels(path: Path) -> int:
    """The number of channels in a file from `write_ome_tiff`."""
    with naming_failures(path), tifffile.TiffFile(path) as file:
        return len(file.series[0].pages)
