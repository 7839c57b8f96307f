"""What JPEG loses of a batch of images, computed on their device."""

import io
import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from nnunet_ext.trainers.warping import sent

_BLOCK = 8
_YCBCR_FROM_RGB = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_COSINES = np.cos(np.outer(np.arange(_BLOCK), np.arange(_BLOCK) + 0.5) * math.pi / _BLOCK)
_DCT = _COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True)


@cache
def _quantisation_steps(quality: int) -> NDArray[np.float64]:
    """libjpeg's tables for brightness and for colour, as (2, 8, 8)."""
    file = io.BytesIO()
    Image.new("RGB", (_BLOCK, _BLOCK)).save(file, "JPEG", quality=quality)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return np.array([tables[0], tables[1]], float).reshape(2, _BLOCK, _BLOCK)


def compressed(images: Tensor, qualities: list[int]) -> Tensor:
    """RGB images in 0 to 1, each as it would come back from a JPEG file of its quality with 4:2:0 subsampling."""
    height, width = images.shape[2:]
    steps = sent(np.stack([_quantisation_steps(each) for each in qualities]), images.device, torch.float32)
    padded = functional.pad(images, (0, -width % (2 * _BLOCK), 0, -height % (2 * _BLOCK)), mode="replicate")
    planes = _mixed(padded * 255 - 128, _YCBCR_FROM_RGB)
    brightness = _quantised(planes[:, :1], steps[:, 0])
    colour = _quantised(functional.avg_pool2d(planes[:, 1:], 2), steps[:, 1])
    planes = torch.cat([brightness, functional.interpolate(colour, scale_factor=2, mode="bilinear")], dim=1)
    return (_mixed(planes, np.linalg.inv(_YCBCR_FROM_RGB))[..., :height, :width] + 128).clamp_(0, 255) / 255


def _mixed(images: Tensor, matrix: NDArray[np.floating]) -> Tensor:
    return (sent(matrix, images.device, torch.float32) @ images.flatten(2)).view(images.shape)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    dct, steps = sent(_DCT, planes.device, torch.float32), steps[:, None, None, None]
    blocks = planes.unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK)
    blocks = dct.T @ ((dct @ blocks @ dct.T / steps).round_() * steps) @ dct
    return blocks.transpose(3, 4).reshape(planes.shape)
