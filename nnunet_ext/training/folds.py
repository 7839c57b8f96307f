"""Trains folds with nnU-Net, in a process apart from the caller's."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nnunet_ext.errors import UserError
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.programs import run_nnunet
from nnunet_ext.runtime.workers import result_or_error, run_each
from nnunet_ext.trainers import model_folder
from nnunet_ext.training.plan import Planned


@dataclass(frozen=True)
class FoldJob:
    """One fold of one model to train."""

    planned: Planned
    fold: int
    device: str | None
    gpus: int = 1

    def __str__(self) -> str:
        return f"{self.planned.plans_name} fold {self.fold}"

    @property
    def folder(self) -> Path:
        return self.planned.model_folder / f"fold_{self.fold}"

    @property
    def is_finished(self) -> bool:
        return model_folder.is_finished(self.folder)


def train_each(
    jobs: Sequence[FoldJob], environments: Sequence[dict[str, str]]
) -> Iterator[tuple[FoldJob, UserError | None]]:
    """Yields each job with its error, if any. Each of `environments` has the variables of one device.

    On a single device, a process goes on to the model's next folds. If it fails in one of those, that fold resumes in
    a fresh process, and only a failure there counts.
    """
    # nnU-Net never closes its run in Weights & Biases, which would then get the curves of all folds.
    if len(environments) > 1 or "nnUNet_wandb_enabled" in os.environ:
        yield from run_each(train_fold, jobs, environments)
        return
    for position, job in enumerate(jobs, start=1):
        following = [other.fold for other in jobs[position:] if other.planned == job.planned]
        yield job, result_or_error(partial(train_fold, following=following), job)


def train_fold(job: FoldJob, following: Sequence[int] = ()) -> None:
    """Starts, resumes or only validates, as the fold needs. The same process then tries the `following` folds."""
    if job.is_finished:
        return
    if not model_folder.is_being_trained(job.folder):
        arguments = [job.planned.model_folder, pick_device(job.device).type, job.gpus, job.fold, *following]
        command = ["-P", "-m", "nnunet_ext.training.fold_program", *map(str, arguments)]
        try:
            run_nnunet(sys.executable, command, job.folder / model_folder.LOG_FILE)
        except UserError:
            if not job.is_finished:
                raise
    if not job.is_finished:
        raise UserError("another process is training it. Run again when that has ended.")
