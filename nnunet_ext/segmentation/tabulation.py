"""The third stage, for one slide: its ratios, tumour bed, node, compartments, flags and scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from nnunet_ext.segmentation.compartments import with_compartments
from nnunet_ext.segmentation.cores import checked_cores
from nnunet_ext.segmentation.interpretation import Interpretation
from nnunet_ext.segmentation.result_folders import BED_FILE
from nnunet_ext.segmentation.scoring import Scoring
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.segmentation.summary import SlideSummary, stamp_of
from nnunet_ext.segmentation.tasks import SlideTask
from nnunet_ext.segmentation.tumour_bed import measure_bed, remove_outline
from nnunet_ext.segmentation.within import Within
from nnunet_ext.storage.files import reuse_key

# Raise it when tabulating gives another result from the same input.
_TABULATION = 3


@dataclass(frozen=True)
class Tabulation:
    """Adds what the tables need to the summary of the result of `task`. An array's `cores` each have a patient."""

    task: SlideTask
    interpretation: Interpretation
    scoring: Scoring | None
    within: Within | None
    cores: Mapping[str, str]

    @cached_property
    def key(self) -> str:
        within = self.within and (self.within.key, self.within.flags)
        return reuse_key(_TABULATION, self.interpretation, self.scoring and self.scoring.key, within, self.cores)

    def is_done_by(self, summary: SlideSummary) -> bool:
        """Whether that summary is what tabulating would give."""
        return summary.tables_key == self.key and (self.scoring is None or self.scoring.holds(summary.scores))

    def _in_compartments(self, summary: SlideSummary) -> SlideSummary:
        cores = checked_cores(self.cores, StoredResult(self.task.folder, summary), self.task.file)
        return with_compartments(self.task, summary, self.within, cores)

    def _unscored(self, summary: SlideSummary) -> SlideSummary:
        """The summary with all but its scores. A bed that was measured for the same classes is kept."""
        folder, meaning, file = self.task.folder, self.interpretation, self.task.file
        bed = summary.tumour_bed
        if bed is None or bed.classes != meaning.roles:
            remove_outline(folder / BED_FILE, bed.file if bed else None)
            bed = measure_bed(StoredResult(folder, summary), meaning.roles) if meaning.has_ratios else None
        slide = summary.slide
        if file.path.exists():
            slide = slide.model_copy(update=stamp_of(file) | {"content": self.task.content})
        changes = {
            "slide": slide,
            "ratios": meaning.ratios(summary.classes),
            "tumour_bed": bed,
            "lymph_node": meaning.node(summary),
            "flags": meaning.flags(summary) | (self.within.flags if self.within else {}),
            "scores": None,
            "tables_key": "",
        }
        return summary.model_copy(update=changes)

    def finish(self, summary: SlideSummary) -> SlideSummary:
        """Tabulates the result and saves its summary."""
        with self.task.locked():
            summary = self._in_compartments(summary)
            unscored, scores = self._unscored(summary), summary.scores
            if self.scoring is None:
                scores = None
            elif not self.scoring.holds(scores):
                if not self.task.file.path.exists():
                    raise self.task.file.failure("is no longer there, so it cannot be scored. Name it where it now is.")
                # First, so that after a kill no old score stands beside a new reference.
                unscored.save(self.task.folder)
                scores = self.scoring.scores(StoredResult(self.task.folder, unscored))
            finished = unscored.model_copy(update={"scores": scores, "tables_key": self.key})
            if finished != summary:
                finished.save(self.task.folder)
        return finished

    def finish_unscored(self, summary: SlideSummary) -> SlideSummary:
        """Tabulates a slide that cannot be scored now. Its file keeps the earlier scores, which may hold again."""
        with self.task.locked():
            unscored = self._unscored(self._in_compartments(summary))
            unscored.model_copy(update={"scores": summary.scores}).save(self.task.folder)
        return unscored
