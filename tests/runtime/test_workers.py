import os
import signal
import time

import pytest

from nnunet_ext.errors import UserError
from nnunet_ext.runtime.workers import Worker, WorkerCrashed, run_each, run_on


@pytest.fixture
def _warm_processes():
    """Overrides the suite's fixture, so that these tests run on the pool that ships."""


def test_a_worker_that_dies_or_fails_takes_only_its_own_job(tmp_path):
    # It is nested so that workers get it by value, and need not import this module.
    def work(job):
        (tmp_path / job).write_text(os.environ["WORKER"])
        if job == "killed":
            wait_for("under way")
            os.kill(os.getpid(), signal.SIGKILL)
        if job == "under way":
            # The last job can start only in the worker that replaces the dead one.
            wait_for("last")
        return 1 / 0 if job == "faulty" else os.getpid()

    def wait_for(job):
        deadline = time.monotonic() + 60
        while not (tmp_path / job).exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    jobs = ["under way", "killed", "faulty", "last"]
    outcomes = dict(run_each(work, jobs, [{"WORKER": "1"}, {"WORKER": "2"}]))
    assert isinstance(outcomes["killed"], WorkerCrashed)
    assert isinstance(outcomes["faulty"], UserError) and "ZeroDivisionError" in str(outcomes["faulty"])
    processes = {outcomes["under way"], outcomes["last"], os.getpid()}
    assert len(processes) == 3 and all(isinstance(process, int) for process in processes)
    worker_of = {job: (tmp_path / job).read_text() for job in jobs}
    assert worker_of["killed"] == worker_of["faulty"] == worker_of["last"] != worker_of["under way"]


def test_a_worker_whose_memory_grows_keeps_its_jobs_and_its_process():
    def work(job):
        if job == "large":
            # As a model does, it stays in memory.
            os.kept = b"x" * 400_000_000
        time.sleep({"large": 1.2, "long": 2.5}[job])
        return os.getpid()

    worker = Worker({})
    try:
        first = worker.call(os.getpid)
        outcomes = dict(run_on([worker], work, ["long", "large"], lambda _: True))
    finally:
        worker.close()
    assert outcomes == {"long": first, "large": first}
