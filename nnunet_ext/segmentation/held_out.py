"""Segments slides with the folds of a model that never saw them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnunet_ext.datasets.format import DESCRIPTION_FILE
from nnunet_ext.errors import FileError, UserError, about_file, refuse_all, some_of
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.chosen_cleanup import held_out_cleanup
from nnunet_ext.models.locating import locate_results
from nnunet_ext.models.model import load_model, warn_of_lacking_cleanup
from nnunet_ext.models.seen import Candidate, read_seen
from nnunet_ext.runtime.progress import silently
from nnunet_ext.segmentation.jobs import SegmentJob, run_jobs, segment_one
from nnunet_ext.segmentation.tasks import Method, SlideTask
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.identity import content_hash
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.tissue_rules import TissueRules
from nnunet_ext.storage.names import class_key, safe_names

_FOLDER = "held_out_slides"


class HeldOutSlide(NamedTuple):
    """A slide, and the `folds` that are to segment it."""

    file: SlideFile
    level0: Resolution
    patient: str | None
    folds: tuple[str, ...]


class HeldOutModel:
    """A trained model whose folds segment held-out slides into its own folder, for mining and for reports."""

    def __init__(self, name: Path | str) -> None:
        path = locate_results(name)
        loaded = load_model(path)
        self.folder, self.card, self.output = loaded.folder, loaded.card, loaded.folder / _FOLDER
        if not (self.folder / DESCRIPTION_FILE).is_file():
            raise FileError(path, "is an exported model, which does not record whom it saw. Give its results folder.")
        if self.card.resolution is None:
            raise FileError(path, "does not record its resolution. Convert its dataset with --mpp, and train again.")
        self._tissue = TissueRules(self.card.keep_ink)
        self._of_folds: dict[tuple[str, ...], tuple[ModelCard, str]] = {}

    def _method(self, slide: HeldOutSlide) -> Method:
        """A single fold gets a clean-up that was chosen without the slide's patient."""
        folds = slide.folds
        if folds not in self._of_folds:
            model = load_model(self.folder, folds)
            self._of_folds[folds] = model.card, model.digest()
        card, digest = self._of_folds[folds]
        if len(folds) == 1 and folds[0].isdecimal():
            cleanup = held_out_cleanup(self.folder, int(folds[0]), card.class_names, slide.patient)
            card = card.model_copy(update={"cleanup": cleanup})
        assert card.resolution
        return Method(
            card=card,
            digest=digest,
            mpp=card.resolution,
            cleanup=card.shipped_cleanup,
            overlap=card.prediction.overlap,
            mirror=card.prediction.mirror,
        )

    def jobs(self, slides: Sequence[HeldOutSlide], device: str | None) -> list[SegmentJob]:
        """A job for each slide. Those of one fold come together, to load it once."""
        names = safe_names(slide.file.name for slide in slides)
        jobs = []
        for slide in sorted(slides, key=lambda slide: slide.folds):
            folder = self.output / names[slide.file.name]
            method = self._method(slide)
            task = SlideTask(slide.file, content_hash(slide.file), slide.level0, folder, method, tissue=self._tissue)
            jobs.append(SegmentJob(task, self.folder, device))
        return jobs

    def results_to_mine(self, slides: Sequence[Candidate], classes: Sequence[str]) -> dict[SlideFile, Path]:
        """Segments each slide with a fold that never saw its patient, and returns the results' folders."""
        if list(map(class_key, classes)) != list(map(class_key, self.card.class_names)):
            raise FileError(
                self.folder,
                f"has the classes {some_of(self.card.class_names)}, and not {some_of(classes)} in that order. "
                "Give --label to match, or another model.",
            )
        warn_of_lacking_cleanup(self.card)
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
        unseen = [HeldOutSlide(slide.file, slide.level0, slide.patient, (unseen_by[slide][0],)) for slide in slides]
        jobs = self.jobs(unseen, None)
        outcomes = run_jobs(segment_one, jobs, None, None, silently)
        failures = [about_file(job.task.file.path, error) for job, error in outcomes if isinstance(error, UserError)]
        refuse_all("Nothing was converted, since these could not be segmented for --mine:", failures)
        return {job.task.file: job.task.folder for job in jobs}
