"""Reads ordinary image files, however they were saved, and writes PNG quickly."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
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
# The RGBA colours of an image in which 0 shows as white, as ImageJ saves a mask.
INVERTING_PALETTE = np.array([(grey, grey, grey, 255) for grey in range(255, -1, -1)], np.uint8)
# A 16-bit image with a value this high uses the whole range.
SURELY_16_BITS = 2**14
MERGE_CHANNELS = "Merge them into one channel, with a value for each class or object."
_DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    RuntimeError,
    IndexError,
    struct.error,
    tifffile.TiffFileError,
    Image.DecompressionBombError,
)
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


def decode(path: Path) -> tuple[Pixels, Pixels | None]:
    """The stored values as (height, width, samples), and the RGBA colour of each value if they are palette indices."""
    try:
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                page = tiff.pages.first
                refuse_rotation(path, page.tags.valueof("Orientation", 1))
                refuse_stack(path, tiff)
                if _is_beyond_pillow(page):
                    return _stored_samples(path, page), None
        with Image.open(path) as image:
            if image.format not in ("PNG", "TIFF"):
                refuse_rotation(path, image.getexif().get(ExifTags.Base.Orientation, 1))
            # Pillow would keep only the high byte of 16-bit colour, which is zero where 8-bit values were widened.
            if image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args):
                return imagecodecs.png_decode(path.read_bytes()), None
            if image.mode == "P":
                indices, colours = np.asarray(image), np.asarray(image.convert("RGBA"))
                palette = np.zeros((256, 4), np.uint8)
                palette[indices] = colours
                return indices[..., None], palette
            plain = {"1": "L", "CMYK": "RGB", "YCbCr": "RGB", "PA": "RGBA"}.get(image.mode)
            pixels = np.atleast_3d(np.asarray(image.convert(plain) if plain else image))
            # Pillow hands such a file over as it shows.
            return (255 - pixels, INVERTING_PALETTE) if _is_inverted(image) else (pixels, None)
    except _DAMAGE as error:
        raise FileError(path, f"cannot be read as an image ({error}). Export or copy it again.") from error


def image_shape(path: Path) -> tuple[int, int]:
    """The (height, width) of an ordinary image that is known to be readable, without decoding it."""
    if _is_tiff(path):
        with tifffile.TiffFile(path) as tiff:
            return tiff.pages.first.imagelength, tiff.pages.first.imagewidth
    with Image.open(path) as image:
        return image.height, image.width


def embedded_profile(path: Path) -> bytes | None:
    """The ICC profile of an ordinary image, without decoding it. It is empty where it cannot be unpacked."""
    if _is_tiff(path):
        with tifffile.TiffFile(path) as tiff:
            return profile_of_page(tiff.pages.first)
    with Image.open(path) as image:
        return (image.info["icc_profile"] or b"") if "icc_profile" in image.info else None


def profile_of_page(page: tifffile.TiffPage) -> bytes | None:
    """The ICC profile of one image of a TIFF file. It is empty where its tag holds no bytes."""
    icc = page.tags.valueof("InterColorProfile")
    return icc if icc is None or isinstance(icc, bytes) else b""


def read_labels(path: Path) -> Pixels:
    """The (height, width) values of a label or instance file that we wrote."""
    return decode(path)[0][..., 0]


def decode_mask(path: Path) -> tuple[Pixels, Pixels | None]:
    """As `decode`, for a mask, in which a further channel may hold a class and must not pass for opacity."""
    decoded = decode(path)
    if _is_tiff(path):
        with tifffile.TiffFile(path) as tiff:
            refuse_channels(path, tiff.pages.first)
    return decoded


def refuse_channels(path: Path, page: tifffile.TiffPage) -> None:
    """Refuses a mask that is neither grey nor colour, with or without opacity."""
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA
    if page.samplesperpixel - has_alpha not in (1, 3) and page.photometric != tifffile.PHOTOMETRIC.SEPARATED:
        raise FileError(path, f"has {page.samplesperpixel} channels, which are no colours. {MERGE_CHANNELS}")


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _is_beyond_pillow(page: tifffile.TiffPage) -> bool:
    """Pillow opens no 64-bit file, reads a signed -1 as 255, and drops the low byte of colours and further channels."""
    is_unsigned = page.sampleformat == tifffile.SAMPLEFORMAT.UINT
    if page.samplesperpixel == 1:
        return not is_unsigned or page.bitspersample > 16
    if page.photometric == tifffile.PHOTOMETRIC.RGB:
        return not is_unsigned or page.bitspersample > 8
    return page.photometric == tifffile.PHOTOMETRIC.MINISBLACK


def _stored_samples(path: Path, page: tifffile.TiffPage) -> Pixels:
    if page.samplesperpixel > 4 or page.imagedepth > 1:
        raise FileError(path, "has more channels or planes than an image or a mask can. Save it as grey or RGB.")
    # The limit at which Pillow refuses the other formats.
    if Image.MAX_IMAGE_PIXELS and page.imagewidth * page.imagelength > 2 * Image.MAX_IMAGE_PIXELS:
        raise FileError(path, "is too large to be read whole. Cut it into smaller images.")
    pixels = page.asarray()
    return np.moveaxis(pixels, page.axes.index("S"), -1) if "S" in page.axes else pixels[..., None]


def refuse_rotation(path: Path, orientation: int) -> None:
    """Refuses an image whose orientation tag turns or mirrors it."""
    if orientation not in (0, 1):
        raise FileError(path, "has a rotation tag, which only some programs obey. Save it again upright, without one.")


def refuse_stack(path: Path, tiff: tifffile.TiffFile) -> None:
    """Refuses a TIFF with several images of full size."""
    pages = (page.aspage() for page in tiff.pages)
    full_size = [page for page in pages if page.shape == tiff.pages.first.shape and not page.is_reduced]
    if len(full_size) > 1:
        raise FileError(path, "is a stack of several images. Save one RGB image a file.")


def _is_inverted(image: ImageFile.ImageFile) -> bool:
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode in ("1", "L")
        and image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == tifffile.PHOTOMETRIC.MINISWHITE
    )


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """Reads an image as 8-bit RGB, with transparent parts on white."""
    pixels, palette = decode(path)
    if palette is not None:
        pixels = palette[pixels[..., 0]]
    return PixelRange.of(path, [pixels]).to_rgb(pixels)


@dataclass(frozen=True)
class PixelRange:
    """What an image's white and full opacity are stored as. With no `opaque`, its alpha means nothing."""

    white: int = 255
    opaque: int | None = None

    @classmethod
    def of(cls, path: Path, parts: Iterable[Pixels]) -> "PixelRange":
        """Finds the range of the image that `parts` make up. They are read only until the answer is certain."""
        brightest = max_alpha = 0
        alphas: set[int] = set()
        for part in parts:
            if part.dtype.kind == "f" or part.min() < 0 or part.max() > 65535:
                raise FileError(
                    path, f"holds {part.dtype} values of unknown range. Save it with 8 or 16 bits a channel."
                )
            colour, alpha = split_alpha(part)
            brightest = max(brightest, int(colour.max()))
            if alpha is not None:
                alphas |= {int(alpha.min()), int(alpha.max())}
                max_alpha = max(alphas)
            if (part.itemsize == 1 or brightest >= SURELY_16_BITS) and (alpha is None or max_alpha in (255, 65535)):
                break
        if 255 < brightest < SURELY_16_BITS:
            raise FileError(
                path,
                f"has 16 bits but no value above {brightest}, so its white point is unknown. Save it as 8-bit RGB.",
            )
        # One faint opacity throughout is a spare channel, or a setting for display.
        has_opacity = len(alphas) > 1 or max_alpha in (255, 65535)
        return cls(full_scale(brightest), full_scale(max_alpha) if has_opacity else None)

    def to_rgb(self, pixels: Pixels) -> NDArray[np.uint8]:
        """Scales stored pixels to 8-bit RGB, on white."""
        colour, alpha = split_alpha(pixels)
        if colour.dtype != np.uint8:
            colour = np.rint(colour * (255 / self.white)).clip(0, 255)
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
        if alpha is not None and self.opaque and alpha.min() < self.opaque:
            opacity = (alpha / self.opaque)[..., None]
            colour = np.rint(colour * opacity + 255 * (1 - opacity))
        return np.array(colour, dtype=np.uint8, order="C")


def full_scale(highest: int) -> int:
    """The white of 8 or of 16 bits, whichever is the least that holds `highest`."""
    return 255 if highest <= 255 else 65535


def resized(image: NDArray[np.uint8], labels: Pixels, side: int) -> tuple[NDArray[np.uint8], Pixels]:
    """An image and its labels as squares of this side."""
    return (
        np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR)),
        resized_labels(labels, (side, side)),
    )


def resized_labels(labels: Pixels, shape: tuple[int, ...]) -> Pixels:
    """Labels at another (height, width), by the nearest pixel."""
    return np.asarray(Image.fromarray(labels).resize((shape[1], shape[0]), Image.Resampling.NEAREST))


def split_alpha(pixels: Pixels) -> tuple[Pixels, Pixels | None]:
    """The colour samples, and the opacity if there is one."""
    return (pixels[..., :-1], pixels[..., -1]) if pixels.shape[2] in (2, 4) else (pixels, None)


def image_digest(image: NDArray[np.uint8]) -> str | None:
    """A hash that is equal for copies of one image. None for a blank one, as tiles of glass can be equal too."""
    sample = image[::4]
    if not image.size or (sample[:, 1:] != sample[:, :-1]).any(axis=2).mean() < 0.25 or image.min() > 220:
        return None
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()


def encode_png(pixels: Pixels) -> bytes:
    """Encodes PNG several times as fast as Pillow's defaults, for somewhat larger files."""
    png = imagecodecs.PNG
    # Masks have runs; tissue has none.
    strategy = png.STRATEGY.RLE if pixels.ndim == 2 else png.STRATEGY.HUFFMAN_ONLY
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1, strategy=strategy, filter=png.FILTER.UP))


def write_png(path: Path, pixels: Pixels) -> None:
    """Writes an image or a mask as PNG."""
    path.write_bytes(encode_png(pixels))
