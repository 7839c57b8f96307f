"""nnU-Net's own commands, as subprocesses, with only its folder variables set."""

import os
import time

import numpy as np
import torch
from PIL import Image

from tests.workspace import checkpoint, load, same_weights

MODEL = ("-tr", "nnUNetTrainerHTNet", "-p", "tiny", "-device", "cpu")


def test_train_kill_resume_and_predict(prepared):
    for name in ("tiny", "unbroken"):
        prepared.plan("htnet-cpu", "network.width=4", "epochs=4", "iterations_per_epoch=10", name=name)
    fold = prepared.model("nnUNetTrainerHTNet", "tiny") / "fold_0"
    process = prepared.start("nnUNetv2_train", 1, "2d", 0, *MODEL)
    while not (fold / "checkpoint_latest.pth").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    process.kill()
    process.communicate()
    assert not (fold / "checkpoint_final.pth").exists()

    log = prepared.run("nnUNetv2_train", 1, "2d", 0, *MODEL, "--c")
    assert "Epoch 0" not in log and "Epoch 3" in log
    # As the stock command does. Another number of threads would round differently.
    torch.set_num_threads(os.cpu_count())
    unbroken = prepared.trainer(plans="unbroken")
    unbroken.run_training()
    resumed = checkpoint(fold / "checkpoint_final.pth")
    assert resumed["logging"]["lrs"] == unbroken.logger.get_value("lrs", step=None)
    assert same_weights(resumed["network_weights"], unbroken.network.state_dict())

    where = ("-i", prepared.raw() / "imagesTr", "-o", "out", "-npp", 0, "-nps", 0)
    prepared.run("nnUNetv2_predict", *where, "-d", 1, "-c", "2d", "-f", 0, *MODEL)
    assert len(load(fold / "validation" / "summary.json")["metric_per_case"]) == 2
    for case in prepared.folds()[0]["val"]:
        shipped, validated = (
            np.asarray(Image.open(folder / f"{case}.png")) for folder in (prepared.root / "out", fold / "validation")
        )
        assert shipped.any() and (shipped == validated).mean() > 0.999


def test_a_refusal_has_no_traceback(prepared):
    text = prepared.run("nnUNetv2_train", 1, "2d", 7, "-tr", "nnUNetTrainerHTNet", "-device", "cpu", succeeds=False)
    assert "Error: There is no fold 7" in text and "Traceback" not in text
