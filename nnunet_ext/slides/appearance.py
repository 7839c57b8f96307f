"""A few numbers for how tissue looks, by which a slide is compared with a model's training images."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import ndimage, special

from nnunet_ext.slides.geometry import Box

Item = TypeVar("Item")
Appearance = dict[str, float]
PATCH = 256
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_MIN_STAINED_SHARE = 0.2
# As rare as three standard deviations.
_CONFIDENCE = 0.99865
_MIN_SAMPLES = 5


@dataclass(frozen=True)
class _Trait:
    """One number of an appearance. `min_deviation` keeps uniform training images from flagging what nobody sees.

    `lower` and `higher` say how a slide then looks, and `measure` names the number.
    """

    kind: str
    lower: str
    higher: str
    measure: str
    min_deviation: float


# Each is the logarithm of a density or of a ratio.
_TRAITS = {
    "density": _Trait("stain", "is paler", "is darker", "optical density", 0.1),
    "red_to_green": _Trait("stain", "is pinker", "is bluer", "ratio of red to green absorbance", 0.05),
    "blue_to_green": _Trait("stain", "is less yellow", "is yellower", "ratio of blue to green absorbance", 0.05),
    "fine_detail": _Trait("sharpness", "is more blurred", "is sharper or noisier", "fine detail", 0.08),
    "dark_spots": _Trait(
        "resolution",
        "has fewer dark spots",
        "has more dark spots",
        "number of such spots, mostly nuclei, per area",
        0.05,
    ),
}


@dataclass(frozen=True)
class Departure:
    """A trait that is `factor` times the training images'. `kind` is `stain`, `sharpness` or `resolution`."""

    kind: str
    factor: float
    finding: str


def decimals_apart(value: float, limit: float, fewest: int) -> int:
    """The decimals that a sentence needs, lest a value beyond its limit seem to equal it."""
    return next((count for count in range(fewest, 6) if f"{value:.{count}f}" != f"{limit:.{count}f}"), 6)


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of `items`, spread evenly over them."""
    return [items[index * len(items) // count] for index in range(count)] if len(items) > count else list(items)


def patches_of(whole: Box) -> list[Box]:
    """Splits a box into patches, without the slivers at its far edges."""
    min_width, min_height = min(PATCH // 2, whole.width), min(PATCH // 2, whole.height)
    return [box for box in whole.tiles(PATCH) if box.width >= min_width and box.height >= min_height]


def appearance_of(patches: Iterable[NDArray[np.uint8]]) -> Appearance | None:
    """Each trait's median over the stained `patches`, which are at the model's resolution. None if none is stained."""
    rows = [traits for patch in patches if (traits := _traits_of(patch)) is not None]
    return dict(zip(_TRAITS, np.median(rows, axis=0).tolist(), strict=True)) if rows else None


def _traits_of(pixels: NDArray[np.uint8]) -> NDArray[np.float64] | None:
    channels = np.ascontiguousarray(np.moveaxis(pixels, 2, 0))
    brightest, darkest = channels.max(axis=0), channels.min(axis=0)
    stained = (brightest - darkest >= 8) & (darkest < 235) & (brightest > 35)
    if stained.mean() < _MIN_STAINED_SHARE:
        return None
    red, green, blue = (float(_DENSITY.take(channel[stained]).mean()) + 1e-3 for channel in channels)
    grey = channels.mean(axis=0, dtype=np.float32)
    fine, coarse = ndimage.gaussian_filter(grey, 1), ndimage.gaussian_filter(grey, 2)
    finest_band, next_band = (float(band[stained].std()) + 1e-3 for band in (grey - fine, fine - coarse))
    spots = np.count_nonzero((_lowest_around(coarse) == coarse) & stained)
    density = (red + green + blue) / 3
    return np.log([density, red / green, blue / green, finest_band / next_band, (spots + 1) / stained.sum()])


def _lowest_around(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """SciPy's minimum filter of 3 x 3 pixels, several times as fast."""
    padded = np.pad(values, 1, "edge")
    rows = np.minimum(np.minimum(padded[:-2], padded[1:-1]), padded[2:])
    return np.minimum(np.minimum(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


class UsualAppearance(BaseModel):
    """How a model's training images look: by trait, the range in which a further image like them lies."""

    format_version: Literal[1] = 1
    ranges: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, samples: Sequence[Appearance]) -> Self:
        """Fits the ranges as Student's prediction intervals. Too few samples give none."""
        count = len(samples)
        if count < _MIN_SAMPLES:
            return cls(ranges={})
        deviations = special.stdtrit(count - 1, _CONFIDENCE) * math.sqrt(1 + 1 / count)
        ranges = {}
        for name, trait in _TRAITS.items():
            values = np.array([sample[name] for sample in samples])
            reach = deviations * max(values.std(ddof=1), trait.min_deviation)
            ranges[name] = (values.mean() - reach, values.mean() + reach)
        return cls(ranges=ranges)

    @classmethod
    def of_ensemble(cls, folds: Sequence[Self]) -> Self | None:
        """The mean ranges of the folds that have any, or None."""
        known = [fold.ranges for fold in folds if fold.ranges]
        if not known:
            return None
        return cls(ranges={name: tuple(np.mean([ranges[name] for ranges in known], axis=0)) for name in known[0]})

    def departures(self, appearance: Mapping[str, float]) -> list[Departure]:
        """The traits in which `appearance` is unlike the training images."""
        found = []
        for name, trait in _TRAITS.items():
            low, high = self.ranges.get(name, (-math.inf, math.inf))
            if not low <= appearance[name] <= high:
                factor, least, most = np.exp(np.array([appearance[name], low, high]) - (low + high) / 2)
                style = f".{decimals_apart(factor, least if factor < 1 else most, 2)}f"
                finding = (
                    f"It {trait.lower if factor < 1 else trait.higher} than the training images: its {trait.measure} "
                    f"is {factor:{style}} times theirs, and the usual range is {least:{style}} to {most:{style}} times."
                )
                found.append(Departure(trait.kind, float(factor), finding))
        return found
