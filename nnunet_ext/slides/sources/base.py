"""What every format gives: its scenes, and the pixels of one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.levels import Size
from nnunet_ext.slides.sources.jpeg_tiles import JpegTiles

# The length of each unit, as TIFF, ImageJ, OME-XML and OME-Zarr spell it.
MICROMETRES = {
    "picometer": 1e-6,
    "angstrom": 1e-4,
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", "micrometer", "\\u00b5m"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    "inch": 25400.0,
    "decimeter": 1e5,
    **dict.fromkeys(("m", "meter"), 1e6),
}


def from_pixels_per_unit(x: float, y: float, unit: str) -> Resolution | None:
    length = MICROMETRES.get(unit.lower())
    return Resolution(length / x, length / y) if length and x and y else None


class Source(ABC):
    """One scene of a file. `downsamples` has the levels that can be used."""

    sizes: list[Size]
    downsamples: dict[int, float]
    resolution: Resolution | None
    background: tuple[int, ...] = (255, 255, 255)
    # Where the scanned area starts, in level-0 pixels. QuPath and HALO count from there.
    origin: tuple[int, int] = (0, 0)
    # Its width and height, where it is not the whole image.
    scanned_size: Size | None = None
    # How far the image's centre is from the glass's, in nanometres. Hamamatsu's viewer counts from the latter.
    centre_offset: tuple[float, float] | None = None

    # By level, where its tiles can be decoded without the format's own reader.
    jpeg_tiles: Mapping[int, JpegTiles] = MappingProxyType({})

    @property
    def thumbnail_downsamples(self) -> dict[int, float]:
        """Those by which the thumbnail is made. Stored datasets know a slide by its hash, so they must not change."""
        return self.downsamples

    @abstractmethod
    def read(self, level: int, box: Box) -> NDArray[np.uint8]:
        """`box` is in the level's own pixels, and inside it."""

    @abstractmethod
    def close(self) -> None: ...
