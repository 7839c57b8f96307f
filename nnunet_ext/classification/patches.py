"""Images with their nuclei masks at the network's scale, and the patches that are cut from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from nnunet_ext.classification.nuclei import NucleiMasks, refuse_if_too_large
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.trainers.augmentation import transformed
from nnunet_ext.trainers.batches import Batch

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


@dataclass(frozen=True)
class BalancedBatches(Dataset[Batch]):
    """Random crops, with the classes taking turns. Batch number `step` depends only on `seed` and `step`."""

    files_by_class: Sequence[Sequence[Path]]
    side: int
    batch_size: int
    transform: BasicTransform
    seed: int

    def __getitem__(self, step: int) -> Batch:
        generator = np.random.default_rng([self.seed, step])
        labels = (step * self.batch_size + torch.arange(self.batch_size)) % len(self.files_by_class)
        images, masks = zip(*(self._sample(self.files_by_class[label], generator) for label in labels), strict=True)
        return {"image": torch.stack(images), "mask": torch.stack(masks), "label": labels}

    def _sample(self, files: Sequence[Path], generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        layers = np.load(files[int(generator.integers(len(files)))], mmap_mode="r")
        top, left = (int(generator.integers(length - self.side + 1)) for length in layers.shape[:2])
        return transformed(self.transform, *cut(layers, Box(left, top, self.side, self.side)), generator)
