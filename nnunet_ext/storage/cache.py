"""Where work that can be done again is kept between runs."""

import atexit
import functools
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

_KEPT_SECONDS = 30 * 24 * 3600


def cache_entry(kind: str, key: str) -> Path:
    """The folder that keeps one result between runs. It goes once it has not been asked for in 30 days."""
    entry = _folder_for(platformdirs.user_cache_path("nnunet-ext"), kind) / key
    entry.mkdir(parents=True, exist_ok=True)
    os.utime(entry)
    return entry


@functools.cache
def _folder_for(root: Path, kind: str) -> Path:
    with suppress(OSError):
        # It holds masks of patients' images and unpublished weights.
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / kind).mkdir(exist_ok=True)
        for entry in (root / kind).iterdir():
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(entry)
    if os.access(root / kind, os.W_OK):
        return root / kind
    # Cluster nodes often mount the home folder read-only.
    temporary = tempfile.mkdtemp(prefix="nnunet-ext-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)
