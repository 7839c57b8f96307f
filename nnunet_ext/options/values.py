"""The kinds of value that options have. Each converter's parameter says what a Python caller may give."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from nnunet_ext.storage.files import flattened
from nnunet_ext.storage.hub import hub_repository

PathLike = str | os.PathLike[str]
# A mapping, or the command line's NAME=VALUE texts.
GivenPairs = Mapping[Any, Any] | str | Iterable[str]


def _as_list(value: Any) -> list[Any]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(value) if is_several else [value]


def as_path(value: PathLike) -> Path:
    """A path, with ~ for the home folder."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("it should be a path")
    # Unlike pathlib's, this leaves a name such as ~old.tif as it is.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def _as_model(value: PathLike | int) -> Path | str:
    """A dataset's number and a name on the hub stay texts. `./1` and any `Path` are folders."""
    text = str(value) if type(value) is int else value
    if isinstance(text, str) and (text.isdecimal() or hub_repository(text) is not None):
        return text
    if isinstance(text, int):
        raise ValueError("it should be a path, a dataset's number or hf-hub:ORG/NAME")
    return as_path(text)


def _as_paths(value: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    return () if isinstance(value, str) and not value else tuple(map(as_path, _as_list(value)))


def _as_text(value: PathLike) -> str:
    return str(value)


def _as_texts(value: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    return tuple(map(str, _as_list(value)))


def _as_pairs(value: GivenPairs) -> tuple[str, ...]:
    """In a mapping, a tuple is a colour, and a list or a set gives a name several values."""
    if not isinstance(value, Mapping):
        return _as_texts(value)
    pairs = []
    for name, meant in value.items():
        pairs += [f"{name}={each}" for each in (meant if isinstance(meant, list | set) else [meant])]
    return tuple(pairs)


def _as_numbers_by_class(value: float | GivenPairs) -> tuple[str, ...]:
    return (str(value),) if isinstance(value, Real | float) else _as_pairs(value)


def _as_settings(value: GivenPairs) -> tuple[str, ...]:
    """A mapping may be nested as a recipe file is, or have dots in its keys."""
    if not isinstance(value, Mapping):
        return _as_texts(value)
    return tuple(f"{key}={json.dumps(each, default=_as_json)}" for key, each in flattened(dict(value)).items())


def _as_json(value: Any) -> Any:
    """For a path, or one of numpy's numbers."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise ValueError(f"a recipe has no values such as {value!r}")
    return value.tolist()


def _as_patient_table(value: PathLike | Mapping[str, str]) -> Path | dict[str, str]:
    if isinstance(value, Mapping):
        return {str(case): str(patient) for case, patient in value.items()}
    return as_path(value)


def _as_fold_names(value: int | str | Iterable[int | str]) -> tuple[str, ...]:
    names = " ".join(map(str, _as_list(value))).replace(",", " ").split()
    if not all(name.isdecimal() or name == "all" for name in names):
        raise ValueError("write fold numbers with commas between, as 0,1")
    return tuple(names)


def _as_fold_numbers(value: int | str | Iterable[int | str]) -> tuple[int, ...]:
    names = _as_fold_names(value)
    if "all" in names:
        raise ValueError("the fold 'all' has nothing left to score. Leave the option out to train every fold")
    return tuple(map(int, names))


def _as_pattern(value: str) -> str:
    try:
        return re.compile(value).pattern
    except (re.error, TypeError) as error:
        raise ValueError(f"it is no regular expression: {error}") from error


def _lowered(value: str) -> str:
    return value.lower() if isinstance(value, str) else value


def _all_lowered(value: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(map(_lowered, _as_list(value)))


OnePath = Annotated[Path, BeforeValidator(as_path)]
OptionalPath = Annotated[Path | None, BeforeValidator(as_path)]
MODEL_NAME = BeforeValidator(_as_model)
ModelName = Annotated[Path | str, MODEL_NAME]
OptionalModelName = Annotated[Path | str | None, MODEL_NAME]
Paths = Annotated[tuple[Path, ...], BeforeValidator(_as_paths)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Pairs = Annotated[tuple[str, ...], BeforeValidator(_as_pairs)]
NumbersByClass = Annotated[tuple[str, ...], BeforeValidator(_as_numbers_by_class)]
RecipeKeys = Annotated[tuple[str, ...], BeforeValidator(_as_settings)]
PatientTable = Annotated[Path | dict[str, str] | None, BeforeValidator(_as_patient_table)]
Pattern = Annotated[str | None, BeforeValidator(_as_pattern)]
# Numbers, and nnU-Net's "all". No fold at all means every one.
FoldNames = Annotated[tuple[str, ...], BeforeValidator(_as_fold_names)]
FoldNumbers = Annotated[tuple[int, ...], BeforeValidator(_as_fold_numbers)]
# For a recipe, which is a name or a file.
NAME_OR_PATH = BeforeValidator(_as_text)
# For one choice, and for several.
IN_ANY_CASE, ALL_IN_ANY_CASE = BeforeValidator(_lowered), BeforeValidator(_all_lowered)
