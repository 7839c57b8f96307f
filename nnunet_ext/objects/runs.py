"""Masks as runs of pixels, of which they have far fewer than pixels, and the few operations that all steps share.

A pixel's key is `y * ROW + x`, and a corner has the key of the pixel below and right of it. A run is then an interval
on one line of numbers, the pixel above is `ROW` less, and a gap that reaches from one row into the next is vast.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from nnunet_ext.slides.geometry import Box

Keys = NDArray[np.int64]
Indices = NDArray[np.int32]
Flags = NDArray[np.bool_]
Function = TypeVar("Function", bound=Callable[..., Any])
ROW = 2**32
# Every gap that reaches a mask's edge has more pixels than this.
VAST = ROW // 2


def compiled(function: Function) -> Function:
    """Compiles a loop once for each installation. It runs without the interpreter's lock, so threads can share work."""
    try:
        return cast(Function, numba.njit(function, cache=True, nogil=True))
    except RuntimeError:
        # Neither the package's folder nor the user's cache can be written, as in some containers.
        return cast(Function, numba.njit(function, nogil=True))


class Runs(NamedTuple):
    """Runs in the order of their keys, which do not overlap. Each of `ends` is the first key after its run."""

    starts: Keys
    ends: Keys
    values: Indices

    @classmethod
    def of(cls, mask: NDArray[Any], left: int = 0, top: int = 0) -> "Runs":
        """The runs of one value, other than 0, in a mask whose first pixel is (`left`, `top`)."""
        # The pixels of a row, with a 0 on either side, change value at the start and the end of each run.
        changes = np.empty((mask.shape[0], mask.shape[1] + 1), bool)
        np.not_equal(mask[:, 1:], mask[:, :-1], out=changes[:, 1:-1])
        changes[:, 0], changes[:, -1] = mask[:, 0] != 0, mask[:, -1] != 0
        y, x = np.divmod(np.flatnonzero(changes), changes.shape[1])
        values = mask[y, np.minimum(x, mask.shape[1] - 1)]
        first = np.flatnonzero((values != 0) & (x < mask.shape[1]))
        keys = (y + top) * ROW + x + left
        return cls(keys[first], keys[first + 1], values[first].astype(np.int32))

    @classmethod
    def joined(cls, *parts: "Runs") -> "Runs":
        """One list of parts that follow one another."""
        return cls(*map(np.concatenate, zip(NO_RUNS, *parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Keys:
        return self.ends - self.starts

    def where(self, chosen: NDArray[Any] | slice) -> "Runs":
        """The runs that flags, indices or a slice choose."""
        return Runs(self.starts[chosen], self.ends[chosen], self.values[chosen])

    def valued(self, values: NDArray[Any] | int) -> "Runs":
        """The same runs with other values."""
        return Runs(self.starts, self.ends, np.full(self.size, values, np.int32))

    def in_rows(self, top: int, bottom: int) -> slice:
        """Which runs lie in the rows from `top` to before `bottom`."""
        return slice(*np.searchsorted(self.starts, (top * ROW, bottom * ROW)))

    def gaps(self) -> "Runs":
        """What lies before, between and after the runs, with the value 1. Gap `n` comes before run `n`."""
        starts = np.concatenate([self.starts[:1] - 2 * ROW, self.ends])
        ends = np.concatenate([self.starts, self.ends[-1:] + 2 * ROW])
        return Runs(starts, ends, np.ones(len(starts), np.int32))

    def under(self, patches: "Runs") -> "Runs":
        """These runs with `patches` painted over them. Neighbours of one value become one run."""
        return Runs(*_painted_over(*self, *patches))

    def merged(self) -> "Runs":
        """With neighbours of one value as one run."""
        return self.under(NO_RUNS)

    def overlaps(self, other: "Runs", shift: int = 0, reach: int = 0) -> tuple[Indices, Indices]:
        """The pairs of an own run and one of `other` that has a pixel `shift` after one of it, or within `reach`."""
        return _overlaps(self.starts, self.ends, other.starts, other.ends, shift, reach)

    def shared(self, other: "Runs", own: Indices, theirs: Indices, shift: int = 0) -> "Runs":
        """The own pixels of each of the pairs that `overlaps` gave."""
        starts = np.maximum(self.starts[own], other.starts[theirs] - shift)
        return Runs(starts, np.minimum(self.ends[own], other.ends[theirs] - shift), self.values[own])

    def within(self, other: "Runs") -> "Runs":
        """The pixels that `other` has too."""
        return self.shared(other, *self.overlaps(other)).merged()

    def objects(self) -> Indices:
        """For each run, the number from 0 of its 4-connected area of one value. The runs must be `merged`."""
        above, below = self.overlaps(self, ROW)
        is_alike = self.values[above] == self.values[below]
        return groups(self.size, above[is_alike], below[is_alike])

    def areas(self, objects: Indices) -> NDArray[Any]:
        """The pixels of each numbered object."""
        return np.bincount(objects, self.lengths)

    def pixels(self, box: Box) -> NDArray[np.uint8]:
        """The mask in `box`, which must hold all the runs. Their order does not matter here."""
        mask = np.zeros((box.height, box.width), np.uint8)
        _paint(*self, mask, box.top * ROW + box.left)
        return mask


NO_RUNS = Runs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int32))


@compiled
def groups(count: int, first: Indices, second: Indices) -> Indices:
    """Numbers `count` things from 0 in the order of their first members, so that each pair has one number."""
    parent = np.arange(count, dtype=np.int32)
    for pair in range(len(first)):
        one, other = first[pair], second[pair]
        while parent[one] != one:
            parent[one] = parent[parent[one]]
            one = parent[one]
        while parent[other] != other:
            parent[other] = parent[parent[other]]
            other = parent[other]
        parent[max(one, other)] = min(one, other)
    # A parent comes before its children, and so has its number by the time that they ask.
    number = 0
    for member in range(count):
        if parent[member] == member:
            parent[member] = number
            number += 1
        else:
            parent[member] = parent[parent[member]]
    return parent


@compiled
def _overlaps(
    starts: Keys, ends: Keys, other_starts: Keys, other_ends: Keys, shift: int, reach: int
) -> tuple[Indices, Indices]:
    room = len(starts) * (1 + 2 * reach) + len(other_starts)
    own, theirs = np.empty(room, np.int32), np.empty(room, np.int32)
    count = first = 0
    for run in range(len(starts)):
        start, end = starts[run] + shift - reach, ends[run] + shift + reach
        while first < len(other_starts) and other_ends[first] <= start:
            first += 1
        other = first
        while other < len(other_starts) and other_starts[other] < end:
            own[count], theirs[count] = run, other
            count += 1
            other += 1
    return own[:count], theirs[:count]


@compiled
def _painted_over(
    starts: Keys, ends: Keys, values: Indices, patch_starts: Keys, patch_ends: Keys, patch_values: Indices
) -> tuple[Keys, Keys, Indices]:
    room = len(starts) + 2 * len(patch_starts)
    new_starts, new_ends, new_values = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, np.int32)
    count = run = patch = 0
    done = np.iinfo(np.int64).min
    while run < len(starts) or patch < len(patch_starts):
        next_patch = patch_starts[patch] if patch < len(patch_starts) else np.iinfo(np.int64).max
        if run < len(starts) and ends[run] <= done:
            run += 1
            continue
        if run < len(starts) and max(starts[run], done) < next_patch:
            start, done, value = max(starts[run], done), min(ends[run], next_patch), values[run]
        else:
            start, done, value = next_patch, patch_ends[patch], patch_values[patch]
            patch += 1
        if count and new_ends[count - 1] == start and new_values[count - 1] == value:
            new_ends[count - 1] = done
        else:
            new_starts[count], new_ends[count], new_values[count] = start, done, value
            count += 1
    return new_starts[:count], new_ends[:count], new_values[:count]


@compiled
def _paint(starts: Keys, ends: Keys, values: Indices, mask: NDArray[np.uint8], origin: int) -> None:
    for run in range(len(starts)):
        y, x = divmod(starts[run] - origin, ROW)
        mask[y, x : x + ends[run] - starts[run]] = values[run]
