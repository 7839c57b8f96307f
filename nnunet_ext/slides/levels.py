"""The true downsample of each level of a pyramid, which its size does not always tell."""

import math
from collections.abc import Sequence

Size = tuple[int, int]


def true_downsamples(sizes: Sequence[Size], tile: int) -> list[float]:
    """`sizes` are (width, height) from level 0 on. `tile` is the side of the file's tiles."""
    downsamples = [1.0]
    for size in sizes[1:]:
        downsamples.append(downsample_of(sizes[0], size, tile, above=downsamples[-1]))
    return downsamples


def is_rounded_from(full: Size, size: Size, downsample: float) -> bool:
    return all(abs(side / downsample - reduced) < 1 for side, reduced in zip(full, size, strict=True))


def downsample_of(full: Size, size: Size, tile: int, above: float) -> float:
    """Sizes are rounded, and some writers pad them too: 57.375 by size can be a true 64."""
    longer = int(full[1] > full[0])
    by_size = full[longer] / size[longer]
    # The first power of two at which the image fits into the level.
    power = 2 ** (math.floor(math.log2(above)) + 1)
    while any(side / power >= reduced + 1 for side, reduced in zip(full, size, strict=True)):
        power *= 2
    fills_whole_tiles = all(
        reduced == math.ceil(side // power / tile) * tile for side, reduced in zip(full, size, strict=True)
    )
    if is_rounded_from(full, size, power) or fills_whole_tiles:
        return float(power)
    if round(by_size) > above and is_rounded_from(full, size, round(by_size)):
        return float(round(by_size))
    looks_padded = by_size > 0.85 * power or all(side % 16 == 0 for side in size)
    return by_size if is_rounded_from(full, size, by_size) and not looks_padded else float(power)
