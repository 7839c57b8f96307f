"""nnU-Net's own commands, as subprocesses, with only its folder variables set."""

import os
import shutil
import time

import blosc2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.workspace import checkpoint, load, same_weights

MODEL = ("-tr", "nnUNetTrainerHTNet", "-p", "tiny", "-device", "cpu")
pytestmark = pytest.mark.slow


@pytest.fixture
def threads_of_the_stock_command():
    """Another number of threads would round differently."""
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count())
    yield
    torch.set_num_threads(before)


def test_train_kill_resume_and_predict(prepared, threads_of_the_stock_command):
    for name in ("tiny", "unbroken"):
        as_nnunet = ("prediction.overlap=0.5", "prediction.mirror=true")
        prepared.plan("htnet-cpu", "network.width=4", "epochs=4", "iterations_per_epoch=10", *as_nnunet, name=name)
    fold = prepared.model("nnUNetTrainerHTNet", "tiny") / "fold_0"
    process = prepared.start("nnUNetv2_train", 1, "2d", 0, *MODEL)
    while not (fold / "checkpoint_latest.pth").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    process.kill()
    process.communicate()
    assert not (fold / "checkpoint_final.pth").exists()

    log = prepared.run_fresh("nnUNetv2_train", 1, "2d", 0, *MODEL, "--c")
    assert "Epoch 0" not in log and "Epoch 3" in log
    unbroken = prepared.trainer(plans="unbroken")
    unbroken.run_training()
    resumed = checkpoint(fold / "checkpoint_final.pth")
    assert resumed["logging"]["lrs"] == unbroken.logger.get_value("lrs", step=None)
    assert same_weights(resumed["network_weights"], unbroken.network.state_dict())

    where = ("-i", prepared.raw() / "imagesTr", "-o", "out", "-npp", 0, "-nps", 0)
    prepared.run_fresh("nnUNetv2_predict", *where, "-d", 1, "-c", "2d", "-f", 0, *MODEL)
    assert len(load(fold / "validation" / "summary.json")["metric_per_case"]) == 2
    for case in prepared.folds()[0]["val"]:
        shipped, validated = (
            np.asarray(Image.open(folder / f"{case}.png")) for folder in (prepared.root / "out", fold / "validation")
        )
        assert shipped.any() and (shipped == validated).mean() > 0.999


def test_a_refusal_has_no_traceback(prepared):
    text = prepared.run_fresh(
        "nnUNetv2_train", 1, "2d", 7, "-tr", "nnUNetTrainerHTNet", "-device", "cpu", succeeds=False
    )
    assert "Error: There is no fold 7" in text and "Traceback" not in text


def test_plan_preprocesses_as_the_stock_command_does(prepared, tmp_path_factory):
    stock = prepared.copied_to(tmp_path_factory.mktemp("stock"))
    shutil.rmtree(stock.preprocessed())
    stock.run("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "2d", "-np", 1, "-npfp", 1, "--verify_dataset_integrity")
    plans = [load(each.preprocessed() / "nnUNetPlans.json") for each in (prepared, stock)]
    ours, theirs = (each.pop("foreground_intensity_properties_per_channel") for each in plans)
    assert plans[0] == plans[1]
    assert all(ours[channel]["mean"] == pytest.approx(theirs[channel]["mean"], rel=0.002) for channel in "012")
    files = sorted((stock.preprocessed() / "nnUNetPlans_2d").glob("*.b2nd"))
    assert len(files) == 20
    for file in files:
        twin = prepared.preprocessed() / "nnUNetPlans_2d" / file.name
        assert np.array_equal(blosc2.open(file, mode="r")[:], blosc2.open(twin, mode="r")[:])
    stock.plan("htnet", "network.width=4")
    assert not (stock.preprocessed() / "preprocessing.log").exists()
