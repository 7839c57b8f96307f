"""Images with their nuclei masks at the network's scale, and the patches that are cut from them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from nnunet_ext.classification.nuclei import NucleiMasks, refuse_if_too_large
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.trainers.augmentation import Augmenter
from nnunet_ext.trainers.batches import Batch, Batches
from nnunet_ext.trainers.cases import MAX_RESIDENT_BYTES
from nnunet_ext.trainers.warping import Cutout, Cutouts, Resampling, Warp, preparing_device, sent

# (height, width, 4): red, green, blue, and the share of the pixel that is nucleus.
Layers = NDArray[np.uint8]
# A rim narrower than this share of a patch does not earn a row of patches that would almost repeat the last.
_NEGLIGIBLE_RIM = 0.1


def layers_of(slide: Slide, level0: Resolution, wanted: Resolution, side: int, nuclei: NucleiMasks | None) -> Layers:
    """Reads an image with its nuclei at the resolution `wanted`. One smaller than `side` is mirrored outwards."""
    frame = slide.frame_at(wanted, level0)
    refuse_if_too_large(slide, frame)
    shares = np.zeros((frame.height, frame.width), np.uint8)
    if nuclei:
        mask = Image.fromarray(nuclei.of(slide, level0))
        shares = np.asarray(mask.resize((frame.width, frame.height), Image.Resampling.BILINEAR))
    layers = np.dstack([slide.read(frame, frame.box), shares])
    lacking = [max(side - length, 0) for length in layers.shape[:2]]
    return np.pad(layers, [*((each // 2, each - each // 2) for each in lacking), (0, 0)], mode="symmetric")


def patch_grid(shape: Sequence[int], side: int) -> list[Box]:
    """The fewest patches that cover the image, evenly spaced."""

    def starts(length: int) -> list[int]:
        count = math.ceil(length / side - _NEGLIGIBLE_RIM)
        return [(length - side) // 2] if count == 1 else [round(x) for x in np.linspace(0, length - side, count)]

    return [Box(left, top, side, side) for top in starts(shape[0]) for left in starts(shape[1])]


def cut(layers: Layers, box: Box) -> tuple[Tensor, Tensor]:
    """The RGB patch and its mask, both in 0 to 1 with channels first."""
    patch = torch.tensor(layers[box.top : box.bottom, box.left : box.right]).permute(2, 0, 1).contiguous() / 255
    return patch[:3], patch[3:]


class BalancedBatches(Batches):
    """Random, augmented crops, with the classes taking turns. Files that are small together are kept on `device`."""

    def __init__(
        self, files_by_class: Sequence[Sequence[Path]], recipe: ClassifierRecipe, seed: int, device: torch.device
    ) -> None:
        self._files_by_class, self._recipe, self._seed = files_by_class, recipe, seed
        files = {file for files in files_by_class for file in files}
        is_small = sum(file.stat().st_size for file in files) <= MAX_RESIDENT_BYTES
        home = preparing_device(device)
        self._kept = {file: torch.from_numpy(np.load(file)).to(home) for file in files} if is_small else {}

    @property
    def are_resident(self) -> bool:
        return bool(self._kept)

    def _labels(self, step: int) -> NDArray[np.int64]:
        size = self._recipe.batch_size
        return (step * size + np.arange(size, dtype=np.int64)) % len(self._files_by_class)

    def cut(self, step: int) -> list[Cutout]:
        generator = np.random.default_rng([self._seed, 1, step])
        return [self._cutout(self._files_by_class[label], generator) for label in self._labels(step)]

    def _cutout(self, files: Sequence[Path], generator: np.random.Generator) -> Cutout:
        file, side = files[int(generator.integers(len(files)))], self._recipe.input_size
        layers = self._kept[file] if self._kept else torch.from_numpy(np.load(file, mmap_mode="c"))
        top, left = (int(generator.integers(length - side + 1)) for length in layers.shape[:2])
        crop = layers[top : top + side, left : left + side].permute(2, 0, 1)
        return Cutout(crop, Box(left, top, side, side), Warp.drawn(self._recipe.augmentation, True, generator))

    def finish(self, step: int, cutouts: Cutouts, device: torch.device) -> Batch:
        patches = Resampling(cutouts, (self._recipe.input_size,) * 2, device)
        images, masks = (patches.of(layers, "bilinear").div_(255) for layers in (slice(3), slice(3, 4)))
        augment = Augmenter(self._recipe.augmentation, unit_rgb=True)
        images = augment(images, patches.inside, np.random.default_rng([self._seed, 2, step]))
        return {"image": images, "mask": masks, "label": sent(self._labels(step), device)}
