"""Runs jobs in worker processes, so that one job's failure or crash leaves the others running."""

import os
import queue
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar

import loky

from nnunet_ext.errors import UserError, is_disk_full
from nnunet_ext.runtime import progress

Job = TypeVar("Job")
Result = TypeVar("Result")


class WorkerCrashed(UserError):
    """The outcome of a job whose process died."""


def usable_cores() -> int:
    """The number of cores given to this process, which on a cluster are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Not every site binds a job to its cores.
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK") or cores))


def in_order(work: Callable[[Job], Result], jobs: Iterable[Job], max_threads: int = 8) -> Generator[Result, None, None]:
    """Maps in threads, in order, and never more than a job a thread ahead. Closing it waits for those under way."""
    count = min(usable_cores(), max_threads, len(jobs) if isinstance(jobs, Sized) else max_threads)
    if count <= 1:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(count) as threads:
        started: deque[Future[Result]] = deque()
        for job in jobs:
            started.append(threads.submit(work, job))
            if len(started) > count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def do_all(results: Iterable[object]) -> None:
    """Runs mapped work that gives nothing back to its end. Its errors are raised here."""
    for _ in results:
        pass


def run_each(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    environments: Sequence[dict[str, str]],
    always_apart: bool = False,
) -> Iterator[tuple[Job, Result | UserError]]:
    """Yields each job with its result or its error, as it ends. Each of `environments` is a worker's variables.

    A single job runs in this process, unless `always_apart`.
    """
    if not jobs or (len(jobs) == 1 and not always_apart):
        yield from ((job, result_or_error(work, job)) for job in jobs)
        return
    idle: queue.SimpleQueue[tuple[dict[str, str], Executor]] = queue.SimpleQueue()
    for environment in environments:
        idle.put((environment, new_worker(environment)))

    def run(job: Job) -> tuple[Job, Result | UserError]:
        environment, worker = idle.get()
        try:
            return job, worker.submit(result_or_error, work, job).result()
        except BrokenProcessPool:
            worker = new_worker(environment)
            return job, WorkerCrashed("its process crashed. The file may be damaged, or memory ran out.")
        finally:
            idle.put((environment, worker))

    threads = ThreadPoolExecutor(len(environments))
    try:
        for finished in as_completed([threads.submit(run, job) for job in jobs]):
            yield finished.result()
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get()[1].shutdown()


def result_or_error(work: Callable[[Job], Result], job: Job) -> Result | UserError:
    """Does one job, and returns its error in place of raising it. A full disk is raised, since it ends every job."""
    try:
        return work(job)
    except UserError as error:
        return error
    except Exception as error:
        if is_disk_full(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        return UserError(
            f"an unexpected error ended it: {type(error).__name__}: {error} ({Path(place.filename).name}, "
            f"line {place.lineno}). If the input is sound, this is a fault of nnunet-ext."
        )


def new_worker(environment: dict[str, str]) -> Executor:
    """Unlike Python's own, loky's workers do not run the caller's script again, so that needs no `__main__` guard."""
    variables = {"PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS", "ignore::FutureWarning"), **environment}
    return loky.ProcessPoolExecutor(1, initializer=_start_worker, initargs=(os.getpid(),), env=variables)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if progress.is_shown():
        progress.show()
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()


def _end_with_parent(parent: int) -> None:
    """A worker that outlived a killed run would write into the run that resumes it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
