"""Draws the viewer's tiles. Every layer is cut on the slide's own grid, so that they cannot drift apart."""

import io
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from nnunet_ext.imaging.colours import ERROR_COLOURS, IGNORED_COLOUR, Colour, other_colours
from nnunet_ext.imaging.overlays import error_kinds
from nnunet_ext.objects.borders import without_borders
from nnunet_ext.segmentation.result_folders import COMPARTMENTS_FILE, MASK_FILE, REFERENCE_FILE, TISSUE_FILE
from nnunet_ext.segmentation.tissue_map import GROUND_COLOURS
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.reader import naming_failures
from nnunet_ext.viewer.cohort import ShownSlide
from nnunet_ext.viewer.scales import DENSITY, Scale

TILE_SIDE = 512
_FILL_OPACITY, _LEFT_OUT_OPACITY = 40, 130
_COMPARTMENT_OPACITY, _OBJECT_OPACITY, _SCALE_OPACITY = 55, 150, 190
_OTHER_TISSUE_COLOUR = (90, 90, 90)
# In micrometres a pixel. From further off, a nucleus is too small to be seen.
MAX_MPP_FOR_OBJECTS = 3


@dataclass(frozen=True)
class Tile:
    """The pixels that one tile shows: a `box` of the grid `frame`."""

    frame: Frame
    box: Box

    @classmethod
    def at(cls, slide: Box, halvings: int, column: int, row: int) -> "Tile":
        """The tile in a column and row, once the slide's sides were halved that often."""
        scale = 2**halvings
        frame = Frame(math.ceil(slide.width / scale), math.ceil(slide.height / scale), scale, scale)
        return cls(frame, Box(column * TILE_SIDE, row * TILE_SIDE, TILE_SIDE, TILE_SIDE).overlap(frame.box))


def max_halvings(slide: Box) -> int:
    """How often a slide's sides are halved until it is one tile."""
    return max(0, math.ceil(math.log2(max(slide.width, slide.height) / TILE_SIDE)))


def slide_tile(shown: ShownSlide, tile: Tile) -> bytes:
    """A JPEG of the scan."""
    return _encoded(Image.fromarray(shown.scan.read(tile.frame, tile.box)), "JPEG", quality=90)


def class_tile(shown: ShownSlide, file: str, tile: Tile, hidden: set[int]) -> bytes:
    """A PNG of the classes in a mask `file`, tinted and outlined."""
    colours = shown.result.colours | ({len(shown.result.labels): IGNORED_COLOUR} if file == REFERENCE_FILE else {})
    return _encoded_png(_outlined(shown, tile, file, _without(colours, hidden), _FILL_OPACITY))


def _without(colours: Mapping[int, Colour], hidden: set[int]) -> dict[int, Colour]:
    return {label: colour for label, colour in colours.items() if label not in hidden}


def _outlined(shown: ShownSlide, tile: Tile, file: str, colours: Mapping[int, Colour], fill: int) -> Image.Image:
    with_rim = _labels(shown, tile.frame, tile.box.grown(2), file)
    labels = with_rim[2:-2, 2:-2]
    is_edge = np.zeros(labels.shape, bool)
    for neighbours in (with_rim[:-4, 2:-2], with_rim[4:, 2:-2], with_rim[2:-2, :-4], with_rim[2:-2, 4:]):
        is_edge |= labels != neighbours
    palette = {
        2 * label + on_edge: (colour, 255 if on_edge else fill)
        for label, colour in colours.items()
        for on_edge in (0, 1)
    }
    return _picture(2 * labels + is_edge, palette)


def compartment_colours(shown: ShownSlide) -> dict[str, Colour]:
    """The colour of each compartment, in the order of their labels. Those of the objects' classes come last."""
    counts = shown.result.summary.compartments
    assert counts
    *classes, other = counts.within.tissues
    colours = dict.fromkeys([*other_colours(shown.result.colours.values()), *other_colours(())])
    return dict(zip(classes, itertools.cycle(colours))) | {other: _OTHER_TISSUE_COLOUR}


def _compartments(shown: ShownSlide, tile: Tile, fill: int) -> Image.Image:
    return _outlined(shown, tile, COMPARTMENTS_FILE, dict(enumerate(compartment_colours(shown).values(), 1)), fill)


def compartment_tile(shown: ShownSlide, tile: Tile, _hidden: set[int]) -> bytes:
    """A PNG of the compartments, as far as they were measured."""
    return _encoded_png(_compartments(shown, tile, _FILL_OPACITY))


def objects_in_compartments_tile(shown: ShownSlide, tile: Tile, hidden: set[int]) -> bytes:
    """A PNG of the objects over their compartments or, from afar, of their density under the compartments' edges."""
    if max(tile.frame.resolution(shown.result.level0)) > MAX_MPP_FOR_OBJECTS:
        below, above = _density(shown, tile, hidden), _compartments(shown, tile, 0)
    else:
        below = _compartments(shown, tile, _COMPARTMENT_OPACITY)
        above = _outlined(shown, tile, MASK_FILE, _without(shown.result.colours, hidden), _OBJECT_OPACITY)
    return _encoded_png(Image.alpha_composite(below.convert("RGBA"), above.convert("RGBA")))


def density_tile(shown: ShownSlide, tile: Tile, hidden: set[int]) -> bytes:
    """A PNG of the density of the classes that are not hidden."""
    return _encoded_png(_density(shown, tile, hidden))


def _density(shown: ShownSlide, tile: Tile, hidden: set[int]) -> Image.Image:
    grid, densities = shown.density(hidden)
    steps = np.array([tile.frame.scale_y / grid.scale_y, tile.frame.scale_x / grid.scale_x])
    first = (np.array([tile.box.top, tile.box.left]) + 0.5) * steps - 0.5
    shape = (tile.box.height, tile.box.width)
    values = ndimage.affine_transform(densities, np.diag(steps), first, shape, order=1, mode="nearest")
    return _on_scale(values, DENSITY)


def _on_scale(values: NDArray[Any], scale: Scale) -> Image.Image:
    palette = {step: (colour, _SCALE_OPACITY) for step, colour in enumerate(scale.colours.values(), start=1)}
    return _picture(np.digitize(values, list(scale.colours)), palette)


def error_tile(shown: ShownSlide, tile: Tile, hidden: set[int]) -> bytes:
    """A PNG of the errors that concern a class that is not hidden."""
    truth, predicted = (_labels(shown, tile.frame, tile.box, file) for file in (REFERENCE_FILE, MASK_FILE))
    is_shown = ~np.isin(np.arange(256), [0, *hidden])
    kinds = error_kinds(truth, predicted, len(shown.result.labels)) * (is_shown[truth] | is_shown[predicted])
    return _painted(kinds, {kind: (colour, 255) for kind, colour in enumerate(ERROR_COLOURS.values(), start=1)})


def left_out_tile(shown: ShownSlide, tile: Tile, _hidden: set[int]) -> bytes:
    """A PNG of the glass, the ink and the tissue under it."""
    values = _sampled(shown, tile.frame, tile.box, TISSUE_FILE, 0)
    return _painted(values, {int(ground): (colour, _LEFT_OUT_OPACITY) for ground, colour in GROUND_COLOURS.items()})


def share_tile(shown: ShownSlide, file: str, channel: int, scale: Scale, tile: Tile, _hidden: set[int]) -> bytes:
    """A PNG of one channel of a `file` that holds shares, such as probabilities, in 255ths."""
    # A share that was rounded down, as 0.3 is, keeps its colour.
    shares = (_sampled(shown, tile.frame, tile.box, file, channel) + 0.5) / 255
    return _encoded_png(_on_scale(shares, scale))


def _labels(shown: ShownSlide, frame: Frame, box: Box, file: str) -> NDArray[np.uint8]:
    values = _sampled(shown, frame, box, file, 0)
    return without_borders(values, max(shown.result.labels.values())) if file == MASK_FILE else values


def _sampled(shown: ShownSlide, frame: Frame, box: Box, file: str, channel: int) -> NDArray[np.uint8]:
    """From the coarsest level that is as fine as `frame`."""
    levels, summary = shown.pyramid(file, channel), shown.result.summary
    finest = shown.result.frame_of(summary.tissue.grid if summary.tissue and file == TISSUE_FILE else summary.mask)
    finest = summary.compartments.frame if summary.compartments and file == COMPARTMENTS_FILE else finest
    level = int(np.clip(math.log2(frame.scale_x / max(finest.scale_x, finest.scale_y)), 0, len(levels) - 1))
    plane = levels[level]
    stored = Frame(plane.box.width, plane.box.height, finest.scale_x * 2**level, finest.scale_y * 2**level)
    rows, columns = stored.rows_under(frame, box), stored.columns_under(frame, box)
    left, top = int(columns[0]), int(rows[0])
    with naming_failures(plane.path):
        pixels = plane.pixels(Box(left, top, int(columns[-1]) - left + 1, int(rows[-1]) - top + 1))
    return pixels.take(rows - top, axis=0).take(columns - left, axis=1)


def _painted(values: NDArray[Any], palette: Mapping[int, tuple[Colour, int]]) -> bytes:
    return _encoded_png(_picture(values, palette))


def _picture(values: NDArray[Any], palette: Mapping[int, tuple[Colour, int]]) -> Image.Image:
    """`palette` has a colour and an opacity for each value that shows."""
    entries = np.zeros((256, 4), np.uint8)
    for value, (colour, opacity) in palette.items():
        entries[value] = (*colour, opacity)
    picture = Image.fromarray(values.astype(np.uint8, copy=False))
    picture.putpalette(entries[:, :3].tobytes())
    picture.info["transparency"] = entries[:, 3].tobytes()
    return picture


def _encoded_png(picture: Image.Image) -> bytes:
    return _encoded(picture, "PNG", compress_level=1)


def _encoded(picture: Image.Image, kind: str, **options: Any) -> bytes:
    encoded = io.BytesIO()
    picture.save(encoded, kind, **options)
    return encoded.getvalue()
