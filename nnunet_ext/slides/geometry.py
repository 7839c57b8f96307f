"""The one place that converts between level-0 pixels, model pixels and micrometres.

Level-0 coordinates are continuous: pixel (0, 0) covers 0 to 1 and has its centre at 0.5.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_ext.errors import UserError

FINEST_MPP = 0.05
COARSEST_MPP = 32.0
# Coarser values in a file are print settings such as 72 dpi, not measurements.
_COARSEST_RECORDED_MPP = 10.0
# Within this much, pixels are used as they are, since resampling would only blur them.
LEVEL_TOLERANCE = 0.01


def checked_mpp(mpp: float, option: str) -> float:
    """Returns `mpp`, or refuses it in the name of `option` if no scanner could give it."""
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UserError(
            f"{option} {mpp:g} is no plausible resolution. Give micrometres per pixel, from {FINEST_MPP:g} to "
            f"{COARSEST_MPP:g}: about 0.25 at 40x and 0.5 at 20x."
        )
    return mpp


class Resolution(NamedTuple):
    """Micrometres per pixel."""

    x: float
    y: float

    @property
    def pixel_mm2(self) -> float:
        return self.x * self.y / 1e6

    def __str__(self) -> str:
        x, y = f"{self.x:.3g}", f"{self.y:.3g}"
        return f"{x} um/px" if x == y else f"{x} x {y} um/px"


def plausible(recorded: Resolution | None) -> Resolution | None:
    """The resolution that a file records, or None where that is absurd."""
    return recorded if recorded and all(FINEST_MPP <= mpp <= _COARSEST_RECORDED_MPP for mpp in recorded) else None


def parse_resolution(text: str, option: str) -> Resolution:
    """Reads "0.5" or "1.88x1.26". Errors name `option`."""
    try:
        x, _, y = text.lower().partition("x")
        return Resolution(checked_mpp(float(x), option), checked_mpp(float(y or x), option))
    except ValueError as error:
        raise UserError(
            f"{option} {text}: write micrometres per pixel with a point, as 0.5, or by axis, as 1.88x1.26."
        ) from error


class Extent(NamedTuple):
    """A rectangle in level-0 pixels."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True, order=True)
class Box:
    """A rectangle in the pixels of a `Frame`, or of one level of a pyramid."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def at_level0(cls, corner: tuple[int, int], scale: tuple[float, float], width: int, height: int) -> "Box":
        """A stored tile's place in a frame of that `scale`. Its `corner` is in level-0 pixels."""
        return cls(round(corner[0] / scale[0]), round(corner[1] / scale[1]), width, height)

    @classmethod
    def around(cls, boxes: Sequence["Box"]) -> "Box":
        """The smallest box that holds all `boxes`."""
        left, top = min(box.left for box in boxes), min(box.top for box in boxes)
        return cls(left, top, max(box.right for box in boxes) - left, max(box.bottom for box in boxes) - top)

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def is_empty(self) -> bool:
        return self.width == 0 or self.height == 0

    def overlap(self, other: "Box") -> "Box":
        """What both boxes share, which may be empty."""
        left, top = max(self.left, other.left), max(self.top, other.top)
        right, bottom = min(self.right, other.right), min(self.bottom, other.bottom)
        return Box(left, top, max(right - left, 0), max(bottom - top, 0))

    def grown(self, margin: int) -> "Box":
        """This box with `margin` added on every side."""
        return Box(self.left - margin, self.top - margin, self.width + 2 * margin, self.height + 2 * margin)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """This box's rows and columns in an array that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        columns = slice(self.left - outer.left, self.right - outer.left)
        return rows, columns

    def tiles(self, side: int) -> Iterator["Box"]:
        """Splits this box into squares, row by row, cut off at its edges."""
        for top in range(self.top, self.bottom, side):
            for left in range(self.left, self.right, side):
                yield Box(left, top, side, side).overlap(self)

    def grid_tiles(self, width: int, height: int) -> Iterator[tuple[int, int, "Box"]]:
        """The row, column and whole box of each tile that this box reaches, in a grid that starts at (0, 0)."""
        for row in range(self.top // height, math.ceil(self.bottom / height)):
            for column in range(self.left // width, math.ceil(self.right / width)):
                yield row, column, Box(column * width, row * height, width, height)


@dataclass(frozen=True)
class Frame:
    """A grid of pixels over a whole slide, each of which covers `scale_x` by `scale_y` level-0 pixels."""

    width: int
    height: int
    scale_x: float
    scale_y: float

    @classmethod
    def over(cls, level0: Box, scale_x: float, scale_y: float) -> "Frame":
        """The frame of that scale over a slide whose whole area is `level0`."""
        return cls(max(1, round(level0.width / scale_x)), max(1, round(level0.height / scale_y)), scale_x, scale_y)

    @property
    def box(self) -> Box:
        return Box(0, 0, self.width, self.height)

    def resolution(self, level0: Resolution) -> Resolution:
        """The resolution of this frame, on a slide whose own is `level0`."""
        return Resolution(level0.x * self.scale_x, level0.y * self.scale_y)

    def to_level0(self, points: ArrayLike) -> NDArray[np.float64]:
        """Converts (x, y) positions in this frame to level-0 pixels."""
        return np.multiply(points, (self.scale_x, self.scale_y))

    def extent(self, box: Box) -> Extent:
        """Converts a box of this frame to level-0 pixels."""
        return Extent(
            box.left * self.scale_x, box.top * self.scale_y, box.right * self.scale_x, box.bottom * self.scale_y
        )

    def rows_under(self, other: "Frame", box: Box) -> NDArray[np.intp]:
        """The row of this frame that holds the centre of each row of `box`, which is in `other`."""
        centres = (np.arange(box.top, box.bottom) + 0.5) * other.scale_y
        return (centres / self.scale_y).astype(np.intp).clip(0, self.height - 1)

    def columns_under(self, other: "Frame", box: Box) -> NDArray[np.intp]:
        """As `rows_under`, for columns."""
        centres = (np.arange(box.left, box.right) + 0.5) * other.scale_x
        return (centres / self.scale_x).astype(np.intp).clip(0, self.width - 1)

    def covering(self, extent: Extent) -> Box:
        """The smallest box that holds `extent`, cut off at the slide's edges."""
        left, top = int(extent.left // self.scale_x), int(extent.top // self.scale_y)
        right, bottom = math.ceil(extent.right / self.scale_x), math.ceil(extent.bottom / self.scale_y)
        return Box(left, top, max(right - left, 1), max(bottom - top, 1)).overlap(self.box)
