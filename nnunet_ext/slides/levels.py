"""The true downsample of each level of a pyramid, which its size does not always tell."""

import math
from collections.abc import Sequence

Size = tuple[int, int]
# Writers pad a level to a multiple of a power of two between these.
_MIN_PADDING, _MAX_PADDING = 16, 1024


def true_downsamples(sizes: Sequence[Size], tile: int) -> dict[int, float]:
    """Each level's downsample, from the (width, height) of all levels and the side of the file's tiles.

    Sizes are rounded, and some writers pad them too: 57.375 by size can be a true 64. A level that could have either
    of two downsamples is left out. Such levels are small, so reading a finer one costs little.
    """
    downsamples = {0: 1.0}
    for level, size in enumerate(sizes[1:], start=1):
        above = max(downsamples.values())
        candidates = [factor for factor in possible_downsamples(sizes[0], size, tile) if factor > above]
        # Pyramids go down in whole steps, and most in powers of two.
        candidates = [factor for factor in candidates if factor % above == 0] or candidates
        exact = [factor for factor in candidates if is_rounded_from(sizes[0], size, factor)]
        if is_power_of_two(above) and (above > 1 or any(map(is_power_of_two, exact))):
            candidates = list(filter(is_power_of_two, candidates)) or candidates
        if len(candidates) == 1:
            downsamples[level] = candidates[0]
    return downsamples


def is_power_of_two(downsample: float) -> bool:
    """Whether `downsample` is 1, 2, 4, 8 and so on."""
    return math.log2(downsample).is_integer()


def is_rounded_from(full: Size, size: Size, downsample: float) -> bool:
    """Whether `size` is `full` divided by `downsample`, rounded either way."""
    return all(abs(side / downsample - reduced) < 1 for side, reduced in zip(full, size, strict=True))


def possible_downsamples(full: Size, size: Size, tile: int) -> list[float]:
    """The downsamples by which an image of `size` could have been made from one of `full`."""
    # Padding can even give the exact size of a finer level: 256 pixels in a tile of 512, for one.
    fills_whole_tiles = all(side % tile == 0 for side in size)
    by_size = max(full) / size[full.index(max(full))]
    exact = _whole_downsamples(full, size, padding=1)
    if exact:
        return _whole_downsamples(full, size, tile) if fills_whole_tiles else exact
    padding = max(math.gcd(*size, _MAX_PADDING), tile if fills_whole_tiles else 1)
    if padding >= _MIN_PADDING:
        return _whole_downsamples(full, size, padding)
    return [by_size] if is_rounded_from(full, size, by_size) else []


def _whole_downsamples(full: Size, size: Size, padding: int) -> list[float]:
    """The whole numbers that give `size` once it has grown by less than `padding`."""
    lowest = max(1, int(max(side / (reduced + 1) for side, reduced in zip(full, size, strict=True))))
    return [
        float(factor)
        for factor in range(lowest, 4 * lowest + 4)
        if all(-1 < reduced - side / factor < padding for side, reduced in zip(full, size, strict=True))
    ]
