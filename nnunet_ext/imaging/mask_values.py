"""The values in a mask image: grey levels, or colours packed into one number."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import MERGE_CHANNELS, Pixels, decode_mask, split_alpha

# A colour is this flag plus 0xRRGGBB.
COLOUR = 1 << 40
SMEARED_FROM = 8


def shown_values(path: Path, pixels: Pixels, palette: Pixels | None) -> NDArray[Any]:
    """The grey level or the packed colour of each pixel. What is transparent is 0."""
    if palette is None and pixels.shape[2] == 1 and pixels.dtype.kind == "u":
        return pixels[..., 0]
    if palette is not None:
        pixels = palette[pixels[..., 0]]
    if pixels.dtype.kind == "f":
        _refuse_inexact(path, pixels)
    colour, alpha = split_alpha(pixels.astype(np.int64))
    values = _packed(path, colour) if colour.shape[2] == 3 else colour[..., 0]
    if alpha is None:
        return values
    hidden = values[alpha == 0]
    # Programs save an array of two or four channels as if the last were opacity.
    if palette is None and hidden.size and hidden.min() != hidden.max():
        raise FileError(
            path,
            f"has marks where it is transparent, so its {pixels.shape[2]} channels may be classes. {MERGE_CHANNELS}",
        )
    if len(np.unique(alpha)) > SMEARED_FROM:
        if len(np.unique(values[alpha > alpha.max() // 2])) > 1:
            raise FileError(path, "has smeared transparency at its edges. Export it without antialiasing.")
        # One paint with soft edges is as a soft grey mask.
        return alpha * 255 // alpha.max()
    # Black paint on a transparent sheet is marked by opacity alone.
    only_opacity = alpha.min() == 0 and not values.any()
    return np.where(alpha > 0, 255 if only_opacity else values, 0)


def _refuse_inexact(path: Path, pixels: Pixels) -> None:
    if (pixels != np.round(pixels)).any():
        raise FileError(path, "holds fractions, not labels. Threshold it and save whole numbers.")
    if np.abs(pixels).max() > 2 ** (np.finfo(pixels.dtype).nmant + 1):
        raise FileError(path, f"has values too large for {pixels.dtype} to tell apart. Save it as integers.")


def _packed(path: Path, colour: NDArray[np.int64]) -> NDArray[np.int64]:
    red, green, blue = np.moveaxis(colour, 2, 0)
    grey = red
    is_grey = (red == green) & (green == blue)
    if colour.min() < 0 or colour.max() > 255:
        tints = colour[~is_grey]
        # Only a colour that was widened from 8 bits can lose its low byte and stay distinct.
        if not ((tints >= 0) & (tints <= 65535) & ((tints % 257 == 0) | (tints % 256 == 0))).all():
            raise FileError(path, f"has 3 channels, which are no colours. {MERGE_CHANNELS}")
        red, green, blue = np.moveaxis(colour >> 8, 2, 0)
    return np.where(is_grey, grey, COLOUR | red << 16 | green << 8 | blue)


def read_instances(path: Path) -> NDArray[np.uint16]:
    """A mask with one value or colour an object, with the objects numbered from 1 in the order of their values."""
    pixels, palette = decode_mask(path)
    values = shown_values(path, pixels, None) if palette is None else pixels[..., 0]
    distinct, numbers = np.unique(values, return_inverse=True)
    if len(distinct) > np.iinfo(np.uint16).max:
        raise FileError(path, "has more than 65,535 objects. Cut it into smaller images.")
    is_object = distinct != 0
    return (np.cumsum(is_object) * is_object).astype(np.uint16)[numbers]


def parse_value(text: str) -> int | None:
    """The mask value in a text such as `-1`, `#ff0000` or `255,0,0`, or None. A grey colour is its grey level."""
    if re.fullmatch(r"-?[0-9]{1,20}", text):
        return int(text)
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        channels = list(bytes.fromhex(text[1:]))
    elif triple := re.fullmatch(r"\(?([0-9]+), *([0-9]+), *([0-9]+)\)?", text):
        channels = [int(channel) for channel in triple.groups()]
    else:
        return None
    if max(channels) > 255:
        return None
    return channels[0] if len(set(channels)) == 1 else COLOUR | int.from_bytes(bytes(channels))


def is_colour(value: int) -> bool:
    """Whether a mask value is a packed colour, and not a grey level or an index."""
    return COLOUR <= value < COLOUR + 2**24


def spell_value(value: int) -> str:
    """A mask value as a user would write it."""
    return f"#{value - COLOUR:06x}" if is_colour(value) else str(value)
