"""Converts a cohort of annotated slides, in parallel. Every slide converter ends here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import Any, Literal

from dataset_conversion.pipeline.cases import Case, Content, Split
from dataset_conversion.pipeline.cohort import Cohort, Figure, Grouping
from dataset_conversion.pipeline.slide_tiles import SlideJob, SlideResult, convert_slide
from dataset_conversion.pipeline.tiling import TileRules
from dataset_conversion.pipeline.writer import Converted, Destination, drafting
from nnunet_ext.datasets.patients import Groups, find_patients
from nnunet_ext.errors import FileError, UserError, about_file, refuse_all
from nnunet_ext.imaging.classes import ClassMap, Meaning
from nnunet_ext.imaging.colours import Colour
from nnunet_ext.objects.borders import labels_with_borders
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.workers import run_each, usable_cores
from nnunet_ext.slides.annotations.loading import AnnotatedSlide, AnnotationOptions, MaskConvention, label_sources
from nnunet_ext.slides.geometry import Resolution, checked_mpp
from nnunet_ext.slides.inputs import SlideFile, copies_among
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from nnunet_ext.storage.names import matches_any, safe_names

_HTNET_RULES = TileRules(side=256, grid_limit=0, sampled_limit=0, least_tissue=0.7, whole_only=True)
_HTNET_MPP = 0.97
_NOTHING_DONE = "Nothing was converted:"
# Measured on H&E tiles: compressed float32 pixels, and up to 10,000 coordinates of 32 bytes for each class.
_PREPROCESSED_BYTES_PER_PIXEL = 5.0
_LOCATION_BYTES, _LEAST_LOCATIONS = 32, 10_000


@dataclass(frozen=True)
class SlideOptions:
    """What the user chose. `None` leaves the choice to the cohort. `skip` are name patterns."""

    mpp: float | None = None
    resolution: StatedResolution = StatedResolution()
    annotations: Path | None = None
    reading: AnnotationOptions = AnnotationOptions()
    tile: int | None = None
    grid_tiles: int | None = None
    sampled_tiles: int | None = None
    skip: Sequence[str] = ()
    groups: Groups | None = None
    patient_pattern: str | None = None
    protocol: Literal["htnet", "dino"] | None = None
    borders: bool = False
    test_only: bool = False
    folds: int = 5
    seed: int = 0
    workers: int | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class SlideEntry:
    """A slide of a cohort. `annotated_mpp` is the resolution that its annotation file records."""

    slide: AnnotatedSlide
    split: Split = "train"
    patient: str | None = None
    annotated_mpp: Resolution | None = None

    @property
    def file(self) -> SlideFile:
        return self.slide.file

    @property
    def group(self) -> str:
        """Whose it is, as far as that is known."""
        return self.patient or self.file.stem


@dataclass
class Inventory:
    """What a cohort's module found. `mpp` is the resolution to train at, and `scan_mpp` that of unmarked slides.

    `problems` are files that look like slides and cannot be used. If it `outlines_objects`, they are scored one by one.
    """

    converter: str
    entries: list[SlideEntry]
    meanings: Mapping[str, Meaning] = field(default_factory=dict)
    mask_convention: MaskConvention | None = None
    mpp: float | None = None
    scan_mpp: Resolution | None = None
    credit: str = ""
    outlines_objects: bool = False
    problems: list[FileError] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Estimate:
    """The result of a dry run."""

    cohort: Cohort
    raw_bytes: float
    preprocessed_bytes: float


def convert_cohort(inventory: Inventory, destination: Destination, options: SlideOptions) -> Converted | Estimate:
    entries, grouped_by = _chosen_entries(inventory, options)
    classes = ClassMap.parse(options.reading.labels, inventory.meanings, options.reading.mask_labels)
    rules, mpp = _tile_rules(options), _resolution(inventory, options)
    sources, warnings = label_sources(
        [entry.slide for entry in entries], classes, options.reading, _NOTHING_DONE, inventory.mask_convention
    )
    resolutions = decide_resolutions(
        [entry.file for entry in entries],
        replace(options.resolution, assumed=inventory.scan_mpp),
        {entry.file: entry.annotated_mpp for entry in entries if entry.annotated_mpp},
    )
    _refuse_copies(entries, copies_among([entry.file for entry in entries]), options)
    settings = {"converter": inventory.converter, "mpp": mpp, "slide_mpp": options.resolution.fill, **asdict(rules)}
    settings |= {"classes": classes.meanings, "protocol": options.protocol, "seed": options.seed}
    settings["borders"] = options.borders
    if options.borders:
        # Refuses now, and not after hours, classes that cannot have borders.
        labels_with_borders(classes.labels(False))
    cohort = Cohort(classes.labels(False), [], settings, grouped_by, inventory.credit)
    cohort.skipped, cohort.warnings = inventory.skipped, [*warnings, *resolutions.notes]
    if options.protocol == "htnet":
        cohort.grouped_by = "case"
        cohort.warnings.append("The quality filter spares tumour patches, as in the paper, which inflates scores.")
    elif not options.dry_run:
        # A trial split shows now, and not after hours, that there are too few patients.
        stand_ins = [Case(each.file.name, Content("", []), each.group, each.file.name, each.split) for each in entries]
        split_cohort(replace(cohort, cases=stand_ins), options)

    workers = options.workers or usable_cores()
    names, threads = safe_names(entry.file.name for entry in entries), max(1, workers // len(entries))
    has_filter = options.protocol == "htnet"
    keeps_objects = options.borders or options.reading.instances or inventory.outlines_objects
    jobs = [
        SlideJob(
            source,
            level0,
            entry.split,
            names[entry.file.name],
            rules,
            mpp,
            has_filter,
            options.seed,
            None,
            threads,
            keeps_objects,
        )
        for entry, source in zip(entries, sources, strict=True)
        if (level0 := resolutions.of.get(entry.file))
    ]
    failures = [*inventory.problems, *resolutions.failures]
    if options.dry_run:
        results = _convert_all(jobs, workers, failures)
        _collect(cohort, entries, results)
        return Estimate(cohort, *_disk_needed(list(results.values())))
    inputs = [path for entry in entries for path in (entry.file.path, entry.slide.annotation) if path]
    with drafting(destination, *inputs, resumable=True) as draft:
        results = _convert_all([replace(job, dataset=draft.folder) for job in jobs], workers, failures)
        _refuse_copies(entries, _same_pixels(results), options)
        _collect(cohort, entries, results)
        if not cohort.cases:
            raise UserError("No slide gave a tile. Check the resolution and --tile, and see why with --dry-run.")
        split_cohort(cohort, options)
        cohort.labels = classes.labels(any(case.content.count(classes.ignore_label) for case in cohort.cases))
        return draft.publish(cohort)


def _chosen_entries(inventory: Inventory, options: SlideOptions) -> tuple[list[SlideEntry], Grouping]:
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

    names = {entry.file.name: entry.file.names for entry in entries}
    patients = find_patients(names, options.groups, options.patient_pattern) or {}
    # The protocols make a test set of their own.
    split: Split | None = "test" if options.test_only else "train" if options.protocol else None
    entries = [
        replace(entry, patient=patients.get(entry.file.name, entry.patient), split=split or entry.split)
        for entry in entries
    ]
    return entries, "patient" if all(entry.patient for entry in entries) else "slide"


def _same_pixels(results: Mapping[SlideFile, SlideResult]) -> list[tuple[SlideFile, SlideFile]]:
    """Pairs of slides that are one, though their files differ."""
    firsts: dict[str, SlideFile] = {}
    pairs = [(firsts.setdefault(result.pixels, file), file) for file, result in results.items() if result.pixels]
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
    return _HTNET_RULES if options.protocol == "htnet" else TileRules(**given)


def _resolution(inventory: Inventory, options: SlideOptions) -> float | None:
    if options.protocol == "htnet":
        return _HTNET_MPP
    return inventory.mpp if options.mpp is None else checked_mpp(options.mpp, "--mpp")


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
        cohort.slide_figures.append(Figure(result.picture, f"{entry.file.name}: {notes}"))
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
                locations = sum(max(min(count, _LEAST_LOCATIONS), count // 100) for count in counts[1:])
                preprocessed += sum(counts) * _PREPROCESSED_BYTES_PER_PIXEL + locations * _LOCATION_BYTES
    return raw, preprocessed
