"""Describes a fold's training images by its encoder's features, and sets the limits on patients that are left out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import read_rgb
from nnunet_ext.inference.features import cells_of, has_features, stained_cells, window_features
from nnunet_ext.models.carried import drop_fold_file
from nnunet_ext.models.checkpoints import FEATURES_FILE, FINAL_CHECKPOINT, checkpoint_stamp
from nnunet_ext.models.model import Model, load_model
from nnunet_ext.models.training_features import (
    Spread,
    TrainingFeatures,
    UsualFeatures,
    read_training_features,
)
from nnunet_ext.models.training_images import TrainingImage
from nnunet_ext.slides.appearance import evenly

Values = NDArray[np.float64]
# With fewer, Student's t leaves limits that nothing exceeds.
_MIN_PATIENTS = 4
_WINDOWS, _MAX_WINDOWS_AN_IMAGE, _MAX_SLIDES = 400, 6, 130
_MAX_ALTERED_IMAGES = 80
_ZOOMS = ((1 / 4, 2), (1 / 2, 4))
_MAX_GROUPS = 12
# Deeper maps are trained to overlook what differs between tissues, and tell few of them apart.
_FINE_STRIDE = 4
# Each is added to the variances of standardised features.
_DISTANCE_RIDGE, _MAGNIFICATION_RIDGE = 0.01, 0.3


@dataclass(frozen=True)
class _Window:
    """A window of a training image, at the working scale. Unless it `is_plain`, it was zoomed or otherwise altered."""

    pixels: NDArray[np.uint8]
    image: TrainingImage
    zoom: float = 1
    is_plain: bool = False


def describe_features(
    fold: Path, images: Sequence[TrainingImage], device: torch.device, window: tuple[int, int] | None = None
) -> None:
    """Writes a finished fold's `features.safetensors`, if it has an encoder and was trained on enough patients.

    `window` is the size in which it will predict, if that is not its patch's.
    """
    drop_fold_file(fold / FEATURES_FILE)
    if len({image.patient for image in images}) < _MIN_PATIENTS or not (fold / FINAL_CHECKPOINT).is_file():
        return
    try:
        model = load_model(fold)
    except FileError:
        # Such as one of grey images, which `segment` cannot run either.
        return
    model.card.patch_size = window or model.card.patch_size
    if has_features(model.card) and (features := _features_of(model, images, device)):
        features.save(fold / FEATURES_FILE)


def lacks_features(fold: Path) -> bool:
    """Whether a finished fold has none that belong to its weights."""
    return read_training_features(fold / FINAL_CHECKPOINT) is None


def _features_of(model: Model, images: Sequence[TrainingImage], device: torch.device) -> TrainingFeatures | None:
    network: Any = model.networks()[0]
    encoder = network.encoder.to(device, memory_format=torch.channels_last)
    size = [math.ceil(side / network.stride) * network.stride // network.scale for side in model.card.patch_size]
    random = np.random.default_rng(1)
    wholes, parts, kept = [], [], []
    for window in _windows(images, size, network.scale):
        pixels = torch.tensor(window.pixels, device=device)[None].permute(0, 3, 1, 2) / 255
        cells = cells_of(encoder(network.enlarged(pixels)))
        weights = stained_cells(pixels, cells.shape[2:])
        whole, part = (_pooled(cells, own) for own in (weights, _part_of(weights, random)))
        if np.isfinite(whole).all():
            wholes.append(whole)
            parts.append(part if np.isfinite(part).all() else whole)
            kept.append((window.image.patient, window.image.slide, math.log(window.zoom), window.is_plain))
    if len({patient for patient, _, _, is_plain in kept if is_plain}) < _MIN_PATIENTS:
        return None
    maps = next((count for count, stride in enumerate(encoder.strides, 1) if stride >= _FINE_STRIDE), 1)
    patients, slides, zooms, are_plain = map(np.array, zip(*kept, strict=True))
    pooled = np.array([wholes, parts], np.float64)
    sample = _Sample(pooled[..., 1:], pooled[..., 0], sum(encoder.widths[:maps]), _numbered(patients), zooms, are_plain)
    return sample.fitted(_numbered(slides), checkpoint_stamp(model.weights[0]))


def _pooled(cells: Tensor, weights: Tensor) -> NDArray[np.float32]:
    """The logarithm of the share of one window that counts, and then its features."""
    return torch.cat([weights.mean().log()[None], window_features(cells, weights)[0]]).cpu().numpy()


def _part_of(weights: Tensor, random: np.random.Generator) -> Tensor:
    """The weights in a random box only, as at the edge of a piece of tissue or in a small image."""
    sides = np.array(weights.shape[2:])
    lengths = np.ceil(sides * random.uniform(0.3, 0.8, 2)).astype(int)
    top, left = random.integers(sides - lengths + 1)
    rows, columns = slice(top, top + lengths[0]), slice(left, left + lengths[1])
    part = torch.zeros_like(weights)
    part[..., rows, columns] = weights[..., rows, columns]
    return part


def _numbered(names: NDArray[np.str_]) -> NDArray[np.intp]:
    return np.unique(names, return_inverse=True)[1]


def _windows(images: Sequence[TrainingImage], size: Sequence[int], scale: int) -> Iterator[_Window]:
    """A bounded sample, in which every slide has the same share. It is the same each time."""
    by_slide = defaultdict(list)
    for image in images:
        by_slide[image.patient, image.slide].append(image)
    slides = evenly(sorted(by_slide), _MAX_SLIDES)
    share = _WINDOWS // len(slides)
    chosen = [
        (image, min(share // len(own), _MAX_WINDOWS_AN_IMAGE))
        for own in (evenly(by_slide[slide], share) for slide in slides)
        for image in own
    ]
    altered = {number: turn for turn, number in enumerate(evenly(range(len(chosen)), _MAX_ALTERED_IMAGES))}
    random = np.random.default_rng(0)
    for number, (image, count) in enumerate(chosen):
        picture = Image.fromarray(read_rgb(image.file))
        is_one_window = picture.height <= size[0] * scale and picture.width <= size[1] * scale
        for _ in range(1 if is_one_window else count):
            yield _Window(_filled(_cut(picture, size, scale, random), size), image, is_plain=True)
        if (turn := altered.get(number)) is not None:
            smaller, larger = _ZOOMS[turn % 2]
            shrunk = _cut(picture, size, scale, random, smaller)
            yield _Window(_filled(shrunk, size, "symmetric"), image, smaller)
            # Mirrored in the same way, so that mirroring is not taken for shrinking.
            yield _Window(_filled(_cut(picture, shrunk.shape[:2], scale, random), size, "symmetric"), image)
            yield _Window(_filled(_cut(picture, size, scale, random, larger), size), image, larger)
            # So that neither blur nor a pale stain is taken for another scale.
            spoilt = picture.filter(ImageFilter.GaussianBlur(scale)) if turn % 2 else picture.point(_faded)
            yield _Window(_filled(_cut(spoilt, size, scale, random), size), image)


def _faded(value: int) -> float:
    return 255 - 0.4 * (255 - value)


def _cut(
    picture: Image.Image, size: Sequence[int], scale: int, random: np.random.Generator, zoom: float = 1
) -> NDArray[np.uint8]:
    """A random part of the zoomed picture, of at most `size` working pixels."""
    sides = picture.height, picture.width
    height, width = (min(math.ceil(own * scale / zoom), side) for own, side in zip(size, sides, strict=True))
    top, left = int(random.integers(picture.height - height + 1)), int(random.integers(picture.width - width + 1))
    part = picture.crop((left, top, left + width, top + height))
    part = part.resize((math.ceil(width * zoom), math.ceil(height * zoom)), Image.Resampling.BILINEAR)
    return np.asarray(part.reduce(scale))[: size[0], : size[1]]


def _filled(
    pixels: NDArray[np.uint8], size: Sequence[int], mode: Literal["constant", "symmetric"] = "constant"
) -> NDArray[np.uint8]:
    """The pixels in the middle of a window of `size`. The rest is black, as in prediction, or their mirror images."""
    margins = [(lack // 2, lack - lack // 2) for lack in np.subtract(size, pixels.shape[:2])]
    return np.pad(pixels, [*margins, (0, 0)], mode)


@dataclass(frozen=True)
class _Sample:
    """The `features` of each whole window and of a part of it, as (2, windows, features). The first are `fine`.

    `shares` are how much of the window each stands for. They and the `zooms` are logarithms.
    """

    features: Values
    shares: Values
    fine: int
    patients: NDArray[np.intp]
    zooms: Values
    are_plain: NDArray[np.bool_]

    def fitted(self, slides: NDArray[np.intp], checkpoint: str) -> TrainingFeatures:
        """Fits to all windows. The spreads are of each patient's windows under a fit without that patient."""
        distances, zooms = np.empty_like(self.shares), np.empty_like(self.zooms)
        groups, plain = self.patients % _MAX_GROUPS, self.are_plain
        for is_left_out in (groups == group for group in np.unique(groups)):
            mean, whitening, magnification = self._fit(~is_left_out)
            centred = self.features[:, is_left_out] - mean
            distances[:, is_left_out] = np.log(np.linalg.norm(centred[..., : self.fine] @ whitening, axis=2) + 1e-6)
            zooms[is_left_out] = centred[0] @ magnification
        # The mean of fewer cells lies further out by chance alone.
        power = max(-_slope(*(np.diff(values[:, plain], axis=0)[0] for values in (self.shares, distances))), 0)
        # The ridge draws every estimate towards no zoom at all. A fit that tells little is not amplified further.
        gain = 1 / max(_slope(self.zooms, zooms), 0.5)
        count = len(np.unique(self.patients[plain]))
        usual = UsualFeatures(
            distance=Spread.of((distances + power * self.shares)[0, plain], slides[plain], count),
            magnification=Spread.of(gain * zooms[plain], slides[plain], count),
        )
        mean, whitening, magnification = self._fit(np.ones_like(plain))
        arrays = mean.astype(np.float32), whitening.astype(np.float32), (gain * magnification).astype(np.float32)
        return TrainingFeatures(*arrays, power, usual, checkpoint)

    def _fit(self, chosen: NDArray[np.bool_]) -> tuple[Values, Values, Values]:
        plain = np.concatenate(self.features[:, chosen & self.are_plain])
        mean = self.features[0, chosen & self.are_plain].mean(axis=0)
        fine, deviations = _standardised(plain[:, : self.fine])
        variances, axes = np.linalg.eigh(fine.T @ fine / len(fine))
        whitening = axes / np.sqrt(variances + _DISTANCE_RIDGE) / deviations[:, None]

        every, deviations = _standardised(self.features[0, chosen])
        # Solved among the windows, whose number is bounded, and not among the features.
        kernel = every @ every.T + _MAGNIFICATION_RIDGE * len(every) * np.eye(len(every))
        return mean, whitening, every.T @ np.linalg.solve(kernel, self.zooms[chosen]) / deviations


def _slope(causes: Values, effects: Values) -> float:
    """Of the best line through the origin."""
    return float(causes @ effects) / max(float(causes @ causes), 1e-6)


def _standardised(features: Values) -> tuple[Values, Values]:
    """Also gives the deviations. Their floor keeps the rounding of half precision from counting as a distance."""
    mean = features.mean(axis=0)
    deviations = np.maximum(features.std(axis=0), np.maximum(0.02 * np.abs(mean), 0.01 * features.std() + 1e-9))
    return (features - mean) / deviations, deviations
