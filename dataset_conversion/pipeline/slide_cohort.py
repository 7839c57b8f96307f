"""Converts a cohort of annotated slides, in parallel. Every slide converter ends here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mode
from typing import Any

from dataset_conversion.options import SlideOptions
from dataset_conversion.pipeline.cases import Case, Content, Split
from dataset_conversion.pipeline.cohort import Cohort, Grouping
from dataset_conversion.pipeline.extending import Extension
from dataset_conversion.pipeline.slide_inputs import Inventory, SlideEntry
from dataset_conversion.pipeline.slide_tiles import SlideJob, SlideResult, convert_slide, survey_slide
from dataset_conversion.pipeline.tiling import TileRules
from dataset_conversion.pipeline.unmarked import describe_tissue, refuse_if_ambiguous, refuse_if_nothing_to_tell_apart
from dataset_conversion.pipeline.writer import Converted, Destination, drafting
from nnunet_ext.datasets.patients import find_patients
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

# From slides and the dataset's class names to the folder of each one's result, by a model that never saw it.
_Predict = Callable[[Sequence[Candidate], Sequence[str]], Mapping[SlideFile, Path]]
_HTNET_RULES = TileRules(side=256, grid_limit=0, sampled_limit=0, least_tissue=0.7, whole_only=True)
_HTNET_MPP = 0.97
_SURVEYED_SLIDES = 8
_NOTHING_DONE = "Nothing was converted:"
# Measured on H&E tiles: compressed float32 pixels, and up to 10,000 coordinates of 32 bytes for each class.
_PREPROCESSED_BYTES_PER_PIXEL = 5.0
_LOCATION_BYTES, _MIN_LOCATIONS = 32, 10_000


@dataclass(frozen=True)
class Estimate:
    """The result of a dry run."""

    cohort: Cohort
    raw_bytes: float
    preprocessed_bytes: float


def convert_cohort(inventory: Inventory, asked: SlideOptions) -> Converted | Estimate:
    destination = Destination.of(asked)
    earlier = None if asked.extend is None else RawDataset.with_id(asked.extend)
    extension = Extension(earlier) if earlier else None
    predict = _held_out_predictor(asked.mine) if asked.mine else None
    options, entries = extension.options(asked) if extension else asked, _chosen_entries(inventory, asked)
    if extension:
        entries, grouped_by = extension.entries(entries, inventory, asked, options), extension.grouped_by
        classes = extension.earlier.class_map(options.labels, options.mask_labels)
    else:
        entries, grouped_by = _with_patients(entries, options)
        classes = ClassMap.parse(options.labels, inventory.meanings, options.mask_labels)
    inputs = [path for entry in entries for path in (entry.file.path, entry.slide.annotation) if path]
    inputs += [earlier.folder] if earlier else []
    cohort = _empty_cohort(inventory, options, classes, grouped_by)
    jobs, failures = _jobs(inventory, entries, options, classes, cohort, earlier)
    jobs = [replace(job, round_name=destination.folder.name) for job in jobs]
    if extension:
        extension.refuse_mix_ups(jobs)
        entry_of = {entry.file: entry for entry in entries}
        jobs = [extension.continued(job, entry_of[job.source.slide.file]) for job in jobs]
    _refuse_copies(entries, copies_among([entry.file for entry in entries]), options)
    if options.protocol != "htnet" and not options.dry_run and not extension:
        # A trial split shows now, and not after hours, that there are too few patients.
        stand_ins = [Case(each.file.name, Content("", []), each.group, each.file.name, each.split) for each in entries]
        split_cohort(replace(cohort, cases=stand_ins), options)
    workers = options.workers or usable_cores()
    # The public cohorts say what their unmarked tissue is.
    is_users_own = inventory.converter == "slides"
    may_be_ambiguous = is_users_own and options.unlabelled is None and len(classes.class_names) > 1 and not extension
    if may_be_ambiguous and len(jobs) > _SURVEYED_SLIDES:
        refuse_if_ambiguous(_surveyed(evenly(jobs, _SURVEYED_SLIDES), workers).values())

    def convert(jobs: Sequence[SlideJob], draft: Path | None) -> dict[SlideFile, SlideResult]:
        results = _convert_all([replace(job, dataset=draft) for job in jobs], workers, failures)
        _collect(cohort, entries, results)
        if may_be_ambiguous:
            refuse_if_ambiguous(cohort.slides.values())
        if extension:
            extension.merge_into(cohort, draft)
        cohort.notes += describe_tissue(cohort.slides.values())
        return results

    if options.dry_run:
        return Estimate(cohort, *_disk_needed(list(convert(jobs, None).values())))
    with drafting(destination, *inputs, resumable=True) as draft:
        results = convert(_with_predictions(jobs, entries, options, predict, workers), draft.folder)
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
        "converter": inventory.converter,
        "mpp": _resolution(inventory, options),
        "slide_mpp": options.slide_mpp or options.assumed_mpp,
        "override_mpp": options.override_mpp if isinstance(options.override_mpp, Resolution) else None,
        **asdict(_tile_rules(options)),
        "classes": classes.meanings,
        "reading": Reading.of(options).model_dump(),
        "patient_pattern": options.patient_pattern,
        "protocol": options.protocol,
        "seed": options.seed,
        "borders": options.borders,
        "mined": options.mine is not None,
    }
    if options.borders:
        # Refuses now, and not after hours, classes that cannot have borders.
        labels_with_borders(classes.labels(False))
    cohort = Cohort(classes.labels(False), [], settings, grouped_by, inventory.credit, skipped=inventory.skipped)
    if options.protocol == "htnet":
        cohort.grouped_by = "case"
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
            quality_filter=options.protocol == "htnet",
            seed=options.seed,
            dataset=None,
            threads=max(1, (options.workers or usable_cores()) // len(entries)),
            keeps_objects=options.borders or options.instances or inventory.outlines_objects or has_objects,
            reading=Reading.of(options),
            extendable=inventory.converter == "slides",
        )
        for entry, source in zip(entries, sources, strict=True)
        if (level0 := known.get(entry.file.name) or resolutions.of.get(entry.file))
    ]
    return jobs, [*inventory.problems, *resolutions.failures]


def _surveyed(jobs: Sequence[SlideJob], workers: int) -> dict[SlideFile, SlideRecord]:
    """A slide that fails is left out here, and named when it is converted."""
    outcomes = track(run_each(survey_slide, jobs, [{}] * min(workers, len(jobs))), "Surveying slides", len(jobs))
    return {job.source.slide.file: outcome for job, outcome in outcomes if not isinstance(outcome, UserError)}


def _held_out_predictor(model: Path) -> _Predict:
    # Only now, since converting otherwise needs no torch.
    from nnunet_ext.segmentation.held_out import HeldOutModel

    return HeldOutModel(model).results_to_mine


def _with_predictions(
    jobs: Sequence[SlideJob],
    entries: Sequence[SlideEntry],
    options: SlideOptions,
    predict: _Predict | None,
    workers: int,
) -> Sequence[SlideJob]:
    training = [job for job in jobs if job.split == "train"]
    if predict is None or not training:
        return jobs
    if not _tile_rules(options).sampled_limit:
        raise UserError("--mine places the sampled tiles, and there are none. Give --sampled-tiles.")
    patient_of = {entry.file: entry.group for entry in entries}
    candidates = [
        Candidate(file, Resolution(*record.mpp), patient_of[file], record.hashes)
        for file, record in _surveyed(training, workers).items()
        # Every fold may have trained on a slide with corrections alone.
        if record.can_be_scored
    ]
    predicted = predict(candidates, jobs[0].source.classes.class_names)
    return [replace(job, predicted=predicted.get(job.source.slide.file)) for job in jobs]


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
    # The protocols make a test set of their own.
    split: Split | None = "test" if options.test_only else "train" if options.protocol else None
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
    if options.protocol == "htnet" and (given or options.mpp):
        raise UserError(
            "--protocol htnet fixes the resolution and the tiles. Leave out those options, or the protocol."
        )
    if options.protocol == "dino" and options.tile not in (None, TileRules.side):
        raise UserError(f"--protocol dino has tiles of {TileRules.side} pixels. Leave out --tile, or the protocol.")
    if options.protocol == "dino" and (options.grid_tiles is not None or options.sampled_tiles == 0 or options.mine):
        raise UserError(
            "--protocol dino has no grid: it trains on and scores tiles that follow the outlines. Leave out "
            "--grid-tiles and --mine, and give their number with --sampled-tiles."
        )
    return _HTNET_RULES if options.protocol == "htnet" else TileRules(**given, guided=options.protocol == "dino")


def _resolution(inventory: Inventory, options: SlideOptions) -> float | None:
    if options.protocol == "htnet":
        return _HTNET_MPP
    return options.mpp or inventory.mpp


def split_cohort(cohort: Cohort, options: SlideOptions) -> None:
    if options.protocol and not options.test_only:
        cohort.hold_out(0.2, 0.1 if options.protocol == "dino" else None, options.seed)
    else:
        cohort.cross_validate(options.seed, options.folds)


def _convert_all(jobs: Sequence[SlideJob], workers: int, failures: Sequence[FileError]) -> dict[SlideFile, SlideResult]:
    """In the order of `jobs`. `failures` are of slides that never became a job."""
    finished = track(run_each(convert_slide, jobs, [{}] * min(workers, len(jobs))), "Converting slides", len(jobs))
    outcomes = {job.source.slide.file: outcome for job, outcome in finished}
    results, failed = {}, list(failures)
    for file in (job.source.slide.file for job in jobs):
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
        notes = "; ".join(result.notes)
        cohort.cases += [replace(case, patient=entry.group) for case in result.cases]
        cohort.warnings += result.warnings
        cohort.slides[entry.file.name] = result.record
        if not result.cases:
            cohort.skipped.append((entry.file.name, f"gave no tile: {notes}"))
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
