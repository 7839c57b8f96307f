"""Runs an installed program so that it never outlives the process that started it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from nnunet_ext.errors import UserError
from nnunet_ext.runtime.workers import usable_cores

_LINES_OF_ERROR = 15
# Its input ends when its parent does, even after a kill that the parent could not answer.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGKILL)"


def run_program(
    name: str, arguments: Sequence[str], environment: Mapping[str, str], log: IO[str], folder: Path | None = None
) -> int:
    """Runs the program beside this Python, whether or not its environment is active, and returns its exit code."""
    command = [shutil.which(name, path=sysconfig.get_path("scripts")) or name, *arguments]
    with ExitStack() as running:
        group = None
        if os.name == "posix":
            # The program and its own workers join the watchdog's process group.
            watchdog = subprocess.Popen([sys.executable, "-S", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)
            group = running.enter_context(watchdog).pid
        program = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=group
        )
        running.enter_context(program)
        running.callback(program.kill)
        return program.wait()


def nnunet_processes() -> int:
    """How many processes preprocess and write predictions. nnU-Net's default assumes eight spare cores."""
    return min(int(os.environ.get("nnUNet_def_n_proc", 8)), usable_cores())  # noqa: SIM112 (nnU-Net's name)


def run_nnunet(name: str, arguments: Sequence[str], log_file: Path, variables: Mapping[str, str] | None = None) -> None:
    """Runs one of nnU-Net's commands with its output added to `log_file`. A failure raises the end of that output."""
    defaults = {"nnUNet_def_n_proc": str(nnunet_processes()), "nnUNet_n_proc_DA": str(min(12, usable_cores()))}
    environment = {**defaults, **os.environ, **(variables or {}), "PYTHONUNBUFFERED": "1"}
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("a") as log:
        start = log.tell()
        code = run_program(name, arguments, environment, log)
    if not code:
        return
    lines = log_file.read_bytes()[start:].decode(errors="replace").strip().splitlines()
    refusals = [number for number, line in enumerate(lines) if line.startswith("Error: ")]
    ending = lines[refusals[-1] :] if refusals else lines[-_LINES_OF_ERROR:]
    cause = "\n      ".join(line[:400] for line in ending)
    outcome = f"was killed by signal {-code}, which is often a lack of memory" if code < 0 else "failed"
    raise UserError(f"nnU-Net {outcome}. The end of {log_file}:\n      {cause}")
