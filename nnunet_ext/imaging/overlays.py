"""Overlays of labels on images."""

import base64
import io
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nnunet_ext.imaging.colours import ERROR_COLOURS, Colour, casing_of, is_like_stain
from nnunet_ext.imaging.images import resized_labels

Mask = NDArray[np.bool_]
_CASING_OPACITY = 200


def overlay(
    image: NDArray[np.uint8],
    labels: NDArray[Any],
    colours: Mapping[int, Colour],
    longest_side: int,
    opacity: float = 0,
) -> Image.Image:
    """Outlines each coloured label and dots its inside, on a copy whose longest side is `longest_side`.

    An `opacity` fills the labels instead. That is for a grey image, since a tint mixes with H&E into another stain.
    """
    factor = longest_side / max(image.shape[:2])
    height, width = (max(1, round(length * factor)) for length in image.shape[:2])
    picture = Image.fromarray(image).resize((width, height))
    small = _fitted(labels, picture)
    for value, colour in colours.items():
        if not (inside := small == value).any():
            continue
        if opacity:
            picture.paste(colour, mask=Image.fromarray(inside * np.uint8(255 * opacity)))
            outline_onto(picture, inside, colour)
        else:
            _mark(picture, inside, small == 0, colour)
    return picture


def _mark(picture: Image.Image, inside: Mask, is_free: Mask, colour: Colour) -> None:
    """Draws one class. Its casing stays within it, or where `is_free` says that no other class is."""
    line = _line_width(picture)
    core = _eroded(inside, line)
    deep = _eroded(core, 2 * line + 1)
    rows, columns = np.ogrid[: picture.height, : picture.width]
    size = 2 * line
    step = 4 * size
    dots = deep & (rows % step < size) & ((columns + rows // step * (step // 2)) % step < size)
    drawn = inside & ~core | dots
    # A small object, such as a nucleus, would be hidden by a casing on its inside.
    within = _grown(deep, 2 * line + 2)
    casing = _grown(drawn, 1) & (within | is_free) if is_like_stain(colour) else _grown(inside & ~core, 1) & within
    picture.paste(casing_of(colour), mask=Image.fromarray(casing * np.uint8(_CASING_OPACITY)))
    picture.paste(colour, mask=Image.fromarray(drawn))


def labels_overlay(
    image: NDArray[np.uint8], labels: NDArray[Any], colours: Mapping[int, Colour], ignored: int, longest_side: int
) -> Image.Image:
    """An overlay of reference labels, in which the label `ignored` is grey and hatched."""
    picture = overlay(image, labels, {label: own for label, own in colours.items() if label != ignored}, longest_side)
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
    colours = dict(enumerate(ERROR_COLOURS.values(), start=1))
    return overlay(paled(image), error_kinds(truth, predicted, ignored), colours, longest_side, opacity=0.8)


def paled(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The image in pale grey, on which any colour stands out."""
    return np.asarray(Image.fromarray(image).convert("L").point(lambda grey: 127 + grey * 0.5).convert("RGB"))


def outline_onto(picture: Image.Image, mask: NDArray[np.bool_], colour: Colour) -> None:
    """Draws the outline of `mask`, which covers the whole picture at any size."""
    inside = _fitted(mask, picture) > 0
    picture.paste(colour, mask=Image.fromarray(inside & ~_eroded(inside, _line_width(picture))))


def _line_width(picture: Image.Image) -> int:
    """Pages shrink a large picture, so its lines are wider."""
    return 1 + sum(max(picture.size) > side for side in (250, 450, 1200))


def _eroded(mask: Mask, pixels: int) -> Mask:
    for _ in range(pixels):
        # Four shifts erode many times as fast as SciPy does.
        mask, before = mask.copy(), mask
        mask[1:] &= before[:-1]
        mask[:-1] &= before[1:]
        mask[:, 1:] &= before[:, :-1]
        mask[:, :-1] &= before[:, 1:]
    return mask


def _grown(mask: Mask, pixels: int) -> Mask:
    return ~_eroded(~mask, pixels)


def _fitted(labels: NDArray[Any], picture: Image.Image) -> NDArray[np.uint8]:
    return resized_labels(labels.astype(np.uint8), (picture.height, picture.width))


def data_url(picture: Image.Image, kind: Literal["jpeg", "png"] = "jpeg") -> str:
    """The picture as a page can embed it."""
    encoded = io.BytesIO()
    # Colour at half the resolution, as is usual in a JPEG, would mix a thin outline with the stain.
    picture.save(encoded, kind, quality=80, subsampling=0)
    return f"data:image/{kind};base64," + base64.b64encode(encoded.getvalue()).decode()


def from_data_url(url: str) -> NDArray[np.uint8]:
    """The pixels of a picture that `data_url` encoded."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
