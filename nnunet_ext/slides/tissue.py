"""Finds tissue on a thumbnail. It errs towards tissue, since what is missed is never segmented."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from nnunet_ext.slides.geometry import Box, Extent, Frame, Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.sources.formats import ImageSource

_THUMBNAIL_MPP = 8.0
# Wider than any glass at that resolution. A coarser thumbnail would average the walls of fat away.
_THUMBNAIL_SIDE = 12_000
# In grey levels. Fat, averaged over a thumbnail's pixel, differs from glass by little more.
_MIN_TINT = 6
_BLACK = 35
# In micrometres: a gap that is closed, the side of a lumen that is filled, of one that the slide's edge cuts, and of a
# speck that is dropped; and how far from tissue a class may lie.
_GAP = 60
_LUMEN = 2000
_CUT_LUMEN = 200
_REACH = 25
_SPECK = 20
# Of an image's rim. More of it is uneven where fat or pale stroma crosses it, and less where dust lies on glass.
_UNEVEN_SHARE = 0.05


@dataclass(frozen=True)
class Tissue:
    """Where a slide has tissue: a `mask` over its `thumbnail`, both in `frame`."""

    frame: Frame
    thumbnail: NDArray[np.uint8]
    mask: NDArray[np.bool_]
    level0: Resolution

    @property
    def mpp(self) -> float:
        return max(self.frame.resolution(self.level0))

    def sharp_view(self, slide: Slide, longest_side: int) -> tuple[Frame, NDArray[np.uint8]]:
        """The slide at `longest_side`: from the thumbnail or, where that of a small slide would be blurred, anew."""
        frame = slide.thumbnail_frame(longest_side)
        if self.frame.width < frame.width:
            return frame, slide.read(frame, frame.box)
        return frame, np.asarray(Image.fromarray(self.thumbnail).resize((frame.width, frame.height), reducing_gap=2))

    def within(self, frame: Frame, box: Box, with_margin: bool = False) -> NDArray[np.bool_]:
        """Which pixels of `box` are tissue or, `with_margin`, near enough to it to be a class."""
        rows = self.frame.rows_under(frame, box)
        columns = self.frame.columns_under(frame, box)
        reach = _REACH / self.mpp if with_margin else 0
        margin = int(reach)
        top, left = max(rows[0] - margin, 0), max(columns[0] - margin, 0)
        part = self.mask[top : rows[-1] + margin + 1, left : columns[-1] + margin + 1]
        if margin and part.any() and not part.all():
            part = ndimage.distance_transform_edt(~part) <= reach
        return part.take(rows - top, axis=0).take(columns - left, axis=1)

    @cached_property
    def is_crop(self) -> bool:
        """Whether the image is a small cut through tissue, in which glass cannot be told from a lumen or from fat."""
        area = self.mask.size * self.mpp**2
        if area > _LUMEN**2:
            return False
        rims = (np.s_[0, :], np.s_[-1, :], np.s_[:, 0], np.s_[:, -1])
        fits_in_a_lumen = area <= _CUT_LUMEN**2 and not self.mask.any()
        if fits_in_a_lumen or any(self.mask[rim].any() for rim in rims):
            return True
        steps = np.concatenate([np.diff(self.thumbnail[..., 1][rim].astype(np.int16)) for rim in rims])
        return bool((np.abs(steps) >= _MIN_TINT).mean() > _UNEVEN_SHARE)

    def glass(self, frame: Frame, box: Box) -> NDArray[np.bool_]:
        """Which pixels of `box` are surely glass, and so background whatever a model says."""
        if self.is_crop:
            return np.zeros((box.height, box.width), bool)
        return ~self.within(frame, box, with_margin=True)

    def digest(self) -> str:
        """A hash of the thumbnail, which is equal for copies of one slide."""
        return hashlib.sha256(np.ascontiguousarray(self.thumbnail).data).hexdigest()[:16]

    def share_of(self, extent: Extent) -> float:
        """The share of `extent` that is tissue, from 0 to 1."""
        box = self.frame.covering(extent)
        return 0.0 if box.is_empty else float(self.mask[box.within(self.frame.box)].mean())


def find_tissue(slide: Slide, level0: Resolution) -> Tissue:
    """Reads a slide's thumbnail and finds the tissue on it."""
    frame = slide.thumbnail_frame(_THUMBNAIL_SIDE, finest_scale=_THUMBNAIL_MPP / max(level0))
    # Datasets and models know a slide by the hash of these very pixels.
    thumbnail = slide.read(frame, frame.box, directly=False)
    return Tissue(frame, thumbnail, tissue_mask(thumbnail, max(frame.resolution(level0))), level0)


def glass_in_image(pixels: NDArray[np.uint8], resolution: Resolution) -> NDArray[np.bool_]:
    """Which pixels of an image in memory `segment` would take for glass."""
    slide = Slide(Path("The image"), source=ImageSource((pixels.shape[1], pixels.shape[0]), lambda: pixels))
    return find_tissue(slide, resolution).glass(Frame.over(slide.box, 1, 1), slide.box)


def tissue_mask(thumbnail: NDArray[np.uint8], mpp: float) -> NDArray[np.bool_]:
    """Which pixels of a thumbnail are tissue: stained ones, and the fat and lumina that they enclose."""
    step = max(3, max(thumbnail.shape) // 700)
    glass = _glass_colour(thumbnail[::step, ::step].reshape(-1, 3).astype(np.int16))
    whole = Box(0, 0, thumbnail.shape[1], thumbnail.shape[0])
    mask = np.empty(thumbnail.shape[:2], bool)
    for block in whole.tiles(512):
        around = block.grown(8).overlap(whole)
        mask[block.within(whole)] = stained(thumbnail[around.within(whole)], glass)[block.within(around)]
    reach = 2 * round(_GAP / mpp / 2) + 1
    # With glass all around, so that the gap between tissue and the slide's edge stays open.
    closed = ndimage.minimum_filter(ndimage.maximum_filter(np.pad(mask, reach), reach), reach)
    mask = closed[reach:-reach, reach:-reach]
    mask = ~_without_small_areas(~mask, (_LUMEN / mpp) ** 2, (_CUT_LUMEN / mpp) ** 2)
    return _without_small_areas(mask, (_SPECK / mpp) ** 2, (_SPECK / mpp) ** 2)


def stained(pixels: NDArray[np.uint8], glass: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Which pixels differ from the colour of the `glass` as tissue does."""
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    red, green, blue = red - glass[0], green - glass[1], blue - glass[2]
    tint = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    # Pure white and black margins differ from tinted glass too, but have no colour of their own.
    coloured = (np.minimum(tint, brightest - darkest) >= _MIN_TINT) & (brightest > _BLACK)
    # Tissue without colour is dark and uneven. The edge of a margin is that too, but only as a thin line.
    uneven = ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3) >= _MIN_TINT
    return coloured | ndimage.binary_opening((green < -25) & (brightest > _BLACK) & uneven, np.ones((5, 5)))


def _glass_colour(pixels: NDArray[np.int16]) -> NDArray[np.int16]:
    """Glass may be tinted, but not magenta as H&E is. Pure white is where the scanner did not look."""
    darkest, spread = pixels.min(axis=1), np.ptp(pixels, axis=1)
    magenta = (pixels[:, 0] + pixels[:, 2]) // 2 - pixels[:, 1]
    candidates = pixels[(darkest > 180) & (darkest < 254) & (spread <= 20) & (magenta < _MIN_TINT)]
    return np.median(candidates, axis=0).astype(np.int16) if len(candidates) else np.full(3, 255, np.int16)


def _without_small_areas(mask: NDArray[np.bool_], min_inside: float, min_at_edge: float) -> NDArray[np.bool_]:
    """`mask` without connected areas of fewer pixels. One of half the mask, or that runs across it, is never small."""
    if mask.all() or not mask.any():
        return mask
    areas, count = ndimage.label(mask)
    top, bottom, left, right = areas[0], areas[-1], areas[:, 0], areas[:, -1]
    min_size = np.full(count + 1, min(min_inside, mask.size / 2))
    min_size[np.concatenate([top, bottom, left, right])] = min(min_at_edge, mask.size / 2)
    min_size[np.intersect1d(top, bottom)] = min_size[np.intersect1d(left, right)] = 0
    # In strips, since counting and indexing would each copy the whole array at 64 bits.
    strips = np.array_split(areas, 1 + areas.size // 2**22)
    kept = sum(np.bincount(strip.ravel(), minlength=count + 1) for strip in strips) >= min_size
    return mask & np.concatenate([np.asarray(kept)[strip] for strip in strips])
