"""How narrow a table's columns can be. A page shows each row as a block where it has less room than they need."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_BOUNDS = r"\([-+\d.%]+ to [-+\d.%]+\)"
# What a line must not break: an interval's bounds, a mean with its deviation, or a word.
_UNBROKEN = re.compile(rf"{_BOUNDS}|\S+ ± \S+|\S+")
_FIGURE = re.compile(r"[-+]?\d|absent$|$")
# A longer word is broken.
_MAX_WIDTH = 20
# Bounds are set in smaller type, and are mostly points and spaces.
_BOUNDS_SHARE = 0.78


@dataclass(frozen=True)
class Column:
    """A column's heading, its least `width` in the widths of a digit, and whether it has text and not figures."""

    heading: str
    width: int
    is_text: bool

    @property
    def is_long(self) -> bool:
        """Whether its text needs a line of its own in a row's block."""
        return self.width == _MAX_WIDTH


def columns_of(rows: Sequence[Sequence[str]], headings: Sequence[str]) -> list[Column]:
    """The columns of a table with these `rows`."""
    columns = []
    for heading, *cells in zip(headings, *rows, strict=True):
        texts = set(map(str, cells))
        is_text = not all(_FIGURE.match(text) for text in texts)
        widths = [_width(word) for text in (heading, *texts) for word in _UNBROKEN.findall(text)]
        # A sentence would be a tower of single words.
        widths += [len(text) // 3 for text in texts if is_text]
        columns.append(Column(heading, min(max(widths, default=0) + 1, _MAX_WIDTH), is_text))
    return columns


def _width(word: str) -> int:
    return round(len(word) * _BOUNDS_SHARE) if re.fullmatch(_BOUNDS, word) else len(word)


def value_and_bounds(cell: object) -> tuple[object, str]:
    """A cell without its interval, and that interval or "". A page keeps the interval on one line."""
    found = re.fullmatch(rf"(.+) ({_BOUNDS})", str(cell))
    return (found[1], found[2]) if found else (cell, "")
