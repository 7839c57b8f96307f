"""Converts a cohort of annotated slides, in parallel. Every slide converter ends here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Any, TypeVar

from dataset_conversion.options import SlideOptions
from dataset_conversion.pipeline.cases import Case, Content, Split
from dataset_conversion.pipeline.cohort import Cohort, Grouping
from dataset_conversion.pipeline.extending import Extension
from dataset_conversion.pipeline.inventory import Inventory, SlideEntry
from dataset_conversion.pipeline.slide_tiles import SlideJob, SlideResult, convert_slide, survey_slide
from dataset_conversion.pipeline.unmarked import describe_tissue, refuse_if_ambiguous, refuse_if_nothing_to_tell_apart
from dataset_conversion.pipeline.writer import Converted, Draft, drafting
from nnunet_ext.datasets.colour_profiles import common_profile
from nnunet_ext.datasets.patients import find_patients
from nnunet_ext.datasets.protocols import TileRules
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.datasets.slide_records import Reading, SlideRecord
from nnunet_ext.errors import FileError, UserError, about_file, refuse_all
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.imaging.colours import Colour
from nnunet_ext.models.seen import Candidate
from nnunet_ext.objects.borders import labels_with_borders
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.workers import run_each, usable_cores
from nnunet_ext.segmentation.outline_index import outline_files
from nnunet_ext.slides.annotations.loading import label_sources
from nnunet_ext.slides.appearance import evenly
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.identity import content_hash
from nnunet_ext.slides.inputs import SlideFile, copies_among
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from nnunet_ext.storage.names import matches_any, safe_names

if TYPE_CHECKING:
    from nnunet_ext.segmentation.held_out import HeldOutModel

_Result = TypeVar("_Result")
_SURVEYED_SLIDES = 8
_NOTHING_DONE = "Nothing was converted:"
# Measured on H&E tiles: compressed float32 pixels, and up to 10,000 coordinates of 32 bytes for each class.
_PREPROCESSED_BYTES_PER_PIXEL = 5.0
_LOCATION_BYTES, _MIN_LOCATIONS = 32, 10_000


@dataclass(frozen=True)
class Estimate:
    """The result of a dry run: the cases that would be made, and the disk space that they need."""

    cohort: Cohort
    raw_bytes: float
    preprocessed_bytes: float


def convert_cohort(inventory: Inventory, asked: SlideOptions) -> Converted | Estimate:
    """Checks the inventory's slides, cuts them into tiles, splits them and publishes the dataset."""
    earlier = None if asked.extend is None else RawDataset.with_id(asked.extend)
    extension = Extension(earlier) if earlier else None
    model = _held_out_model(asked.mine) if asked.mine else None
    options = extension.options(asked) if extension else asked
    entries = _chosen_entries(inventory, asked)
    if extension:
        entries = extension.entries(entries, inventory, asked, options)
        grouped_by = extension.grouped_by
        classes = extension.earlier.class_map(options.labels, options.mask_labels)
    else:
        entries, grouped_by = _with_patients(entries, options)
        classes = ClassMap.parse(options.labels, inventory.meanings, options.mask_labels)
    inputs = [path for entry in entries for path in (entry.file.path, entry.slide.annotation) if path]
    inputs += [earlier.folder] if earlier else []
    cohort = _empty_cohort(inventory, options, classes, grouped_by)
    jobs, failures = _jobs(inventory, entries, options, classes, cohort, earlier)
    if extension:
        extension.refuse_mix_ups(jobs)
        entry_of = {entry.file: entry for entry in entries}
        jobs = [extension.continued(job, entry_of[job.file]) for job in jobs]
    _refuse_copies(entries, copies_among([entry.file for entry in entries]), options)
    jobs = _in_one_profile(jobs, cohort, earlier)
    if cohort.grouped_by != "case" and not options.dry_run and not extension:
        # A trial split shows now, and not after hours, that there are too few patients.
        stand_ins = [Case(entry.file.name, Content("", []), entry.group, "", entry.split) for entry in entries]
        split_cohort(replace(cohort, cases=stand_ins), options)
    # The public cohorts say what their unmarked tissue is.
    is_users_own = options.cohort == "slides"
    may_be_ambiguous = is_users_own and options.unlabelled is None and len(classes.class_names) > 1 and not extension
    if may_be_ambiguous and len(jobs) > _SURVEYED_SLIDES:
        refuse_if_ambiguous(_surveyed(evenly(jobs, _SURVEYED_SLIDES), options).values())

    def convert(jobs: Sequence[SlideJob], draft: Path | None) -> dict[SlideFile, SlideResult]:
        results = _convert_all([replace(job, dataset=draft) for job in jobs], options, failures)
        _collect(cohort, entries, results)
        if may_be_ambiguous:
            refuse_if_ambiguous(cohort.slides.values())
        if extension:
            extension.merge_into(cohort, draft)
        cohort.notes += describe_tissue(cohort.slides.values())
        return results

    if options.dry_run:
        return Estimate(cohort, *_disk_needed(list(convert(jobs, None).values())))
    with drafting(options, *inputs, resumable=True) as draft:
        results = convert(_with_predictions(jobs, entries, options, model), draft.folder)
        _refuse_copies(entries, _same_pixels(results), options)
        if not cohort.cases:
            reasons = [f"{file.name}: {'; '.join(result.notes)}" for file, result in results.items()] + cohort.warnings
            refuse_all("No slide gave a tile. Check the annotations, the resolution and --tile:", reasons)
        if is_users_own:
            refuse_if_nothing_to_tell_apart(cohort)
        if not extension:
            split_cohort(cohort, options)
        cohort.labels = classes.labels(any(case.content.count(classes.ignore_label) for case in cohort.cases))
        return draft.publish(cohort)


def _empty_cohort(inventory: Inventory, options: SlideOptions, classes: ClassMap, grouped_by: Grouping) -> Cohort:
    settings = {
        "mpp": _resolution(inventory, options),
        "slide_mpp": options.slide_mpp or options.assumed_mpp,
        "override_mpp": options.override_mpp if isinstance(options.override_mpp, Resolution) else None,
        **asdict(_tile_rules(options)),
        "classes": classes.meanings,
        "reading": Reading.of(options).model_dump(),
        "patient_pattern": options.patient_pattern,
        "keep_ink": options.keep_ink,
        "mined": options.mine is not None,
    }
    if options.borders:
        # Refuses now, and not after hours, classes that cannot have borders.
        labels_with_borders(classes.labels(False))
    cohort = Cohort(classes.labels(False), [], settings, grouped_by, inventory.credit, skipped=inventory.skipped)
    if options.paper and options.paper.splits_by_case:
        cohort.grouped_by = "case"
    if options.paper and options.paper.filters_quality:
        cohort.warnings.append("The quality filter spares tumour patches, as in the paper, which inflates scores.")
    return cohort


def _jobs(
    inventory: Inventory,
    entries: Sequence[SlideEntry],
    options: SlideOptions,
    classes: ClassMap,
    cohort: Cohort,
    earlier: RawDataset | None,
) -> tuple[list[SlideJob], list[FileError]]:
    """Also returns the failures of slides that cannot become a job, and adds warnings to `cohort`."""
    sources, warnings = label_sources(
        [entry.slide for entry in entries], classes, options, _NOTHING_DONE, inventory.mask_convention
    )
    stated = StatedResolution(options.override_mpp, options.slide_mpp, options.assumed_mpp or inventory.scan_mpp)
    records = earlier.slides if earlier else {}
    known = {} if stated.override else {name: Resolution(*record.mpp) for name, record in records.items()}
    resolutions = decide_resolutions(
        [entry.file for entry in entries if entry.file.name not in known],
        stated,
        {entry.file: entry.annotated_mpp for entry in entries if entry.annotated_mpp},
        also_known=[*records, *(name for entry in inventory.entries for name in entry.file.names)],
    )
    cohort.warnings += [*warnings, *resolutions.notes]
    names = safe_names([*records, *(entry.file.name for entry in entries)])
    has_objects = bool(earlier and (earlier.folder / "instancesTr").is_dir())
    content_of = cache(content_hash)
    jobs = [
        SlideJob(
            replace(source, outline_files=outline_files(content_of(entry.file))),
            content_of(entry.file),
            level0,
            entry.split,
            names[entry.file.name],
            _tile_rules(options),
            _resolution(inventory, options),
            quality_filter=bool(options.paper and options.paper.filters_quality),
            seed=options.seed,
            threads=max(1, (options.workers or usable_cores()) // len(entries)),
            keeps_objects=options.borders or options.instances or inventory.outlines_objects or has_objects,
            reading=Reading.of(options),
            round_name=Draft(options).target.name,
            extendable=options.cohort == "slides",
            keep_ink=options.keep_ink,
        )
        for entry, source in zip(entries, sources, strict=True)
        if (level0 := known.get(entry.file.name) or resolutions.of.get(entry.file))
    ]
    return jobs, [*inventory.problems, *resolutions.failures]


def _in_one_profile(jobs: Sequence[SlideJob], cohort: Cohort, earlier: RawDataset | None) -> list[SlideJob]:
    """Chooses the dataset's colour profile by its training slides. A slide that fails is named when it is converted."""
    profiles = {}
    for job in jobs:
        with suppress(FileError):
            profiles[job.file.name] = job.file.profile()
    training = [profiles[job.file.name] for job in jobs if job.split == "train" and job.file.name in profiles]
    cohort.colour_profile = earlier.colour_profile if earlier else common_profile(training or profiles.values())
    cohort.describe_profiles(profiles)
    return [replace(job, colour_profile=cohort.colour_profile) for job in jobs]


def _run_all(
    work: Callable[[SlideJob], _Result], jobs: Sequence[SlideJob], options: SlideOptions, title: str
) -> dict[SlideFile, _Result | UserError]:
    """Each slide's result or error, as they end."""
    workers = min(options.workers or usable_cores(), len(jobs))
    return {job.file: outcome for job, outcome in track(run_each(work, jobs, [{}] * workers), title, len(jobs))}


def _surveyed(jobs: Sequence[SlideJob], options: SlideOptions) -> dict[SlideFile, SlideRecord]:
    """A slide that fails is left out here, and named when it is converted."""
    outcomes = _run_all(survey_slide, jobs, options, "Surveying slides")
    return {file: outcome for file, outcome in outcomes.items() if not isinstance(outcome, UserError)}


def _held_out_model(name: Path | str) -> "HeldOutModel":
    # Only now, since converting otherwise needs no torch.
    from nnunet_ext.segmentation.held_out import HeldOutModel

    return HeldOutModel(name)


def _with_predictions(
    jobs: Sequence[SlideJob], entries: Sequence[SlideEntry], options: SlideOptions, model: "HeldOutModel | None"
) -> Sequence[SlideJob]:
    """Gives each training slide the result of a fold of `model` that never saw it."""
    training = [job for job in jobs if job.split == "train"]
    if model is None or not training:
        return jobs
    if not _tile_rules(options).sampled_limit:
        raise UserError("--mine places the sampled tiles, and there are none. Give --sampled-tiles.")
    patient_of = {entry.file: entry.group for entry in entries}
    candidates = [
        Candidate(file, Resolution(*record.mpp), patient_of[file], record.hashes)
        for file, record in _surveyed(training, options).items()
        # Every fold may have trained on a slide with corrections alone.
        if record.can_be_scored
    ]
    predicted = model.results_to_mine(candidates, jobs[0].source.classes.class_names)
    return [replace(job, predicted=predicted.get(job.file)) for job in jobs]


def _chosen_entries(inventory: Inventory, options: SlideOptions) -> list[SlideEntry]:
    left_out = [entry for entry in inventory.entries if matches_any(entry.file.names, options.skip)]
    inventory.skipped += [(entry.file.name, "left out with --skip") for entry in left_out]
    entries = sorted(set(inventory.entries) - set(left_out), key=lambda entry: entry.file.name)
    for problem in list(inventory.problems):
        if matches_any(SlideFile.at(Path(problem.path)).names, options.skip):
            inventory.skipped.append((Path(problem.path).name, "left out with --skip"))
            inventory.problems.remove(problem)
    if not entries:
        refuse_all(_NOTHING_DONE, inventory.problems)
        raise UserError("No slide is left to convert. Check the folder and --skip.")
    return entries


def _with_patients(entries: Sequence[SlideEntry], options: SlideOptions) -> tuple[list[SlideEntry], Grouping]:
    names = {entry.file.name: entry.file.names for entry in entries}
    patients = find_patients(names, options.groups, options.patient_pattern) or {}
    split: Split | None = None
    if options.test_only:
        split = "test"
    elif options.paper:
        # The protocols make a test set of their own.
        split = "train"
    placed = [
        replace(entry, patient=patients.get(entry.file.name, entry.patient), split=split or entry.split)
        for entry in entries
    ]
    return placed, "patient" if all(entry.patient for entry in placed) else "slide"


def _same_pixels(results: Mapping[SlideFile, SlideResult]) -> list[tuple[SlideFile, SlideFile]]:
    """Pairs of slides that are one, though their files differ."""
    firsts: dict[str, SlideFile] = {}
    pixels = {file: result.record.pixels for file, result in results.items() if result.record.pixels}
    pairs = [(firsts.setdefault(digest, file), file) for file, digest in pixels.items()]
    return [(first, file) for first, file in pairs if first != file]


def _refuse_copies(
    entries: Sequence[SlideEntry], copies: Sequence[tuple[SlideFile, SlideFile]], options: SlideOptions
) -> None:
    """Two copies of a slide could be learnt and scored. In a test set alone, or of one patient, they cannot."""
    place = {entry.file: (entry.split, entry.group) for entry in entries}
    refuse_all(
        "These are copies of one slide, which could land in two folds. Leave one of each out with --skip NAME:",
        [f"{a.path} and {b.path}" for a, b in copies if place[a] != place[b] and not options.test_only],
    )


def _tile_rules(options: SlideOptions) -> TileRules:
    chosen = {"side": options.tile, "grid_limit": options.grid_tiles, "sampled_limit": options.sampled_tiles}
    given: dict[str, Any] = {key: value for key, value in chosen.items() if value is not None}
    return options.paper.tile_rules(given, options.mpp, bool(options.mine)) if options.paper else TileRules(**given)


def _resolution(inventory: Inventory, options: SlideOptions) -> float | None:
    return (options.paper and options.paper.mpp) or options.mpp or inventory.mpp


def split_cohort(cohort: Cohort, options: SlideOptions) -> None:
    """Makes the folds and, under a paper's protocol, the test set."""
    if options.paper and not options.test_only:
        cohort.hold_out(options.paper.test_share, options.paper.validation_share, options.seed)
    else:
        cohort.cross_validate(options.seed, options.folds)


def _convert_all(
    jobs: Sequence[SlideJob], options: SlideOptions, failures: Sequence[FileError]
) -> dict[SlideFile, SlideResult]:
    """In the order of `jobs`. `failures` are of slides that never became a job."""
    outcomes = _run_all(convert_slide, jobs, options, "Converting slides")
    results = {}
    failed = list(failures)
    for file in (job.file for job in jobs):
        if isinstance(outcome := outcomes[file], UserError):
            failed.append(about_file(file.path, outcome))
        else:
            results[file] = outcome
    refuse_all(
        f"{len(failed)} of {len(failed) + len(results)} slides failed, so there is no dataset yet. Put them right or "
        "leave them out with --skip NAME, then run again; finished slides are not converted twice:",
        failed,
    )
    return results


def _collect(cohort: Cohort, entries: Sequence[SlideEntry], results: Mapping[SlideFile, SlideResult]) -> None:
    for entry in entries:
        result = results[entry.file]
        cohort.cases += [replace(case, patient=entry.group) for case in result.cases]
        cohort.warnings += result.warnings
        cohort.slides[entry.file.name] = result.record
        if not result.cases:
            cohort.skipped.append((entry.file.name, f"gave no tile: {'; '.join(result.notes)}"))
    cohort.colours = _drawn_colours(cohort.labels, list(results.values()))


def _drawn_colours(labels: Mapping[str, int], results: Sequence[SlideResult]) -> dict[str, Colour]:
    """Each class's most usual colour, unless another class has it too, as where nobody changed a default."""
    usual = {
        name: mode(drawn)
        for name, label in labels.items()
        if (drawn := [result.colours[label] for result in results if label in result.colours])
    }
    uses = Counter(usual.values())
    return {name: colour for name, colour in usual.items() if uses[colour] == 1}


def _disk_needed(results: Sequence[SlideResult]) -> tuple[float, float]:
    raw = preprocessed = 0.0
    for result in results:
        for case in result.cases:
            counts = case.content.pixel_counts
            raw += sum(counts) * result.png_bytes
            if case.split == "train":
                locations = sum(max(min(count, _MIN_LOCATIONS), count // 100) for count in counts[1:])
                preprocessed += sum(counts) * _PREPROCESSED_BYTES_PER_PIXEL + locations * _LOCATION_BYTES
    return raw, preprocessed
