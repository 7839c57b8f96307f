"""`run --from`."""

import json
import shutil

import pytest
import torch

from nnunet_ext.trainers.fine_tuning import load_start
from nnunet_ext.trainers.plans import stored_recipe
from tests.workspace import TINY, checkpoint, load

TRAINER = "nnUNetTrainerHTNet"
STANDING_STILL = ("--set=optimizer.learning_rate=1e-12", "--set=schedule.minimum_learning_rate=0")


@pytest.fixture
def trained(prepared):
    settings = [f"--set={setting}" for setting in (*TINY, "network.width=4", "epochs=3")]
    prepared.ext("run", "-d", 1, "--recipe", "htnet-cpu", "--name", "old", "--folds", 1, *settings)
    return prepared.model(TRAINER, "old")


def convert_again(workspace, *options):
    workspace.ext("convert", "patches", workspace.root / "source", "-d", 2, "--mpp", 1, *options)


@pytest.mark.slow(warm=True)
def test_a_fold_starts_from_its_own_and_the_report_has_both(prepared, trained):
    convert_again(prepared, "--patient-pattern", r"p\d")
    assert "no finished fold 0" in prepared.refusal("run", "-d", 2, "--from", trained, "--folds", 0)
    prepared.ext("run", "-d", 2, "--from", trained, "--folds", 1, *STANDING_STILL)
    tuned = prepared.model(TRAINER, "old-tuned", 2)
    old, new = (checkpoint(model / "fold_1" / "checkpoint_final.pth") for model in (trained, tuned))
    assert len(new["logging"]["train_losses"]) == 1
    for key, value in old["network_weights"].items():
        assert not key.endswith("weight") or torch.allclose(value, new["network_weights"][key], atol=1e-6), key

    first = load(trained.parent / "report" / "report.json")["sets"]["cross_validation"]["old"]
    both = load(tuned.parent / "report" / "report.json")["sets"]["cross_validation"]
    assert set(both) == {"old-tuned", "before old-tuned"}
    assert both["before old-tuned"]["pooled"]["dice"] == pytest.approx(first["pooled"]["dice"], abs=0.005)

    # With other classes, the output layers start afresh.
    network = prepared.trainer(TRAINER, "old-tuned", 1, dataset_id=2)
    with prepared.activated():
        network.initialize()
    for parameter in network.network.parameters():
        parameter.data.fill_(7)
    recipe = stored_recipe(load(tuned / "plans.json"), TRAINER)
    load_start(network.network, recipe, 1, {"labels": {"background": 0, "vessel": 1}})
    kept = {name for name, parameter in network.network.named_parameters() if (parameter == 7).all()}
    assert kept and kept == {name for name, _ in network.network.named_parameters() if ".seg_layers." in name}


def test_a_held_out_patient_that_was_trained_on_is_refused_even_under_another_name(prepared, trained):
    shutil.move(prepared.raw(), prepared.root / "elsewhere")
    for path in list((prepared.root / "source").rglob("*.png")):
        path.rename(path.with_name(path.name.replace("_p", "_q")))
    convert_again(prepared, "--patient-pattern", r"q\d")
    trained_on = load(prepared.root / "elsewhere" / "splits_final.json")[1]["train"][0].replace("_p", "_q")
    folds = sorted(prepared.folds(2), key=lambda fold: trained_on in fold["val"])
    (prepared.raw(2) / "splits_final.json").write_text(json.dumps([folds[0], folds[-1]]))
    text = prepared.refusal("run", "-d", 2, "--from", trained, "--folds", 1, "--distinct-patients")
    assert "was trained on patients" in text and "Fold 1 holds out q" in text
