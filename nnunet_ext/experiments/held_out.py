"""Segments slides with the folds of a model that never saw them."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from nnunet_ext.datasets.format import DESCRIPTION_FILE
from nnunet_ext.errors import FileError, UserError, about_file, refuse_all, some_of
from nnunet_ext.experiments.slide_jobs import SegmentJob, run_jobs, segment_one
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.chosen_cleanup import held_out_cleanup
from nnunet_ext.models.model import load_model
from nnunet_ext.models.seen import Candidate, read_seen
from nnunet_ext.results.interpreting import Interpretation
from nnunet_ext.results.result_folders import result_names
from nnunet_ext.results.slide_result import SlideSettings, SlideTask
from nnunet_ext.runtime.progress import silently
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.names import class_key

_FOLDER = "held_out_slides"


class HeldOutModel:
    """Results are kept in the model's folder, where mining and reports both find them again."""

    def __init__(self, path: Path) -> None:
        loaded = load_model(path)
        self.folder, self.card, self.output = loaded.folder, loaded.card, loaded.folder / _FOLDER
        if not (self.folder / DESCRIPTION_FILE).is_file():
            raise FileError(path, "is an exported model, which does not record whom it saw. Give its results folder.")
        if self.card.resolution is None:
            raise FileError(path, "does not record its resolution. Convert its dataset with --mpp, and train again.")
        self._of_folds = cache(self._load)

    def _load(self, folds: tuple[str, ...]) -> tuple[ModelCard, str, SlideSettings]:
        """A single fold gets the clean-up that was chosen without it."""
        model = load_model(self.folder, folds)
        card = model.card
        if len(folds) == 1 and folds[0].isdecimal():
            card.cleanup = held_out_cleanup(self.folder, int(folds[0]), card.class_names)
        settings = SlideSettings(
            cleanup=card.shipped_cleanup, overlap=card.prediction.overlap, mirror=card.prediction.mirror
        )
        return card, model.digest(), settings

    def jobs(
        self, slides: Mapping[SlideFile, tuple[Resolution, tuple[str, ...]]], device: str | None
    ) -> list[SegmentJob]:
        """`slides` have their resolution and the folds to use. Those of one fold come together, to load it once."""
        assert self.card.resolution
        names, jobs = result_names(list(slides), self.output, reserved=()), []
        for file, (level0, folds) in sorted(slides.items(), key=lambda item: item[1][1]):
            card, digest, settings = self._of_folds(folds)
            task = SlideTask(file, level0, self.output / names[file], card, digest, self.card.resolution, settings)
            jobs.append(SegmentJob(task, Interpretation(usual=card.appearance), self.folder, device))
        return jobs

    def results_to_mine(self, slides: Sequence[Candidate], classes: Sequence[str]) -> dict[SlideFile, Path]:
        if list(map(class_key, classes)) != list(map(class_key, self.card.class_names)):
            raise FileError(
                self.folder,
                f"has the classes {some_of(self.card.class_names)}, and not {some_of(classes)} in that order. "
                "Give --label to match, or another model.",
            )
        seen = {fold: read_seen(self.folder, fold) for fold in self.card.folds}
        unseen_by = {
            slide: [fold for fold in seen if not seen[fold].includes(slide.patient, slide.file.name, slide.hashes)]
            for slide in slides
        }
        if known := [slide.file.name for slide in slides if not unseen_by[slide]]:
            raise FileError(
                self.folder,
                f"has trained on {some_of(known)} in every finished fold, and so makes no telling errors there. "
                "Train its other folds first.",
            )
        jobs = self.jobs({slide.file: (slide.level0, (folds[0],)) for slide, folds in unseen_by.items()}, None)
        outcomes = run_jobs(segment_one, jobs, None, None, silently)
        failures = [about_file(job.task.file.path, error) for job, error in outcomes if isinstance(error, UserError)]
        refuse_all("Nothing was converted, since these could not be segmented for --mine:", failures)
        return {job.task.file: job.task.folder for job in jobs}
