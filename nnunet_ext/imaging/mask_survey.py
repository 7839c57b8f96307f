"""What one mask holds, which is all that its cohort's legend is decided from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_ext.imaging.images import Pixels, decode_mask, full_scale
from nnunet_ext.imaging.mask_values import shown_values

# Of 255: how far from black or white a tone still counts as that one, and how little a flat area varies.
_NEAR = 32
_FLAT = 8


@dataclass(frozen=True)
class MaskSurvey:
    """The values in one mask, and how much of it each covers.

    `values` are as shown. `palette` gives the value that each of the mask's palette indices shows as. `has_soft_edges`
    means black and white with greys only along the edges between them. `areas` has the pixels of each value or, with a
    palette, of each index.
    """

    values: frozenset[int]
    palette: dict[int, int]
    has_soft_edges: bool
    areas: dict[int, int]

    @property
    def white(self) -> int:
        return full_scale(max(self.values))

    @property
    def is_nearly_two_tone(self) -> bool:
        """Whether it has a value near white, and none that is far from both black and white."""
        tones = [value * 255 // self.white for value in self.values]
        return 255 - _NEAR < max(tones) <= 255 and all(tone < _NEAR or tone > 255 - _NEAR for tone in tones)


def survey_image(path: Path) -> tuple[MaskSurvey, tuple[int, ...]]:
    """Surveys a mask file that is read whole. Also returns its (height, width)."""
    pixels, palette = decode_mask(path)
    return survey_blocks(path, [pixels], palette), pixels.shape[:2]


def survey_blocks(path: Path, blocks: Iterable[Pixels], palette: Pixels | None) -> MaskSurvey:
    """Surveys the mask that `blocks` make up, each as (height, width, samples)."""
    values: set[int] = set()
    entries: dict[int, int] = {}
    areas = Counter[int]()
    greys = flat_greys = total = 0
    for pixels in blocks:
        area = pixels.shape[0] * pixels.shape[1]
        total += area
        if pixels.min() == pixels.max():
            pixels = pixels[:1, :1]
        shown = shown_values(path, pixels, palette)
        stored, counts = np.unique(shown if palette is None else pixels, return_counts=True)
        # A block of one value has been cut down to a pixel.
        areas.update(dict(zip(stored.tolist(), (counts * (area // shown.size)).tolist(), strict=True)))
        present = stored.tolist() if palette is None else np.unique(shown).tolist()
        values.update(present)
        if palette is not None:
            colours = shown_values(path, stored[None, :, None], palette)[0]
            entries |= zip(stored.tolist(), colours.tolist(), strict=True)
        if len(present) > 2 and 0 <= present[0] <= present[-1] <= 65535:
            tones = (shown // (full_scale(present[-1]) // 255)).astype(np.uint8)
            is_grey = (tones >= _NEAR) & (tones <= 255 - _NEAR)
            if is_grey.any():
                spread = ndimage.maximum_filter(tones, 3) - ndimage.minimum_filter(tones, 3)
                greys += int(is_grey.sum())
                flat_greys += int((is_grey & (spread <= _FLAT)).sum())
    white = full_scale(max(values))
    tones_between = [value for value in values if _NEAR <= value * 255 // white <= 255 - _NEAR]
    # A further class or an object has a flat inside, a thin one has a single grey, and a photograph is mostly grey.
    are_edges = len(tones_between) >= 3 and flat_greys < 0.1 * greys and greys < 0.3 * total
    spans_black_to_white = min(values) * 255 // white < _NEAR and white // 2 < max(values) <= white
    return MaskSurvey(frozenset(values), entries, are_edges and spans_black_to_white, dict(areas))
