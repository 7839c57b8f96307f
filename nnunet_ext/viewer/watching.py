"""Notices that files were changed while they are shown, and that they link out of the results."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nnunet_ext.errors import FileError
from nnunet_ext.storage.files import reuse_key


def entries_of(folder: Path) -> list[Path]:
    """What lies directly in a folder, without the hidden files that a writer has yet to finish."""
    return sorted(folder.glob("[!.]*"))


def version_of(paths: Iterable[Path]) -> str:
    """A hash that changes when one of the files is written, replaced or removed. It reads none of them."""
    states = []
    for path in paths:
        with suppress(OSError):
            state = path.stat()
            states.append((path, state.st_ino, state.st_size, state.st_mtime_ns))
    return reuse_key(states)


def refuse_links_out(root: Path, paths: Iterable[Path]) -> None:
    """Refuses any of `paths` that a link takes out of the folder `root`."""
    root = root.resolve()
    for path in paths:
        if not path.resolve().is_relative_to(root):
            raise FileError(path, "is a link that leads out of the results, so is not shown. Copy it here.")
