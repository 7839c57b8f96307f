import json
import shutil
from unittest.mock import Mock

import pytest
from PIL import Image

from nnunet_ext.errors import UserError
from nnunet_ext.storage import work
from nnunet_ext.trainers import model_folder
from tests.workspace import load

SMALL = "network.width=4"


def edit(path, change):
    content = load(path)
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def planned(prepared):
    prepared.plan("htnet", SMALL)
    return prepared


@pytest.fixture
def trained(planned):
    planned.trainer().run_training()
    return planned


def test_the_default_recipe_is_laid_over_stock_plans(prepared):
    trainer = prepared.trainer(plans="nnUNetPlans")
    configuration = trainer.configuration_manager
    assert (configuration.patch_size, configuration.batch_size) == ([256, 256], 8)
    assert configuration.network_arch_init_kwargs["width"] == 64


@pytest.mark.parametrize("fold", [5, -1])
def test_a_fold_that_the_split_lacks(planned, fold):
    with pytest.raises(UserError, match=f"There is no fold {fold}"):
        planned.trainer(fold=fold)
    assert not list(planned.root.rglob("fold_*"))


def test_a_dataset_without_a_split_gets_the_one_that_nnunet_would_make(planned):
    splits = planned.preprocessed() / "splits_final.json"
    (planned.raw() / splits.name).unlink()
    splits.unlink()
    planned.trainer(fold="all")
    ours = load(splits)
    splits.unlink()
    planned.trainer("nnUNetTrainer", "nnUNetPlans").do_split()
    assert ours == load(splits)


def test_a_3d_configuration(planned):
    solid = {"inherits_from": "2d", "patch_size": [32, 32, 32]}
    edit(
        planned.preprocessed() / "tiny.json",
        lambda plans: plans["configurations"].update({"3d_fullres": solid}),
    )
    with pytest.raises(UserError, match="is 3D"):
        planned.trainer(configuration="3d_fullres")


def test_region_labels(planned):
    regions = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    edit(planned.preprocessed() / "dataset.json", lambda description: description.update(regions))
    with pytest.raises(UserError, match="region labels"):
        planned.trainer()


def test_plans_edited_by_hand(planned):
    edit(planned.preprocessed() / "tiny.json", lambda plans: plans["configurations"]["2d"].update(batch_size=7))
    with pytest.raises(UserError, match="--set batch_size"):
        planned.trainer()


def test_other_settings_than_the_folds_already_there(trained):
    assert "epochs was 2 and is now 200" in trained.refusal("plan", "-d", 1, "--recipe", "htnet", "--name", "tiny")
    edit(
        trained.preprocessed() / "tiny.json",
        lambda plans: plans["nnunet_ext"]["recipes"]["nnUNetTrainerHTNet"].update(epochs=9),
    )
    with pytest.raises(UserError, match="fold_0 from other settings: epochs was 2 and is now 9"):
        trained.trainer(fold=1)


def test_a_replaced_dataset(trained):
    source = trained.root / "source"
    Image.open(source / "images" / "synthetic_p0_0.png").rotate(90).save(source / "images" / "synthetic_p0_0.png")
    trained.ext("convert", "patches", source, "-d", 1, "--patient-pattern", r"p\d", "--overwrite")
    with pytest.raises(UserError, match="is stale"):
        trained.trainer(fold=1)
    trained.plan("htnet", SMALL, name="fresh")
    trained.trainer(plans="fresh")
    with pytest.raises(UserError, match="plans tiny are stale"):
        trained.trainer(fold=1)
    trained.plan("htnet", SMALL)
    with pytest.raises(UserError, match="the data has changed"):
        trained.trainer(resume=True)


def test_a_corrected_label(planned):
    label = planned.raw() / "labelsTr" / "synthetic_p0_0.png"
    Image.open(label).rotate(90).save(label)
    with pytest.raises(UserError, match=r"synthetic_p0_0\.png has changed"):
        planned.trainer()


def test_a_replaced_split(trained):
    edit(trained.raw() / "splits_final.json", list.reverse)
    with pytest.raises(UserError, match="Copy the one that you want"):
        trained.trainer(fold=1)
    shutil.copy(trained.raw() / "splits_final.json", trained.preprocessed())
    with pytest.raises(UserError, match="the split has changed"):
        trained.trainer(fold=1)


def test_a_fresh_start_sets_the_earlier_run_aside(trained):
    trainer = trained.trainer()
    trainer.on_train_start = Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.run_training()
    assert not (trainer.fold_folder / "progress.json").exists()
    assert [path.parent.name[:9] for path in trainer.fold_folder.rglob("checkpoint_final.pth")] == ["replaced_"]
    assert trained.trainer(resume=True).current_epoch == 0


def test_a_fold_that_is_being_trained(planned, monkeypatch):
    monkeypatch.setattr(work, "LOCK_PATIENCE_SECONDS", 0)
    trainer = planned.trainer()
    with model_folder.fold_lock(trainer.fold_folder), pytest.raises(UserError, match="another process"):
        trainer.run_training()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "network.widht=4"], "widht = 4: no such key"),
        (["--set", "network.width=6"], "multiple of 4, such as 8"),
        (["--set", "loss.name=dice_ce"], "cannot use the loss"),
        (["--name", "nnUNetPlans"], "one of nnU-Net's files"),
        (["--name", "dataset"], "one of nnU-Net's files"),
        (["--name", "a__b"], "cannot name plans"),
    ],
)
def test_wrong_plans_are_not_written(prepared, options, message):
    before = {path: path.read_bytes() for path in prepared.preprocessed().glob("*.json")}
    assert message in prepared.refusal("plan", "-d", 1, "--recipe", "htnet", *options)
    assert {path: path.read_bytes() for path in prepared.preprocessed().glob("*.json")} == before
