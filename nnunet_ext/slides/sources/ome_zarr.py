"""OME-Zarr 0.4 and 0.5: one image, or the series that bioformats2raw writes."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from defusedxml import ElementTree
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import Pixels
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.levels import is_rounded_from, possible_downsamples, true_downsamples
from nnunet_ext.slides.sources.base import MICROMETRES, Scene, Source

_VERSIONS = ("0.4", "0.5")
_CONVERT = "Convert the slide again with a current bioformats2raw, or export it as OME-TIFF."


class _Axis(BaseModel):
    name: str
    type: str | None = None
    unit: str | None = None

    @property
    def is_channel(self) -> bool:
        return self.type == "channel" or (not self.type and self.name.lower() == "c")


class _Scale(BaseModel):
    type: Literal["scale"]
    scale: list[PositiveFloat]


class _Translation(BaseModel):
    type: Literal["translation"]
    translation: list[float]


class _Identity(BaseModel):
    type: Literal["identity"]


class _Placed(BaseModel):
    """A level, or all levels, with the steps that lead from its pixels to physical space."""

    steps: list[_Scale | _Translation | _Identity] = Field([], alias="coordinateTransformations")

    @property
    def has_scale(self) -> bool:
        return any(isinstance(step, _Scale) for step in self.steps)

    def scale(self, axis: int) -> float:
        return math.prod(step.scale[axis] for step in self.steps if isinstance(step, _Scale))

    def shift(self, axis: int) -> float:
        return sum(step.translation[axis] for step in self.steps if isinstance(step, _Translation))


class _Dataset(_Placed):
    path: str


class _Multiscale(_Placed):
    name: str | None = None
    axes: list[_Axis]
    datasets: list[_Dataset] = Field(min_length=1)


def _metadata(group: Any) -> dict[str, Any]:
    """Version 0.5 moved it under a key of its own."""
    return dict(group.attrs.get("ome", group.attrs))


def _image_groups(path: Path) -> list[Any]:
    root = zarr.open(path, mode="r")
    metadata = _metadata(root)
    if "plate" in metadata or "well" in metadata:
        raise FileError(path, "is a plate or a well of several images. Give the folders of the images themselves.")
    if "multiscales" in metadata:
        return [root]
    if "bioformats2raw.layout" not in metadata or not isinstance(root, zarr.Group):
        raise FileError(path, f"is a Zarr folder, but describes no OME image. {_CONVERT}")
    listed = _metadata(root["OME"]).get("series") if "OME" in root else None
    names = listed or sorted((entry.name for entry in path.iterdir() if entry.name.isdecimal()), key=int)
    if not names or not all(name in root for name in names):
        raise FileError(path, "lacks some of its series. Copy it again whole.")
    return [root[name] for name in names]


def _multiscale_of(path: Path, group: Any) -> _Multiscale:
    metadata = _metadata(group)
    # Further ones are other pyramids of the same image, and the specification takes the first.
    first = metadata["multiscales"][0]
    version = metadata.get("version") or first.get("version")
    if version and version not in _VERSIONS:
        raise FileError(path, f"is OME-Zarr {version}, and only {' and '.join(_VERSIONS)} are read. {_CONVERT}")
    try:
        return _Multiscale.model_validate(first)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise FileError(path, f"has no valid OME-Zarr metadata under `{key}`. {_CONVERT}") from error


class _Image:
    """The levels of one image, whose axes can be in any order."""

    def __init__(self, path: Path, group: Any) -> None:
        self._multiscale = _multiscale_of(path, group)
        self.name = self._multiscale.name
        self._arrays = [group[dataset.path] for dataset in self._multiscale.datasets]
        if any(array.ndim != len(self._multiscale.axes) for array in self._arrays):
            raise FileError(path, f"describes other axes than its arrays have. {_CONVERT}")
        self._plane = self._x, self._y = _plane_among(path, self._multiscale.axes)
        self.sizes = [(array.shape[self._x], array.shape[self._y]) for array in self._arrays]
        if self.sizes[0] != max(self.sizes):
            raise FileError(path, f"does not list its largest level first. {_CONVERT}")

    @property
    def is_one_plane(self) -> bool:
        """Whether it is grey or RGB, at one time and depth."""
        return all(
            length == 1 or (length == 3 and axis.is_channel)
            for number, (axis, length) in enumerate(zip(self._multiscale.axes, self._arrays[0].shape, strict=True))
            if number not in self._plane
        )

    @property
    def resolution(self) -> Resolution | None:
        """Without a unit, a scale only compares the levels."""
        whole, finest = self._multiscale, self._multiscale.datasets[0]
        x, y = (
            finest.scale(axis) * whole.scale(axis) * MICROMETRES.get(whole.axes[axis].unit or "", 0)
            for axis in self._plane
        )
        return Resolution(x, y) if x and y and (finest.has_scale or whole.has_scale) else None

    def downsamples(self) -> dict[int, float]:
        """By level: what its scale says, if its size agrees, and else what its size says."""
        full, finest = self.sizes[0], self._multiscale.datasets[0]
        tile = self._arrays[0].chunks[self._x]
        # Rounding changes the scale of the longer side least.
        longer = self._plane[full.index(max(full))]
        by_size = true_downsamples(self.sizes, tile)
        downsamples = {}
        for level, (dataset, size) in enumerate(zip(self._multiscale.datasets, self.sizes, strict=True)):
            # Half a pixel tells only that centres are meant. With more, the level shows another area.
            if any(abs(dataset.shift(axis) - finest.shift(axis)) > dataset.scale(axis) for axis in self._plane):
                continue
            stated = round(dataset.scale(longer) / finest.scale(longer), 9)
            if stated > 1 and (is_rounded_from(full, size, stated) or stated in possible_downsamples(full, size, tile)):
                downsamples[level] = stated
            elif level in by_size:
                downsamples[level] = by_size[level]
        return downsamples

    def region(self, level: int, box: Box) -> Pixels:
        """The stored (rows, columns, channels)."""
        spans = {self._y: slice(box.top, box.bottom), self._x: slice(box.left, box.right)}
        array = self._arrays[level]
        pixels = array[tuple(spans.get(axis, slice(None)) for axis in range(array.ndim))]
        return np.moveaxis(pixels, (self._y, self._x), (0, 1)).reshape(box.height, box.width, -1)


def _plane_among(path: Path, axes: list[_Axis]) -> tuple[int, int]:
    """The numbers of the x and the y axis. Under other names, they are the last and the last but one in space."""
    names = [axis.name.lower() for axis in axes]
    if "x" in names and "y" in names:
        return names.index("x"), names.index("y")
    in_space = [number for number, axis in enumerate(axes) if axis.type == "space"]
    if len(in_space) < 2 or {"x", "y"} & set(names):
        raise FileError(path, f"has no x and y among its axes ({', '.join(names)}). {_CONVERT}")
    return in_space[-1], in_space[-2]


def zarr_scenes(path: Path) -> list[Scene]:
    """The images in an OME-Zarr folder."""
    images = [_Image(path, group) for group in _image_groups(path)]
    names = _names_in_xml(path)
    if len(names) != len(images):
        names = [""] * len(images)
    return [
        Scene(index, image.name or names[index], image.sizes[0], image.resolution) for index, image in enumerate(images)
    ]


def _names_in_xml(path: Path) -> list[str]:
    """By series. They tell a label from a scan."""
    file = path / "OME" / "METADATA.ome.xml"
    images = ElementTree.parse(file).findall("{*}Image") if file.is_file() else []
    return [image.get("Name", "") for image in images]


class ZarrSource(Source):
    """One image of an OME-Zarr folder, as RGB."""

    def __init__(self, path: Path, scene: int) -> None:
        self._image = _Image(path, _image_groups(path)[scene])
        if not self._image.is_one_plane:
            raise FileError(path, "is a stack of planes, times or channels. Export one RGB plane of it.")
        self.sizes = self._image.sizes
        self.downsamples = self._image.downsamples()
        self.resolution = self._image.resolution
        self._range = self._pixel_range(path, self._image.region)

    @property
    def thumbnail_downsamples(self) -> dict[int, float]:
        """The mean ratio of the sizes, where that is less than a pixel off at the far edge."""
        width, height = self.sizes[0]
        downsamples = dict(self.downsamples)
        for level, downsample in self.downsamples.items():
            size = self.sizes[level]
            if is_rounded_from((width, height), size, downsample):
                downsamples[level] = (width / size[0] + height / size[1]) / 2
        return downsamples

    def read(self, level: int, box: Box) -> NDArray[np.uint8]:
        return self._range.to_rgb(self._image.region(level, box))
