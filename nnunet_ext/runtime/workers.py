"""Runs jobs in worker processes, so that one job's failure or crash leaves the others running."""

import atexit
import gc
import os
import queue
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, TypeVar

import loky

from nnunet_ext.errors import UserError, is_disk_full
from nnunet_ext.runtime import progress

Job = TypeVar("Job")
Result = TypeVar("Result")
_is_without_threads = ContextVar("is_without_threads", default=False)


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
    if count <= 1 or _is_without_threads.get():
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


@contextmanager
def without_threads() -> Iterator[None]:
    """Makes `in_order` stay in the calling thread, for work that takes less time than handing it over would."""
    before = _is_without_threads.set(True)
    try:
        yield
    finally:
        _is_without_threads.reset(before)


def do_all(results: Iterable[object]) -> None:
    """Runs mapped work that gives nothing back to its end. Its errors are raised here."""
    for _ in results:
        pass


class Worker:
    """A process with the variables of `environment`. It starts with its first call, and again after a crash."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._process = new_worker(environment)

    def prepare(self, function: Callable[..., object], *arguments: object) -> None:
        """Has it call `function`, and does not wait. This is for work that a later call would repeat if it failed."""
        with suppress(BrokenProcessPool):
            self._process.submit(function, *arguments)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Has it call `function`, once its earlier calls have ended. Raises `WorkerCrashed` if the process dies."""
        try:
            return self._process.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._process = new_worker(self._environment)
            raise WorkerCrashed("its process crashed. The file may be damaged, or memory ran out.") from None

    def close(self) -> None:
        """Ends the process once its calls have ended."""
        self._process.shutdown()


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
    workers = list(map(Worker, environments))
    try:
        yield from run_on(workers, work, jobs)
    finally:
        for worker in workers:
            worker.close()


def run_on(
    workers: Sequence[Worker],
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    fit_together: Callable[[Sequence[Job]], bool] | None = None,
) -> Generator[tuple[Job, Result | UserError], None, None]:
    """Yields each job with its result or its error, as it ends. Closing it waits for the jobs under way.

    A worker runs as many jobs side by side, in threads, as `fit_together`. If it then crashes, each of its jobs is
    run again alone, so `work` must bear being interrupted.
    """
    feed = _Feed(work, jobs, fit_together, len(workers))
    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            for worker in workers:
                threads.submit(feed.serve, worker)
            for _ in jobs:
                if isinstance(ended := feed.ended.get(), BaseException):
                    raise ended
                yield jobs[ended[0]], ended[1]
        finally:
            feed.is_stopped = True


class _Feed(Generic[Job, Result]):
    """Hands jobs to workers, by their numbers. `ended` gets each one's outcome, or the error that ends them all."""

    def __init__(
        self,
        work: Callable[[Job], Result],
        jobs: Sequence[Job],
        fit_together: Callable[[Sequence[Job]], bool] | None,
        workers: int,
    ) -> None:
        self._work, self._jobs, self._fit_together, self._other_workers = work, jobs, fit_together, workers - 1
        self._waiting, self._lock = deque(range(len(jobs))), threading.Lock()
        self.ended: queue.SimpleQueue[tuple[int, Result | UserError] | BaseException] = queue.SimpleQueue()
        self.is_stopped = False

    def serve(self, worker: Worker) -> None:
        """Keeps one worker busy until no job is left."""
        try:
            if self._fit_together:
                self._side_by_side(worker)
            else:
                while taken := self._take([]):
                    self._alone(worker, taken[0])
        except BaseException as error:
            self.is_stopped = True
            self.ended.put(error)

    def _take(self, under_way: list[int]) -> list[int]:
        """The next jobs for a worker that has those `under_way`."""
        own = list(under_way)
        with self._lock:
            # No worker takes a further job that would leave another with fewer than it has.
            while len(self._waiting) > self._other_workers * len(own) and not self.is_stopped:
                together = [self._jobs[number] for number in (*own, self._waiting[0])]
                if own and not (self._fit_together and self._fit_together(together)):
                    break
                own.append(self._waiting.popleft())
        return own[len(under_way) :]

    def _alone(self, worker: Worker, number: int) -> None:
        try:
            self.ended.put((number, worker.call(result_or_error, self._work, self._jobs[number])))
        except WorkerCrashed as crash:
            self.ended.put((number, crash))

    def _side_by_side(self, worker: Worker) -> None:
        under_way: list[int] = []
        while (taken := self._take(under_way)) or under_way:
            earlier, new = len(under_way), {number: self._jobs[number] for number in taken}
            under_way += taken
            try:
                outcomes = worker.call(_exchange, self._work, new, earlier)
            except WorkerCrashed:
                outcomes = {}
                while under_way and not self.is_stopped:
                    self._alone(worker, under_way.pop(0))
                under_way.clear()
            for number, outcome in outcomes.items():
                under_way.remove(number)
                self.ended.put((number, outcome))


# A worker's threads last, since torch prepares its kernels anew for each thread. They start as they are needed.
_threads = ThreadPoolExecutor(64)
# The number of each job that they run.
_running: dict[Future[Any], int] = {}


def _exchange(work: Callable[[Job], Result], new: dict[int, Job], earlier: int) -> dict[int, Result | UserError]:
    """In a worker: starts the `new` jobs beside its `earlier` ones, waits for any to end, and returns the outcomes."""
    if len(_running) < earlier:
        raise WorkerCrashed("its process was replaced.")
    for number, job in new.items():
        _running[_threads.submit(result_or_error, work, job)] = number
    ended = wait(_running, return_when=FIRST_COMPLETED).done
    if any(job.exception() for job in ended):
        # It ends the run, which no job may outlive.
        ended = wait(_running).done
    numbers = {job: _running.pop(job) for job in ended}
    return {number: job.result() for job, number in numbers.items()}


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
    # loky would take a model or a slide for a leak, and replace the process while its threads have jobs.
    variables["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"
    return loky.ProcessPoolExecutor(1, initializer=_start_worker, initargs=(os.getpid(),), env=variables)


def exit_quickly() -> None:
    """Spares this process its last search for garbage, which takes long among all that torch has imported."""
    atexit.register(gc.freeze)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    exit_quickly()
    if progress.is_shown():
        progress.show()
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()


def _end_with_parent(parent: int) -> None:
    """A worker that outlived a killed run would write into the run that resumes it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
