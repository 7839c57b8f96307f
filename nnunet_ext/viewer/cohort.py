"""A folder of results as the viewer sees it, which `segment` may write to at any time."""

import threading
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnunet_ext.errors import FileError
from nnunet_ext.segmentation.object_places import ObjectPlaces
from nnunet_ext.segmentation.result_folders import PROBABILITIES_FILE, SUMMARY_FILE, TABLE_FILE
from nnunet_ext.segmentation.results import Results, open_results
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.segmentation.summary import SlideSummary, read_summary
from nnunet_ext.slides.geometry import Frame
from nnunet_ext.slides.tile_store import count_channels, read_pyramid
from nnunet_ext.viewer.density import density_map
from nnunet_ext.viewer.scans import Scan, SlideFinder
from nnunet_ext.viewer.watching import entries_of, refuse_links_out, version_of

_OPEN_AT_A_TIME = 4


class ShownSlide:
    """One `version` of a slide's result, and the `scan` that it is of."""

    def __init__(self, results: Results, name: str, version: str, summary: SlideSummary, finder: SlideFinder) -> None:
        self.result = StoredResult(results.folder / name, summary)
        self.version = version
        self.scan = Scan(summary.slide, finder)
        self.pyramid = cache(lambda file, channel: read_pyramid(self.result.folder / file, channel))
        self._results = results
        self._density_lock = threading.Lock()
        self._density = lru_cache(2)(lambda hidden: density_map(self.result, self._places, hidden))

    def has(self, file: str) -> bool:
        """Whether the result has a file of that name."""
        return (self.result.folder / file).is_file()

    @cached_property
    def probability_classes(self) -> list[str]:
        """The class of each channel of its probabilities. A model of nested regions has none for background."""
        if not self.has(PROBABILITIES_FILE):
            return []
        return list(self.result.labels)[-count_channels(self.result.folder / PROBABILITIES_FILE) :]

    @cached_property
    def objects(self) -> pd.DataFrame:
        return self._results.objects_of(self.result.folder.name)

    @cached_property
    def _places(self) -> ObjectPlaces:
        return ObjectPlaces.of(self.result)

    def density(self, hidden: set[int]) -> tuple[Frame, NDArray[np.float32]]:
        """The map of the objects of all classes but the `hidden` labels. The first tile that needs it makes it."""
        with self._density_lock:
            return self._density(frozenset(hidden))


class Cohort:
    """The slides of a folder of results, of which the last few that were shown stay open.

    Every way into the folder leads past `table_version` or `result_version`, which refuse links out of it.
    """

    def __init__(self, folder: Path, slide_folders: Sequence[Path]) -> None:
        self.folder = folder
        self.table_version()
        self._results = open_results(folder)
        self._finder = SlideFinder(folder, slide_folders)
        self._lock = threading.Lock()
        self._opened = lru_cache(_OPEN_AT_A_TIME)(self._open)

    def table_version(self) -> str:
        """A hash that changes with the table of slides."""
        return self._version([self.folder / TABLE_FILE])

    def table(self) -> pd.DataFrame:
        """A row for each slide."""
        self.table_version()
        # Opened anew, which says so if the table has gone.
        return open_results(self.folder).slides

    def result_version(self, name: str) -> str:
        """A hash that changes with any file of that slide's result."""
        folder = self.folder / name
        if name.startswith(".") or name != Path(name).name or not (folder / SUMMARY_FILE).is_file():
            raise self._lacks(name)
        return self._version(entries_of(folder))

    def shown(self, name: str) -> ShownSlide:
        """The slide of that name, opened anew if its result has changed."""
        version = self.result_version(name)
        with self._lock:
            return self._opened(name, version)

    def _version(self, files: Sequence[Path]) -> str:
        refuse_links_out(self.folder, files)
        return version_of(files)

    def _open(self, name: str, version: str) -> ShownSlide:
        if (summary := read_summary(self.folder / name)) is None:
            raise self._lacks(name)
        return ShownSlide(self._results, name, version, summary, self._finder)

    def _lacks(self, name: str) -> FileError:
        return FileError(self.folder, f"has no result of a slide '{name}'. Choose one from the table of slides.")
