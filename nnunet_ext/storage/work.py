"""Long work on disk: one process at a time, resumed only for the same job, and published whole."""

import glob
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nnunet_ext.errors import UserError
from nnunet_ext.storage.files import flattened

# The workers of a killed process can hold its lock for a few more seconds.
LOCK_PATIENCE_SECONDS = 10
_KEY_FILE = ".key"


@contextmanager
def locked(lock_file: Path, busy: UserError | None = None) -> Iterator[None]:
    """Holds a lock. If another process keeps it, raises `busy`, or without that waits for as long as it takes."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_file).acquire(timeout=LOCK_PATIENCE_SECONDS if busy else -1)
    except Timeout as error:
        raise busy or error from None
    with held:
        yield


def is_locked(lock_file: Path) -> bool:
    """Whether some process holds that lock now."""
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def work_folder(path: Path, key: str | None = None) -> Iterator[Path]:
    """A folder of our own, which goes once the work has succeeded.

    With a `key`, a failure leaves it for the next try, which goes on in it only if it has the same key.
    """
    key_file = path / _KEY_FILE
    if key is None or not key_file.is_file() or key_file.read_text() != key:
        # The key first, so that a kill halfway cannot leave a part that passes for the whole.
        key_file.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        key_file.write_text(key or "")
    try:
        yield path
    except BaseException:
        if key is None:
            shutil.rmtree(path, ignore_errors=True)
        raise
    key_file.unlink()
    shutil.rmtree(path)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which becomes `target` once the block has succeeded."""
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".partial-{target.name}-", dir=target.absolute().parent) as hidden:
        # Inside it, since only its owner can read a temporary folder.
        draft = Path(hidden) / "draft"
        draft.mkdir()
        yield draft
        draft.replace(target)


def dated_folder(parent: Path, name: str) -> Path:
    """A new, empty folder in `parent`, for earlier work that is set aside."""
    parent.mkdir(exist_ok=True)
    archive = Path(tempfile.mkdtemp(prefix=f"{name}_{time.strftime('%Y-%m-%d')}_", dir=parent))
    archive.chmod(parent.stat().st_mode)
    return archive


def dated_folders(parent: Path, name: str) -> list[Path]:
    """The folders that `dated_folder` made for `name`, and not for a longer name that begins with it."""
    # The date, and the eight characters that `mkdtemp` adds.
    return list(parent.glob(f"{glob.escape(name)}_????-??-??_????????"))


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key on which two sets of nested settings differ, such as "epochs was 2 and is now 3"."""
    old, new = flattened(dict(before)), flattened(dict(now))
    return {
        key: f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    }
