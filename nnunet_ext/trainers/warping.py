"""Zoom and free rotation, done while a patch is cut so that its corners hold real tissue."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.recipes.schema import SegmentationAugmentation
from nnunet_ext.slides.geometry import Box


@dataclass(frozen=True)
class Warp:
    """A zoom and a turn: a patch's pixel covers `step` of the case's, and the patch is turned by `angle` radians."""

    step: float
    angle: float

    @classmethod
    def drawn(cls, settings: SegmentationAugmentation, generator: np.random.Generator) -> "Warp | None":
        """A random warp, or None if this patch gets none."""
        step, angle = 1.0, 0.0
        if settings.zoom_probability and generator.random() < settings.zoom_probability:
            step = settings.zoom ** generator.uniform(-1, 1)
        turns = settings.free_rotation_probability if settings.rotate else 0
        if turns and generator.random() < turns:
            angle = generator.uniform(-math.pi, math.pi)
        return cls(step, angle) if (step, angle) != (1, 0) else None

    def source(self, patch: Box, case: Box) -> Box:
        """The part of `case` that the warped `patch` shows, moved and then cut off so that it stays inside."""
        cosine, sine = abs(math.cos(self.angle)), abs(math.sin(self.angle))
        width = min(math.ceil(self.step * (patch.width * cosine + patch.height * sine)), case.width)
        height = min(math.ceil(self.step * (patch.width * sine + patch.height * cosine)), case.height)
        left = min(max(patch.left + (patch.width - width) // 2, 0), case.width - width)
        top = min(max(patch.top + (patch.height - height) // 2, 0), case.height - height)
        return Box(left, top, width, height)

    def applied(self, image: Tensor, target: Tensor, patch: Box) -> tuple[Tensor, Tensor]:
        """Warps the image and target of the `source`. A case that is too small is mirrored, with its labels."""
        x, y = ((torch.arange(side) + (1 - side) / 2) * self.step for side in (patch.width, patch.height))
        cosine, sine, (height, width) = math.cos(self.angle), math.sin(self.angle), image.shape[1:]
        across = x * (2 * cosine / width) - y[:, None] * (2 * sine / width)
        down = x * (2 * sine / height) + y[:, None] * (2 * cosine / height)
        grid = torch.stack([across, down], dim=-1)[None]
        image = functional.grid_sample(image[None], grid, "bilinear", "reflection", align_corners=False)[0]
        labels = functional.grid_sample(target[None].float(), grid, "nearest", "reflection", align_corners=False)[0]
        return image, labels.to(target.dtype)
