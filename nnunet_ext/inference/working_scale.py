"""Working pixels, each of which is `scale` by `scale` of the model's pixels.

A network that would shrink its input gets it shrunk already. Its windows are blended in working pixels, and the blend
is enlarged once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from nnunet_ext.inference.arrays import Array
from nnunet_ext.inference.normalizing import takes_bytes
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.runs import compiled
from nnunet_ext.slides.geometry import Box

_SHRINKING_NETWORK = "nnunet_ext.networks.PretrainedNet"


def working_scale(card: ModelCard) -> int:
    """By how much the model's input can be shrunk for it. Not at all if it is z-scored, which shrinking would alter."""
    if card.architecture.get("network_class_name") != _SHRINKING_NETWORK or not takes_bytes(card):
        return 1
    arguments = card.architecture.get("arch_kwargs")
    scale = arguments.get("scale") if isinstance(arguments, dict) else None
    return scale if isinstance(scale, int) and scale > 1 and not any(side % scale for side in card.patch_size) else 1


def shrunk_box(box: Box, scale: int) -> Box:
    """The working pixels that cover `box`."""
    left, top = box.left // scale, box.top // scale
    return Box(left, top, -(-box.right // scale) - left, -(-box.bottom // scale) - top)


def enlarged_box(box: Box, scale: int) -> Box:
    """The model's pixels under a box of working pixels."""
    return Box(box.left * scale, box.top * scale, box.width * scale, box.height * scale)


def shrunk(pixels: NDArray[Any], box: Box, scale: int) -> NDArray[Any]:
    """The means over `shrunk_box`, from the (height, width, 3) `pixels` of `box`."""
    if scale == 1:
        return pixels
    whole = enlarged_box(shrunk_box(box, scale), scale)
    margins = (box.top - whole.top, whole.bottom - box.bottom), (box.left - whole.left, whole.right - box.right), (0, 0)
    pixels = np.pad(pixels, margins, mode="edge")
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).reduce(scale))
    return np.asarray(np.mean([pixels[y::scale, x::scale] for y, x in np.ndindex(scale, scale)], axis=0))


def enlarged(planes: Array, scale: int) -> Array:
    """Enlarges (planes, height, width) bilinearly."""
    if isinstance(planes, Tensor):
        return functional.interpolate(planes.unsqueeze(0), scale_factor=scale, mode="bilinear").squeeze(0)
    result = np.empty((len(planes), planes.shape[1] * scale, planes.shape[2] * scale), np.float32)
    _enlarge(np.ascontiguousarray(planes, np.float32), scale, result)
    return result


@compiled
def _enlarge(planes: NDArray[np.float32], scale: int, result: NDArray[np.float32]) -> None:
    """What `interpolate` gives, several times as fast. Each row is widened once, and serves all rows around it."""
    height, width = planes.shape[1:]
    above, below = np.empty(width * scale, np.float32), np.empty(width * scale, np.float32)
    # The new pixels between two old ones start at `first`, and lie these shares of the way from one to the other.
    first = scale // 2
    shares = ((np.arange(scale) + first + 0.5) / scale - 0.5).astype(np.float32)
    for plane in range(len(planes)):
        for y in range(height + 1):
            row = planes[plane, min(y, height - 1)]
            above, below = below, above
            below[:first], below[(width - 1) * scale + first :] = row[0], row[-1]
            for phase in range(scale):
                share, between = shares[phase], below[first + phase :: scale]
                for x in range(width - 1):
                    between[x] = row[x] + share * (row[x + 1] - row[x])
            start = above if y else below
            for phase in range(scale):
                line = (y - 1) * scale + first + phase
                if 0 <= line < height * scale:
                    share, target = shares[phase], result[plane, line]
                    for x in range(width * scale):
                        target[x] = start[x] + share * (below[x] - start[x])
