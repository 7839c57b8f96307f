"""Training steps on a CPU, alone and beside a busy program, with and without `sharing_cores`.

Run it on a quiet machine, without OMP_NUM_THREADS.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from measuring import print_hardware

from nnunet_ext.networks import PretrainedNet
from nnunet_ext.runtime.devices import memory_layout, mixed_precision, reuse_freed_memory
from nnunet_ext.runtime.spinning import sharing_cores
from nnunet_ext.runtime.workers import usable_cores

CPU = torch.device("cpu")


def training_step() -> Callable[[], None]:
    """With `pretrained-cpu`'s batch, at the working scale."""
    layout = memory_layout(CPU)
    network = PretrainedNet(3, 2, scale=1, frozen_stride=4).to(memory_format=layout)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    images = torch.rand(6, 3, 160, 160).contiguous(memory_format=layout)

    def step() -> None:
        with mixed_precision(CPU):
            loss = network(images)[0].float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def cost_of_a_step(step: Callable[[], None], seconds: float) -> tuple[float, float, float]:
    """Its seconds, its CPU seconds, and how often a thread went to sleep."""

    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw

    before, steps = clocks(), 0
    while time.perf_counter() - before[0] < seconds:
        step()
        steps += 1
    wall, cpu, sleeps = ((now - then) / steps for now, then in zip(clocks(), before, strict=True))
    return wall, cpu, sleeps


@contextmanager
def busy_program() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as program:
        try:
            yield
        finally:
            program.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_hardware()
    torch.set_num_threads(usable_cores())
    reuse_freed_memory(CPU)
    step = training_step()
    step()
    for machine, is_busy in (("Alone", False), ("Beside a busy program", True)):
        costs: dict[str, list[tuple[float, float, float]]] = {"spinning": [], "sharing": []}
        with busy_program() if is_busy else nullcontext():
            for name in list(costs) * options.rounds:
                with sharing_cores() if name == "sharing" else nullcontext():
                    costs[name].append(cost_of_a_step(step, options.seconds))
        for name, turns in costs.items():
            wall, cpu, sleeps = map(statistics.median, zip(*turns, strict=True))
            print(f"{machine}, {name}: {wall:.3f} s a step, {cpu:.3f} s of CPU, {sleeps:.0f} sleeps")


if __name__ == "__main__":
    main()
