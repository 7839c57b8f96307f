"""Works out what a run of `segment` has to do for every slide of its folder, before anything is written."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_ext.errors import FileError, UserError, refuse_all, some_of
from nnunet_ext.segmentation.cohort_files import RESERVED_NAMES
from nnunet_ext.segmentation.interpretation import Interpretation
from nnunet_ext.segmentation.options import OutputOptions, SegmentOptions
from nnunet_ext.segmentation.outline_planning import find_outlines, method_of
from nnunet_ext.segmentation.patients import assign_patients
from nnunet_ext.segmentation.record import Entry, Record
from nnunet_ext.segmentation.references import annotated_slides, find_references, has_reference
from nnunet_ext.segmentation.remembered_options import ReferenceOptions, TableOptions
from nnunet_ext.segmentation.result_folders import BY_PATIENT_FILE, BY_REGION_FILE, COHORT_FILE, SCORES_FILE
from nnunet_ext.segmentation.scoring import Scoring
from nnunet_ext.segmentation.tasks import Method, SlideTask
from nnunet_ext.segmentation.within import Within, find_compartments
from nnunet_ext.slides.annotations.finding import find_annotations
from nnunet_ext.slides.annotations.loading import LabelSource
from nnunet_ext.slides.inputs import FoundSlides, SlideFile, find_slides
from nnunet_ext.slides.outlines.source import OutlineSource
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from nnunet_ext.slides.tissue_rules import TissueRules
from nnunet_ext.storage.names import matches_any

_NOT_UTF_8 = "has a name or path that is not UTF-8, which tables cannot hold. Rename it."


@dataclass
class Plan:
    """What a run does for each slide, by the name of its entry, and the `record` as the run leaves it.

    `named` are this run's slides. One with a problem has no task, and one with a scoring problem cannot be scored.
    `strays` are inputs that are no slide at all.
    """

    record: Record
    method: Method = field(init=False)
    interpretation: Interpretation = field(init=False)
    named: set[str] = field(default_factory=set)
    tasks: dict[str, SlideTask] = field(default_factory=dict)
    scorings: dict[str, Scoring] = field(default_factory=dict)
    within: dict[str, Within] = field(default_factory=dict)
    cores: dict[str, dict[str, str]] = field(default_factory=dict)
    problems: dict[str, FileError] = field(default_factory=dict)
    scoring_problems: dict[str, FileError] = field(default_factory=dict)
    strays: list[FileError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Planner:
    """Makes the `Plan` of one run.

    What is wrong with the options or with this run's slides is refused. An earlier slide is only marked. Without
    a model's `method`, the objects come from `--outlines`.
    """

    def __init__(self, record: Record, output: Path, method: Method | None, options: SegmentOptions) -> None:
        self._record, self._output, self._options = record, output, options
        self._given = TableOptions.given_in(options)
        record.remove(options.remove)
        tables = record.tables = record.tables.without(options.forget).updated_by(self._given)
        if tables.camelyon16 and tables.regions:
            raise UserError(
                "--camelyon16 scores whole slides. Leave out --regions or, if remembered, --forget regions."
            )
        self._plan = Plan(record)
        if method:
            self._adopt(method)
            if (warning := method.card.cleanup_warning) and options.cleanup is not False and not method.as_nnunet:
                self._plan.notes.append(warning)
        if record.slides and not (output / COHORT_FILE).exists():
            self._plan.notes += _about_unrecorded_options(output, self._given, options.forget)

    def _adopt(self, method: Method) -> None:
        card, tables = method.card, self._record.tables
        if tables.camelyon16 and len(card.class_names) != 1:
            raise UserError(
                f"--camelyon16 is for a model of tumour alone, and {card.name} has {len(card.class_names)} classes."
            )
        self._plan.method, self._plan.interpretation = method, Interpretation.as_asked(card, tables)

    def plan(self, inputs: Sequence[Path]) -> Plan:
        """Enters the slides among `inputs`, and finds every slide's resolution, patient, regions and reference."""
        plan, found = self._plan, find_slides(inputs)
        if not inputs:
            self._apply_to_all()
        self._admit(found)
        self._assign_patients()
        drawn = self._find_drawn_objects()
        regions = self._find_regions()
        outlines = self._find_tissue_outlines()
        self._assign_annotations()
        self._find_references()
        plan.within = find_compartments(self._record, self._usable(), self._output, self._given, plan.notes)
        sources = [*regions.values(), *outlines.values(), *(scoring.source for scoring in plan.scorings.values())]
        plan.notes[:0] = found.notes(
            used={source.slide.annotation for source in sources} | {file.path for file in drawn.values()}
        )
        keep_ink = plan.method.card.keeps_ink(self._record.tables.keep_ink)
        if keep_ink and self._record.tables.keep_ink is None:
            plan.notes.append("Nothing is left out as ink, as in the model's dataset. --no-keep-ink leaves it out.")
        for entry in self._usable():
            assert entry.mpp
            plan.tasks[entry.name] = SlideTask(
                entry.file,
                entry.content,
                entry.mpp,
                self._output / entry.name,
                replace(plan.method, mpp=self._options.model_mpp or entry.mpp) if drawn else plan.method,
                entry.outputs,
                regions.get(entry.name),
                tissue=TissueRules(keep_ink, outlines.get(entry.name)),
                is_named=entry.name in plan.named,
                block_size=self._options.block_size,
                sha256=entry.sha256,
                outlines=drawn.get(entry.name),
            )
        return plan

    def _find_drawn_objects(self) -> dict[str, OutlineSource]:
        """A folder that changes between a model and outlines forgets the options that only the other has."""
        for entry in self._record.slides:
            if self._options.outlines:
                entry.outputs = entry.outputs.but(probabilities=False, disagreement=False)
            else:
                entry.outlines = None
        if not self._options.outlines:
            return {}
        found = find_outlines(self._options, self._usable(), self._plan.named, self._output)
        if not found.sources:
            refuse_all("Nothing was measured:", found.problems.values())
        self._plan.problems |= found.problems
        self._plan.notes += found.notes
        self._adopt(method_of(found.sources))
        return found.sources

    def _apply_to_all(self) -> None:
        """In a run that names no slide, all that are at hand get the optional files."""
        if self._options.slide_mpp or self._options.override_mpp or self._options.at_model_mpp:
            raise UserError("A resolution applies to the slides that a run names. Name the slides.")
        wanted = self._options.group(OutputOptions).model_dump(exclude_defaults=True)
        for entry in self._record.slides:
            if entry.is_at_hand:
                entry.outputs = entry.outputs.model_copy(update=wanted)

    def _usable(self) -> list[Entry]:
        return [entry for entry in self._record.slides if entry.name not in self._plan.problems]

    def _admit(self, found: FoundSlides) -> None:
        """A file that looks like a slide and cannot be read is entered too, so that no table forgets it."""
        plan, record = self._plan, self._record
        unreadable = {SlideFile.at(Path(error.path)): error for error in found.failures if Path(error.path).is_file()}
        plan.strays = [error for error in found.failures if error not in unreadable.values()]
        files = [file for file in (*found.slides, *unreadable) if not matches_any(file.names, self._options.remove)]
        entries, notes = record.admit(files, self._output)
        plan.notes += notes
        for entry in entries:
            if (shown := _as_utf_8(entry.file)) != entry.file:
                entry.file = shown
                unreadable[shown] = shown.failure(_NOT_UTF_8)
        record.give_names(self._output, RESERVED_NAMES)
        plan.named = {entry.name for entry in entries}
        for entry in entries:
            entry.outputs = self._options.group(OutputOptions)
            if entry.file in unreadable:
                entry.mpp = None
                plan.problems[entry.name] = unreadable[entry.file]
        asked = self._options
        stated = StatedResolution(asked.override_mpp, asked.slide_mpp, plan.method.mpp if asked.at_model_mpp else None)
        self._decide_resolutions([entry for entry in self._usable() if entry.name in plan.named], stated)
        self._decide_resolutions([entry for entry in self._usable() if not entry.mpp], StatedResolution())

    def _decide_resolutions(self, entries: Sequence[Entry], stated: StatedResolution) -> None:
        plan = self._plan
        known = [name for entry in self._record.slides for name in entry.file.names]
        files = [entry.file for entry in entries if entry.is_at_hand]
        decided = decide_resolutions(files, stated, also_known=known)
        plan.notes += decided.notes
        failures = {Path(failure.path): failure for failure in decided.failures}
        for entry in entries:
            entry.mpp = decided.of.get(entry.file)
            if entry.mpp is None:
                gone = entry.file.failure("was never segmented, and is no longer there. Name it where it now is.")
                plan.problems[entry.name] = failures.get(entry.file.path, gone)

    def _subjects(self) -> list[Entry]:
        """The slides that this run's patients and regions must cover: those that it names, or else all."""
        return [entry for entry in self._usable() if entry.name in self._plan.named or not self._plan.named]

    def _assign_patients(self) -> None:
        record = self._record
        if "patients" in self._options.forget:
            record.training_patients = {}
            for entry in record.slides:
                entry.patient, entry.groups, entry.cores = None, None, {}
        if record.tables.names_patients:
            anew = self._subjects() if self._given.names_patients else []
            self._plan.notes += assign_patients(record, self._usable(), anew)
        self._plan.cores = {entry.name: entry.cores for entry in record.slides}

    def _find_regions(self) -> dict[str, LabelSource]:
        """An earlier slide keeps its folder of regions, unless a new one has a file for it."""
        plan, given, latest = self._plan, self._given.regions, self._record.tables.regions
        in_given = {} if given is None else _files_in(given.folder, self._usable())
        subjects = {entry.name for entry in self._subjects()}
        required = subjects if given else plan.named
        groups = defaultdict(list)
        for entry in self._record.slides:
            takes_given = given and (entry.name in plan.named | subjects or entry.file in in_given)
            if takes_given or "regions" in self._options.forget or entry.regions is None:
                entry.regions = latest
            if entry.regions and entry.name not in plan.problems:
                groups[entry.regions].append(entry)
        sources: dict[str, LabelSource] = {}
        for regions, entries in groups.items():
            paired = _files_in(regions.folder, entries) if regions.folder.is_dir() else {}
            wanted = [entry for entry in entries if entry.file in paired or entry.name in required]
            lacking = f"has no regions in {regions.folder}. Add a file of its name, or give --forget regions."
            plan.problems |= {entry.name: entry.file.failure(lacking) for entry in entries if entry not in wanted}
            of_file = regions.for_slides([entry.file for entry in wanted]) if wanted else {}
            sources |= {entry.name: of_file[entry.file] for entry in wanted}
        return sources

    def _find_tissue_outlines(self) -> dict[str, LabelSource]:
        """A slide takes its file in the latest folder, or else keeps the one that it had. Others have none."""
        plan, given, latest = self._plan, self._given.tissue, self._record.tables.tissue
        if "tissue" in self._options.forget:
            for entry in self._record.slides:
                entry.tissue = None
        if latest and (given or latest.folder.is_dir()):
            found = find_annotations([entry.file for entry in self._usable()], latest.folder)
            refuse_all("Nothing was segmented:", found.problems)
            if given and not found.of:
                raise FileError(
                    given.folder, "has no file that is named after a slide. Rename them, or check --tissue."
                )
            if found.orphans:
                orphans = some_of(path.name for path in found.orphans)
                plan.notes.append(f"Warning: these tissue outlines are of no slide, and are not used: {orphans}.")
            for entry in self._usable():
                entry.tissue = latest if entry.file in found.of else entry.tissue
        groups = defaultdict(list)
        for entry in self._usable():
            if entry.tissue:
                groups[entry.tissue].append(entry)
        sources: dict[str, LabelSource] = {}
        for outlines, entries in groups.items():
            paired = _files_in(outlines.folder, entries) if outlines.folder.is_dir() else {}
            lacking = f"has lost its tissue outlines in {outlines.folder}. Put them back, or give --forget tissue."
            plan.problems |= {entry.name: entry.file.failure(lacking) for entry in entries if entry.file not in paired}
            of_file = outlines.for_slides(list(paired)) if paired else {}
            sources |= {entry.name: of_file[entry.file] for entry in entries if entry.file in paired}
        return sources

    def _assign_annotations(self) -> None:
        """An earlier slide keeps its folder of annotations, unless a new one has a file for it."""
        record, given = self._record, self._given.annotations
        takes_given = set(self._plan.named) if given else set()
        if given:
            usable = self._usable()
            slides = annotated_slides(given, [entry.file for entry in usable], record.tables.camelyon16)
            for entry, slide in zip(usable, slides, strict=True):
                # A later batch's --negative says nothing of a slide that was annotated elsewhere.
                is_elsewhere = entry.has_reference and entry.annotations and entry.annotations.folder != given.folder
                if slide.annotation or (has_reference(slide, given) and not is_elsewhere):
                    takes_given.add(entry.name)
        is_forgotten = "annotations" in self._options.forget
        for entry in record.slides:
            if entry.name in takes_given or is_forgotten or entry.annotations is None:
                entry.annotations, entry.has_reference = record.tables.annotations, False

    def _find_references(self) -> None:
        plan, given, as_camelyon16 = self._plan, self._given.annotations, self._record.tables.camelyon16
        groups: dict[ReferenceOptions, list[Entry]] = defaultdict(list)
        for entry in self._usable():
            if entry.annotations:
                groups[entry.annotations].append(entry)

        card = plan.method.card
        are_apart = card.has_borders or bool(self._options.outlines)
        marked: set[int] = set()
        for options, entries in groups.items():
            required = {entry.file for entry in entries if options == given and entry.name in plan.named}
            files = [entry.file for entry in entries]
            try:
                found = find_references(options, files, required, card.classes, as_camelyon16)
            except UserError as error:
                if options == given:
                    raise
                problem = f"cannot be scored as before. Give --annotations again, or --forget annotations. {error}"
                plan.scoring_problems |= {entry.name: entry.file.failure(problem) for entry in entries}
                continue
            marked |= found.marked
            plan.notes += found.warnings
            without = []
            for entry in entries:
                if entry.file in found.sources:
                    entry.has_reference = True
                    plan.scorings[entry.name] = Scoring(found.sources[entry.file], (), as_camelyon16, are_apart)
                elif entry.has_reference and entry.file not in found.withdrawn:
                    plan.scoring_problems[entry.name] = entry.file.failure(
                        f"was scored, and has no annotation in {options.folder} any more. Add a file of its name, or "
                        "give --forget annotations along with --annotations."
                    )
                else:
                    without.append(entry.name)
            if without:
                plan.notes.append(f"Not scored, for lack of a reference in {options.folder}: {some_of(without)}.")
        # Negative slides alone say of every class that it is absent.
        unscored = tuple(label for label in card.classes.values() if label and label not in marked) if marked else ()
        plan.scorings = {name: replace(scoring, unscored=unscored) for name, scoring in plan.scorings.items()}


def _files_in(folder: Path, entries: Sequence[Entry]) -> dict[SlideFile, Path]:
    return find_annotations([entry.file for entry in entries], folder).of


def _about_unrecorded_options(output: Path, tables: TableOptions, forgotten: Sequence[str]) -> list[str]:
    """A folder of 0.1.0 or 0.2.0 did not record the options of its tables. Regions change its figures."""
    if (output / BY_REGION_FILE).exists() and not tables.regions and "regions" not in forgotten:
        raise FileError(
            output,
            "was measured in regions, which it did not record. Give --regions once more, or --forget regions.",
        )
    needs = {
        BY_PATIENT_FILE: ("the patients", tables.names_patients),
        SCORES_FILE: ("--annotations", tables.annotations),
    }
    return [
        f"Warning: {file} of an earlier release is dropped. Give {option} once more to have it again."
        for file, (option, is_given) in needs.items()
        if (output / file).exists() and not is_given
    ]


def _as_utf_8(file: SlideFile) -> SlideFile:
    """With a mark in place of each byte of its path that is no text."""

    def shown(name: str | Path) -> str:
        return os.fsencode(name).decode(errors="replace")

    parts = tuple(Path(shown(part)) for part in file.parts)
    return replace(file, path=Path(shown(file.path)), stem=shown(file.stem), parts=parts)
