"""What is asked of Slurm, against stand-ins for its programs."""

import os
from types import SimpleNamespace

import pytest

from nnunet_ext.errors import UserError
from nnunet_ext.runtime import slurm
from nnunet_ext.runtime.slurm import Slurm, submit, wait_for


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def write_program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write_program


@pytest.mark.parametrize(
    ("time", "minutes", "warning"),
    [
        *((unlimited, 0, 90) for unlimited in ("0", "0:00:00", "0-0", "-1", "infinite", "UNLIMITED")),
        ("0:01", 1, 5),
        ("1-2:03:04", 1564, 90),
    ],
)
def test_the_time_limit_reaches_sbatch_and_zero_is_none(tmp_path, install, time, minutes, warning):
    install("sbatch", f"cp \"$1\" '{tmp_path}/script'; echo Submitted batch job 7")
    for name in ("scontrol", "srun"):
        install(name, "")
    submit(abs, [1], Slurm(time=time), tmp_path / "logs")
    lines = (tmp_path / "script").read_text().splitlines()
    assert f"#SBATCH --time={minutes}" in lines and f"#SBATCH --signal=USR2@{warning}" in lines


@pytest.mark.parametrize("time", ["", "2h", "-5", "1:2:3:4", "1.5"])
def test_other_time_limits_are_refused_before_any_work(time):
    with pytest.raises(UserError, match="as for sbatch"):
        Slurm(time=time)


def test_a_job_is_waited_for_in_a_hidden_partition_and_under_a_users_filters(tmp_path, install, monkeypatch):
    # The job is listed once, if nothing hides it. By the next time it has ended.
    install(
        "squeue",
        f"cd '{tmp_path}'; if [ -e listed ]; then touch result; exit; fi; touch listed\n"
        'case " $* " in *" -a "*) [ -n "$SQUEUE_PARTITION" ] || echo 7;; esac',
    )
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setattr(slurm.time, "sleep", lambda seconds: None)

    class Submitted:
        job_id, paths = "7", SimpleNamespace(result_pickle=tmp_path / "result", stdout="log")

        def result(self):
            return "done"

    assert list(wait_for([Submitted()], ["job"])) == [("job", "done")]
