"""Runs jobs as a Slurm array, through submitit, which is imported only when it is needed."""

import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Generic, Self

from pydantic import Field, model_validator

from nnunet_ext.errors import UserError
from nnunet_ext.options.model import Option, Options
from nnunet_ext.runtime.workers import Job, Result, result_or_error

_POLL_SECONDS = 3
_MAX_REQUEUES = 1000
_WARNING_SECONDS = 90
_USUAL_ARRAY_SIZE = 1001


class Slurm(Options):
    """What each job asks of a Slurm cluster. `time` and `memory` are written as for sbatch."""

    heading = "On a cluster"
    partition: Annotated[str | None, Option("Slurm's partition.")] = None
    time: Annotated[str, Option("Slurm's time limit, after which a job resumes.")] = "24:00:00"
    gpus: Annotated[int, Field(ge=0), Option("GPUs for each job; none with --device cpu.")] = 1
    gpu_type: Annotated[str | None, Option("Slurm's name for the GPU, as in a100.")] = None
    memory: Annotated[str | None, Option("Memory for each job, as in 32G.")] = None
    cpus: Annotated[int | None, Field(ge=1), Option("Cores for each job. The default is 8 a GPU, or 2.")] = None
    account: Annotated[str | None, Option("The account to charge.")] = None
    qos: Annotated[str | None, Option("Slurm's quality of service.")] = None
    constraint: Annotated[str | None, Option("The features that the nodes must have.")] = None

    @model_validator(mode="after")
    def _refuse_what_sbatch_would(self) -> Self:
        """Now, and not after hours of preprocessing."""
        if self.gpu_type and not self.gpus:
            raise UserError("--gpu-type needs a GPU. Give --gpus 1, or leave it out.")
        for name, value in self:
            # They become lines of a script.
            if isinstance(value, str) and not value.isprintable():
                raise UserError(f"--{name.replace('_', '-')} {value!r} must be one line of text.")
        _minutes_in(self.time)
        return self

    @property
    def cores(self) -> int:
        return self.cpus or (8 * self.gpus if self.gpus else 2)

    @property
    def minutes(self) -> int:
        return _minutes_in(self.time)


class OnSlurm(Options):
    """The option of commands that can work on a cluster. The command line adds each option of `Slurm`."""

    heading = Slurm.heading
    slurm: Annotated[Slurm | None, Option("Submit the work as a Slurm job array, and wait for it.")] = None


def _minutes_in(limit: str) -> int:
    """A time limit as sbatch reads it, rounded up. Slurm takes 0 for none."""
    text = limit.strip()
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return 0
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)
    if not found:
        raise UserError(
            f"--time {limit}: write minutes, HOURS:MINUTES:SECONDS, DAYS-HOURS or 0 for no limit, as for sbatch."
        )
    days, *parts = found.groups()
    numbers = [int(part) for part in parts if part]
    if days is None and len(numbers) < 3:
        # Without days, sbatch reads one or two numbers as minutes and seconds.
        numbers.insert(0, 0)
    hours, minutes, seconds = numbers + [0] * (3 - len(numbers))
    total = timedelta(days=int(days or 0), hours=hours, minutes=minutes, seconds=seconds)
    return math.ceil(total.total_seconds() / 60)


@dataclass(frozen=True)
class _Requeued(Generic[Job, Result]):
    """submitit queues a job with a `checkpoint` method again after a time limit or pre-emption."""

    work: Callable[[Job], Result]

    def __call__(self, job: Job) -> Result | UserError:
        return result_or_error(self.work, job)

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


def submit(
    work: Callable[[Job], Result], jobs: Sequence[Job], slurm: Slurm, logs: Path, after: Sequence[Any] = ()
) -> list[Any]:
    """Queues the jobs, to start once those of `after` have ended. `work` must be able to resume an interrupted call."""
    import submitit

    if not jobs:
        return []
    if shutil.which("sbatch") is None:
        raise UserError("--slurm needs sbatch, which is not on this machine. Run it on the cluster's login node.")
    executor = submitit.SlurmExecutor(logs.absolute(), max_num_timeout=_MAX_REQUEUES)
    executor.update_parameters(
        job_name="nnunet-ext",
        time=slurm.minutes,
        partition=slurm.partition,
        account=slurm.account,
        qos=slurm.qos,
        constraint=slurm.constraint,
        gres=":".join(filter(None, ["gpu", slurm.gpu_type, str(slurm.gpus)])) if slurm.gpus else None,
        mem=slurm.memory,
        cpus_per_task=slurm.cores,
        # Some releases of srun do not inherit the job's cores, and libraries would count the whole node's.
        srun_args=[f"--cpus-per-task={slurm.cores}"],
        setup=[f"export {library}_NUM_THREADS={slurm.cores}" for library in ("OMP", "MKL", "OPENBLAS")],
        # Slurm may send this warning of the time limit up to a minute early.
        signal_delay_s=min(_WARNING_SECONDS, slurm.minutes * 5) or _WARNING_SECONDS,
        dependency=":".join(["afterany", *sorted({job.job_id.split("_")[0] for job in after})]) if after else None,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},
    )
    submitted: list[Any] = []
    size = _max_array_size()
    try:
        for start in range(0, len(jobs), size):
            submitted += executor.map_array(_Requeued(work), jobs[start : start + size])
    except submitit.core.utils.FailedJobError as error:
        advice = "Check the Slurm options against what your site allows."
        if submitted:
            advice = f"The first {len(submitted)} go on; run again when they have ended."
        raise UserError(f"Slurm refused the jobs: {error}. {advice}") from error
    return submitted


def _max_array_size() -> int:
    """A site that allows no arrays gets single jobs."""
    settings = subprocess.getoutput("scontrol show config")
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", settings, re.M)
    return max(1, min(map(int, limits), default=_USUAL_ARRAY_SIZE))


def wait_for(submitted: Sequence[Any], jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
    """Yields each job with its result or error as it ends. It asks squeue, since sacct needs Slurm's accounting."""
    waiting = dict(zip(submitted, jobs, strict=True))
    # A job that is not listed counts as ended, so neither a hidden partition nor a user's own filters may hide one.
    command = ["squeue", "-a", "-h", "-r", "-u", str(os.getuid()), "-o", "%i"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    while waiting:
        listing = subprocess.run(command, env=environment, capture_output=True, text=True)
        if listing.returncode == 0:
            for ended in [queued for queued in waiting if queued.job_id not in listing.stdout.split()]:
                yield waiting.pop(ended), _outcome(ended)
        if waiting:
            time.sleep(_POLL_SECONDS)


def _outcome(job: Any) -> Any:
    from submitit.core.utils import UncompletedJobError

    # A shared file system can take a moment to show what another machine wrote.
    for _ in range(10):
        if job.paths.result_pickle.exists():
            break
        time.sleep(1)
    else:
        return UserError(f"its Slurm job was cancelled or killed. See {job.paths.stdout}.")
    try:
        return job.result()
    except UncompletedJobError as error:
        return UserError(f"its Slurm job failed:\n{error}")
