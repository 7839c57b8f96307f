"""The file formats of slides, each as levels of RGB pixels."""

import math
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import openslide
import tifffile
import zarr
from defusedxml import ElementTree
from numpy.typing import NDArray
from PIL import Image

from nnunet_ext.errors import FileError
from nnunet_ext.images import IMAGE_SUFFIXES, on_white, read_rgb
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.levels import Size, true_downsamples

SLIDE_SUFFIXES = IMAGE_SUFFIXES | {".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".btf", ".dcm"}
_MICROMETRES = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "centimeter": 1e4, "inch": 25400}
WHITE: tuple[int, ...] = (255, 255, 255)


class Source(Protocol):
    sizes: list[Size]
    downsamples: list[float]
    resolution: Resolution | None
    background: tuple[int, ...]
    # Where the scanned area starts, in level-0 pixels. QuPath counts from there.
    origin: tuple[int, int]

    def read(self, level: int, box: Box) -> NDArray[np.uint8]:
        """`box` is in the level's own pixels, and inside it."""

    def close(self) -> None: ...


def _from_pixels_per_unit(x: float, y: float, unit: str) -> Resolution | None:
    return Resolution(_MICROMETRES[unit] / x, _MICROMETRES[unit] / y) if x and y and unit in _MICROMETRES else None


class OpenSlideSource:
    def __init__(self, path: Path) -> None:
        self._slide = openslide.OpenSlide(path)
        properties = self._slide.properties
        self.sizes = list(self._slide.level_dimensions)
        self.downsamples = true_downsamples(self.sizes, int(properties.get("openslide.level[0].tile-width", 512)))
        self.background = tuple(bytes.fromhex(properties.get("openslide.background-color", "FFFFFF")))
        self.origin = (int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0)))
        x, y = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        per_unit_x, per_unit_y = (float(properties.get(f"tiff.{axis}Resolution", 0)) for axis in "XY")
        unit = properties.get("tiff.ResolutionUnit", "")
        self.resolution = Resolution(x, y or x) if x else _from_pixels_per_unit(per_unit_x, per_unit_y, unit)

    def read(self, level: int, box: Box) -> NDArray[np.uint8]:
        # OpenSlide divides the position by its own downsample, right or wrong, so multiply by that one.
        believed = self._slide.level_downsamples[level]
        region = self._slide.read_region(
            (round(box.left * believed), round(box.top * believed)), level, (box.width, box.height)
        )
        canvas = Image.new("RGB", region.size, self.background)
        canvas.paste(region, mask=region)
        return np.asarray(canvas)

    def close(self) -> None:
        self._slide.close()


class TiffLevels:
    """The first image of a TIFF file, read by region as (rows, columns, samples)."""

    def __init__(self, path: Path) -> None:
        self.file = tifffile.TiffFile(path)
        self.series = self.file.series[0]
        lengths = dict(zip(self.series.axes, self.series.shape, strict=True))
        others = [axis for axis in lengths if axis not in "YX"]
        if len(others) > 1 or not set(others) <= set("SC"):
            self.file.close()
            raise FileError(path, f"is a stack with the axes {self.series.axes}. Export one plane of it.")
        self.samples = math.prod(lengths[axis] for axis in others)
        axes = self.series.axes
        self.sizes = [(level.shape[axes.index("X")], level.shape[axes.index("Y")]) for level in self.series.levels]
        self.tile = self.series.keyframe.tilewidth or 512

    def arrays(self, fill: int) -> list[Any]:
        """`fill` stands in for tiles that were never written."""
        return [
            zarr.open(self.series.aszarr(level=level, fillvalue=fill), mode="r") for level in range(len(self.sizes))
        ]

    def region(self, array: Any, box: Box) -> NDArray[Any]:
        axes = self.series.axes
        spans = {"Y": slice(box.top, box.bottom), "X": slice(box.left, box.right)}
        pixels = array[tuple(spans.get(axis, slice(None)) for axis in axes)]
        return np.atleast_3d(np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1)))


class TiffSource:
    """OME-TIFF and other files whose pyramid is in SubIFDs, of which OpenSlide sees only the first level."""

    background = WHITE
    origin = (0, 0)

    def __init__(self, path: Path) -> None:
        self._levels = TiffLevels(path)
        if self._levels.samples not in (3, 4) or self._levels.series.dtype != np.uint8:
            self.close()
            raise FileError(path, "is not 8-bit RGB. Export the slide as 8-bit RGB.")
        self._arrays = self._levels.arrays(fill=255)
        self.sizes = self._levels.sizes
        self.downsamples = true_downsamples(self.sizes, self._levels.tile)
        self.resolution = tiff_resolution(self._levels.file)

    def read(self, level: int, box: Box) -> NDArray[np.uint8]:
        pixels = self._levels.region(self._arrays[level], box)
        return pixels if pixels.shape[2] == 3 else on_white(pixels[..., :3], pixels[..., 3] / 255)

    def close(self) -> None:
        self._levels.file.close()


def tiff_resolution(file: tifffile.TiffFile) -> Resolution | None:
    if file.ome_metadata:
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        if pixels is not None and "PhysicalSizeX" in pixels.attrib:
            x, y = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _MICROMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return Resolution(x, y or x)
    page = file.pages.first
    return _from_pixels_per_unit(*page.resolution, tifffile.RESUNIT(page.resolutionunit).name.lower())


class ImageSource:
    """An ordinary image, held in memory."""

    background = WHITE
    origin = (0, 0)

    def __init__(self, path: Path, resolution: Resolution | None = None) -> None:
        self._pixels = read_rgb(path)
        self.sizes = [(self._pixels.shape[1], self._pixels.shape[0])]
        self.downsamples = [1.0]
        self.resolution = resolution

    def read(self, level: int, box: Box) -> NDArray[np.uint8]:
        return self._pixels[box.top : box.bottom, box.left : box.right]

    def close(self) -> None:
        pass


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_source(path: Path) -> Source:
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in (None, "generic-tiff"):
        return OpenSlideSource(path)
    if not is_tiff(path):
        return ImageSource(path)
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        is_large = page.imagewidth * page.imagelength > 2**26
        if file.is_ome or page.subifds or (is_large and vendor is None):
            return TiffSource(path)
        return OpenSlideSource(path) if vendor else ImageSource(path, tiff_resolution(file))
