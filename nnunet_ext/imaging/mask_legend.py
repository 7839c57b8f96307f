"""Decides what the values in a cohort's masks mean, for patches, slides and scoring alike, or refuses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.imaging.images import Pixels
from nnunet_ext.imaging.label_names import BACKGROUND_NAME, IGNORE_NAME
from nnunet_ext.imaging.mask_objects import doubt_about_background
from nnunet_ext.imaging.mask_survey import MaskSurvey
from nnunet_ext.imaging.mask_values import COLOUR, SMEARED_FROM, is_colour, parse_value, shown_values, spell_value

FOREGROUND_NAME = "foreground"
# What a value can stand for besides a class.
NOT_CLASSES = (BACKGROUND_NAME, IGNORE_NAME, "roi", "skip")
_PLAIN_FOREGROUND = {1, 255, 65535}


@dataclass(frozen=True)
class Legend:
    """The name of what each value stands for, and of `others` if the masks have one value an object.

    `by_index` reads a palette's indices and not its colours. `cuts` has the greatest value that is still background,
    by the path of each mask with soft edges. With `shares_values`, several objects may have one value.
    """

    names: dict[int, str]
    by_index: bool = False
    others: str | None = None
    cuts: dict[str, int] = field(default_factory=dict)
    shares_values: bool = False

    def for_file(self, path: Path) -> "Legend":
        """The legend without what concerns only other masks."""
        return replace(self, cuts={file: cut for file, cut in self.cuts.items() if file == str(path)})

    def values(self, path: Path, pixels: Pixels, palette: Pixels | None) -> NDArray[Any]:
        """The keys into `names`, for all or part of the mask at `path`."""
        values = pixels[..., 0] if self.by_index and palette is not None else shown_values(path, pixels, palette)
        cut = self.cuts.get(str(path))
        return values if cut is None else (values > cut).astype(np.uint8)

    def names_in(self, path: Path, mask: MaskSurvey) -> set[str]:
        """The names of all that one mask holds."""
        values = {0, 1} if str(path) in self.cuts else _values_of(mask, self.by_index)
        return {name for value in values if (name := self.names.get(value, self.others))}

    def numbered(self, values: NDArray[Any], number_of: Mapping[str, int]) -> NDArray[np.uint8]:
        """Turns `values` into labels, by the number of each name."""
        numbers = np.full(values.shape, number_of[self.others] if self.others else 0, np.uint8)
        for value, name in self.names.items():
            numbers[values == value] = number_of[name]
        return numbers


@dataclass(frozen=True)
class FittedLegend:
    """A cohort's legend, with the masks that it cannot read and warnings of what it decided."""

    legend: Legend
    problems: list[FileError]
    warnings: list[str]


def split_labels(options: Sequence[str], mask_options: Sequence[str]) -> tuple[list[str], dict[int, str]]:
    """Separates the `--label` texts that give a label, such as `Tumor=1`, from the names of mask values.

    A value is named as in `--label 1=tumour` or, in `mask_options`, as in `--labels tumour=1,stroma=#00ff00`.
    """
    naming = {option: pair for option in options if (pair := _value_and_name(option))}
    # Unless some value has a class, 255=ignore leaves the other values their own numbers, as `ClassMap` reads it.
    if all(name in NOT_CLASSES for _, name in naming.values()):
        naming = {}
    others = [option for option in options if option not in naming]
    for option in others:
        text = option.rpartition("=")[0].strip()
        if any(value == parse_value(text) for value, _ in naming.values()):
            raise UserError(f"--label gives '{text}' two values. Keep one.")
    items = [item for option in mask_options for item in re.split(r",(?=[^,]*=)", option)]
    names: dict[int, str] = {}
    spellings = {BACKGROUND_NAME: BACKGROUND_NAME, IGNORE_NAME: IGNORE_NAME}
    for value, given in [*map(_parse_mask_option, items), *naming.values()]:
        name = spellings.setdefault(given.casefold(), given)
        if names.setdefault(value, name) != name:
            raise UserError(f"The value {spell_value(value)} is given to both {names[value]} and {name}. Keep one.")
    return others, names


def _value_and_name(option: str) -> tuple[int, str] | None:
    """None unless `option` is like `255=tumour` or `#ff0000=ignore`."""
    text, _, name = (part.strip() for part in option.rpartition("="))
    value = parse_value(text)
    if value is None or parse_value(name) is not None or not any(map(str.isalpha, name)):
        return None
    return value, name.lower() if name.lower() in NOT_CLASSES else name


def _parse_mask_option(item: str) -> tuple[int, str]:
    name, _, text = (part.strip() for part in item.rpartition("="))
    value = parse_value(text)
    if not name or value is None:
        raise UserError(f"--labels {item}: write NAME=VALUE, with a grey level (2) or a colour (#ff0000 or 255,0,0).")
    return value, name


def fit_legend(surveys: Mapping[Path, MaskSurvey], names: Mapping[int, str], instances: bool = False) -> FittedLegend:
    """The legend that `names` gives or, without any, the binary one. With `instances`, any other is an object."""
    named = {0: BACKGROUND_NAME, **names}
    classes = classes_in_order(named)
    if instances and len(classes) > 1:
        raise UserError(f"--instances reads objects of one class, and the labels name {some_of(classes)}. Keep one.")
    by_index = instances or _reads_indices(surveys, names)
    found = {path: _values_of(mask, by_index) for path, mask in surveys.items()}
    warnings = _about_inverted(surveys) if by_index and named[0] == BACKGROUND_NAME else []
    only_class = classes[0] if classes else FOREGROUND_NAME
    if instances:
        return _fit_objects(surveys, names, Legend(named, by_index, others=only_class), warnings)

    cuts = {}
    is_binary = len(named) == 2 and len(classes) == 1 and max(named) in _PLAIN_FOREGROUND
    if not names or is_binary:
        foreground = _PLAIN_FOREGROUND if names else _binary_foreground(list(found.values()))
        named |= dict.fromkeys(foreground, named[max(named)] if names else FOREGROUND_NAME)
        cuts = _soft_cuts(surveys)
    if cuts:
        soft = some_of((path.name for path in cuts), 3)
        warnings.append(f"{len(cuts)} masks have soft edges, and were cut at half of white: {soft}.")

    problems = []
    for path, values in found.items():
        unnamed = values - named.keys()
        mixes_conventions = bool(values & (_PLAIN_FOREGROUND - names.keys())) and len(values - {0}) > 1
        if path not in cuts and (unnamed or mixes_conventions):
            problems.append(FileError(path, _complaint(values, unnamed or values - {0})))
    return FittedLegend(
        Legend(named, by_index, cuts={str(path): cut for path, cut in cuts.items()}), problems, warnings
    )


def _fit_objects(
    surveys: Mapping[Path, MaskSurvey], names: Mapping[int, str], legend: Legend, warnings: list[str]
) -> FittedLegend:
    """Every value without a name becomes an object, so a mistake in `names` would not show by itself."""
    if legend.names[0] not in NOT_CLASSES:
        raise UserError("--instances cannot read the value 0 as an object. Number the objects from 1.")
    problems = [
        FileError(path, doubt) for path, mask in surveys.items() if (doubt := doubt_about_background(mask, names))
    ]
    found = {value for mask in surveys.values() for value in mask.areas}
    if absent := [value for value, name in names.items() if value and name in NOT_CLASSES and value not in found]:
        listed = some_of(map(spell_value, absent))
        warnings = [*warnings, f"No mask has the value {listed}, so its label changes nothing."]
    return FittedLegend(legend, problems, warnings)


def _values_of(mask: MaskSurvey, by_index: bool) -> frozenset[int]:
    return frozenset(mask.palette) if by_index and mask.palette else mask.values


def _binary_foreground(found: Sequence[frozenset[int]]) -> set[int]:
    """1 and white, and a colour if the cohort has only one: two colours may be two classes."""
    colours = {value for values in found if len(values - {0}) == 1 for value in values if is_colour(value)}
    return _PLAIN_FOREGROUND | (colours if len(colours) == 1 else set())


def _soft_cuts(surveys: Mapping[Path, MaskSurvey]) -> dict[Path, int]:
    """Among soft masks, one without any edge may be not quite white too."""
    if not any(mask.has_soft_edges for mask in surveys.values()):
        return {}
    return {
        path: mask.white // 2
        for path, mask in surveys.items()
        if mask.has_soft_edges or (mask.is_nearly_two_tone and not mask.values <= {0, *_PLAIN_FOREGROUND})
    }


def _reads_indices(surveys: Mapping[Path, MaskSurvey], names: Mapping[int, str]) -> bool:
    """A mask with a palette means its stored indices, unless only its colours make sense."""
    entries = {entry for mask in surveys.values() for entry in mask.palette.items()}
    indices, colours = {index for index, _ in entries}, {colour for _, colour in entries}
    named = {0, *names}
    if not indices <= named:
        are_colours_named = colours <= named and any(value != 1 for value in names)
        is_on_black = all((index == 0) == (colour == 0) for index, colour in entries)
        if are_colours_named or (is_on_black and (not names or colours <= named | _PLAIN_FOREGROUND)):
            return False
    if len(entries) > len(indices):
        shown = some_of(sorted(map(spell_value, colours)))
        raise UserError(
            f"The masks' palettes differ from file to file, so an index has no one meaning: they show {shown}. "
            "Save them all alike, or name each colour, as in --label '#ff0000=tumour'."
        )
    return True


def _about_inverted(surveys: Mapping[Path, MaskSurvey]) -> list[str]:
    inverted = [path.name for path, mask in surveys.items() if mask.palette.get(0) == 255]
    if not inverted:
        return []
    return [
        f"{len(inverted)} masks show their stored 0 as white ({some_of(inverted, 3)}). "
        "They were read by their stored values, so white is background."
    ]


def _complaint(values: frozenset[int], unnamed: frozenset[int]) -> str:
    listed = some_of(map(spell_value, sorted(unnamed)))
    if len(unnamed) >= SMEARED_FROM:
        return (
            f"has {len(values)} different values ({listed}): smeared grey levels from JPEG or resizing, or one "
            "value an object. Export the mask as PNG with one value a class, name each value with --label, or give "
            "--instances."
        )
    example = spell_value(max(unnamed))
    return f"has values that mean nothing yet: {listed}. Name each, as in --label '{example}=tumour'."


def classes_in_order(named: Mapping[int, str]) -> list[str]:
    """The classes among the names, in the order of their labels: by grey level, then colours as they were given."""
    ordered = [named[value] for value in sorted(named, key=lambda value: COLOUR if is_colour(value) else value)]
    return [name for name in dict.fromkeys(ordered) if name not in NOT_CLASSES]
