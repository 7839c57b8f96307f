"""Overlays of labels on images."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nnunet_ext.imaging.colours import ERROR_COLOURS, Colour, label_colours
from nnunet_ext.imaging.images import resized_labels
from nnunet_ext.imaging.label_names import IGNORE_NAME


def overlay(
    image: NDArray[np.uint8],
    labels: NDArray[Any],
    colours: Mapping[int, Colour],
    longest_side: int,
    opacity: float = 0.24,
) -> Image.Image:
    """Tints and outlines each coloured label, on a copy whose longest side is `longest_side`."""
    factor = longest_side / max(image.shape[:2])
    height, width = (max(1, round(length * factor)) for length in image.shape[:2])
    picture = Image.fromarray(image).resize((width, height))
    small = _fitted(labels, picture)
    for value, colour in colours.items():
        picture.paste(colour, mask=Image.fromarray((small == value) * np.uint8(255 * opacity)))
        outline_onto(picture, small == value, colour)
    return picture


def labels_overlay(
    image: NDArray[np.uint8], labels: NDArray[Any], names: Mapping[str, int], longest_side: int
) -> Image.Image:
    """An overlay of a dataset's labels. What is ignored is grey and hatched, and background keeps its own colours."""
    colours = label_colours(names)
    ignored = names.get(IGNORE_NAME, -1)
    colours.pop(ignored, None)
    picture = overlay(image, labels, colours, longest_side)
    rows, columns = np.indices(picture.size[::-1])
    greyed = np.asarray(picture.convert("L")) // 2 + np.where((rows + columns) % 9 < 2, 30, 105).astype(np.uint8)
    picture.paste(Image.fromarray(greyed), mask=Image.fromarray(_fitted(labels, picture) == ignored))
    return picture


def error_kinds(truth: NDArray[Any], predicted: NDArray[Any], ignored: int) -> NDArray[np.uint8]:
    """Each pixel's kind of error: its place in `ERROR_COLOURS`, from 1, or 0 if it is right or not scored."""
    is_right = (truth == predicted) | (truth == ignored)
    return np.select([is_right, truth == 0, predicted == 0], [0, 1, 2], 3).astype(np.uint8)


def error_overlay(
    image: NDArray[np.uint8], truth: NDArray[Any], predicted: NDArray[Any], ignored: int, longest_side: int
) -> Image.Image:
    """An overlay of a prediction's errors, on a pale grey image so that only they have colour."""
    pale = np.asarray(Image.fromarray(image).convert("L").point(lambda grey: 100 + grey * 0.6).convert("RGB"))
    colours = dict(enumerate(ERROR_COLOURS.values(), start=1))
    return overlay(pale, error_kinds(truth, predicted, ignored), colours, longest_side, opacity=0.75)


def outline_onto(picture: Image.Image, mask: NDArray[np.bool_], colour: Colour) -> None:
    """Draws the outline of `mask`, which covers the whole picture at any size."""
    inside = _fitted(mask, picture) > 0
    width = 2 if max(picture.size) > 380 else 1
    core = inside
    for _ in range(width):
        # Four shifts erode many times as fast as SciPy does.
        core, before = core.copy(), core
        core[1:] &= before[:-1]
        core[:-1] &= before[1:]
        core[:, 1:] &= before[:, :-1]
        core[:, :-1] &= before[:, 1:]
    picture.paste(colour, mask=Image.fromarray(inside & ~core))


def _fitted(labels: NDArray[Any], picture: Image.Image) -> NDArray[np.uint8]:
    return resized_labels(labels.astype(np.uint8), (picture.height, picture.width))


def data_url(picture: Image.Image) -> str:
    """The picture as a JPEG that a page can embed."""
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
