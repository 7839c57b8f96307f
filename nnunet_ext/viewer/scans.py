"""Finds the scan that a result is of, and keeps it open for as long as its files stay as they are."""

import shlex
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import FileError
from nnunet_ext.segmentation.summary import SlideFacts
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.inputs import SlideFile, find_slides
from nnunet_ext.slides.reader import Slide
from nnunet_ext.viewer.watching import entries_of, version_of


class SlideFinder:
    """Looks for the slides of the folder `results`: where they were segmented, and then in the folders of --slides."""

    def __init__(self, results: Path, folders: Sequence[Path]) -> None:
        for folder in folders:
            if not folder.exists():
                raise FileError(folder, "does not exist. Check --slides.")
        self._results, self._folders = results, folders
        self._elsewhere: list[SlideFile] = []

    def find(self, facts: SlideFacts) -> SlideFile:
        """The very slide that was segmented, and never a label or a macro photograph in its file."""
        path = Path(facts.path)
        if file := _slide_among([*find_slides([path]).slides, *self._elsewhere], facts):
            return file
        self._elsewhere = find_slides(self._folders, recursive=True).slides
        if file := _slide_among(self._elsewhere, facts):
            return file
        command = shlex.join(["nnunet-ext", "view", str(self._results), "--slides", "FOLDER"])
        state = "has changed since it was segmented" if path.exists() else "is no longer there"
        raise FileError(
            path, f"{state}. Put it back, or stop the viewer and name the folder that now holds it: {command}"
        )


def _slide_among(files: Iterable[SlideFile], facts: SlideFacts) -> SlideFile | None:
    for file in files:
        # It may have moved on since it was listed.
        with suppress(FileNotFoundError):
            if facts.is_of(file):
                return file
    return None


class Scan:
    """The pixels of one result's slide. The slide is looked for again whenever its files change."""

    def __init__(self, facts: SlideFacts, finder: SlideFinder) -> None:
        self._facts, self._finder = facts, finder
        self._lock = threading.Lock()
        self._watched = [Path(facts.path)]
        self._version = ""
        self._found: Slide | FileError | None = None

    def read(self, frame: Frame, box: Box) -> NDArray[np.uint8]:
        """The RGB pixels of `box`."""
        slide = self._slide()
        try:
            pixels = slide.read(frame, box)
        except FileError:
            # A failed read leaves the reader broken. It closes once no other thread holds it.
            with self._lock:
                self._found = None
            raise
        # Refuses the pixels of a slide that was overwritten during the read.
        self._slide()
        return pixels

    def problem(self, look_again: bool) -> str | None:
        """Why the slide cannot be shown, if so. A search can take long, so a failed one is repeated only if asked."""
        with self._lock:
            if look_again and isinstance(self._found, FileError):
                self._found = None
        try:
            self._slide()
        except FileError as error:
            return str(error)
        return None

    def _slide(self) -> Slide:
        with self._lock:
            if self._found is None or self._version != self._current_version():
                self._found = self._open()
            if isinstance(self._found, FileError):
                raise FileError(self._found.path, self._found.problem)
            return self._found

    def _open(self) -> Slide | FileError:
        self._version = self._current_version()
        try:
            file = self._finder.find(self._facts)
            self._watched = [Path(self._facts.path), file.path, *file.parts]
            self._version = self._current_version()
            return file.open()
        except FileError as error:
            return error

    def _current_version(self) -> str:
        # One level of a folder is enough, and a Zarr has too many files to look at for each tile.
        return version_of(path for part in self._watched for path in (part, *entries_of(part)))
