"""Overlays of labels on images, in colours that colour-blind readers can tell apart."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

Colour = tuple[int, int, int]
# Okabe and Ito's palette, with the colours that stand out best from H&E first.
_CLASS_COLOURS = [(0, 158, 115), (230, 159, 0), (0, 114, 178), (240, 228, 66), (86, 180, 233), (213, 94, 0)]
IGNORED_COLOUR = (110, 110, 110)


def class_colour(label: int) -> Colour:
    return _CLASS_COLOURS[(label - 1) % len(_CLASS_COLOURS)]


def label_colours(labels: Mapping[str, int]) -> dict[int, Colour]:
    return {
        value: IGNORED_COLOUR if name == "ignore" else class_colour(value)
        for name, value in labels.items()
        if value
    }


def overlay(
    image: NDArray[np.uint8], labels: NDArray[np.integer], colours: Mapping[int, Colour], longest_side: int
) -> Image.Image:
    """Tints and outlines each coloured label, on a copy that is at most `longest_side` pixels wide and high."""
    picture = Image.fromarray(image)
    picture.thumbnail((longest_side, longest_side))
    small = np.asarray(
        Image.fromarray(labels.astype(np.uint8)).resize(picture.size, Image.Resampling.NEAREST)
    )
    pixels = np.array(picture, dtype=np.float32)
    for value, colour in colours.items():
        inside = small == value
        pixels[inside] = 0.68 * pixels[inside] + 0.32 * np.array(colour)
        pixels[inside & ~ndimage.binary_erosion(inside, border_value=1)] = colour
    return Image.fromarray(pixels.astype(np.uint8))


def data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
