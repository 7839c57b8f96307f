"""Slides and masks that are tiled from a dataset's images."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

GLASS = (243, 243, 243)
GLAS_MPP = 0.62


def tiled(images: Sequence[Image.Image], fill: int | tuple[int, int, int], gutter: int = 0) -> Image.Image:
    columns = math.ceil(math.sqrt(len(images)))
    width, height = (max(sides) + gutter for sides in zip(*(image.size for image in images), strict=True))
    size = (columns * width + gutter, math.ceil(len(images) / columns) * height + gutter)
    slide = Image.new(images[0].mode, size, fill)
    for number, image in enumerate(images):
        slide.paste(image, (gutter + number % columns * width, gutter + number // columns * height))
    return slide


def write_slide(path: Path, picture: Image.Image, mpp: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    resolution = (1e4 / mpp, 1e4 / mpp)
    tifffile.imwrite(path, np.asarray(picture), tile=(256, 256), resolution=resolution, resolutionunit=3, metadata=None)
