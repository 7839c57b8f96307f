"""`nnunet-ext segment`: brings every slide of a folder of results up to date, and then its tables."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_ext.errors import FileError, UserError, about_file, is_disk_full, some_of
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.methods.provenance import Provenance, provenance_of
from nnunet_ext.models.model import Model, load_model
from nnunet_ext.runtime.progress import Announce, silently, track
from nnunet_ext.runtime.workers import do_all, in_order, result_or_error
from nnunet_ext.segmentation.cohort_files import claim_files, write_cohort_files
from nnunet_ext.segmentation.cohort_tables import CohortTables
from nnunet_ext.segmentation.jobs import SegmentJob, SlidePool, measure_all, segment_one
from nnunet_ext.segmentation.options import SegmentOptions
from nnunet_ext.segmentation.outline_index import note_result, outline_files
from nnunet_ext.segmentation.planning import Plan, Planner
from nnunet_ext.segmentation.record import Entry, Record, State
from nnunet_ext.segmentation.result_folders import (
    COHORT_FILE,
    INDEX_FILE,
    PREDICTIONS,
    TABLE_FILE,
    UNFINISHED,
    prediction_file,
    set_aside,
)
from nnunet_ext.segmentation.results import Results, open_results
from nnunet_ext.segmentation.summary import SlideSummary, read_summary
from nnunet_ext.segmentation.tabulation import Tabulation
from nnunet_ext.segmentation.tasks import Method, SlideTask
from nnunet_ext.segmentation.training_tissue import TrainingTissue
from nnunet_ext.storage.outputs import OutputFolder
from nnunet_ext.storage.work import is_locked, locked

_UNFINISHED = "Run `segment` on this folder again to finish it."


@dataclass(frozen=True)
class Segmented:
    """What `segment` returns: the `summaries` of this run's slides, and the folder's `scores` and `failures`."""

    index: Path
    summaries: dict[str, Summary]
    scores: Summary
    failures: list[FileError]

    @property
    def results(self) -> Results:
        """The whole folder, with the slides of earlier runs."""
        return open_results(self.index.parent)


def segment(options: SegmentOptions, announce: Announce = silently) -> Segmented:
    """Segments slides, images or folders of them into masks, outlines and areas, in a folder each under `output`.

    With `outlines` in place of a model, it measures the objects that another tool or a person drew.
    A slide that fails is listed in the result, and the others finish.
    """
    output = options.output
    loaded = load_model(options.model, options.folds) if options.model else None
    method = _method(loaded, options) if loaded else None
    provenance = provenance_of(loaded) if loaded else None
    busy = FileError(output, "is being written by another command. Wait for it.")
    try:
        # Planning and loading come before the lock, so that a refusal leaves nothing behind.
        before = _version_of_record(output)
        plan = Planner(Record.read(output), output.absolute(), method, options).plan(options.slides)
        if not plan.record.slides and before is None:
            if not plan.strays:
                raise UserError("Name the slides to segment.")
            return Segmented(output / INDEX_FILE, {}, {}, plan.strays)
        files = claim_files(output, plan.record)
        with SlidePool(options.slurm, options.workers) as pool:
            if loaded and (tasks := list(filter(_needs_network, plan.tasks.values()))):
                pool.load([_job_of(task, loaded, options) for task in tasks])
            with locked(output / UNFINISHED / ".cohort.lock", busy):
                if _version_of_record(output) != before:
                    raise FileError(output, "was written by another command meanwhile. Run again.")
                return _Run(plan, files, loaded, provenance, options, announce).finish(pool)
    except OSError as error:
        is_ours = error.filename and Path(error.filename).absolute().is_relative_to(output.absolute())
        if is_disk_full(error) or not is_ours:
            raise
        raise FileError(
            output, f"cannot be written ({error.strerror}). Allow that, or choose another folder with -o."
        ) from error


def _version_of_record(output: Path) -> bytes | None:
    return (output / COHORT_FILE).read_bytes() if (output / COHORT_FILE).is_file() else None


def _method(model: Model, options: SegmentOptions) -> Method:
    card = model.card
    if (mpp := options.model_mpp or card.resolution) is None:
        raise FileError(
            model.folder, "does not record its resolution. Give that of its training images with --model-mpp."
        )
    if options.disagreement and len(card.folds) < 2:
        raise UserError(f"--disagreement compares folds, and {card.name} is used with one. Leave it out, or use more.")
    as_nnunet = _is_as_nnunet(options)
    cleans = not as_nnunet if options.cleanup is None else options.cleanup
    return Method(
        card=card,
        digest=model.digest(),
        mpp=mpp,
        cleanup=card.cleanup_as_asked(cleans, options, mpp),
        overlap=card.prediction.overlap if options.overlap is None else options.overlap,
        mirror=card.prediction.mirror if options.mirror is None else options.mirror,
        exact=options.exact,
        as_nnunet=as_nnunet,
    )


def _is_as_nnunet(options: SegmentOptions) -> bool:
    if not (options.mirror and options.exact):
        return False
    # It brings torch with it.
    from nnunet_ext.inference.windows import NNUNET_OVERLAP

    return options.overlap == NNUNET_OVERLAP


def _job_of(task: SlideTask, model: Model, options: SegmentOptions) -> SegmentJob:
    return SegmentJob(task, model.folder, options.device, options.batch_size)


def _needs_network(task: SlideTask) -> bool:
    """Whether the model has yet to give a result for that slide."""
    summary = result_or_error(read_summary, task.folder)
    return not isinstance(summary, SlideSummary) or summary.model.digest != task.method.digest


class _Run:
    """Carries out a plan. `_extracted` has the results that hold for it, and `_done` those that are tabulated too."""

    def __init__(
        self,
        plan: Plan,
        files: OutputFolder,
        model: Model | None,
        provenance: Provenance | None,
        options: SegmentOptions,
        announce: Announce,
    ) -> None:
        self._plan, self._files, self._model, self._method = plan, files, model, plan.method
        self._provenance, self._options, self._announce = provenance, options, announce
        self._extracted: dict[str, SlideSummary] = {}
        self._done: dict[str, SlideSummary] = {}
        # For a model without `seen.json` this hashes its training images, which only patients and scores need.
        tables = plan.record.tables
        needs_training = tables.annotations or tables.names_patients
        self._training = TrainingTissue.of(model, plan.record) if model and needs_training else None

    def finish(self, pool: SlidePool) -> Segmented:
        plan, output = self._plan, self._files.path
        self._take_stock()
        # Whatever ends this run, no table then shows a figure that no longer holds.
        self._save(with_tables=(output / TABLE_FILE).exists(), with_pictures=False)
        for line in (*plan.notes, *(f"Cannot be used: {error}" for error in (*plan.strays, *plan.problems.values()))):
            self._announce(line)
        earlier = sorted(self._extracted)
        self._extract(pool)
        pool.release()
        for name in track(earlier, "Tabulating"):
            self._tabulate(name)
        self._announce_warnings()
        self._clear_away()
        cohort, scores = self._save(with_tables=True, with_pictures=True)
        for warning in cohort.warnings():
            self._announce(f"Warning: {warning}")
        summaries = {name: summary.as_dict() for name, summary in cohort.summaries.items() if name in plan.named}
        failures = [*plan.strays, *(error for _, error in sorted((plan.scoring_problems | plan.problems).items()))]
        return Segmented(output / INDEX_FILE, summaries, scores, failures)

    def _take_stock(self) -> None:
        plan = self._plan
        named = [task for name, task in plan.tasks.items() if name in plan.named]
        do_all(in_order(lambda task: note_result(task.content, task.folder), named))
        for name, task in plan.tasks.items():
            summary = result_or_error(read_summary, task.folder)
            if isinstance(summary, UserError):
                plan.problems[name] = about_file(task.folder, summary)
                continue
            cause = "its result is out of date"
            if summary and task.is_done_by(summary):
                is_tabulated = self._tabulation(name).is_done_by(summary)
                # Hashing takes time, so it is done only for files that figures are about to be read from.
                spoilt = [] if is_tabulated else summary.changed_files(task.folder)
                spoilt += summary.missing_files(task.folder) if name in plan.named else []
                if not spoilt:
                    self._extracted[name] = summary
                    if is_tabulated:
                        self._done[name] = summary
                    continue
                cause = f"its {some_of(sorted(set(spoilt)))} was changed or deleted"
                plan.notes.append(f"The result of {name} is made again, since {cause}.")
                plan.tasks[name] = replace(task, is_spoilt=True)
            if not task.file.path.exists():
                plan.problems[name] = task.file.failure(
                    f"is no longer there, and {cause}. Name it where it now is, or take it out with --remove {name}."
                )

    def _tabulation(self, name: str) -> Tabulation:
        task, scoring = self._plan.tasks[name], self._plan.scorings.get(name)
        if scoring:
            drafts = outline_files(task.content, task.folder)
            scoring = replace(scoring, source=replace(scoring.source, outline_files=drafts))
        return Tabulation(task, self._plan.interpretation, scoring, self._plan.within.get(name), self._plan.cores[name])

    def _extract(self, pool: SlidePool) -> None:
        """Each slide is tabulated as it ends, while the workers go on."""
        plan = self._plan
        waiting = [name for name in plan.tasks if name not in self._extracted and name not in plan.problems]
        if earlier := [name for name in waiting if name not in plan.named]:
            self._announce(f"{len(earlier)} slides of earlier runs are out of date, and are made again.")
        for name in sorted(plan.named & self._extracted.keys()):
            self._announce(f"{name}: {plan.tasks[name].folder}")
        # Closing waits for the slides under way, which must end before the folder is unlocked.
        with closing(self._outcomes([plan.tasks[name] for name in waiting], pool)) as outcomes:
            for task, outcome in outcomes:
                name = task.folder.name
                if isinstance(outcome, UserError):
                    plan.problems[name] = about_file(task.file.path, outcome)
                    self._announce(f"{name}: failed")
                else:
                    self._extracted[name] = outcome
                    self._announce(f"{name}: {task.folder}")
                    self._tabulate(name)

    def _outcomes(
        self, tasks: list[SlideTask], pool: SlidePool
    ) -> Generator[tuple[SlideTask, SlideSummary | UserError], None, None]:
        if self._model is None:
            yield from measure_all(tasks, self._options.workers)
            return
        jobs = [_job_of(task, self._model, self._options) for task in tasks]
        with closing(pool.run(segment_one, jobs, self._announce)) as outcomes:
            yield from ((job.task, outcome) for job, outcome in outcomes)

    def _tabulate(self, name: str) -> None:
        """A slide that cannot be scored keeps its other figures."""
        plan, tabulation = self._plan, self._tabulation(name)
        outcome: SlideSummary | UserError = self._extracted[name]
        if name not in plan.scoring_problems:
            outcome = result_or_error(tabulation.finish, self._extracted[name])
            if isinstance(outcome, UserError) and tabulation.scoring:
                plan.scoring_problems[name] = about_file(tabulation.task.file.path, outcome)
        if name in plan.scoring_problems:
            summary = read_summary(tabulation.task.folder) or self._extracted[name]
            outcome = result_or_error(tabulation.finish_unscored, summary)
        if isinstance(outcome, UserError):
            self._done.pop(name, None)
            plan.problems[name] = about_file(tabulation.task.file.path, outcome)
            return
        self._done[name] = outcome

    def _announce_warnings(self) -> None:
        for name in sorted(self._plan.named & self._done.keys()):
            if (use := self._done[name].colour_profile) and use.outcome == "converted":
                self._announce(f"{name}: {use.note}")
            for warning in self._done[name].all_warnings:
                self._announce(f"Warning: {name}: {warning}")
            for warning in self._done[name].scoring_warnings:
                self._announce(f"Warning: {warning}")

    def _clear_away(self) -> None:
        """Sets aside the results of slides that were taken out or have a new folder, and drops their predictions."""
        record, output = self._plan.record, self._files.path
        leaving, record.leaving = record.leaving, []
        for entry in record.slides:
            if entry.name in self._done:
                leaving += entry.earlier_names
                entry.earlier_names = []
        for name in set(leaving) - {entry.name for entry in record.slides}:
            if not is_locked(output / UNFINISHED / f"{name}.lock"):
                set_aside(output / name)
        needed = {prediction_file(output, entry.content) for entry in record.slides}
        for file in set((output / PREDICTIONS).glob("*.zip")) - needed:
            file.unlink()

    def _save(self, with_tables: bool, with_pictures: bool) -> tuple[CohortTables, Summary]:
        """Writes each slide's state into the record and, if asked, the tables. Returns those, and the scores."""
        plan, output = self._plan, self._files.path
        summaries = self._training.marked(self._done, plan.record.slides) if self._training else self._done
        for entry in plan.record.slides:
            problem, summary = plan.problems.get(entry.name), summaries.get(entry.name)
            entry.state = "done" if summary else self._state_of(entry)
            error = problem or plan.scoring_problems.get(entry.name)
            entry.error = "" if summary and not error else str(error or _UNFINISHED)
            entry.warnings = [*summary.all_warnings, *summary.scoring_warnings] if summary else []
            if summary and summary != self._done[entry.name]:
                summary.save(output / entry.name)
        plan.record.save(output)
        is_training_known = not self._training or self._training.is_known
        cohort = CohortTables(plan.record, summaries, self._method.card, plan.interpretation, is_training_known)
        if not with_tables:
            return cohort, {}
        warnings = list(map(str, plan.strays))
        scores = write_cohort_files(
            self._files, cohort, self._method, self._provenance, warnings, plan.notes, with_pictures
        )
        return cohort, scores

    def _state_of(self, entry: Entry) -> State:
        """The state of a slide that is not done."""
        has_old_result = any((self._files.path / name).is_dir() for name in entry.folder_names)
        if entry.name in self._plan.problems and (entry.is_at_hand or not has_old_result):
            return "failed"
        return "out of date" if has_old_result else "waiting"
