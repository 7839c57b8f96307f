"""A slide-sized 8-bit image on disk as compressed tiles, and its way into a pyramidal OME-TIFF."""

import itertools
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from nnunet_ext.slides.geometry import Box, Resolution

TILE = 512
_BLOCK = 2 * TILE
_EMPTY_TILE = zlib.compress(bytes(TILE * TILE))


@dataclass(frozen=True)
class TileStore:
    """Tiles of zeros have no file, so glass costs nothing. The files are the TIFF's tiles, ready compressed."""

    folder: Path
    box: Box
    dtype: DTypeLike = np.uint8

    def _file(self, tile: Box) -> Path:
        return self.folder / f"{tile.top // TILE}_{tile.left // TILE}"

    def write(self, block: Box, pixels: NDArray[Any]) -> None:
        """`block` starts on a tile's corner."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for tile in block.tiles(TILE):
            part = pixels[tile.within(block)]
            if part.any():
                padded = np.pad(part.astype(self.dtype, copy=False), ((0, TILE - tile.height), (0, TILE - tile.width)))
                self._file(tile).write_bytes(zlib.compress(padded.tobytes(), 1))
            else:
                self._file(tile).unlink(missing_ok=True)

    def read(self, box: Box) -> NDArray[Any] | None:
        """None where all is zero."""
        return self.pixels(box) if self._tiles_under(box) else None

    def pixels(self, box: Box) -> NDArray[Any]:
        pixels = np.zeros((box.height, box.width), self.dtype)
        for tile in self._tiles_under(box):
            stored = np.frombuffer(zlib.decompress(self._file(tile).read_bytes()), self.dtype).reshape(TILE, TILE)
            shared = tile.overlap(box)
            pixels[shared.within(box)] = stored[shared.within(tile)]
        return pixels

    def _tiles_under(self, box: Box) -> list[Box]:
        """Those that have a file."""
        tops, lefts = range(box.top // TILE * TILE, box.bottom, TILE), range(box.left // TILE * TILE, box.right, TILE)
        tiles = (Box(left, top, TILE, TILE) for top, left in itertools.product(tops, lefts))
        return [tile for tile in tiles if self._file(tile).exists()]

    def blocks(self) -> list[Box]:
        return [block for block in self.box.tiles(_BLOCK) if self._tiles_under(block)]

    def blank(self, dtype: DTypeLike) -> "TileStore":
        """Beside this one, so it goes when their common folder does."""
        return TileStore(Path(tempfile.mkdtemp(dir=self.folder.parent)), self.box, dtype)

    def encoded(self) -> Iterator[bytes]:
        for tile in self.box.tiles(TILE):
            yield file.read_bytes() if (file := self._file(tile)).exists() else _EMPTY_TILE

    def pyramid(self, are_labels: bool) -> list["TileStore"]:
        """This level and its halvings, down to one tile and at least once. Labels are sampled, not averaged."""
        levels = [self]
        while len(levels) == 1 or max(levels[-1].box.width, levels[-1].box.height) > TILE:
            finer = levels[-1]
            coarser = TileStore(self.folder / f"level{len(levels)}", _halved(finer.box))
            for block in finer.box.tiles(2 * TILE):
                if (pixels := finer.read(block)) is not None:
                    coarser.write(
                        _halved(block),
                        pixels[::2, ::2] if are_labels else np.asarray(Image.fromarray(pixels).reduce(2)),
                    )
            levels.append(coarser)
        return levels


def _halved(box: Box) -> Box:
    return Box(box.left // 2, box.top // 2, (box.width + 1) // 2, (box.height + 1) // 2)


def write_ome_tiff(
    path: Path, channels: Mapping[str, list[TileStore]], resolution: Resolution, description: str
) -> None:
    """`channels` are pyramids by name."""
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
