"""A Slurm cluster for the tests of `run` and `tune`."""

import getpass
import os
import shutil
import socket
import subprocess

import pytest

from tests.workspace import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """A real one-node cluster on the loopback address."""
    host = socket.gethostname().split(".")[0]
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm is not installed, or this is not root")
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip("Slurm binds to the host's name, which is not on loopback here")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        # A requeued job waits until its old credential has expired.
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmUser": getpass.getuser(),
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "SelectType": "select/cons_tres",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2 Features=fast",
        "MaxArraySize": 2,
        "PartitionName": "test Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
    with (folder / "log").open("w") as log:
        daemons = [subprocess.Popen(["munged", "-F", "--force", f"--socket={folder}/munge", *files], stderr=log)]
        try:
            wait_for((folder / "munge").exists)
            daemons += [subprocess.Popen([name, "-D"], stdout=log, stderr=log) for name in ("slurmctld", "slurmd")]
            wait_for(lambda: "idle" in subprocess.getoutput("sinfo -h"))
            yield
        finally:
            subprocess.run(["scancel", "--partition=test"], timeout=60)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()
