"""Compares users' names as people do, and makes them fit for files."""

import fnmatch
import hashlib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

_MAX_NAME_LENGTH = 100


def match_key(name: str) -> str:
    """A key that is equal for names that people take to be the same, whatever their case and Unicode form."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def identifier_key(name: str) -> str:
    """The `match_key` of a cell of a table, where spreadsheets turn 007 into 7 or 7.0."""
    # Pasted and exported cells bring zero-width spaces and NULs, which would make two patients of one.
    shown = "".join(char for char in name if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf"))
    key = " ".join(match_key(shown).split())
    number = re.fullmatch(r"0*(\d+)(\.0+)?", key)
    return number[1] if number else key


def safe_names(names: Iterable[str]) -> dict[str, str]:
    """Maps names to distinct ones that are fit for any file system and for nnU-Net. Plain names stay as they are."""
    plain = {name: _plain(name) for name in names}
    uses = Counter(text.lower() for text in plain.values())
    return {
        # nnU-Net takes a preprocessed file that ends in "seg" for a label.
        name: text if text == name and uses[text.lower()] == 1 and not text.endswith("seg") else f"{text}-{_tag(name)}"
        for name, text in plain.items()
    }


def _plain(name: str) -> str:
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "_", unaccented).strip("_-")[:_MAX_NAME_LENGTH] or "case"


def _tag(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:8]


def class_key(name: str) -> str:
    """The `match_key` of a class's name, with tumour and tumor as one."""
    return match_key(name).replace("tumour", "tumor")


def matches_any(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether one of `names` is one of `patterns`, or fits one with * or ? in it."""
    pairs = itertools.product(map(match_key, names), list(map(match_key, patterns)))
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name, pattern in pairs)
