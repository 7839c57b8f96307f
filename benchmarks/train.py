"""Training on the CPU against stock nnU-Net: HT-Net's step, and augmented samples from one worker.

`--profile` also gives each model's step beside its loader, and the operations that take longest.
"""

import argparse
import contextlib
import io
import os
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from measuring import alternating, print_hardware, timed
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

import nnunet_ext
from dataset_conversion.synthetic import write_synthetic_patches
from nnunet_ext.datasets import folders

PROFILED = ("htnet", "dino-unet", "dino-nestedunet", "wnet", "unetplusplus", "deeplabv3plus", "histology")
BATCHES = 60


def trainer_for(recipe: str, batch_size: int) -> Any:
    """With random weights, and its loaders in this process."""
    with contextlib.redirect_stdout(io.StringIO()):
        planned = nnunet_ext.plan(1, recipe, settings=[f"batch_size={batch_size}", "patch_size=256"])
        trainer = get_trainer_from_args("1", "2d", 0, planned.recipe.trainer, recipe, device=torch.device("cpu"))
        trainer.initialize()
        trainer.dataloader_train, _ = trainer.get_dataloaders()
    return trainer


def race_steps(batch_size: int, rounds: int) -> None:
    trainer = trainer_for("htnet", batch_size)
    network = deepcopy(trainer.network).to(memory_format=torch.contiguous_format)
    optimizer = torch.optim.AdamW(network.parameters(), trainer.recipe.optimizer.learning_rate)
    stock = SimpleNamespace(
        network=network, loss=trainer.loss, optimizer=optimizer, grad_scaler=None, device=trainer.device
    )
    batch = next(trainer.dataloader_train)
    steps = {
        "ours": timed(partial(trainer.train_step, batch)),
        "stock": timed(partial(nnUNetTrainer.train_step, stock, batch)),
    }
    alternating(steps, 1)
    ours, theirs = alternating(steps, rounds).values()
    print(f"HT-Net step on {batch_size} patches: {ours:.2f} s, nnU-Net's {theirs:.2f} s, ratio {theirs / ours:.2f}")


def load_batches(trainer: Any) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(BATCHES):
        next(trainer.dataloader_train)
    torch.set_num_threads(threads)


def race_loaders(batch_size: int, rounds: int) -> None:
    loaders = {name: timed(partial(load_batches, trainer_for(name, batch_size))) for name in ("htnet", "stock")}
    ours, theirs = (BATCHES * batch_size / seconds for seconds in alternating(loaders, rounds).values())
    print(f"Augmented samples a second: {ours:.0f}, nnU-Net's {theirs:.0f}, ratio {ours / theirs:.2f}")


def profile(recipe: str, batch_size: int) -> None:
    trainer = trainer_for(recipe, batch_size)
    step = timed(partial(trainer.train_step, next(trainer.dataloader_train)))
    step()
    loading = timed(partial(load_batches, trainer))() / BATCHES
    with torch.profiler.profile() as profiler:
        seconds = step()
    longest = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)[:6]
    shares = ", ".join(f"{event.key[6:]} {event.self_cpu_time_total / 1e6 / seconds:.0%}" for event in longest)
    print(f"{recipe}: step {seconds:.2f} s, loader {loading:.3f} s; {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {variable: f"{name}/{variable}" for variable in folders.VARIABLES}
        write_synthetic_patches(Path(name) / "source", patients=5, images_each=1, size=512)
        nnunet_ext.convert("patches", Path(name) / "source", 1, name="Synthetic")
        with contextlib.redirect_stdout(io.StringIO()):
            nnunet_ext.plan(1, "stock")
        # Only now, since nnU-Net's planner takes this for its number of threads.
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
        race_loaders(options.batch_size, 3 * options.rounds)
        race_steps(options.batch_size, options.rounds)
        for recipe in PROFILED if options.profile else ():
            profile(recipe, options.batch_size)


if __name__ == "__main__":
    main()
