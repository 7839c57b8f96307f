"""What we know of a model, kept where nnU-Net's own model zip carries it: under our key in each fold's `debug.json`.

That zip takes a fixed list of files, of any of the folds. nnU-Net writes those beside the folds anew whenever a fold
starts to train, but a fold's `debug.json` only when that fold does, which is when what we knew of it stops holding.
"""

import base64
import binascii
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.datasets.format import SECTION
from nnunet_ext.errors import FileError
from nnunet_ext.models.checkpoints import (
    APPEARANCE_FILE,
    FEATURES_FILE,
    RECORD_FILE,
    SEEN_FILE,
    final_checkpoints,
)
from nnunet_ext.storage.files import read_json, write_json

CARRIER_FILE = "debug.json"
_DAMAGED = "is damaged, or from a newer nnunet-ext. Copy the model again, or delete this file and `run` again."


class _Carried(BaseModel):
    """`sections` are of the whole model. `files` are copies of the fold's own: JSON as it is, and others in Base64."""

    format_version: Literal[1] = 1
    sections: dict[str, Any] = {}
    files: dict[str, Any] = {}


def write_section(model: Path, name: str, value: Any) -> None:
    """Stores a JSON value for the model in a results folder. Each finished fold gets it, since any may travel alone."""
    for fold in _folds(model):
        _update(fold, sections={name: value})


def read_section(model: Path, name: str) -> Any:
    """What `write_section` stored. None if it stored nothing, or if a fold has been added or trained again since."""
    first, *others = section_by_fold(model, name) or [None]
    return first if all(other == first for other in others) else None


def section_by_fold(model: Path, name: str) -> list[Any]:
    """Each finished fold's copy of a section, or None in its place."""
    return [_read(fold)[1].sections.get(name) for fold in _folds(model)]


def carry_fold_files(fold: Path, are_new: bool = False) -> None:
    """Copies our files in a fold's folder into its `debug.json`. Unless they `are_new`, copies of JSON files stay."""
    files = {}
    for file in (fold / name for name in (RECORD_FILE, SEEN_FILE, APPEARANCE_FILE)):
        if file.is_file() and (are_new or _copy_of(file) is None):
            files[file.name] = read_json(file)
    if (fold / FEATURES_FILE).is_file():
        files[FEATURES_FILE] = base64.b64encode((fold / FEATURES_FILE).read_bytes()).decode()
    _update(fold, files=files)


def carry_json(file: Path, content: Any) -> None:
    """Stores the copy of one of a fold's JSON files, without the file itself."""
    _update(file.parent, files={file.name: content})


def drop_fold_file(file: Path) -> None:
    """Deletes one of a fold's files, and its copy."""
    file.unlink(missing_ok=True)
    if file.name in _read(file.parent)[1].files:
        _update(file.parent, files={file.name: None})


def read_fold_json(file: Path) -> Any:
    """The copy of one of a fold's JSON files, or else the file. None if there is neither.

    A zip that is installed over another training leaves that one's files, but brings its own copies.
    """
    copy = _copy_of(file)
    return read_json(file) if copy is None and file.is_file() else copy


def carried_bytes(file: Path) -> bytes | None:
    """The copy of one of a fold's files that is not JSON, if there is one."""
    text = _copy_of(file)
    try:
        return None if text is None else base64.b64decode(text, validate=True)
    except (binascii.Error, TypeError, ValueError) as error:
        raise FileError(file.with_name(CARRIER_FILE), _DAMAGED) from error


def holder_of(file: Path) -> Path:
    """The file that an error about `read_fold_json` should name."""
    return file if _copy_of(file) is None else file.with_name(CARRIER_FILE)


def _copy_of(file: Path) -> Any:
    return _read(file.parent)[1].files.get(file.name)


def _folds(model: Path) -> list[Path]:
    return [checkpoint.parent for checkpoint in final_checkpoints(model).values()]


def _read(fold: Path) -> tuple[dict[str, Any], _Carried]:
    """All of `debug.json`, and our part of it."""
    file = fold / CARRIER_FILE
    content = read_json(file) if file.is_file() else {}
    try:
        return content, _Carried.model_validate(content.get(SECTION, {}))
    except (ValidationError, AttributeError) as error:
        raise FileError(file, _DAMAGED) from error


def _update(fold: Path, **changes: dict[str, Any]) -> None:
    content, carried = _read(fold)
    ours = carried.model_dump()
    ours |= {kind: ours[kind] | values for kind, values in changes.items()}
    if ours != content.get(SECTION):
        write_json(fold / CARRIER_FILE, content | {SECTION: ours})
