"""Trains folds one after another as `nnUNetv2_train --c` would: `python -m ... MODEL DEVICE GPUS FOLD...`.

They share one process, since its imports, CUDA's start and cuDNN's choice of kernels can take longer than a fold.
"""

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from nnunetv2.run.run_training import run_training

from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.trainers import model_folder


def train_folds(model: Path, device: torch.device, gpus: int, folds: Sequence[int]) -> None:
    """Trains folds of the results folder `model`, each with its own log. The first that fails ends the process."""
    trainer, plans, configuration = model.name.split("__")
    if device.type == "cuda":
        torch.set_num_threads(1)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    for fold in folds:
        folder = model / f"fold_{fold}"
        # Another run may have got to it in the meantime.
        if model_folder.is_finished(folder) or model_folder.is_being_trained(folder):
            continue
        _print_to(folder / model_folder.LOG_FILE)
        run_training(
            model.parent.name, configuration, fold, trainer, plans, num_gpus=gpus, continue_training=True, device=device
        )
        # What was compiled for this fold would keep its network alive, and count towards torch's limit of recompiling.
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def _print_to(log_file: Path) -> None:
    log_file.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with log_file.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


if __name__ == "__main__":
    train_folds(Path(sys.argv[1]), torch.device(sys.argv[2]), int(sys.argv[3]), list(map(int, sys.argv[4:])))
