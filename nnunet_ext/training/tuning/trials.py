"""Trains and scores the trials of a search, on a split inside one fold's training patients."""

import os
import shutil
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.datasets.splits import Fold
from nnunet_ext.evaluation.overlap import foreground_dice
from nnunet_ext.models.model import load_model
from nnunet_ext.recipes.loading import with_settings
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.trainers.catalogue import TRAINERS
from nnunet_ext.trainers.epoch_log import EpochLog
from nnunet_ext.trainers.guarded import TrainingRefused
from nnunet_ext.trainers.plans import Json
from nnunet_ext.trainers.stepping import Diverged
from nnunet_ext.training.distillation.scores import counts_of
from nnunet_ext.training.plan import CONFIGURATION
from nnunet_ext.training.tuning.search import Search, Trial


@dataclass(frozen=True)
class TuningJob:
    """What a worker needs to run trials. `plans` hold `recipe`, and `split` divides the training cases of `fold`."""

    search: Search
    trials: int
    dataset: RawDataset
    recipe: Recipe
    plans: Json
    fold: int
    split: Fold
    device: str | None

    def recipe_of(self, trial: Trial) -> Recipe:
        """The recipe with a trial's values."""
        settings = [f"{key}={value!r}" for key, value in trial.values.items()]
        return with_settings(self.recipe.model_dump(), settings, self.search.folder_of(trial.number), Recipe)


def run_trials(job: TuningJob) -> None:
    """Runs each trial that has not ended and that no other process holds. It needs a process of its own."""
    search = job.search
    for number in range(job.trials):
        folder = search.folder_of(number)
        folder.mkdir(exist_ok=True)
        with suppress(Timeout), FileLock(folder / ".lock", timeout=0):
            trial = search.read(number) or search.propose(number)
            if trial.state == "running":
                search.write(trial)
                with (folder / "training.log").open("a", buffering=1) as log, redirect_stdout(log):
                    _train(job, trial, folder / "results")
                search.write(trial)
                shutil.rmtree(folder / "results")


def _train(job: TuningJob, trial: Trial, results: Path) -> None:
    """Leaves the outcome in `trial`."""
    device, description = pick_device(job.device), job.dataset.description
    kind = TRAINERS[job.recipe.trainer]
    plans = kind.apply_recipe(job.recipe_of(trial), job.plans, CONFIGURATION, description) | {"continue_training": True}
    # In this worker alone, so that the user's results gain no model.
    os.environ[folders.RESULTS] = str(results)
    trainer = kind(plans, CONFIGURATION, job.fold, description, device)
    trainer.split = job.split
    trainer.stop_rules.append(partial(_reason_to_prune, job.search, trial))
    maybe_load_checkpoint(trainer, True, False, None)
    try:
        trainer.run_training()
    except TrainingRefused as error:
        if not isinstance(error.__cause__, Diverged):
            raise
        trial.state = "diverged"
    if trial.state == "running":
        held_out = set(job.split["val"])
        cases = [case for case in job.dataset.in_split("train") if case.name in held_out]
        # In torch, since these weights are used too little to earn their conversion for OpenVINO.
        exact = device.type == "cpu"
        counts = counts_of(load_model(trainer.fold_folder), job.dataset, cases, device, exact)
        trial.curve = np.nan_to_num(trainer.epoch_log.dice()).tolist()
        trial.dice = float(np.nan_to_num(foreground_dice(counts)))
        trial.state = "finished"


def _reason_to_prune(search: Search, trial: Trial, log: EpochLog) -> str | None:
    """Also records the trial so far. A pruned one is recorded before its final checkpoint makes it look finished."""
    trial.curve = np.nan_to_num(log.dice()).tolist()
    if trial.curve and search.should_prune(trial):
        trial.state = "pruned"
    search.write(trial)
    return "the trial is under the median of the others" if trial.state == "pruned" else None
