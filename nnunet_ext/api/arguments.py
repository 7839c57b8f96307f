"""From the strings, paths, numbers and mappings that callers give to the types that the work is done in."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, cast

from nnunet_ext.datasets.patients import Groups
from nnunet_ext.errors import UserError
from nnunet_ext.objects.overrides import CleanupOverrides
from nnunet_ext.slides.annotations.geojson import OBJECT_KINDS
from nnunet_ext.slides.annotations.loading import AnnotationOptions
from nnunet_ext.slides.geometry import Resolution, parse_resolution
from nnunet_ext.slides.resolution import Override
from nnunet_ext.storage.files import flattened

_WIDEST_LINE = 1000
PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Texts = str | Iterable[str] | None
# A mapping, or the command line's NAME=VALUE texts.
Pairs = Mapping[Any, Any] | Texts
# One number for all classes, or one for each class named.
ByClass = float | Pairs
# Micrometres per pixel: 0.5, (1.88, 1.26) or "1.88x1.26".
Mpp = float | tuple[float, float] | str
Folds = int | str | Iterable[int | str] | None


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def as_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else as_path(path)


def as_paths(paths: Paths) -> list[Path]:
    return [as_path(paths)] if isinstance(paths, str | os.PathLike) else list(map(as_path, paths))


def as_texts(texts: Texts | PathLike) -> tuple[str, ...]:
    if isinstance(texts, str | os.PathLike):
        return (os.fspath(texts),)
    return tuple(map(str, texts or ()))


def as_pairs(pairs: Pairs) -> tuple[str, ...]:
    """In a mapping, a tuple is a colour, and a list or a set gives a name several values."""
    if not isinstance(pairs, Mapping):
        return as_texts(pairs)
    return tuple(
        f"{name}={value}"
        for name, values in pairs.items()
        for value in (values if isinstance(values, list | set) else [values])
    )


def as_overrides(min_size: ByClass, max_hole: ByClass, threshold: ByClass) -> CleanupOverrides:
    texts = (
        (str(each),) if isinstance(each, Real) else as_pairs(cast(Pairs, each))
        for each in (min_size, max_hole, threshold)
    )
    return CleanupOverrides(*texts)


def as_settings(settings: Pairs) -> tuple[str, ...]:
    """A mapping may be nested as a recipe file is, or have dots in its keys."""
    if not isinstance(settings, Mapping):
        return as_texts(settings)
    return tuple(f"{key}={json.dumps(value, default=_plain)}" for key, value in flattened(dict(settings)).items())


def _plain(value: Any) -> Any:
    """Of a path, or of one of numpy's numbers."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def as_resolution(mpp: Mpp, option: str) -> Resolution:
    is_pair = isinstance(mpp, Iterable) and not isinstance(mpp, str)
    text = "x".join(map(str, cast(Iterable[float], mpp))) if is_pair else str(mpp)
    return parse_resolution(text, option)


def as_optional_resolution(mpp: Mpp | None, option: str) -> Resolution | None:
    return None if mpp is None else as_resolution(mpp, option)


def as_override(override: Mpp | PathLike | Mapping[str, Mpp] | None) -> Override | None:
    if isinstance(override, Mapping):
        return {str(name): as_resolution(mpp, "--override-mpp") for name, mpp in override.items()}
    if isinstance(override, os.PathLike):
        return as_path(override)
    if isinstance(override, str) and (
        as_path(override).is_file() or override.lower().endswith((".csv", ".tsv", ".txt"))
    ):
        return as_path(override)
    return as_optional_resolution(override, "--override-mpp")


def as_groups(groups: PathLike | Mapping[str, str] | None) -> Groups | None:
    if isinstance(groups, Mapping):
        return {str(case): str(patient) for case, patient in groups.items()}
    return as_optional_path(groups)


def as_fold_names(folds: Folds) -> list[str]:
    """Numbers, and nnU-Net's "all". None at all means every fold."""
    if folds is None:
        return []
    text = ",".join(map(str, folds)) if isinstance(folds, Iterable) and not isinstance(folds, str) else str(folds)
    names = text.replace(",", " ").split()
    if not all(name.isdecimal() or name == "all" for name in names):
        raise UserError(f"--folds {text}: write fold numbers with commas between, as in --folds 0,1.")
    return names


def as_fold_numbers(folds: Folds) -> list[int]:
    names = as_fold_names(folds)
    if "all" in names:
        raise UserError("The fold 'all' has nothing left to score. Leave out --folds to train every fold.")
    return list(map(int, names))


def as_choice(value: str | None, choices: Sequence[str], option: str) -> Any:
    """One of `choices`, or None."""
    if value is not None and value.lower() not in choices:
        raise UserError(f"{option} cannot be '{value}' here. Choose from: {', '.join(choices) or 'none'}.")
    return None if value is None else value.lower()


def annotation_options(
    label: Pairs,
    labels: Pairs,
    negative: Texts,
    confirm_outlines: Texts,
    annotation_frame: str | None,
    objects: Texts,
    instances: bool,
    unlabelled: str | None,
    complete: Texts,
    line_width: float | None,
) -> AnnotationOptions:
    if line_width is not None and not 0 < line_width <= _WIDEST_LINE:
        raise UserError(
            f"--line-width {line_width:g} is out of range. Give micrometres, above 0 and up to {_WIDEST_LINE}."
        )
    return AnnotationOptions(
        labels=as_pairs(label),
        mask_labels=as_pairs(labels),
        negative=as_texts(negative),
        confirmed=as_texts(confirm_outlines),
        origin=as_choice(annotation_frame, ("level0", "bounds"), "--annotation-frame"),
        objects=tuple(as_choice(kind, OBJECT_KINDS, "--objects") for kind in as_texts(objects)),
        instances=instances,
        unlabelled=as_choice(unlabelled, ("background", "ignore"), "--unlabelled"),
        complete=as_texts(complete),
        line_width=line_width,
    )
