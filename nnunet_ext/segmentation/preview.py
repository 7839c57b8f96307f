"""A slide's overlays, with a legend and a scale bar."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from nnunet_ext.imaging.colours import IGNORED_COLOUR, Colour, error_key
from nnunet_ext.imaging.images import write_png
from nnunet_ext.imaging.overlays import error_overlay, labels_overlay, outline_onto, overlay
from nnunet_ext.segmentation.result_folders import REFERENCE_FILE
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.segmentation.tissue_map import GROUND_COLOURS, Ground
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.regions import Regions
from nnunet_ext.slides.tile_store import TiledPlane, read_pyramid
from nnunet_ext.slides.tissue import Tissue
from nnunet_ext.storage.files import atomic_path

_SIDE = 1400
_PANEL_SIDE = 480
# A larger image keeps its size, since enlarging it would take longer than segmenting it.
_MIN_SIDE = 200
_LINE = 34
# Under a narrower picture, the scale bar, the notice and each class get a line of their own, in smaller letters.
_WIDE, _NARROW = 700, 224
_GUTTER = 8
_GLASS_OPACITY, _GREYED_GLASS = 50, (209, 209, 209)


def write_preview(
    path: Path,
    slide: Slide,
    tissue: Tissue,
    pyramid: Sequence[TiledPlane],
    labels: Mapping[str, int],
    colours: Mapping[int, Colour],
    level0: Resolution,
    regions: Regions | None,
) -> None:
    """Writes the slide with its classes, its tissue's edge, its ink and its regions, into the draft of a result."""
    level = pyramid[_level_for(pyramid, _SIDE)]
    side = min(max(slide.box.width, slide.box.height, _MIN_SIDE), _SIDE)
    classes = level.pixels(level.box)
    picture = overlay(_view(slide, tissue, level0, side), classes, colours, side)
    legend = {name: colours[label] for name, label in labels.items() if label}
    legend |= _draw_tissue(picture, tissue, classes > 0)
    if regions:
        frame = slide.thumbnail_frame(side)
        outline_onto(picture, regions.within(frame, frame.box), (0, 0, 0))
    _write_sheet(path, picture, slide.box.width * level0.x / picture.width, legend)


def _draw_tissue(picture: Image.Image, tissue: Tissue, is_class: NDArray[np.bool_]) -> dict[str, Colour]:
    """Hatches what ink covers and greys the glass. Returns their entries in the legend."""

    def fitted(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray(Image.fromarray(mask).resize(picture.size, Image.Resampling.NEAREST))

    parts = {Ground.GLASS: ~tissue.mask}
    if tissue.covered is not None and tissue.under_ink is not None:
        parts |= {Ground.INK_ON_GLASS: tissue.covered & ~tissue.under_ink, Ground.TISSUE_UNDER_INK: tissue.under_ink}
    legend = {}
    for ground, mask in parts.items():
        if not mask.any():
            continue
        inside = fitted(mask) & ~fitted(is_class)
        if ground == Ground.GLASS:
            picture.paste(GROUND_COLOURS[ground], mask=Image.fromarray(inside * np.uint8(_GLASS_OPACITY)))
            legend["not tissue"] = _GREYED_GLASS
        else:
            is_hatched = np.add.outer(np.arange(picture.height), np.arange(picture.width)) % 8 < 3
            picture.paste(GROUND_COLOURS[ground], mask=Image.fromarray(inside & is_hatched))
            outline_onto(picture, mask, GROUND_COLOURS[ground])
            legend[ground.title] = GROUND_COLOURS[ground]
    return legend


def write_comparison(path: Path, slide: Slide, tissue: Tissue, result: StoredResult) -> None:
    """Writes the slide, its reference, the prediction and its errors, side by side."""
    level = _level_for(result.mask, _PANEL_SIDE)
    box = result.mask[level].box
    ignored = len(result.labels)
    truth, predicted = read_pyramid(result.folder / REFERENCE_FILE)[level].pixels(box), result.classes_in(box, level)
    view = _view(slide, tissue, result.level0, _PANEL_SIDE)
    panels = {
        "Slide": overlay(view, truth, {}, _PANEL_SIDE),
        "Reference": labels_overlay(view, truth, result.colours, ignored, _PANEL_SIDE),
        "Prediction": overlay(view, predicted, result.colours, _PANEL_SIDE),
        "Errors": error_overlay(view, truth, predicted, ignored, _PANEL_SIDE),
    }
    width, height = panels["Slide"].size
    step = max(width, 100) + _GUTTER
    row = Image.new("RGB", (len(panels) * step - _GUTTER, height + _LINE), "white")
    for number, (title, panel) in enumerate(panels.items()):
        row.paste(panel, (number * step, _LINE))
        ImageDraw.Draw(row).text((number * step + 4, 8), title, "black", ImageFont.load_default(17))
    legend = {name: result.colours[label] for name, label in result.labels.items() if label}
    legend |= {"not scored": IGNORED_COLOUR} if (truth == ignored).any() else {}
    legend |= error_key(len(result.colours))
    with atomic_path(path) as partial:
        _write_sheet(partial, row, slide.box.width * result.level0.x / width, legend)


def _level_for(pyramid: Sequence[TiledPlane], side: int) -> int:
    return next(level for level, plane in enumerate(pyramid) if max(plane.box.width, plane.box.height) <= 2 * side)


def _view(slide: Slide, tissue: Tissue, level0: Resolution, side: int) -> NDArray[np.uint8]:
    """True to scale in both directions, also where pixels are not square."""
    view = Image.fromarray(tissue.sharp_view(slide, side)[1])
    return np.asarray(view.resize((view.width, max(1, round(view.height * level0.y / level0.x)))))


def _write_sheet(path: Path, picture: Image.Image, micrometres_a_pixel: float, legend: Mapping[str, Colour]) -> None:
    caption = _caption(picture.width, micrometres_a_pixel, tuple(legend.items()))
    sheet = Image.new("RGB", (caption.width, picture.height + caption.height), "white")
    sheet.paste(picture)
    sheet.paste(caption, (0, picture.height))
    write_png(path, np.asarray(sheet))


@lru_cache(maxsize=8)
def _caption(width: int, micrometres_a_pixel: float, legend: tuple[tuple[str, Colour], ...]) -> Image.Image:
    """The scale bar, the notice and the legend, which a cohort of small images has in common."""
    is_wide = width >= _WIDE
    size, line, columns, max_bar, notice_line = (17, _LINE, 4, 180, 0) if is_wide else (12, 19, 1, 120, 1)
    font = ImageFont.load_default(size)
    entry = max((math.ceil(font.getlength(name)) for name, _ in legend), default=0) + 44
    width = max(width, _NARROW, entry)
    columns = min(columns, width // entry)
    caption = Image.new("RGB", (width, line * (1 + notice_line + math.ceil(len(legend) / columns))), "white")
    draw = ImageDraw.Draw(caption)
    length = _round_length(max_bar * micrometres_a_pixel)
    end, middle = 12 + length / micrometres_a_pixel, line // 2
    draw.rectangle((12, middle - 2, end, middle + 2), "black")
    draw.text((end + 8, middle), f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} um", "black", font, "lm")
    place, anchor = ((width - 12, middle), "rm") if is_wide else ((12, caption.height - line + middle), "lm")
    draw.text(place, RESEARCH_ONLY, "#58626c", font, anchor)
    for position, (name, colour) in enumerate(legend):
        left, y = 12 + position % columns * width // columns, middle + line * (1 + position // columns)
        draw.rectangle((left, y - size // 2, left + size - 1, y + size // 2), colour, "black")
        draw.text((left + size + 7, y), name, "black", font, "lm")
    return caption


def _round_length(limit: float) -> float:
    power = 10.0 ** math.floor(math.log10(limit))
    return max(step * power for step in (1, 2, 5) if step * power <= limit)
