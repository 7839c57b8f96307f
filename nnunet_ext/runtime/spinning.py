"""Keeps torch's threads from spinning while other programs want the cores.

Between two operations, OpenMP's threads spin. That is fastest on a quiet machine. On a busy one they spin for a thread
that has no core, and training takes five times the CPU time.

`OMP_WAIT_POLICY` is read once, as torch is imported, and would slow a quiet machine too. But GNU OpenMP also gives up
spinning for as long as it has more threads than cores. So we give it a team of idle ones while ours have to wait.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_THREADS = Path("/proc/self/task")
_USERS_SETTINGS = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
_WATCHING_SECONDS = 0.2
_SLEEPING_SECONDS = 5
# One busy neighbour makes the threads wait for a whole second each second, between them.
_MAX_WAITING_SHARE = 0.25


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While the block runs, torch's idle threads sleep whenever the machine is busy. Only Linux tells when that is."""
    if torch.get_num_threads() == 1 or _USERS_SETTINGS & os.environ.keys() or not _can_tell():
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(ended,), name="sharing cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _openmp() -> ctypes.CDLL:
    """A symbol is looked up in the libraries that torch loaded, so this finds its OpenMP among several."""
    return ctypes.CDLL(torch._C.__file__)


def _can_tell() -> bool:
    return any(_THREADS.glob("*/schedstat")) and hasattr(_openmp(), "GOMP_parallel")


def _watch(ended: threading.Event) -> None:
    """Judges only while the threads spin, since waking a thread counts as waiting too."""
    while not ended.is_set():
        started, before = time.monotonic(), _seconds_waited()
        ended.wait(_WATCHING_SECONDS)
        waited = sum(seconds - before.get(thread, seconds) for thread, seconds in _seconds_waited().items())
        if waited > _MAX_WAITING_SHARE * (time.monotonic() - started):
            holder = threading.Thread(target=_hold_idle_team, args=(ended,), daemon=True)
            holder.start()
            holder.join()


def _seconds_waited() -> dict[str, float]:
    """How long each thread of this process has been ready to run without getting a core."""
    waited = {}
    for thread in _THREADS.iterdir():
        # A thread may end just now.
        with suppress(OSError, IndexError):
            waited[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waited


def _hold_idle_team(ended: threading.Event) -> None:
    """Starts more OpenMP threads than there are cores, with nothing to do. They end with the thread that calls this."""
    openmp = _openmp()
    openmp.GOMP_parallel(openmp.omp_get_thread_num, None, len(os.sched_getaffinity(0)) + 1, 0)
    ended.wait(_SLEEPING_SECONDS)
