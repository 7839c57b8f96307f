"""Reads the features of a GeoJSON file one by one, so that its size does not matter.

The standard library parses each feature, and this module only steps from one to the next. A streaming library such as
ijson refuses what real tools write: the comma that ends InstanSeg's list, and the NaN of Python's `json.dump`.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

_CHUNK = 2**20
# In characters. Without a limit, a damaged file would be read whole in search of a feature's end.
_MAX_FEATURE = 2**27
_SPACE = re.compile(r"\s*")
# InstanSeg ends the list of a whole slide with a comma.
_BETWEEN = re.compile(r"[\s,]*")


def features_in(text: IO[str]) -> Iterator[dict[str, Any]]:
    """The features of a collection, of a list of features or collections, or of several of those in a row."""
    cursor = _Cursor(text)
    if not cursor.peek():
        raise ValueError("it is empty")
    while start := cursor.peek(_BETWEEN):
        yield from _of_list(cursor) if start == "[" else _of_object(cursor)


class _Cursor:
    """A place in JSON text, of which only a part is in memory."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at = file, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def _read_on(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(min(max(_CHUNK, len(rest)), _MAX_FEATURE - len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)

    def peek(self, skipped: re.Pattern[str] = _SPACE) -> str:
        """The next character after what is `skipped`, or nothing at the end."""
        while True:
            match = skipped.match(self._text, self._at)
            self._at = match.end() if match else self._at
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> None:
        if (found := self.peek()) != expected:
            raise ValueError(f"it has {found!r} where JSON has {expected!r}" if found else "it is cut off")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        # A number that is cut in two would pass for a whole one.
        if len(self._text) - self._at < 64:
            self._read_on()
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at >= _MAX_FEATURE:
                    raise ValueError(
                        f"it is damaged, or one of its objects is over {_MAX_FEATURE >> 20} MB long. If that has "
                        "the cells nested in it, export them side by side"
                    ) from error
                if not self._read_on():
                    raise ValueError(f"it is cut off, or is not JSON ({error.msg})") from error
            else:
                return value


def _of_list(cursor: _Cursor) -> Iterator[dict[str, Any]]:
    cursor.take("[")
    while cursor.peek(_BETWEEN) != "]":
        yield from _of_member(cursor.value())
    cursor.take("]")


def _of_object(cursor: _Cursor) -> Iterator[dict[str, Any]]:
    cursor.take("{")
    members: dict[str, Any] = {}
    while cursor.peek(_BETWEEN) != "}":
        key = cursor.value()
        cursor.take(":")
        if key == "features":
            members[key] = []
            yield from _of_list(cursor)
        else:
            members[key] = cursor.value()
    cursor.take("}")
    yield from _of_member(members)


def _of_member(member: Any) -> Iterator[dict[str, Any]]:
    """With the children that QuPath nests in an object."""
    if not isinstance(member, dict) or member.keys().isdisjoint(("features", "geometry", "coordinates", "geometries")):
        raise ValueError("it is JSON, but not GeoJSON features")
    if "features" in member:
        children = member["features"]
    else:
        yield member
        properties = member.get("properties") or {}
        children = properties.get("childObjects") or properties.get("children")
    for child in children if isinstance(children, list) else ():
        yield from _of_member(child)
