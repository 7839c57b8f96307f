"""Trains one fold through nnU-Net's own command."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.errors import UserError
from nnunet_ext.models.checkpoints import FINAL_CHECKPOINT, RECORD_FILE, VALIDATION_FOLDER
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.programs import run_nnunet
from nnunet_ext.trainers import model_folder
from nnunet_ext.training.plan import CONFIGURATION, Planned

_LOG_FILE = "run.log"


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
        return all(
            (self.folder / name).exists()
            for name in (FINAL_CHECKPOINT, RECORD_FILE, f"{VALIDATION_FOLDER}/summary.json")
        )


def train_fold(job: FoldJob) -> None:
    """Starts, resumes or only validates, as the fold needs."""
    if job.is_finished:
        return
    if model_folder.is_being_trained(job.folder):
        raise UserError("another process is training it. Run again when that has ended.")
    planned = job.planned
    command = [planned.dataset_name, CONFIGURATION, str(job.fold), "--c"]
    command += ["-tr", planned.recipe.trainer, "-p", planned.plans_name, "-device", pick_device(job.device).type]
    run_nnunet("nnUNetv2_train", [*command, "-num_gpus", str(job.gpus)], job.folder / _LOG_FILE)
