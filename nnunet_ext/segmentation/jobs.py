"""Runs slides through a model, on this machine's devices or on Slurm."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import torch

from nnunet_ext.errors import FileError, UserError
from nnunet_ext.inference.backend import Backend
from nnunet_ext.models.model import load_model
from nnunet_ext.runtime.devices import pick_device, reuse_freed_memory, worker_environments
from nnunet_ext.runtime.progress import Announce
from nnunet_ext.runtime.slurm import Slurm, submit, wait_for
from nnunet_ext.runtime.workers import Result, result_or_error, run_each
from nnunet_ext.segmentation.extraction import segment_slide
from nnunet_ext.segmentation.result_folders import UNFINISHED
from nnunet_ext.segmentation.summary import SlideSummary, read_summary
from nnunet_ext.segmentation.tasks import SlideTask
from nnunet_ext.slides.annotations.loading import LabelSource


@dataclass(frozen=True)
class SegmentJob:
    """A slide's task, with the folder of its `model`. `caller` is the process that asked for it.

    `reference` is for work that scores the slide as well, and `labelling` the file that it builds on.
    """

    task: SlideTask
    model: Path
    device: str | None
    batch_size: int | None = None
    reference: LabelSource | None = None
    labelling: Path | None = None
    caller: int = field(default_factory=os.getpid)


def run_jobs(
    work: Callable[[SegmentJob], Result],
    jobs: Sequence[SegmentJob],
    slurm: Slurm | None,
    workers: int | None,
    announce: Announce,
) -> Iterator[tuple[SegmentJob, Result | UserError]]:
    """Does `work` on each job, here or on Slurm, and yields the job with its result or its error as it ends."""
    try:
        if slurm and jobs:
            yield from _on_slurm(work, jobs, slurm, announce)
        elif jobs:
            environments = worker_environments(pick_device(jobs[0].device), workers)
            shown = [replace(job, task=replace(job.task, show_progress=len(environments) == 1)) for job in jobs]
            yield from run_each(work, shown, environments)
    finally:
        # A single job runs in the caller's process, which must not keep the model.
        _backend.cache_clear()


def _on_slurm(
    work: Callable[[SegmentJob], Result], jobs: Sequence[SegmentJob], slurm: Slurm, announce: Announce
) -> Iterator[tuple[SegmentJob, Result | UserError]]:
    """Slides that are segmented already need no GPU, and are dealt with here."""
    finished = [job for job in jobs if (summary := read_summary(job.task.folder)) and job.task.is_done_by(summary)]
    finished_folders = {job.task.folder for job in finished}
    waiting = [job for job in jobs if job.task.folder not in finished_folders]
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
    return Backend.for_model(loaded, pick_device(device), batch_size, exact)


def segment_one(job: SegmentJob) -> SlideSummary:
    """Segments a job's slide, and loads the model only if the slide must be predicted, since that takes seconds."""
    method = job.task.method
    if os.getpid() != job.caller:
        # This cannot be undone, so it is only for processes of our own.
        reuse_freed_memory(torch.device("cpu"))
    folds = tuple(method.card.folds)
    backend = partial(_backend, job.model, folds, method.digest, job.device, job.batch_size, method.exact)
    return segment_slide(job.task, backend)
