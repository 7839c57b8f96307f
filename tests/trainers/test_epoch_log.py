"""A training's pace, its progress and how often it saves."""

import math
import time

import pytest
import torch

from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.trainers.epoch_log import EpochLog, Progress, TimeBudget
from nnunet_ext.trainers.saving import Interval
from tests.workspace import checkpoint, load


@pytest.mark.parametrize(("step_seconds", "overhead"), [(0.05, 0), (0.4, 2), (3, 5)])
@pytest.mark.parametrize("restart_at", [None, 4])
def test_any_pace_fills_the_budget(step_seconds, overhead, restart_at):
    budget, seconds = TimeBudget(600, 10), []
    for epoch in range(10):
        if epoch == restart_at:
            budget = TimeBudget(600, 10)
        seconds.append(overhead + step_seconds * budget.steps_of_next_epoch(seconds))
    assert sum(seconds) == pytest.approx(600, rel=0.01)


@pytest.mark.parametrize(("recipe", "name"), [("htnet-cpu", "nnUNetTrainerHTNet"), ("stock-cpu", "nnUNetTrainerStock")])
def test_a_spent_budget_leaves_one_step_an_epoch(prepared, monkeypatch, recipe, name):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    prepared.plan(recipe, "minutes=1e-6", "epochs=3")
    trainer, epochs = prepared.trainer(name), []
    step = trainer.train_step
    trainer.train_step = lambda batch: epochs.append(trainer.current_epoch) or step(batch)
    trainer.run_training()
    assert epochs == [0] * 10 + [1, 2]
    progress = load(trainer.fold_folder / "progress.json")
    assert [progress[key] for key in ("format_version", "epochs", "total", "seconds_left")] == [1, 3, 3, 0]


def test_compiling_is_not_taken_from_the_budget(prepared, monkeypatch):
    prepared.plan("htnet", "network.width=4", "epochs=3", "minutes=5")
    trainer, clock, epochs = prepared.trainer(), [0.0], []
    trainer.initialize()
    monkeypatch.setattr(trainer, "_do_i_compile", lambda: True)

    def step(batch):
        clock[0] += 10 if epochs else 1000
        epochs.append(trainer.current_epoch)
        return {"loss": torch.zeros(())}

    trainer.learn_from = step
    monkeypatch.setattr(time, "time", lambda: clock[0])
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.time", lambda: clock[0])
    trainer.run_training()
    # Five minutes hold 30 steps of 10 s, beside the one that compiles.
    assert len(epochs) == 31
    log = checkpoint(trainer.fold_folder / "checkpoint_final.pth")["logging"]
    assert log["compile_seconds"] == [1000, 0, 0]
    assert (log["epoch_start_timestamps"][0], log["epoch_end_timestamps"][0]) == (0, 1090)


def test_short_epochs_are_not_each_saved(prepared, monkeypatch):
    prepared.plan("htnet", "network.width=4", "epochs=4")
    trainer, written, save = prepared.trainer(), [], torch.save
    trainer.saving.checkpoint_interval = Interval(3600)
    monkeypatch.setattr(torch, "save", lambda state, file: written.append(state["current_epoch"]) or save(state, file))
    trainer.run_training()
    assert written == [4, 4]
    assert {file.name for file in trainer.fold_folder.glob("*.pth")} == {"checkpoint_best.pth", "checkpoint_final.pth"}


@pytest.mark.parametrize(
    ("loss", "dice", "text"), [(-0.25, 0.6, "-0.250, Dice 0.600"), (math.nan, math.nan, "not finite, Dice absent")]
)
def test_progress_from_the_log_of_an_earlier_release(tmp_path, loss, dice, text):
    log = EpochLog(lambda: False)
    times = {"epoch_start_timestamps": [0, 500, 9000], "epoch_end_timestamps": [500, 560, 9060]}
    log.load_checkpoint(times | {"lrs": [1] * 3, "train_losses": [1, 1, loss], "mean_fg_dice": [0, 0, dice]})
    assert Progress.read(tmp_path) is None
    Progress.of(log, load_recipe("htnet", ["epochs=100"])).write(tmp_path)
    assert str(Progress.read(tmp_path)) == f"epoch 3 of 100, loss {text}, about 1 h 37 min left"
