import json
import os
import shutil

import numpy as np
import pytest
from nnunetv2.model_sharing.model_export import export_pretrained_model
from nnunetv2.model_sharing.model_import import install_model_from_zip_file

import nnunet_ext
from nnunet_ext.comparison.options import ReportOptions
from nnunet_ext.comparison.report import report
from nnunet_ext.models.carried import read_fold_json, read_section, write_section
from nnunet_ext.models.checkpoints import checkpoint_stamp
from nnunet_ext.models.model import load_model
from nnunet_ext.models.seen import read_seen
from nnunet_ext.models.training_features import Spread, TrainingFeatures, UsualFeatures
from nnunet_ext.storage.files import digest_of
from tests.comparison.test_cleanups import choose, convert
from tests.pyramids import painted_slide, write_pyramid
from tests.stand_ins import write_model
from tests.workspace import Workspace, load

WARNING = "has no clean-up that was chosen for its weights"


def sent(workspace, model, folds):
    """The model after nnU-Net's own zip, on a machine that has nothing else."""
    trainer, plans, configuration = model.name.split("__")
    archive, other = workspace.root / "model.zip", Workspace(workspace.root / "elsewhere")
    with workspace.activated():
        export_pretrained_model(1, archive, (configuration,), trainer, plans, folds)
    with other.activated():
        install_model_from_zip_file(archive)
    for path in other.root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return other, other.root / "results" / model.parent.name / model.name


@pytest.fixture
def model(workspace):
    """Of nnU-Net's own trainer, after `run` has chosen a threshold of 0.6."""
    odds = convert(workspace)
    odds[28, 8:28] = 0.2
    model = choose(workspace, [odds] * 2)[0]
    for name in ("dataset_fingerprint.json", "fold_0/progress.png", "fold_1/progress.png"):
        (model / name).write_text("{}")
    return model


def run_again(workspace):

    with workspace.activated():
        report(ReportOptions(dataset=1, choose_cleanups=True))


def as_stored_by_an_earlier_release(model):
    for file in model.glob("fold_*/debug.json"):
        file.write_text('{"hostname": "here"}')


@pytest.mark.parametrize("folds", [(0, 1), (1,)])
def test_a_model_is_the_same_after_nnunets_zip(workspace, model, folds):
    spread = Spread(mean=0, between=1, within=1, patients=5)
    usual, stamp = (
        UsualFeatures(distance=spread, magnification=spread),
        checkpoint_stamp(model / "fold_1/checkpoint_final.pth"),
    )
    features = TrainingFeatures(np.ones(3), np.eye(2), np.ones(3), 0, usual, stamp)
    features.save(model / "fold_1" / "features.safetensors")
    as_stored_by_an_earlier_release(model)
    run_again(workspace)
    assert load(model / "fold_0" / "debug.json")["hostname"] == "here"

    other, copy = sent(workspace, model, folds)
    assert not [path for path in copy.rglob("*") if path.stem in ("cleanup", "seen", "features", "appearance")]
    before, after = load_model(model, folds), load_model(copy)
    assert after.card.shipped_cleanup.classes["tumor"].threshold == 0.6 and after.card.appearance
    assert after.card.features.digest == digest_of([model / "fold_1" / "features.safetensors"])
    assert after.card == before.card and after.digest() == before.digest()
    with other.activated():
        assert read_seen(copy, 1).patients == sorted(workspace.folds()[1]["train"])
    assert read_fold_json(copy / "fold_1" / "training.json") == {"prediction": {"overlap": 0.25}}


def test_a_model_that_has_lost_its_cleanup_says_so_wherever_it_goes(workspace, model, caplog):
    as_stored_by_an_earlier_release(model)
    assert load_model(model).card.shipped_cleanup.classes["tumor"].threshold == 0.6
    slide = write_pyramid(workspace.root / "s.tif", painted_slide([(80, 80, 40)], size=(200, 200)), mpp=1)
    arguments = ("segment", slide, "--exact", "-o", workspace.root / "out", "-m")
    assert WARNING not in workspace.ext(*arguments, model)

    other, copy = sent(workspace, model, (0,))
    assert WARNING in other.ext(*arguments, 1) and WARNING in (workspace.root / "out" / "index.html").read_text()
    assert WARNING not in other.ext(*arguments, 1, "--no-cleanup")
    other.ext("export", copy, "-o", other.root / "exported")
    assert WARNING in caplog.text
    caplog.clear()
    nnunet_ext.load_model(other.root / "exported", exact=True)
    assert WARNING in caplog.text and WARNING in other.ext(*arguments, other.root / "exported")


def test_no_copy_outlives_the_weights_that_it_was_chosen_for(workspace, model):
    write_model(model, (1,), description=workspace.description(), random=True)
    card = load_model(sent(workspace, model, (0, 1))[1]).card
    assert card.cleanup is None and card.lacks_cleanup


def test_a_zip_that_is_installed_over_an_earlier_training_brings_its_own_records(workspace, model):
    copy = workspace.root / "elsewhere" / "results" / model.parent.name / model.name
    copy.mkdir(parents=True)
    earlier = load(model / "cleanup.json") | {"weights": {"0": "other", "1": "other"}}
    earlier["cleanup"]["classes"]["tumor"]["threshold"] = 0.3
    (copy / "cleanup.json").write_text(json.dumps(earlier))
    (copy / "fold_1").mkdir()
    (copy / "fold_1" / "seen.json").write_text(json.dumps({"patients": ["someone else"]}))
    assert load_model(sent(workspace, model, (0, 1))[1]).card.shipped_cleanup.classes["tumor"].threshold == 0.6
    assert read_seen(copy, 1).patients == sorted(workspace.folds()[1]["train"])


def test_a_section_holds_until_a_fold_is_added(tmp_path):
    model = write_model(tmp_path / "m", (0, 1))
    assert read_section(model, "notes") is None
    write_section(model, "notes", {"text": "é"})
    write_section(model, "more", 1)
    shutil.rmtree(model / "fold_0")
    assert read_section(model, "notes") == {"text": "é"}
    write_model(model, (2,))
    assert read_section(model, "notes") is None


@pytest.mark.parametrize(
    "content",
    [
        [],
        {"nnunet_ext": {"format_version": 2}},
        {"nnunet_ext": {"files": {"features.safetensors": 1}}},
        {"nnunet_ext": {"files": {"features.safetensors": "AAAA"}}},
        {"nnunet_ext": {"files": {"appearance.json": 1}}},
        {"nnunet_ext": {"sections": {"cleanup": 1}}},
    ],
)
def test_a_damaged_copy_is_refused_by_its_name(workspace, content):
    model = write_model(workspace.root / "m")
    (model / "fold_0" / "debug.json").write_text(json.dumps(content))
    assert "debug.json: is damaged" in workspace.refusal("export", model, "-o", workspace.root / "out")


def test_our_trainer_leaves_a_fold_ready_for_the_zip(prepared):
    prepared.plan("histology-cpu", "network.width=2")
    trainer = prepared.trainer("nnUNetTrainerHistology")
    with prepared.activated():
        trainer.run_training()
        trainer.perform_actual_validation()
    fold = trainer.fold_folder
    for name in ("seen.json", "training.json", "appearance.json"):
        content = load(fold / name)
        (fold / name).unlink()
        assert read_fold_json(fold / name) == content
