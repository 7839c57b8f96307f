"""A list, in `$nnUNet_results`, of where `segment` has written each slide's outlines.

Whatever an editor drops from a file, a later command can then compare its shapes with the model's own.
"""

import glob
import os
from contextlib import suppress
from pathlib import Path

from nnunet_ext.datasets import folders
from nnunet_ext.segmentation.result_folders import OUTLINES_FILE, REPLACED
from nnunet_ext.storage.files import atomic_path, reuse_key


def _entries_of(content: str | None) -> Path | None:
    return (
        folders.root(folders.RESULTS) / ".segmented" / content if content and folders.is_set(folders.RESULTS) else None
    )


def note_result(content: str, folder: Path) -> None:
    """`content` is the slide's hash. Where the list cannot be written, later commands distrust more of a file."""
    if entries := _entries_of(content):
        with suppress(OSError):
            entries.mkdir(parents=True, exist_ok=True)
            with atomic_path(entries / reuse_key(folder.resolve())[:16]) as entry:
                entry.write_bytes(bytes(folder.resolve()))


def outline_files(content: str | None, *results: Path) -> tuple[Path, ...]:
    """Those of the slide's results that still exist, among `results` too, with the ones that later runs replaced."""
    entries = _entries_of(content)
    noted = [Path(os.fsdecode(entry.read_bytes())) for entry in entries.glob("[!.]*")] if entries else []
    files = set()
    for folder in (*noted, *map(Path.resolve, results)):
        files |= {
            folder / OUTLINES_FILE,
            *folder.parent.glob(f"{REPLACED}/{glob.escape(folder.name)}_*/{OUTLINES_FILE}"),
        }
    return tuple(sorted(filter(os.path.isfile, files)))
