"""Histology augmentation as batchgenerators transforms, on (channels, height, width) tensors."""

from typing import Any

import imagecodecs
import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform, ImageOnlyTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from torch import Tensor
from torchvision.transforms import v2

from nnunet_ext.recipes.schema import Augmentation, SegmentationAugmentation

# Optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_AMOUNTS_FROM_DENSITY = torch.linalg.inv(_STAINS)
_PRIMARY_HUES = torch.tensor([0.0, 2, -2]).view(3, 1, 1)
_DARKEST = 1 / 255
_TYPICAL_MEAN = torch.tensor([0.72, 0.55, 0.72]).view(3, 1, 1)
_TYPICAL_DEVIATION = 0.12
_JPEG_QUALITIES = (30, 91)
_BLUR_PIXELS = (0.5, 1.5)
# As a share of a typical image's deviation.
_MAX_NOISE = 0.25


class Reorient(BasicTransform):
    """Right-angle turns and mirrors in one copy, where batchgenerators' two transforms make up to two."""

    def __init__(self, rotate: bool, flip: bool, square: bool) -> None:
        super().__init__()
        # A mirror is an odd number of flips and transpositions, and a turn an even one.
        self.choices = [
            {"flips": flips, "transposed": transposed}
            for flips in ((), (1,), (2,), (1, 2))
            for transposed in ((False, True) if rotate and square else (False,))
            if flip or ((len(flips) + transposed) % 2 == 0 and (rotate or not flips))
        ]

    def get_parameters(self, **data_dict: Any) -> dict[str, Any]:
        return self.choices[np.random.randint(len(self.choices))]

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        flipped = img.flip(params["flips"]) if params["flips"] else img
        return flipped.mT if params["transposed"] else flipped

    _apply_to_segmentation = _apply_to_image


class ColourJitter(ImageOnlyTransform):
    """Brightness, contrast, saturation and hue, for RGB in 0 to 1."""

    def __init__(self, brightness: float, contrast: float, saturation: float, hue: float) -> None:
        super().__init__()
        self.jitter, self.hue = v2.ColorJitter(brightness, contrast, saturation), hue

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        return turn_hue(self.jitter(img), self.hue * (2 * torch.rand(()).item() - 1))


def turn_hue(image: Tensor, turns: float) -> Tensor:
    """Turns the hue as torchvision's `adjust_hue` does, without its slow detour through HSV."""
    red, green, blue = image
    brightest, darkest = image.amax(0), image.amin(0)
    chroma = brightest - darkest
    # In sixths of a turn from red, from -3 to 3.
    hue = (green + blue).sub_(red).sub_(darkest).add_(chroma).div_(chroma.clamp_min(1e-12)).copysign_(green - blue)
    from_primaries = (hue + (6 * turns - _PRIMARY_HUES)).abs_().sub_(3).abs_().sub_(3).abs_()
    return from_primaries.sub_(1).clamp_(0, 1).mul_(chroma.neg_()).add_(brightest)


class StainJitter(ImageOnlyTransform):
    """Scales and shifts the amount of each stain by up to `strength` (Tellez et al., 2018), for RGB in 0 to 1."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def get_parameters(self, **data_dict: Any) -> dict[str, Tensor]:
        change, shift = (2 * torch.rand(2, 3) - 1) * self.strength
        return {"scale": 1 + change, "shift": shift}

    def _apply_to_image(self, img: Tensor, **params: Tensor) -> Tensor:
        # Unmixing, scaling and mixing again are one linear map of the optical density.
        mixing = (_AMOUNTS_FROM_DENSITY * params["scale"]) @ _STAINS
        light = img.clamp_min(_DARKEST).log_().flatten(1)
        light = torch.addmm(-(params["shift"] @ _STAINS)[:, None], mixing.T, light)
        return light.exp_().clamp_max_(1).view(img.shape)


class JpegArtefacts(ImageOnlyTransform):
    """Compresses as JPEG at a random quality, for RGB in 0 to 1."""

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        pixels = img.mul(255).round_().clamp_(0, 255).to(torch.uint8)
        quality = int(np.random.randint(*_JPEG_QUALITIES))
        encoded = imagecodecs.jpeg8_encode(pixels.permute(1, 2, 0).contiguous().numpy(), quality)
        return torch.from_numpy(imagecodecs.jpeg8_decode(encoded)).permute(2, 0, 1).contiguous() / 255


class OnStandardized(ImageOnlyTransform):
    """Runs an RGB transform on an image that nnU-Net has z-scored, whose true colours are gone.

    The image is dressed in typical H&E colours for the transform. Its channel means and deviations are
    then restored, as a z-score after a real change of colour would restore them.
    """

    def __init__(self, transform: BasicTransform) -> None:
        super().__init__()
        self.transform = transform

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        scores, mean, deviation = _z_scores(img)
        dressed = scores * _TYPICAL_DEVIATION + _TYPICAL_MEAN
        in_range = dressed.clamp(_DARKEST, 1)
        changed = dressed + self.transform(image=in_range)["image"] - in_range
        return _z_scores(changed)[0] * deviation + mean


def _z_scores(image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    deviation, mean = torch.std_mean(image, dim=(1, 2), keepdim=True, correction=0)
    return (image - mean) / deviation.clamp_min(1e-6), mean, deviation


def histology_transforms(settings: Augmentation, channels: int, unit_rgb: bool, square: bool) -> BasicTransform:
    """A recipe's augmentations. Colours change only on three channels, and only `square` patches turn by 90 degrees."""
    transforms: list[BasicTransform] = []
    if channels == 3:
        jitter = ColourJitter(settings.brightness, settings.contrast, settings.saturation, settings.hue)
        changes = [
            RandomTransform(StainJitter(settings.stain), settings.stain_probability),
            RandomTransform(jitter, settings.colour_probability),
        ]
        if isinstance(settings, SegmentationAugmentation) and settings.jpeg_probability:
            changes.append(RandomTransform(JpegArtefacts(), settings.jpeg_probability))
        colours = ComposeTransforms(changes)
        transforms.append(colours if unit_rgb else OnStandardized(colours))
    if isinstance(settings, SegmentationAugmentation):
        transforms += _blur_and_noise(settings, _TYPICAL_DEVIATION if unit_rgb else 1)
    # Last, since a turned image is no longer contiguous, which would slow the colour changes.
    transforms.append(Reorient(settings.rotate, settings.flip, square))
    return ComposeTransforms(transforms)


def _blur_and_noise(settings: SegmentationAugmentation, deviation: float) -> list[BasicTransform]:
    """nnU-Net's own, alike in all channels. One that is off is left out, so that it draws no random number."""
    blur = GaussianBlurTransform(_BLUR_PIXELS, synchronize_channels=True, synchronize_axes=True)
    # Despite its name, this is the noise's deviation.
    noise = GaussianNoiseTransform(noise_variance=(0, _MAX_NOISE * deviation), synchronize_channels=True)
    chances = ((blur, settings.blur_probability), (noise, settings.noise_probability))
    return [RandomTransform(transform, chance) for transform, chance in chances if chance]


def transformed(
    transform: BasicTransform, image: Tensor, target: Tensor, generator: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Applies `transform`. It draws from the global generators, which are seeded here from `generator`."""
    seed = int(generator.integers(2**32))
    np.random.seed(seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        changed = transform(image=image, segmentation=target)
    return changed["image"], changed["segmentation"]
