import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from nnunet_ext.errors import UserError
from tests.workspace import checkpoint, load, same_weights

SMALL = "network.width=4"


class Interrupted(Exception):
    pass


def scripted(trainer, dice, interrupt_at=None):
    """Feeds the trainer a validation Dice for each epoch, and returns the weights at each epoch's end."""
    weights, start_epoch = {}, trainer.on_epoch_start

    def validate(batch):
        weights[trainer.current_epoch] = {key: value.clone() for key, value in trainer.network.state_dict().items()}
        hits = dice[trainer.current_epoch]
        return {"loss": torch.zeros(()), "confusion": torch.tensor([[0, 1 - hits], [1 - hits, hits]])}

    def start():
        if trainer.current_epoch == interrupt_at:
            raise Interrupted
        start_epoch()

    trainer.validation_step, trainer.on_epoch_start = validate, start
    return weights


def test_early_stopping_survives_an_interruption_and_ships_the_best_epoch(prepared):
    prepared.plan("htnet-glas", SMALL, "epochs=20", "early_stopping=3")
    dice = [0.2, 0.7, 0.5, 0.6, 0.7, 0.9]
    first = prepared.trainer()
    weights = scripted(first, dice, interrupt_at=3)
    with pytest.raises(Interrupted):
        first.run_training()
    second = prepared.trainer(resume=True)
    assert scripted(second, dice) == {} and second.current_epoch == 3
    second.run_training()

    final = checkpoint(second.fold_folder / "checkpoint_final.pth")
    assert final["current_epoch"] == 5
    assert same_weights(final["network_weights"], weights[1])
    assert same_weights(second.network.state_dict(), weights[1])
    assert not same_weights(weights[1], weights[2])

    third = prepared.trainer(resume=True)
    trained = scripted(third, dice)
    third.run_training()
    assert not trained
    with prepared.activated():
        third.perform_actual_validation()
    record = load(third.fold_folder / "training.json")
    assert (record["validated_epoch"], record["chosen_on_validation"]) == (1, True)


def test_a_kill_between_the_best_and_the_latest_checkpoint_loses_nothing(prepared, monkeypatch):
    prepared.plan("htnet-glas", SMALL, "epochs=3")
    first = prepared.trainer()
    weights, save = scripted(first, [0.2, 0.7]), torch.save

    def save_until_killed(state, file):
        if state["current_epoch"] == 2 and "latest" in file:
            raise Interrupted
        save(state, file)

    with monkeypatch.context() as patches, pytest.raises(Interrupted):
        patches.setattr(torch, "save", save_until_killed)
        first.run_training()
    second = prepared.trainer(resume=True)
    assert second.current_epoch == 2
    scripted(second, [None, 0.1, 0.1])
    second.run_training()
    assert same_weights(second.network.state_dict(), weights[1])


def test_a_last_epoch_that_is_the_best_is_shipped(prepared):
    prepared.plan("htnet-glas", SMALL, "epochs=3")
    trainer = prepared.trainer()
    weights = scripted(trainer, [0.5, 0.2, 0.7])
    trainer.run_training()
    for name in ("best", "final"):
        saved = checkpoint(trainer.fold_folder / f"checkpoint_{name}.pth")
        assert saved["current_epoch"] == 3 and same_weights(saved["network_weights"], weights[2])


def test_a_worse_epoch_after_a_restart_leaves_the_best_checkpoint(prepared):
    prepared.plan("htnet", SMALL, "epochs=4")
    first = prepared.trainer()
    scripted(first, [0.5, 0.9], interrupt_at=2)
    with pytest.raises(Interrupted):
        first.run_training()
    second = prepared.trainer(resume=True)
    # The moving average goes 0.5, 0.54, 0.53, 0.49.
    scripted(second, [None, None, 0.44, 0.1])
    second.run_training()
    assert checkpoint(second.fold_folder / "checkpoint_best.pth")["current_epoch"] == 2


def test_the_default_ships_the_last_epoch(prepared):
    prepared.plan("htnet", SMALL, "epochs=3")
    trainer = prepared.trainer()
    weights = scripted(trainer, [0.9, 0.2, 0.1])
    trainer.run_training()
    assert same_weights(checkpoint(trainer.fold_folder / "checkpoint_final.pth")["network_weights"], weights[2])


def test_a_paper_epoch_is_one_pass_and_the_whole_fold(prepared):
    prepared.plan("htnet-glas", SMALL, "iterations_per_epoch=pass", "batch_size=3")
    trainer = prepared.trainer()
    trainer.on_train_start()
    # Eight training cases; two validation cases of 3 x 3 windows.
    assert (trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch) == (3, 6)
    outputs = [trainer.validation_step(next(trainer.dataloader_val)) for _ in range(6)]
    labels = [
        np.asarray(Image.open(prepared.raw() / "labelsTr" / f"{case}.png")) for case in prepared.folds()[0]["val"]
    ]
    assert sum(output["confusion"][1].sum().item() for output in outputs) == np.sum(labels)


@pytest.mark.parametrize(
    ("settings", "kind", "rates"),
    [
        (["schedule.minimum_learning_rate=0.02"], torch.optim.AdamW, [0.1, 0.08, 0.04]),
        (["optimizer.name=adam", "schedule.minimum_learning_rate=0"], torch.optim.Adam, [0.1, 0.075, 0.025]),
        (
            ["optimizer.name=sgd", "schedule.name=polynomial", "schedule.minimum_learning_rate=0"],
            torch.optim.SGD,
            [0.1, 0.0694253, 0.0372041],
        ),
    ],
)
def test_optimisers_and_schedules(prepared, settings, kind, rates):
    prepared.plan("htnet", SMALL, "epochs=3", "optimizer.learning_rate=0.1", "optimizer.gradient_clip=0.01", *settings)
    trainer = prepared.trainer()
    trainer.initialize()
    norms, parameters = [], list(trainer.network.parameters())
    trainer.optimizer.register_step_pre_hook(
        lambda *_: norms.append(math.hypot(*(parameter.grad.norm().item() for parameter in parameters)))
    )
    trainer.run_training()
    assert type(trainer.optimizer) is kind
    assert trainer.logger.get_value("lrs", step=None) == pytest.approx(rates)
    assert max(norms) == pytest.approx(0.01, rel=1e-3)


def test_a_loss_that_stays_not_finite_stops_the_run(prepared):
    prepared.plan("htnet", SMALL, "optimizer.learning_rate=1e30")
    trainer = prepared.trainer()
    with pytest.raises(UserError, match=r"The loss was not finite in . of the 2 steps.*learning_rate"):
        trainer.run_training()
    assert not list(trainer.fold_folder.glob("*.pth"))


def test_a_failed_write_leaves_the_earlier_checkpoint(prepared, monkeypatch):
    prepared.plan("htnet", SMALL)
    trainer = prepared.trainer()
    trainer.run_training()
    final = trainer.fold_folder / "checkpoint_final.pth"
    before = final.read_bytes()

    def write_half(content, path):
        type(final)(path).write_bytes(b"half")
        raise Interrupted

    monkeypatch.setattr(torch, "save", write_half)
    with pytest.raises(Interrupted):
        trainer.save_checkpoint(str(final))
    assert final.read_bytes() == before


def test_fine_tunes_on_a_users_z_scored_dataset_with_more_classes_and_an_ignore_label(prepared):
    prepared.plan("htnet", SMALL)
    first = prepared.trainer()
    first.run_training()
    assert torch.allclose(
        first.network.scale_input(torch.ones(1, 3, 1, 1)).flatten(),
        torch.tensor([2.2489, 2.4286, 2.64]),
        atol=1e-4,
    )

    own = prepared.root / "raw" / "Dataset002_Own"
    for kind in ("imagesTr", "labelsTr"):
        (own / kind).mkdir(parents=True)
        for path in (prepared.raw() / kind).iterdir():
            pixels = np.array(Image.open(path))
            if kind == "labelsTr":
                pixels[:20], pixels[-20:] = 2, 3
            Image.fromarray(pixels).save(own / kind / path.name)
    labels = {"background": 0, "gland": 1, "other": 2, "ignore": 3}
    description = {
        "channel_names": dict(enumerate("RGB")),
        "labels": labels,
        "numTraining": 10,
        "file_ending": ".png",
    }
    (own / "dataset.json").write_text(json.dumps(description))
    prepared.plan("htnet", SMALL, dataset_id=2)

    second = prepared.trainer(dataset_id=2, weights=first.fold_folder / "checkpoint_final.pth")
    assert same_weights(second.network.tail.state_dict(), first.network.tail.state_dict())
    assert isinstance(second.network.scale_input, torch.nn.Identity)
    second.on_train_start()
    batches = [next(second.dataloader_train) for _ in range(4)]
    assert min(batch["data"].min() for batch in batches) < -1
    assert set(torch.cat([batch["target"] for batch in batches]).unique().tolist()) == {-1, 0, 1, 2}
    first_loss, *_, last_loss = (second.train_step(batches[0])["loss"] for _ in range(10))
    assert last_loss < first_loss - 0.05
