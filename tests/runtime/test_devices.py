import pytest
import torch

from nnunet_ext.cli.doctor import Severity, check_gpus
from nnunet_ext.errors import UserError
from nnunet_ext.runtime.devices import pick_device, worker_environments
from nnunet_ext.runtime.workers import usable_cores

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="These need a torch that can use no GPU")


def test_a_job_whose_gpu_torch_cannot_use_stops(prepared, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert pick_device().type != "cuda"
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(UserError, match=r"cannot use it.*--device cpu"):
        pick_device()
    assert pick_device("cpu").type == "cpu"
    assert "cannot use it" in prepared.refusal("run", "-d", 1, "--recipe", "htnet")
    assert "fault" in prepared.refusal("doctor")


def test_doctor_runs_a_kernel(monkeypatch):
    def no_kernel(*_):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch.nn.Conv2d, "forward", no_kernel)
    (finding,) = check_gpus([torch.device("cpu")])
    assert finding.severity is Severity.FAULT and "no kernel image is available. Install" in finding.detail


def test_a_job_keeps_to_the_cores_it_asked_for(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert usable_cores() == 1


def test_each_visible_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert worker_environments(torch.device("cuda")) == [{"CUDA_VISIBLE_DEVICES": "5"}, {"CUDA_VISIBLE_DEVICES": "2"}]
