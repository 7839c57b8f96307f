"""`nnunet-ext segment`: a cohort of slides, on this machine's devices or on Slurm."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_ext.datasets.patients import Groups, find_patients
from nnunet_ext.errors import FileError, UserError, about_file, some_of
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.experiments.slide_jobs import SegmentJob, run_jobs, segment_one
from nnunet_ext.inference.streaming import BLOCK_SIZE
from nnunet_ext.inference.windows import NNUNET_OVERLAP
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.model import load_model
from nnunet_ext.objects.overrides import CleanupOverrides
from nnunet_ext.recipes.schema import MOST_OVERLAP
from nnunet_ext.reports.charts import FIGURES_FOLDER
from nnunet_ext.reports.slide_index import INDEX_SIGNATURES, SCORING_FILES, CohortRun, write_index
from nnunet_ext.results.cohort_tables import about_scores, warnings_of
from nnunet_ext.results.interpreting import Interpretation
from nnunet_ext.results.reading import Results, open_results
from nnunet_ext.results.result_folders import (
    BY_PATIENT_FILE,
    BY_REGION_FILE,
    INDEX_FILE,
    recorded_slide,
    result_names,
    summaries_in,
)
from nnunet_ext.results.scoring import (
    CHALLENGE_FOLDER,
    CohortScoring,
    ReferenceAnnotations,
    References,
    challenge_file,
    write_challenge_files,
)
from nnunet_ext.results.slide_result import SlideSettings, SlideTask
from nnunet_ext.results.training_tissue import TrainingTissue
from nnunet_ext.results.whereabouts import note_result
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.runtime.slurm import Slurm
from nnunet_ext.slides.annotations.loading import LabelSource
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.identity import content_hash
from nnunet_ext.slides.inputs import FoundSlides, SlideFile, copies_among, find_slides
from nnunet_ext.slides.regions import RegionFiles
from nnunet_ext.slides.resolution import Override, StatedResolution, decide_resolutions
from nnunet_ext.storage.outputs import OutputFolder


@dataclass(frozen=True, kw_only=True)
class SegmentOptions:
    """`at_model_mpp` takes images that record no resolution to be at the model's. No `folds` means all.

    `override_mpp` beats what slides record: one resolution for all, or a table by slide. `overlap` and `mirror` are
    the model's own unless given, and `overrides` change its clean-up, or add to none. `tumour` and `stroma` name
    classes of the model.
    """

    overlap: float | None = None
    mirror: bool | None = None
    exact: bool = False
    probabilities: bool = False
    disagreement: bool = False
    asap: bool = False
    editable: bool = False
    cleanup: bool | None = None
    overrides: CleanupOverrides = CleanupOverrides()
    folds: Sequence[str | int] = ()
    model_mpp: Resolution | None = None
    slide_mpp: Resolution | None = None
    at_model_mpp: bool = False
    annotations: ReferenceAnnotations | None = None
    device: str | None = None
    batch_size: int | None = None
    block_size: int = BLOCK_SIZE
    workers: int | None = None
    slurm: Slurm | None = None
    override_mpp: Override | None = None
    camelyon16: bool = False
    regions: RegionFiles | None = None
    groups: Groups | None = None
    patient_pattern: str | None = None
    tumour: Sequence[str] = ()
    stroma: Sequence[str] = ()
    lymph_nodes: bool = False


@dataclass(frozen=True)
class Segmented:
    """`summaries` are by result folder. `scores` is empty without annotations."""

    index: Path
    summaries: dict[str, Summary]
    scores: Summary
    failures: list[FileError]

    @property
    def results(self) -> Results:
        """The whole folder, with the slides of earlier runs."""
        return open_results(self.index.parent)


def segment(
    slides: Sequence[Path],
    model: Path,
    output: Path,
    options: SegmentOptions | None = None,
    announce: Announce = silently,
) -> Segmented:
    """`slides` are files or folders. A slide that fails is listed in the result, and the others finish."""
    options = options or SegmentOptions()
    loaded = load_model(model, options.folds)
    card, digest = loaded.card, loaded.digest()
    model_mpp = _model_resolution(card, model, options)
    _refuse_unfit_options(card, options)
    settings = _settings(card, model_mpp, options)
    interpretation = Interpretation.as_asked(
        card.class_names, options.tumour, options.stroma, options.lymph_nodes or options.camelyon16, card.appearance
    )
    # A model that cannot be built should stop the run once, and not fail every slide.
    replace(loaded, weights=loaded.weights[:1]).networks()
    cohort = _survey(slides, card, model_mpp, options)
    names = result_names(
        list(cohort.resolutions), output, reserved=[*INDEX_SIGNATURES, CHALLENGE_FOLDER, FIGURES_FOLDER]
    )
    patient_of = _patients(names, output, digest, options)
    scoring = None
    if options.annotations:
        training = TrainingTissue.of(loaded, options.groups, by_name=not options.annotations.distinct_patients)
        scoring = CohortScoring(
            output, options.annotations, cohort.references, training, patient_of, options.camelyon16
        )
    folder = _claim_output(output, names.values(), options)
    for note in cohort.notes:
        announce(note)

    jobs = []
    for slide, name in names.items():
        note_result(content_hash(slide), output / name)
        task = SlideTask(
            slide,
            cohort.resolutions[slide],
            output.absolute() / name,
            card,
            digest,
            model_mpp,
            settings,
            options.block_size,
            regions=cohort.regions.get(slide),
        )
        jobs.append(SegmentJob(task, interpretation, loaded.folder, options.device, options.batch_size))
    outcomes = run_jobs(segment_one, jobs, options.slurm, options.workers, announce)
    summaries: dict[str, Summary] = {}
    failures = cohort.failures
    for job, outcome in outcomes:
        slide, result = job.task.file, job.task.folder
        if isinstance(outcome, UserError):
            failures.append(about_file(slide.path, outcome))
            announce(f"{slide.name}: failed")
        else:
            summaries[result.name] = outcome
            announce(" ".join([f"{slide.name}: {result}", *(f"Warning: {each}" for each in warnings_of(outcome))]))
    summaries = dict(sorted(summaries.items()))
    if options.camelyon16:
        write_challenge_files(folder, summaries)
    scores: Summary = {}
    if scoring:
        scores = scoring.scores(summaries, {name: slide for slide, name in names.items()}, failures, announce)
        for warning in about_scores(summaries):
            announce(f"Warning: {warning}")
    if summaries:
        scores = write_index(
            folder, CohortRun(card, summaries, interpretation, patient_of, scores, failures, cohort.notes)
        )
    return Segmented(output / INDEX_FILE, summaries, scores, failures)


@dataclass(frozen=True)
class _Cohort:
    """The slides that can be segmented, with their resolutions and, where given, their `references` and `regions`."""

    resolutions: dict[SlideFile, Resolution]
    references: References
    regions: dict[SlideFile, LabelSource]
    failures: list[FileError]
    notes: list[str]


def _survey(inputs: Sequence[Path], card: ModelCard, model_mpp: Resolution, options: SegmentOptions) -> _Cohort:
    found = find_slides(inputs)
    _pass_over_copies(found)
    stated = StatedResolution(options.override_mpp, options.slide_mpp, model_mpp if options.at_model_mpp else None)
    decided = decide_resolutions(found.slides, stated)
    resolutions = {slide: decided.of[slide] for slide in found.slides if slide in decided.of}
    references = References()
    if options.annotations:
        references = options.annotations.for_slides(list(resolutions), card.classes, options.camelyon16)
    regions = options.regions.for_slides(list(resolutions)) if options.regions else {}
    passed_over = found.notes(
        used={source.slide.annotation for source in (*references.sources.values(), *regions.values())}
    )
    notes = passed_over + decided.notes + references.warnings
    return _Cohort(resolutions, references, regions, found.failures + decided.failures, notes)


def _patients(names: Mapping[SlideFile, str], output: Path, digest: str, options: SegmentOptions) -> dict[str, str]:
    """By result folder. The model's earlier results need theirs too, or a patient's sums would be incomplete."""
    if not options.groups and not options.patient_pattern:
        return {}
    files = {name: slide for slide, name in names.items()}
    for name, summary in summaries_in(output).items():
        if summary["model"]["digest"] == digest and name not in files:
            files[name] = recorded_slide(name, summary)
    patients = find_patients(
        {each.name: each.names for each in files.values()}, options.groups, options.patient_pattern
    )
    if options.groups and (
        namesakes := [name for name, count in Counter(each.name for each in files.values()).items() if count > 1]
    ):
        raise UserError(
            f"Several slides are called {some_of(namesakes)}, so --groups cannot tell whose each is. Rename them."
        )
    return {name: (patients or {})[slide.name] for name, slide in files.items()}


def _claim_output(output: Path, names: Iterable[str], options: SegmentOptions) -> OutputFolder:
    signatures = dict(INDEX_SIGNATURES)
    if options.camelyon16:
        signatures |= dict.fromkeys(map(challenge_file, names))
    spared = [] if options.annotations else list(SCORING_FILES)
    spared += [] if options.regions else [BY_REGION_FILE]
    spared += [] if options.groups or options.patient_pattern else [BY_PATIENT_FILE]
    return OutputFolder(output, signatures, spared)


def _pass_over_copies(found: FoundSlides) -> None:
    """One slide of one name in two places would be listed and scored twice."""
    by_name = defaultdict(list)
    for slide in found.slides:
        by_name[slide.name].append(slide)
    for original, copy in (pair for namesakes in by_name.values() for pair in copies_among(namesakes)):
        found.slides.remove(copy)
        found.passed_over.append((copy.path, f"in {copy.path.parent}, as copies of those in {original.path.parent}"))


def _model_resolution(card: ModelCard, model: Path, options: SegmentOptions) -> Resolution:
    resolution = options.model_mpp or card.resolution
    if resolution is None:
        raise FileError(model, "does not record its resolution. Give that of its training images with --model-mpp.")
    return resolution


def _settings(card: ModelCard, model_mpp: Resolution, options: SegmentOptions) -> SlideSettings:
    as_nnunet = options.overlap == NNUNET_OVERLAP and bool(options.mirror) and options.exact
    cleans = not as_nnunet if options.cleanup is None else options.cleanup
    return SlideSettings(
        overlap=card.prediction.overlap if options.overlap is None else options.overlap,
        mirror=card.prediction.mirror if options.mirror is None else options.mirror,
        exact=options.exact,
        probabilities=options.probabilities,
        disagreement=options.disagreement,
        asap=options.asap,
        editable=options.editable,
        cleanup=card.cleanup_as_asked(cleans, options.overrides, model_mpp),
        as_nnunet=as_nnunet,
    )


def _refuse_unfit_options(card: ModelCard, options: SegmentOptions) -> None:
    if options.overlap is not None and not 0 <= options.overlap <= MOST_OVERLAP:
        raise UserError(f"--overlap {options.overlap} is out of range. Give a share from 0 to {MOST_OVERLAP}.")
    if options.disagreement and len(card.folds) < 2:
        raise UserError(f"--disagreement compares folds, and {card.name} is used with one. Leave it out, or use more.")
    if options.camelyon16 and options.regions:
        raise UserError("--camelyon16 scores whole slides. Leave it out, or leave out --regions.")
    if options.at_model_mpp and options.slide_mpp:
        raise UserError("Give either --slide-mpp or --at-model-mpp, not both.")
    if options.camelyon16 and len(card.class_names) != 1:
        raise UserError(
            f"--camelyon16 is for a model of tumour alone, and {card.name} has {len(card.class_names)} classes."
        )
