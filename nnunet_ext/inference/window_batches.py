"""Cuts a batch of equal windows out of an array, and adds one into an array.

A GPU takes a whole batch in a few kernels. A CPU is fastest with a window at a time, which stays in its cache.
"""

import bisect
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ext.inference.arrays import beside
from nnunet_ext.objects.runs import compiled
from nnunet_ext.slides.geometry import Box


def cut_windows(pixels: Tensor, area: Box, windows: Sequence[Box]) -> Tensor:
    """The windows as (windows, height, width, 3), from the `pixels` of `area`, which are (height, width, 3)."""
    if not pixels.is_cpu:
        return cut_at_once(pixels, area, windows)
    return torch.from_numpy(np.stack([pixels.numpy()[window.within(area)] for window in windows]))


def add_windows(sums: Tensor, area: Box, windows: Sequence[Box], values: Tensor, weights: Tensor) -> None:
    """Adds weighted `values` of (windows, planes, height, width) to the `sums` of `area`, and the weights last."""
    # Neither a compiled loop nor a GPU would notice.
    assert values.shape == (len(windows), len(sums) - 1, *weights.shape) and sums.shape[1:] == (area.height, area.width)
    assert Box.around([area, *windows]) == area and weights.shape == (windows[0].height, windows[0].width)
    if not sums.is_cpu:
        add_at_once(sums, area, windows, values, weights)
        return
    corners = np.array([(window.top - area.top, window.left - area.left) for window in windows])
    _add_each(sums.numpy(), corners, np.ascontiguousarray(values.numpy()), np.ascontiguousarray(weights.numpy()))


@compiled
def _add_each(
    sums: NDArray[np.float32], corners: NDArray[np.int64], values: NDArray[np.float32], weights: NDArray[np.float32]
) -> None:
    height, width = weights.shape
    for number, (top, left) in enumerate(corners):
        for y in range(height):
            weight = weights[y]
            for plane in range(len(sums) - 1):
                target, source = sums[plane, top + y, left : left + width], values[number, plane, y]
                for x in range(width):
                    target[x] += source[x] * weight[x]
            target = sums[-1, top + y, left : left + width]
            for x in range(width):
                target[x] += weight[x]


def cut_at_once(pixels: Tensor, area: Box, windows: Sequence[Box]) -> Tensor:
    """`cut_windows` for a GPU."""
    places = _places(area, windows, pixels)
    return pixels.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def add_at_once(sums: Tensor, area: Box, windows: Sequence[Box], values: Tensor, weights: Tensor) -> None:
    """`add_windows` for a GPU. Windows that overlap go in turns, since a GPU would add them in any order."""
    turns = _turns(windows)
    order = np.concatenate(turns)
    places = _places(area, [windows[number] for number in order], sums)
    weighted = values.transpose(0, 1).index_select(1, beside(order, sums)) * weights
    weighted = torch.cat([weighted, weights.expand(1, len(windows), -1, -1)])
    sizes, flat = [len(turn) for turn in turns], sums.view(len(sums), -1)
    for own_places, own in zip(places.split(sizes), weighted.split(sizes, dim=1), strict=True):
        flat.index_add_(1, own_places.flatten(), own.flatten(1))


def _places(area: Box, windows: Sequence[Box], like: Tensor) -> Tensor:
    """The number in `area` of each pixel of each window, as (windows, height, width)."""
    corners = np.array([(window.top - area.top) * area.width + window.left - area.left for window in windows])
    rows, columns = (torch.arange(side, device=like.device) for side in (windows[0].height, windows[0].width))
    places: Tensor = beside(corners, like).view(-1, 1, 1) + (rows.unsqueeze(1) * area.width + columns)
    return places


def _turns(windows: Sequence[Box]) -> list[list[int]]:
    """The windows' numbers, in groups in which none overlaps another."""

    def turn_by_start(starts: list[int], side: int) -> dict[int, int]:
        depth = max(bisect.bisect_left(starts, start + side) - rank for rank, start in enumerate(starts))
        return {start: rank % depth for rank, start in enumerate(starts)}

    down = turn_by_start(sorted({window.top for window in windows}), windows[0].height)
    across = turn_by_start(sorted({window.left for window in windows}), windows[0].width)
    turns: dict[tuple[int, int], list[int]] = {}
    for number, window in enumerate(windows):
        turns.setdefault((down[window.top], across[window.left]), []).append(number)
    return list(turns.values())
