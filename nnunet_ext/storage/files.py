"""Reading text and JSON, and writing files so that they appear whole or not at all."""

import hashlib
import json
import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from nnunet_ext.errors import FileError

# The likeliest first. Any bytes are some text in Windows' encoding, and few are UTF-8 by chance.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a hidden sibling to write, which replaces `path` once the block has succeeded."""
    partial = path.with_name(f".partial-{threading.get_native_id()}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text, so that the file appears whole or not at all."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: object) -> None:
    """Writes indented JSON, whole or not at all. NaN is refused."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def decode_text(content: bytes, source: Path) -> str:
    """Decodes UTF-8, UTF-16 or Excel's Western Windows encoding, with every line end as a line feed."""
    # Without its zeros, plain ASCII cannot be UTF-16. Our own files are such, and weighing encodings takes long.
    text = content.decode() if content.isascii() and b"\0" not in content else _likeliest_text(content, source)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _likeliest_text(content: bytes, source: Path) -> str:
    readings = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise FileError(source, "is not text in an encoding that can be read. Save it as UTF-8.")
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def read_text(path: Path) -> str:
    """Reads a text file in any encoding that `decode_text` knows."""
    return decode_text(path.read_bytes(), path)


def read_json(path: Path) -> Any:
    """Reads a JSON file. One that is not valid raises a `FileError`."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FileError(path, f"is not valid JSON ({error}). Repair it or write it again.") from error


def visible_files(folder: Path, suffixes: frozenset[str], *, recursive: bool = False) -> list[Path]:
    """The files with one of the lower-case `suffixes` in either case, without hidden ones such as `._a.png`."""
    if not folder.is_dir():
        raise FileError(folder, "is not a folder. Check the path.")
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            found += visible_files(path, suffixes, recursive=True) if recursive else []
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return found


def flattened(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one level, with dots in the keys."""
    flat: dict[str, Any] = {}
    for key, value in keys.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def digest_of(files: Iterable[Path]) -> str:
    """One SHA-256 hash of the content of the files, in their order."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def file_stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Each file's name, size and time, which change when the file does."""
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def reuse_key(*inputs: object) -> str:
    """A hash of everything in `inputs`. Pass whole dataclasses of settings, so that a new field counts unasked."""

    def plain(value: Any) -> object:
        if is_dataclass(value) and not isinstance(value, type):
            return asdict(value)
        if hasattr(value, "model_dump"):
            return value.model_dump()
        return sorted(value) if isinstance(value, set | frozenset) else os.fspath(value)

    return hashlib.sha256(json.dumps(inputs, default=plain).encode()).hexdigest()
