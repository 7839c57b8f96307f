"""Runs slides through a model, on this machine's devices or on Slurm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import torch

from nnunet_ext.errors import FileError, UserError
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.inference.backend import Backend
from nnunet_ext.models.model import load_model
from nnunet_ext.results.interpreting import Interpretation
from nnunet_ext.results.result_folders import UNFINISHED
from nnunet_ext.results.slide_result import SlideTask, is_finished, segment_slide
from nnunet_ext.runtime.devices import pick_device, reuse_freed_memory, worker_environments
from nnunet_ext.runtime.progress import Announce
from nnunet_ext.runtime.slurm import Slurm, submit, wait_for
from nnunet_ext.runtime.workers import Result, result_or_error, run_each
from nnunet_ext.slides.annotations.loading import LabelSource


@dataclass(frozen=True)
class SegmentJob:
    """`reference` is for work that scores the slide as well, and `labelling` the file that it builds on."""

    task: SlideTask
    interpretation: Interpretation
    model: Path
    device: str | None
    batch_size: int | None = None
    reference: LabelSource | None = None
    labelling: Path | None = None


def run_jobs(
    work: Callable[[SegmentJob], Result],
    jobs: Sequence[SegmentJob],
    slurm: Slurm | None,
    workers: int | None,
    announce: Announce,
) -> Iterator[tuple[SegmentJob, Result | UserError]]:
    if not jobs:
        return iter(())
    if slurm:
        return _on_slurm(work, jobs, slurm, announce)
    environments = worker_environments(pick_device(jobs[0].device), workers)
    shown = [replace(job, task=replace(job.task, show_progress=len(environments) == 1)) for job in jobs]
    return run_each(work, shown, environments)


def _on_slurm(
    work: Callable[[SegmentJob], Result], jobs: Sequence[SegmentJob], slurm: Slurm, announce: Announce
) -> Iterator[tuple[SegmentJob, Result | UserError]]:
    """Slides that are segmented already need no GPU, and are dealt with here."""
    finished: list[SegmentJob] = []
    waiting: list[SegmentJob] = []
    for job in jobs:
        (finished if is_finished(job.task) else waiting).append(job)
    submitted = submit(work, waiting, slurm, jobs[0].task.folder.parent / UNFINISHED / ".slurm_logs")
    if waiting:
        announce("Submitted to Slurm. If you stop waiting, the jobs go on; run this again for the tables.")
    yield from ((job, result_or_error(work, job)) for job in finished)
    yield from wait_for(submitted, waiting)


@lru_cache(maxsize=1)
def _backend(
    model: Path, folds: tuple[str, ...], digest: str, device: str | None, batch_size: int | None, exact: bool
) -> Backend:
    """Kept between the slides of a worker."""
    loaded = load_model(model, folds)
    if loaded.digest() != digest:
        raise FileError(model, "has changed since this run began. Run again.")
    reuse_freed_memory(torch.device("cpu"))
    return Backend.for_model(loaded, pick_device(device), batch_size, exact)


def segment_one(job: SegmentJob) -> Summary:
    task = job.task
    # Only for a slide that is not finished, since loading takes seconds.
    backend = partial(
        _backend, job.model, tuple(task.card.folds), task.digest, job.device, job.batch_size, task.settings.exact
    )
    return job.interpretation.applied_to(task.folder, segment_slide(task, backend))
