"""`report --slides`: scores each whole slide with the fold that held it out, and test slides with the ensemble."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_ext.comparison.whole_slide_tables import SlideScore
from nnunet_ext.datasets.known_slides import known_slides
from nnunet_ext.datasets.labelling_files import read_labelling
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.datasets.slide_records import Reading
from nnunet_ext.errors import FileError, UserError, about_file, refuse_all, some_of
from nnunet_ext.evaluation.object_counts import ObjectCounts, count_objects
from nnunet_ext.evaluation.overlap import Counts
from nnunet_ext.imaging.images import decode
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.options.shared import AnnotationOptions
from nnunet_ext.runtime.progress import Announce
from nnunet_ext.runtime.slurm import Slurm
from nnunet_ext.segmentation.cohort_scores import counts_of
from nnunet_ext.segmentation.held_out import HeldOutModel, HeldOutSlide
from nnunet_ext.segmentation.jobs import SegmentJob, run_jobs, segment_one
from nnunet_ext.segmentation.outline_index import outline_files
from nnunet_ext.segmentation.result_folders import REFERENCE_FILE
from nnunet_ext.segmentation.scoring import Scoring
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.slides import camelyon16
from nnunet_ext.slides.annotations.finding import find_annotations, find_cohort
from nnunet_ext.slides.annotations.loading import AnnotatedSlide, LabelSource, label_sources
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.identity import content_hash
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from nnunet_ext.slides.tile_store import read_pyramid
from nnunet_ext.storage.files import digest_of

_NOTHING_DONE = "No whole slide was scored:"


@dataclass(frozen=True)
class _Scored:
    areas: Counts
    objects: ObjectCounts
    warnings: list[str]


class WholeSlides:
    """The slides of `dataset` that lie in `folder`, each read as it was when it was converted."""

    def __init__(self, dataset: RawDataset, folder: Path, annotations: Path | None) -> None:
        if not dataset.is_tiled or dataset.section["grouped_by"] == "case":
            raise FileError(
                dataset.folder, "was not cut from slides that each fold holds out whole. Leave out --slides."
            )
        self.dataset = dataset
        self.warnings: list[str] = []
        self._row_of = {row["slide"]: row for row in dataset.manifest.values()}
        found, annotation_folder = find_cohort(folder, annotations, recursive=True)
        files = [file for file in found.slides if file.name in self._row_of]
        if not files:
            raise FileError(folder, f"holds none of the dataset's slides, which are {some_of(self._row_of)}.")
        if missing := sorted(self._row_of.keys() - {file.name for file in files}):
            self.warnings.append(f"{len(missing)} slides are not in {folder}, so not scored whole: {some_of(missing)}.")
        self._resolutions = self._resolutions_of(files)
        self._contents = {file: content_hash(file) for file in files}
        self._refuse_other_slides()
        self._sources = self._sources_of(files, annotation_folder)

    def _resolutions_of(self, files: Sequence[SlideFile]) -> dict[SlideFile, Resolution]:
        records, stated = self.dataset.slides, self.dataset.settings.get("slide_mpp")
        assumed = StatedResolution(assumed=stated and Resolution(*stated))
        decided = decide_resolutions([file for file in files if file.name not in records], assumed)
        refuse_all(_NOTHING_DONE, decided.failures)
        return decided.of | {file: Resolution(*records[file.name].mpp) for file in files if file.name in records}

    def _refuse_other_slides(self) -> None:
        known, problems = known_slides(self.dataset), []
        for file, level0 in self._resolutions.items():
            with file.open() as slide:
                if not known[file.name].is_in(slide, self._contents[file], level0, under_its_name=True):
                    problems.append(file.failure("is another slide than the dataset's of that name. Move it away."))
        refuse_all(_NOTHING_DONE, problems)

    def _sources_of(self, files: Sequence[SlideFile], folder: Path) -> dict[SlideFile, LabelSource]:
        paired = find_annotations(files, folder)
        problems, edited = list(paired.problems), []
        by_reading: dict[tuple[Reading, bool], list[AnnotatedSlide]] = defaultdict(list)
        for file in files:
            record, path = self.dataset.slides.get(file.name), paired.of.get(file)
            if path is None and self._needs_file(file.name):
                problems.append(
                    file.failure(f"has no annotation file in {folder}. Name their folder with --annotations.")
                )
            if record and path and digest_of([path]) not in [each.annotation for each in record.rounds]:
                edited.append(path)
            slide = AnnotatedSlide(file, path, record.is_exhaustive if record else True, known_negative=True)
            by_reading[(record.reading, record.is_complete) if record else (Reading(), False)].append(slide)
        refuse_all(_NOTHING_DONE, problems)
        if edited:
            self.warnings.append(
                f"These are not the annotation files that were converted: {some_of(path.name for path in edited)}."
            )
        convention = camelyon16.mask_convention if self.dataset.settings["converter"] == "camelyon16" else None
        sources = []
        for (reading, is_complete), slides in by_reading.items():
            options = reading.under(AnnotationOptions(confirmed=("*",), complete=("*",) if is_complete else ()))
            sources += label_sources(slides, self.dataset.class_map(), options, _NOTHING_DONE, convention)[0]
        return {
            source.slide.file: replace(
                source,
                outline_files=outline_files(self._contents[source.slide.file]),
                is_read=source.slide.annotation in edited,
            )
            for source in sources
        }

    def _needs_file(self, slide: str) -> bool:
        """Whether it had annotations, which the dataset does not keep."""
        if record := self.dataset.slides.get(slide):
            return bool(record.annotation and not record.labelling)
        classes = len(self.dataset.class_names)
        masks = (decode(case.labels)[0] for case in self.dataset.references if case.slide == slide)
        return any(((mask > 0) & (mask <= classes)).any() for mask in masks)

    def scores(
        self, models: Sequence[TrainedModel], device: str | None, slurm: Slurm | None, announce: Announce
    ) -> list[SlideScore]:
        """Segments and scores each slide with each model's folds that never saw it."""
        jobs, name_of = [], {}
        for model in models:
            held_out = HeldOutModel(model.folder)
            name_of[held_out.folder] = model.name
            slides = [
                HeldOutSlide(file, self._resolutions[file], self._row_of[file.name]["patient"], folds)
                for file, folds in self._folds_of(model).items()
            ]
            for job in held_out.jobs(slides, device):
                labelling = self.dataset.labelling_file(job.task.file.name)
                jobs.append(replace(job, reference=self._sources[job.task.file], labelling=labelling))
        scores, failures = [], []
        for job, outcome in run_jobs(_segment_and_score, jobs, slurm, None, announce):
            file, row = job.task.file, self._row_of[job.task.file.name]
            if isinstance(outcome, UserError):
                failures.append(about_file(file.path, outcome))
            else:
                key = "test" if row["split"] == "test" else "cross_validation"
                place = (key, name_of[job.model], file.name, row["patient"], " ".join(job.task.method.card.folds))
                scores.append(SlideScore(*place, outcome.areas, outcome.objects))
                self.warnings += [each for each in outcome.warnings if each not in self.warnings]
                announce(f"{name_of[job.model]}: scored {file.name}")
        refuse_all("Figures without these slides would mislead. Put them right and run again:", failures)
        order = list(name_of.values())
        return sorted(scores, key=lambda score: (score.set, order.index(score.model), score.slide))

    def _folds_of(self, model: TrainedModel) -> dict[SlideFile, tuple[str, ...]]:
        """A slide that none of the finished folds held out is left out."""
        fold_of: dict[str, tuple[str, ...]] = {
            self.dataset.manifest[case]["slide"]: (str(fold.number),)
            for fold in reversed(model.folds)
            for case in fold.cases
        }
        ensemble = tuple(str(fold.number) for fold in model.folds)
        fold_of |= {name: ensemble for name, row in self._row_of.items() if row["split"] == "test"}
        return {file: fold_of[file.name] for file in self._sources if file.name in fold_of}


def _segment_and_score(job: SegmentJob) -> _Scored:
    assert job.reference
    result = StoredResult(job.task.folder, segment_one(job))
    scores = Scoring(job.reference).scores(result, read_labelling(job.labelling) if job.labelling else None)
    objects = count_objects(read_pyramid(result.folder / REFERENCE_FILE)[0], result.mask[0], len(result.labels))
    return _Scored(counts_of(scores, job.task.method.card.class_names), objects, scores.warnings)
