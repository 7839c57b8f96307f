"""`methods.md` beside a report says what really happened."""

import json
import re
from pathlib import Path

import pytest
import torch

from nnunet_ext.methods.references import WORKS
from nnunet_ext.trainers.base import RecipeTrainer
from tests.comparison.squares import HOSTILE, add_model, convert_squares, report
from tests.encoders import tiny_convnext
from tests.released.archives import unpacked
from tests.workspace import checkpoint, load

ROOT = Path(__file__).parents[2]


def methods(workspace, *options):
    report(workspace, *options)
    return (workspace.root / "report" / "methods.md").read_text()


def test_the_steps_and_batch_are_those_that_ran(prepared, monkeypatch):
    batches, learn = [], RecipeTrainer.learn_from

    def counting(trainer, batch):
        batches.append(tuple(batch["data"].shape))
        return learn(trainer, batch)

    monkeypatch.setattr(RecipeTrainer, "learn_from", counting)
    # The clock decides these steps, and the recipe's own number is never used.
    prepared.plan("htnet-cpu", "network.width=4", "batch_size=3", "iterations_per_epoch=120", "minutes=0.005")
    trainer = prepared.trainer()
    with prepared.activated():
        trainer.run_training()
        trainer.perform_actual_validation()
    text = methods(prepared)

    assert set(batches) == {(3, 3, 32, 32)} and len(batches) != 240
    ran = f"for 2 epochs with {len(batches)} steps in all, on batches of 3 crops of 32 × 32 pixels"
    assert ran in text and ran in (prepared.root / "report" / "report.html").read_text()
    assert "iterations_per_epoch" not in text.partition("## Software")[0]
    assert re.search(rf"on a CPU \(.+\) with {torch.get_num_threads()} threads? in (bf16|fp32)", text)
    assert f"torch {torch.__version__.partition('+')[0]}" in text and "--set=batch_size=3" in text.replace("t b", "t=b")
    assert "10 images of 5 patients" in text and "split into 5 folds by patient" in text
    assert "a foreground weight of " in text and "HT-Net: A Task-Specific" in text.partition("## References")[2]
    assert load(prepared.root / "report" / "report.json")["models"]["tiny"]["steps"] == len(batches)


def test_a_training_that_an_earlier_release_began_claims_no_hardware_for_those_epochs(prepared):
    unflipped = ("augmentation.flip=false", "prediction.mirror=true")
    prepared.plan("pretrained-cpu", *tiny_convnext(prepared.root)[0], *unflipped)
    trainer = prepared.trainer("nnUNetTrainerPretrained")
    with prepared.activated():
        trainer.run_training()
        trainer.perform_actual_validation()
    file = trainer.fold_folder / "checkpoint_final.pth"
    stored = checkpoint(file)
    stored["logging"]["epoch_facts"] = [None, stored["logging"]["epoch_facts"][1] | {"hardware": "GPU (A)", "steps": 7}]
    torch.save(stored, file)
    text = methods(prepared)
    assert "with 9 steps in all" in text and "on a CPU and a GPU (A)" in text and "were not mirrored" in text
    assert "began with weights from a local file" in text and str(prepared.root) not in text.partition("## Soft")[0]


def test_scores_are_given_with_their_intervals_and_a_second_report_replaces_them(workspace):
    convert_squares(workspace, 1, 0.5, name="a_*b*")
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=10)
    text = methods(workspace)
    # A square of 40 pixels that is moved by 10 keeps three quarters.
    assert (
        "folds 0, 1, 2, 3 and 4, on 10 images of 5 patients, the mean Dice by image was 0.750 (0.750 to 0.750)" in text
    )
    assert "2,000 bootstrap samples of the 5 patients" in text and r"labelled for a\_\*b\*." in text
    assert "steps was not recorded" in text and "hardware that was not recorded" in text
    assert "objects under 2.5 µm² were dropped" in text and "0.5 µm per pixel" in text
    assert "on glass became background" in text
    assert HOSTILE not in text and "Isensee F" in text and "Kumar" not in text

    folder = add_model(workspace, "nnUNetTrainerOther", "other", shift=4, folds=[0])
    debug = {"num_iterations_per_epoch": "250", "gpu_name": "Card X", "device": "cuda:0", "torch_version": "2.1"}
    (folder / "fold_0" / "debug.json").write_text(json.dumps(debug))
    other = methods(workspace).partition("## other")[2]
    assert "2 epochs with 500 steps in all" in other and "on a GPU (Card X). Training used torch 2.1." in other
    assert "was 0.900, and" in other and "With 1 patient, these scores have no interval" in other
    assert "differed from that of nnUNetTrainer by +0.150, on the 2 images" in other


def test_tiles_without_a_map_of_their_glass_are_not_said_to_lose_it(workspace):
    assert "on glass became background" not in methods(unpacked(workspace, "0.1.0"))


def test_a_split_that_shares_patients_is_not_called_one_by_patient(workspace):
    convert_squares(workspace, 1, 0.5)
    cases = [f"c{number}" for number in range(10)]
    split = [{"train": cases[::2], "val": cases[1::2]}, {"train": cases[1::2], "val": cases[::2]}]
    (workspace.raw() / "splits_final.json").write_text(json.dumps(split))
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=0, folds=[0, 1])
    text = methods(workspace)
    assert "2 folds, with 5 patients on both sides" in text and "by patient" not in text


def test_an_external_set_is_described_with_what_was_left_out(workspace):
    convert_squares(workspace, 1, 1, patients="p")
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=0)
    convert_squares(workspace, 2, 0.5, scale=2, prefix="e")
    text = methods(workspace, "--external", 2)
    assert "The external set was the dataset Dataset002" in text and "resampled to the training data's" in text
    assert "In the external set (predicted by folds 0, 1, 2, 3 and 4 together), on 10 images" in text
    assert "In cross-validation" not in text


@pytest.mark.parametrize("work", sorted(WORKS, key=str), ids=lambda work: work.label)
def test_the_manual_credits_each_work_that_a_text_can_cite(work):
    assert work.reference in (ROOT / "docs" / "credits.md").read_text()
