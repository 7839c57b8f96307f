"""What each annotation class and each mask value means: a label number, or ignore, roi or skip."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nnunet_ext.errors import UserError, some_of
from nnunet_ext.imaging.label_names import BACKGROUND_NAME, IGNORE_NAME, MAX_CLASSES
from nnunet_ext.imaging.mask_legend import FOREGROUND_NAME, NOT_CLASSES, classes_in_order, split_labels
from nnunet_ext.imaging.mask_values import parse_value, spell_value
from nnunet_ext.storage.names import class_key, match_key

Meaning = int | Literal["ignore", "roi", "skip"]
ANY_OTHER = "*"
# ASAP has no holes, so they are outlines of this group, in Camelyon16's files and in ours.
EXCLUSION_NAME = "Exclusion"
# The class of a region in which a person has corrected a model's outlines.
REVIEWED_NAME = "Reviewed"
_UNLESS_STATED: dict[str, Meaning] = {EXCLUSION_NAME.lower(): 0, REVIEWED_NAME.lower(): "roi"}
_WORDS: dict[str, Meaning] = {"ignore": "ignore", "roi": "roi", "skip": "skip", BACKGROUND_NAME: 0}


def is_class(meaning: Meaning | None) -> bool:
    """Whether a meaning is a class's label, and not background, ignore, roi or skip."""
    return isinstance(meaning, int) and meaning > 0


def is_ignored_in_qupath(name: str) -> bool:
    """Whether QuPath leaves a class unmeasured, as it does `Ignore*`, `Region*` and all that end in an asterisk."""
    return name.rstrip().endswith("*")


@dataclass(frozen=True)
class ClassMap:
    """What each annotation class means, by its lower-case name, and the name of each label from 1 on.

    `stated` is the part of `meanings` that the user gave, as it was spelt.
    """

    meanings: dict[str, Meaning]
    class_names: tuple[str, ...]
    stated: dict[str, Meaning] = field(default_factory=dict)

    @classmethod
    def parse(
        cls, options: Sequence[str], preset: Mapping[str, Meaning] | None = None, mask_options: Sequence[str] = ()
    ) -> "ClassMap":
        """The classes that the user's `--label` texts, in `options`, and `--labels` texts, in `mask_options`, give.

        Both win over `preset`. A label takes the first name that it is given.
        """
        labelled, value_names = split_labels(options, mask_options)
        stated = _parse_options(labelled)
        stated |= _numbered_values(value_names, {**(preset or {}), **stated})
        replaced = set(map(match_key, stated))
        named = {name: meaning for name, meaning in (preset or {}).items() if match_key(name) not in replaced} | stated
        numbers = sorted({meaning for meaning in named.values() if isinstance(meaning, int)} - {0})
        if len(numbers) > MAX_CLASSES:
            raise UserError(f"--label names {len(numbers)} classes, and a dataset can have {MAX_CLASSES}. Merge some.")
        if numbers != list(range(1, len(numbers) + 1)):
            raise UserError(
                f"--label uses the numbers {some_of(numbers)}. nnU-Net needs 1, 2, 3 and so on, without gaps."
            )
        usable = [name for name in named if name.lower() not in (ANY_OTHER, *NOT_CLASSES) and parse_value(name) is None]
        names = [next((name for name in usable if named[name] == number), f"class_{number}") for number in numbers]
        meanings = {match_key(name): meaning for name, meaning in named.items()}
        return cls(meanings, tuple(names) or (FOREGROUND_NAME,), stated)

    @classmethod
    def for_model(
        cls,
        labels: Mapping[str, int],
        options: Sequence[str],
        preset: Mapping[str, Meaning],
        mask_options: Sequence[str],
    ) -> "ClassMap":
        """As `parse`, for scoring a model. Its own `labels` need no option, and no option may contradict them."""
        known: dict[str, Meaning] = {
            spelling: label
            for name, label in labels.items()
            for spelling in (class_key(name), class_key(name).replace("tumor", "tumour"))
        }
        labelled, _ = split_labels(options, mask_options)
        _refuse_contradictions(_parse_options(labelled), labels)
        # A class that an option ignores or skips keeps its number all the same.
        known |= {f"label {label}": label for label in labels.values()}
        parsed = cls.parse(options, {**preset, **known}, mask_options)
        if parsed.ignore_label > len(labels):
            raise UserError(f"--label names a class that the model lacks. It has {some_of(list(labels)[1:])}.")
        own = set(map(class_key, labels))
        stated = {name: meaning for name, meaning in parsed.stated.items() if class_key(name) not in own}
        return cls(parsed.meanings, tuple(name for name, label in labels.items() if label), stated)

    @property
    def ignore_label(self) -> int:
        return len(self.class_names) + 1

    def labels(self, with_ignore: bool) -> dict[str, int]:
        """nnU-Net's mapping of names to labels, with background first and the ignore label last."""
        names = [BACKGROUND_NAME, *self.class_names, *([IGNORE_NAME] if with_ignore else [])]
        return {name: number for number, name in enumerate(names)}

    @property
    def mask_meanings(self) -> dict[int, Meaning]:
        """The meaning of each mask value that was named."""
        return {value: meaning for name, meaning in self.meanings.items() if (value := parse_value(name)) is not None}

    def legend_names(self, mask_meanings: Mapping[int, Meaning]) -> dict[int, str]:
        """What a legend calls each value. Where none was named, a mask's values are the labels themselves."""
        classes = dict(enumerate(self.class_names, start=1))
        if not mask_meanings:
            return classes if classes != {1: FOREGROUND_NAME} else {}
        names = {0: BACKGROUND_NAME, **classes}
        named = {value: names[meant] if isinstance(meant, int) else meant for value, meant in mask_meanings.items()}
        # Naming only what is no class, as in 255=ignore, leaves the classes their own numbers.
        return named if any(map(is_class, mask_meanings.values())) else classes | named

    def meaning_of(self, name: str) -> Meaning | None:
        """What an outline of this class means. None if the user has yet to say."""
        key = match_key(name)
        # These mark glass, artefacts or a region, and only the user knows which.
        otherwise = None if is_ignored_in_qupath(name) else self.meanings.get(ANY_OTHER)
        return self.meanings.get(key, _UNLESS_STATED.get(key, otherwise))

    def resolve(self, names: Iterable[str], from_mask: bool) -> dict[str, Meaning]:
        """The meaning of each name. One without a meaning is an error that lists them all."""
        found = sorted(names)
        if from_mask:
            return {name: _WORDS[name] if name in _WORDS else self.class_names.index(name) + 1 for name in found}
        resolved = {name: self.meaning_of(name) for name in found}
        if unmapped := [name for name in found if resolved[name] is None]:
            raise UserError(self.about_unmapped(unmapped, found))
        return {name: meaning for name, meaning in resolved.items() if meaning is not None}

    def about_unmapped(self, unmapped: Sequence[str], found: Sequence[str]) -> str:
        """The refusal of classes without a meaning."""
        message = (
            f"no --label for {some_of(map(repr, unmapped), 50)}. Classes found: {some_of(map(repr, found), 50)}. "
            "Give each --label NAME=VALUE, with a label from 1 on, 0 for background, ignore, roi or skip."
        )
        if any(map(is_ignored_in_qupath, unmapped)):
            message += (
                " '*' does not stand for QuPath's ignored classes, which end in *. Name each, as in "
                "--label 'Ignore*=ignore' or --label 'Region*=roi'."
            )
        return message


def _parse_options(options: Sequence[str]) -> dict[str, Meaning]:
    stated: dict[str, Meaning] = {}
    for option in options:
        name, _, text = (part.strip() for part in option.rpartition("="))
        meaning = int(text) if text.isdecimal() else _WORDS.get(text.lower())
        if not name or meaning is None:
            raise UserError(
                f"--label {option}: write NAME=VALUE, where VALUE is a number, ignore, roi or skip. For a mask, write "
                "its grey level or colour and then its class, as in 2=tumour or '#ff0000=tumour'."
            )
        if any(match_key(other) == match_key(name) and stated[other] != meaning for other in stated):
            raise UserError(f"--label gives '{name}' two values. Keep one.")
        stated[name] = meaning
    return stated


def _numbered_values(names: Mapping[int, str], known: Mapping[str, Meaning]) -> dict[str, Meaning]:
    """The meanings of named mask values. A class keeps the number that it has in `known`, and new ones follow."""
    meaning_of = {class_key(name): meaning for name, meaning in known.items()} | _WORDS
    stated: dict[str, Meaning] = {}
    for name in classes_in_order(names):
        if class_key(name) not in meaning_of:
            number = 1 + max(meaning for meaning in meaning_of.values() if isinstance(meaning, int))
            stated[name] = meaning_of[class_key(name)] = number
    return stated | {spell_value(value): meaning_of[class_key(name)] for value, name in names.items()}


def _refuse_contradictions(stated: Mapping[str, Meaning], labels: Mapping[str, int]) -> None:
    own = {class_key(name): label for name, label in labels.items()}
    for name, meaning in stated.items():
        if isinstance(meaning, int) and (meaning >= len(labels) or own.get(class_key(name), meaning) != meaning):
            numbers = ", ".join(f"{each}={label}" for each, label in labels.items())
            raise UserError(f"--label {name}={meaning} contradicts the model, whose labels are {numbers}. Use those.")
