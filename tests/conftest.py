import multiprocessing.forkserver
import os
import sys
from pathlib import Path

import pytest

# nnU-Net reads this when it is imported. Each of its worker processes takes seconds to start.
os.environ["nnUNet_def_n_proc"] = "1"  # noqa: SIM112
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that wait for a core which the other worker holds are far slower than one thread.
    os.environ["OMP_NUM_THREADS"] = "1"

import huggingface_hub.constants

from dataset_conversion.synthetic import write_synthetic_patches
from tests import warm
from tests.workspace import Workspace


@pytest.fixture(scope="session", autouse=True)
def _cache_of_our_own(tmp_path_factory):
    # Pretrained weights stay where they are.
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    # One for all of xdist's workers, so that each stand-in model is converted once.
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def _warm_processes(request, monkeypatch):
    slow = request.node.get_closest_marker("slow")
    if not slow or slow.kwargs.get("warm"):
        warm.use(monkeypatch)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("NNUNET_EXT_TEST_DATA"):
        pytest.skip("NNUNET_EXT_TEST_DATA does not point to the real data")
    return Path(os.environ["NNUNET_EXT_TEST_DATA"]).resolve()


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def _preprocessed_once(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("prepared"))
    write_synthetic_patches(workspace.root / "source", patients=5, images_each=2, size=80)
    workspace.ext("convert", "patches", workspace.root / "source", "-d", 1, "--patient-pattern", r"p\d", "--mpp", 1)
    workspace.run(sys.executable, "-m", "nnunet_ext.trainers.preprocessing", 1, "2d")
    return workspace


@pytest.fixture
def prepared(_preprocessed_once, tmp_path):
    """Dataset 1, ten synthetic cases of 80 x 80 pixels, preprocessed and with nnU-Net's own plans."""
    return _preprocessed_once.copied_to(tmp_path)
