"""Reads ordinary image files, however they were saved, and writes PNG quickly."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from nnunet_ext.errors import FileError

IMAGE_SUFFIXES = frozenset({".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg"})
Pixels = NDArray[Any]


def decode(path: Path) -> tuple[Pixels, Pixels | None]:
    """The stored values as (height, width, samples), and the RGBA colour of each value if they are palette indices."""
    try:
        with Image.open(path) as image:
            _refuse_ambiguous_layout(path, image)
            # Pillow would keep only the high byte of 16-bit colour, which is zero where 8-bit values were widened.
            if image.mode in ("RGB", "RGBA") and _has_16_bits(image):
                return _decode_deep_colour(path, str(image.format)), None
            if image.mode == "P":
                indices, colours = np.asarray(image), np.asarray(image.convert("RGBA"))
                palette = np.zeros((256, 4), np.uint8)
                palette[indices] = colours
                return indices[..., None], palette
            plain = {"1": "L", "CMYK": "RGB", "YCbCr": "RGB", "PA": "RGBA"}.get(image.mode)
            return np.atleast_3d(np.asarray(image.convert(plain) if plain else image)), None
    except (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        raise FileError(path, f"cannot be read as an image ({error}). Export or copy it again.") from error


def _refuse_ambiguous_layout(path: Path, image: Image.Image) -> None:
    if image.format != "PNG" and image.getexif().get(ExifTags.Base.Orientation, 1) not in (0, 1):
        raise FileError(path, "has a rotation tag, which only some programs obey. Save it again upright, without one.")
    if image.format == "TIFF":
        with tifffile.TiffFile(path) as tiff:
            if sum(page.shape == tiff.pages[0].shape for page in tiff.pages) > 1:
                raise FileError(path, "is a stack of several images. Save one RGB image a file.")


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.format == "PNG" and ";16" in str(image.tile[0].args)


def _decode_deep_colour(path: Path, kind: str) -> Pixels:
    if kind == "PNG":
        return imagecodecs.png_decode(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        return np.moveaxis(tiff.pages.first.asarray(), tiff.pages.first.axes.index("S"), -1)


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """8-bit RGB, with transparent parts on white."""
    pixels, palette = decode(path)
    if palette is not None:
        pixels = palette[pixels[..., 0]]
    colour, alpha = split_alpha(pixels)
    colour = np.broadcast_to(_eight_bit(path, colour), (*pixels.shape[:2], 3))
    if alpha is not None and alpha.min() < alpha.max():
        return on_white(colour, alpha / (255 if alpha.max() <= 255 else 65535))
    return np.array(colour, dtype=np.uint8, order="C")


def on_white(colour: Pixels, opacity: Pixels) -> NDArray[np.uint8]:
    return np.rint(colour * opacity[..., None] + 255 * (1 - opacity[..., None])).astype(np.uint8)


def resized(image: NDArray[np.uint8], labels: Pixels, side: int) -> tuple[NDArray[np.uint8], Pixels]:
    return (
        np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR)),
        np.asarray(Image.fromarray(labels).resize((side, side), Image.Resampling.NEAREST)),
    )


def split_alpha(pixels: Pixels) -> tuple[Pixels, Pixels | None]:
    return (pixels[..., :-1], pixels[..., -1]) if pixels.shape[2] in (2, 4) else (pixels, None)


def _eight_bit(path: Path, pixels: Pixels) -> Pixels:
    brightest = pixels.max()
    if pixels.dtype.kind == "f" or pixels.min() < 0 or brightest > 65535:
        raise FileError(path, f"holds {pixels.dtype} values of unknown range. Save it with 8 or 16 bits a channel.")
    if brightest <= 255:
        return pixels
    if brightest < 2**14:
        raise FileError(
            path,
            f"has 16 bits but no value above {brightest}, so its white point is unknown. Save it as 8-bit RGB.",
        )
    return np.rint(pixels / 257)


def encode_png(pixels: Pixels) -> bytes:
    """Several times as fast as Pillow's defaults, for somewhat larger files. Masks have runs; tissue has none."""
    png = imagecodecs.PNG
    strategy = png.STRATEGY.RLE if pixels.ndim == 2 else png.STRATEGY.HUFFMAN_ONLY
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1, strategy=strategy, filter=png.FILTER.UP))


def write_png(path: Path, pixels: Pixels) -> None:
    path.write_bytes(encode_png(pixels))
