"""Writes into folders that may hold other people's files, and replaces only what we wrote there."""

import csv
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnunet_ext.errors import FileError, refuse_all
from nnunet_ext.storage.files import atomic_path, digest_of, read_json
from nnunet_ext.storage.work import dated_folder

LEDGER_FILE = ".written-by-nnunet-ext"
_log = logging.getLogger(__name__)


def read_our_json(path: Path, *keys: str) -> dict[str, Any] | None:
    """The content of a JSON file that has a format's version and these `keys`. None for any other file."""
    with suppress(FileError):
        content = read_json(path) if path.is_file() else None
        if isinstance(content, dict) and content.keys() >= {"format_version", *keys}:
            return content
    return None


def has_columns(path: Path, *first: str) -> bool:
    """Whether a file is a table as we write them, whose columns begin with these."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace", newline="") as file, suppress(csv.Error):
        return tuple(next(csv.reader(file), [])[: len(first)]) == first
    return False


def claim_file(path: Path, is_ours: Callable[[Path], object]) -> None:
    """Refuses, before the work, unless `path` is free, empty, or an earlier output of this command."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_ours(path))):
        raise FileError(path, "exists, and this command did not write it. Choose another file, or move it away.")
    path.parent.mkdir(parents=True, exist_ok=True)


class OutputFolder:
    """The files that one command keeps in `path`. Making it checks them all, so make it before the long work.

    A ledger in the folder has the hash of everything written, so a file that was edited or swapped is no longer ours.
    """

    def __init__(self, path: Path, names: Collection[str], from_before_ledgers: Collection[str] = ()) -> None:
        """`names` are those that this run will write.

        Release 0.1.0 kept no ledger. For a folder that is known to be the command's own, `from_before_ledgers` are
        the files that this release wrote there.
        """
        self.path = path
        if path.exists() and not path.is_dir():
            raise FileError(path, "is a file. Choose a folder with -o.")
        has_ledger = (path / LEDGER_FILE).exists()
        adopted = [name for name in from_before_ledgers if not has_ledger and (path / name).is_file()]
        self._refuse_others([name for name in names if name not in adopted])
        self._adopt(adopted)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a hidden path to write, which then takes the place of `name`."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(target) as partial:
            yield partial
            # Again, since hours may have passed.
            self._refuse_others([name])
            # One appended line, before the rename, survives both a kill and a second process.
            self._enter([_ledger_line(name, partial)])

    def remove(self, name: str) -> None:
        """Deletes a file if it is ours, and else leaves it where it is."""
        if (self.path / name).exists() and self._is_ours(name, self._ledger()):
            (self.path / name).unlink()

    def _adopt(self, names: list[str]) -> None:
        """Nothing tells whether these files were edited, so a copy of each is kept."""
        if names:
            copies = dated_folder(self.path / "replaced", "earlier tables")
            _log.warning("Nothing tells whether %s were edited, so copies are kept in %s.", ", ".join(names), copies)
            self._enter([_ledger_line(name, Path(shutil.copy2(self.path / name, copies))) for name in names])

    def _enter(self, lines: list[bytes]) -> None:
        with (self.path / LEDGER_FILE).open("ab") as ledger:
            ledger.write(b"\n".join(lines) + b"\n")

    def _refuse_others(self, names: list[str]) -> None:
        ledger = self._ledger()
        refuse_all(
            "These would be replaced, but this command did not write them, or they were edited since. Move them away, "
            "or choose another folder with -o:",
            [self.path / name for name in names if (self.path / name).exists() and not self._is_ours(name, ledger)],
        )

    def _is_ours(self, name: str, ledger: set[bytes]) -> bool:
        return (self.path / name).is_file() and _ledger_line(name, self.path / name) in ledger

    def _ledger(self) -> set[bytes]:
        file = self.path / LEDGER_FILE
        return set(file.read_bytes().splitlines()) if file.is_file() else set()


def _ledger_line(name: str, file: Path) -> bytes:
    return f"{digest_of([file])} {name}".encode(errors="surrogateescape")
