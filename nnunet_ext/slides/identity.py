"""Knows a slide again: by its bytes, which no decoder or stated resolution changes, or by how its pixels look."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.slides.inputs import SlideFile

Pixels = NDArray[np.uint8]
_SAMPLES, _SAMPLE_BYTES = 256, 2**16
# Decoders and resampling differ by far less than neighbouring pixels of tissue do, and hardly at all over a block.
_MAX_SHARE_OF_TEXTURE = 0.6
_BLOCK, _MAX_LEVELS_IN_A_BLOCK = 8, 16


def content_hash(file: SlideFile) -> str:
    """A hash of a slide's bytes: of all or, so that gigabytes need not be read, of 16 MB spread over them."""
    return hashes_of(file)[0]


def hashes_of(file: SlideFile) -> tuple[str, str | None]:
    """A slide's `content_hash` and, if that took all of its bytes, its `digest`."""
    if file.size <= _SAMPLES * _SAMPLE_BYTES and not file.scene:
        whole = file.digest()
        return whole[:16], whole
    sizes = sorted((path.stat().st_size, path) for path in file.files)
    digest = hashlib.sha256(repr((file.scene, [size for size, _ in sizes])).encode())
    step = max(file.size // _SAMPLES, _SAMPLE_BYTES)
    for size, path in sizes:
        with path.open("rb") as opened:
            for start in range(0, size, step):
                opened.seek(start)
                digest.update(opened.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16], None


def texture_of(pixels: Pixels) -> float:
    """The usual difference between neighbouring pixels, summed over the channels."""
    steps = np.abs(np.diff(pixels.astype(np.int16), axis=1)).sum(axis=2)
    return float(np.median(steps)) if steps.size else 0.0


def look_alike(first: Pixels, second: Pixels) -> bool:
    """Whether two images of one size show the same place of the same scan."""
    difference = first.astype(np.int16) - second
    if np.median(np.abs(difference).sum(axis=2)) > _MAX_SHARE_OF_TEXTURE * texture_of(first):
        return False
    rows, columns = (side // _BLOCK for side in first.shape[:2])
    blocks = difference[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK, 3)
    return bool(np.abs(blocks.mean(axis=(1, 3))).max(initial=0) <= _MAX_LEVELS_IN_A_BLOCK)
