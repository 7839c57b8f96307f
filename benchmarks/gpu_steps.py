"""Training steps a second, with the loader, for recipes that `nnunet-ext plan` has planned for a dataset.

With `--release`, an earlier release takes turns with this one, uncompiled. That release must have converted and planned
the dataset. Each contestant has a process of its own, which warms up once. `--device cpu` uses all of the cores.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from measuring import alternating, print_hardware

# More batches than a loader's workers have ready, and enough to have read a small dataset.
_LOADED_AHEAD = 30


def serve(options: argparse.Namespace) -> None:
    """Answers each line of input with the seconds that a step takes. It uses only what every release has."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    from nnunet_ext.recipes.loading import load_recipe

    device, (recipe,) = torch.device(options.device), options.recipes
    if device.type == "cuda":
        # As nnU-Net's command sets them.
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    synchronize = torch.get_device_module(device).synchronize
    with contextlib.redirect_stdout(sys.stderr):
        trainer: Any = get_trainer_from_args(
            options.dataset, "2d", 0, load_recipe(recipe).trainer, recipe, device=device
        )
        trainer.initialize()
        loader, _ = trainer.get_dataloaders()
        for _ in range(3):
            trainer.train_step(next(loader))
    print("warm", flush=True)
    for _ in sys.stdin:
        for _ in range(_LOADED_AHEAD):
            next(loader)
        synchronize()
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < options.seconds:
            trainer.train_step(next(loader))
            steps += 1
        synchronize()
        print((time.perf_counter() - started) / steps, flush=True)


def answer(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    return process.stdout.readline() or sys.exit("A contestant has failed.")


def seconds_a_step(process: "subprocess.Popen[str]") -> float:
    print(file=process.stdin, flush=True)
    return float(answer(process))


def race(recipe: str, options: argparse.Namespace) -> None:
    sources = {"this": Path(__file__).resolve().parents[1]} | ({"release": options.release} if options.release else {})
    command = [sys.executable, __file__, options.dataset, recipe, "--serve"]
    command += ["--device", options.device, "--seconds", str(options.seconds)]
    with contextlib.ExitStack() as stack:
        contestants = {}
        for name, source in sources.items():
            variables = os.environ | {"PYTHONPATH": str(source), "nnUNet_compile": "false"}
            pipe = subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables))
            answer(process)
            contestants[name] = partial(seconds_a_step, process)
        seconds = alternating(contestants, options.rounds)
    line = f"{recipe}: {1 / seconds['this']:.2f} steps a second"
    if options.release:
        line += f", the release {1 / seconds['release']:.2f}, ratio {seconds['release'] / seconds['this']:.2f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--release", type=Path, help="the source folder of an earlier release")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of each contestant in each round")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options)
        return
    print_hardware()
    for recipe in options.recipes:
        race(recipe, options)


if __name__ == "__main__":
    main()
