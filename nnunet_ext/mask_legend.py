"""Decides what the values in a cohort's mask images mean, and refuses where that is unclear."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.dataset_format import BACKGROUND_NAME, IGNORE_NAME, MOST_CLASSES
from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.images import decode
from nnunet_ext.mask_images import COLOUR, SMEARED_FROM, parse_value, shown_values, spell_value

_PLAIN_FOREGROUND = {1, 255, 65535}


@dataclass(frozen=True)
class MaskSurvey:
    """The values in one mask. `palette` gives the value that each of its palette indices shows as."""

    values: frozenset[int]
    palette: dict[int, int]


@dataclass(frozen=True)
class Legend:
    """nnU-Net's `labels`, and the label of each mask value (or palette index, if `by_index`)."""

    labels: dict[str, int]
    label_of: dict[int, int]
    by_index: bool = False

    def apply(self, path: Path) -> NDArray[np.uint8]:
        pixels, palette = decode(path)
        values = pixels[..., 0] if self.by_index and palette is not None else shown_values(path, pixels, palette)
        known = np.array(sorted(self.label_of))
        return np.array([self.label_of[value] for value in known], np.uint8)[np.searchsorted(known, values)]


def survey(path: Path) -> tuple[MaskSurvey, tuple[int, ...]]:
    """Also returns the mask's (height, width)."""
    pixels, palette = decode(path)
    shown = shown_values(path, pixels, palette)
    entries = {}
    if palette is not None:
        indices, positions = np.unique(pixels, return_index=True)
        entries = dict(zip(indices.tolist(), shown.ravel()[positions].tolist(), strict=True))
    return MaskSurvey(frozenset(np.unique(shown).tolist()), entries), shown.shape


def parse_labels(options: Sequence[str]) -> dict[int, str]:
    """The class name of each value, from texts such as `tumour=1,stroma=#00ff00`."""
    names: dict[int, str] = {}
    spellings = {BACKGROUND_NAME: BACKGROUND_NAME, IGNORE_NAME: IGNORE_NAME}
    for item in (part for option in options for part in re.split(r",(?=[^,]*=)", option)):
        name, _, text = (part.strip() for part in item.rpartition("="))
        value = parse_value(text)
        if not name or value is None:
            raise UserError(
                f"--labels {item}: write NAME=VALUE, with a grey level (2) or a colour (#ff0000 or 255,0,0)."
            )
        name = spellings.setdefault(name.casefold(), name)
        if names.setdefault(value, name) != name:
            raise UserError(f"--labels gives {text} to both {names[value]} and {name}. Keep one.")
    return names


def make_legend(surveys: Mapping[Path, MaskSurvey], names: Mapping[int, str]) -> tuple[Legend, list[FileError]]:
    """The legend that `names` gives or, without any, the binary one; and every mask that does not fit it."""
    named = {0: BACKGROUND_NAME, **names}
    by_index = _indices_are_named(surveys, named) if names else False
    found = {
        path: frozenset(mask.palette) if by_index and mask.palette else mask.values for path, mask in surveys.items()
    }
    if not names:
        named |= dict.fromkeys(_binary_foreground(list(found.values())), "foreground")
    elif len(named) == 2 and max(named) in _PLAIN_FOREGROUND and named[0] == BACKGROUND_NAME:
        named |= dict.fromkeys(_PLAIN_FOREGROUND, named[max(named)])

    problems = []
    for path, values in found.items():
        unnamed = values - named.keys()
        mixes_conventions = len(values & _PLAIN_FOREGROUND - names.keys()) > 0 and len(values - {0}) > 1
        if unnamed or mixes_conventions:
            problems.append(FileError(path, _complaint(values, unnamed or values - {0})))
    labels = _numbered(named)
    return Legend(labels, {value: labels[name] for value, name in named.items()}, by_index), problems


def _binary_foreground(found: Sequence[frozenset[int]]) -> set[int]:
    """1 and white, and a colour if the cohort has only one: two colours may be two classes."""
    colours = {value for values in found if len(values - {0}) == 1 for value in values if value >= COLOUR}
    return _PLAIN_FOREGROUND | (colours if len(colours) == 1 else set())


def _indices_are_named(surveys: Mapping[Path, MaskSurvey], named: Mapping[int, str]) -> bool:
    """Whether numbers in `--labels` mean palette indices, which is so if they do not name what the palette shows."""
    entries = {entry for mask in surveys.values() for entry in mask.palette.items()}
    if all(shown in named for _, shown in entries) or not all(index in named for index, _ in entries):
        return False
    if not len(entries) == len(dict(entries)) == len({shown for _, shown in entries}):
        raise UserError(
            "The masks' palettes differ from file to file, so an index has no one meaning. "
            f"Name the colours in --labels: {some_of(sorted({spell_value(shown) for _, shown in entries}))}."
        )
    return True


def _complaint(values: frozenset[int], unnamed: frozenset[int]) -> str:
    listed = some_of(map(spell_value, sorted(unnamed)))
    if len(unnamed) >= SMEARED_FROM:
        return (
            f"has {len(values)} different values ({listed}): smeared grey levels from JPEG or resizing, or one "
            "value an object. Export the mask as PNG with one value a class, or name each value with --labels."
        )
    return f"has values that mean nothing yet: {listed}. Name them, as in --labels tumour={spell_value(max(unnamed))}."


def _numbered(named: Mapping[int, str]) -> dict[str, int]:
    """Numbers the classes by grey level, then colours in the order given, with the ignore label last."""
    ordered = [named[value] for value in sorted(named, key=lambda value: min(value, COLOUR))]
    classes = [name for name in dict.fromkeys(ordered) if name not in (BACKGROUND_NAME, IGNORE_NAME)]
    if not 1 <= len(classes) <= MOST_CLASSES:
        raise UserError(f"--labels must name from 1 to {MOST_CLASSES} classes besides background and ignore.")
    names = [BACKGROUND_NAME, *classes, *([IGNORE_NAME] if IGNORE_NAME in ordered else [])]
    return {name: number for number, name in enumerate(names)}
