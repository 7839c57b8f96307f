"""Writes into folders that may hold other people's files, and replaces only what we wrote there."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nnunet_ext.errors import FileError, refuse_all
from nnunet_ext.storage.files import atomic_path, digest_of

LEDGER_FILE = ".written-by-nnunet-ext"
_HEAD_BYTES = 16384


def begins_with(path: Path, signature: str) -> bool:
    """`signature` is a regular expression, in which a dot takes line ends too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(signature.encode(), file.read(_HEAD_BYTES), re.DOTALL))


def page_signature(phrase: str) -> str:
    """Of one of our pages that has `phrase` near its top."""
    return rf"<!doctype html>.*default-src 'none'; img-src data:.*{re.escape(phrase)}"


def json_signature(*keys: str) -> str:
    """Of a JSON file of ours whose first keys after the version are `keys`."""
    return r'{\n  "format_version": \d+,' + ".*".join(rf'\n  "{key}": ' for key in keys)


def claim_file(path: Path, signature: str) -> None:
    """Before the work: refuses unless `path` is free, or begins as this command's own output does."""
    if path.exists() and not begins_with(path, rf"{signature}|\Z"):
        raise FileError(path, "exists, and this command did not write it. Choose another file, or move it away.")
    path.parent.mkdir(parents=True, exist_ok=True)


class OutputFolder:
    """The files that one command keeps in `path`. Making it checks them all, so make it before the long work.

    A ledger in the folder has the hash of everything written, so a file that was edited or swapped is no longer ours.
    A file that the ledger has never listed, as in a folder of release 0.1.0, is ours if it has its signature, where
    there is one.
    """

    def __init__(self, path: Path, signatures: Mapping[str, str | None], spared: Collection[str] = ()) -> None:
        """`spared` are those that this run will not write."""
        self.path = path
        self._signatures = signatures
        if path.exists() and not path.is_dir():
            raise FileError(path, "is a file. Choose a folder with -o.")
        self._refuse_others([name for name in signatures if name not in spared])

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
            with (self.path / LEDGER_FILE).open("ab") as ledger:
                ledger.write(f"{digest_of([partial])} {name}\n".encode(errors="surrogateescape"))

    def remove(self, name: str) -> None:
        """Leaves a file that is not ours where it is."""
        if (self.path / name).exists() and self._is_ours(name, self._ledger()):
            (self.path / name).unlink()

    def _refuse_others(self, names: list[str]) -> None:
        ledger = self._ledger()
        refuse_all(
            "These would be replaced, but this command did not write them, or they were edited since. Move them away, "
            "or choose another folder with -o:",
            [self.path / name for name in names if (self.path / name).exists() and not self._is_ours(name, ledger)],
        )

    def _is_ours(self, name: str, ledger: Mapping[str, set[str]]) -> bool:
        file = self.path / name
        if name in ledger:
            return file.is_file() and digest_of([file]) in ledger[name]
        signature = self._signatures.get(name)
        return signature is not None and begins_with(file, signature)

    def _ledger(self) -> dict[str, set[str]]:
        digests: dict[str, set[str]] = {}
        if (self.path / LEDGER_FILE).is_file():
            for line in (self.path / LEDGER_FILE).read_bytes().decode(errors="surrogateescape").splitlines():
                digest, _, name = line.partition(" ")
                digests.setdefault(name, set()).add(digest)
        return digests
