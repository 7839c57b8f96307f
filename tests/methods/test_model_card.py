"""Every export has a card with its classes, resolution, data, scores, terms and versions, and with nobody's name."""

import shutil
from importlib.metadata import version

import pytest
import torch

from nnunet_ext.inference import export
from tests.comparison.squares import add_model, convert_squares
from tests.encoders import tiny_convnext
from tests.pyramids import painted_slide, write_pyramid
from tests.stand_ins import write_model
from tests.workspace import TINY, Workspace, checkpoint, load


@pytest.fixture(autouse=True)
def _without_onnx(monkeypatch):
    monkeypatch.setattr(export, "write_graph", lambda *arguments: 0.0)


def card_of(workspace, model, name, *options):
    workspace.ext("export", model, "-o", workspace.root / name, *options)
    return (workspace.root / name / "README.md").read_text()


def test_a_model_of_nnunets_own_trainer_is_scored_for_its_card(workspace):
    convert_squares(workspace, 1, 0.5, prefix="biopsy", patients="Smith")
    model = add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=10)
    card = card_of(workspace, model, "shared", "--folds", 3, "--qupath")
    in_package = (workspace.root / "shared" / "qupath" / "README.md").read_text()
    for text in (card, in_package):
        assert (
            "- 1 in the mask is tumor." in text and "at 0.5 µm per pixel" in text and "the weights of fold 3," in text
        )
        assert "10 images of 5 patients" in text and "Dice by image was 0.750 (0.750 to 0.750)" in text
        assert "its terms are not recorded" in text and f"nnunet-ext {version('nnunet-ext')}" in text
    assert "has not been opened in QuPath" in in_package and "were dropped" in card and "dropped" not in in_package
    for file in (workspace.root / "shared").rglob("*"):
        content = file.read_bytes() if file.suffix in (".md", ".json", ".yaml") else b""
        assert not any(name.encode() in content for name in ("Smith", "smith", "biopsy", str(workspace.root))), file

    # A colleague has neither the dataset nor the results.
    colleague = Workspace(workspace.root / "colleague")
    assert card_of(colleague, workspace.root / "shared", "again") == card
    slide = write_pyramid(colleague.root / "s.tif", painted_slide([(40, 40, 40)], (128, 128), 16), mpp=0.5)
    colleague.ext("segment", slide, "-m", workspace.root / "shared", "-o", colleague.root / "out", "--exact")
    text = (colleague.root / "out" / "methods.md").read_text()
    assert "10 images of 5 patients" in text and "0.750" in text and "with fold 3 of the model" in text


def test_a_model_without_its_dataset_claims_no_score(workspace):
    card = card_of(workspace, write_model(workspace.root / "m", mpp=None), "shared")
    assert "No held-out score is recorded" in card and "The dataset was not at hand" in card
    assert "a resolution that was not recorded" in card and "--model-mpp MPP" in card


def test_a_checkpoint_without_its_log_is_exported_all_the_same(workspace):
    file = write_model(workspace.root / "m") / "fold_0" / "checkpoint_final.pth"
    torch.save({key: value for key, value in checkpoint(file).items() if key != "logging"}, file)
    assert "hold no record of its training" in card_of(workspace, file.parents[1], "shared")


@pytest.mark.slow(warm=True)
def test_scores_go_with_the_folds_that_earned_them_and_fine_tuning_tells_of_its_start(prepared):
    settings = [f"--set={setting}" for setting in (*TINY, *tiny_convnext(prepared.root)[0])]
    prepared.ext("run", "-d", 1, "--recipe", "pretrained-cpu", "--folds", 1, *settings)
    model = prepared.model("nnUNetTrainerPretrained", "pretrained-cpu")
    dice = load(model.parent / "report" / "report.json")["sets"]["cross_validation"]["pretrained-cpu"]["pooled"]["dice"]

    prepared.ext("convert", "patches", prepared.root / "source", "-d", 2, "--mpp", 1, "--patient-pattern", r"p\d")
    prepared.ext("run", "-d", 2, "--from", model, "--folds", 1)
    tuned = card_of(prepared, prepared.model("nnUNetTrainerPretrained", "pretrained-cpu-tuned", 2), "tuned")
    first, _, second = tuned.partition("It was then fine-tuned")
    assert "which is described first" in first
    assert "Dataset001" in first and "2 epochs with 4 steps" in first and "1 epoch with 2 steps" in second
    assert str(prepared.root) not in tuned

    shutil.rmtree(prepared.raw())
    card = card_of(prepared, model, "shared")
    assert f"the pooled Dice was {dice:.3f}" in card and "10 images of 5 patients" in card
    assert "The pretrained encoder, test_convnext.r160_in1k: apache-2.0" in card
    shutil.copytree(prepared.model("nnUNetTrainerPretrained", "pretrained-cpu-tuned", 2) / "fold_1", model / "fold_2")
    assert "No held-out score is recorded" in card_of(prepared, model, "mixed")


def test_a_model_whose_validation_was_not_copied_is_exported_without_a_score(workspace, caplog):
    convert_squares(workspace, 1, 0.5)
    model = add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=10, folds=[0])
    for mask in model.glob("fold_0/validation/*.png"):
        mask.unlink()
    card = card_of(workspace, model, "shared")
    assert "No held-out score is recorded" in card and "10 images of 5 patients" in card
    assert "card has no score" in caplog.text


@pytest.mark.parametrize("lost", ["imagesTr", "labelsTr"])
def test_a_dataset_that_has_lost_files_is_not_described(workspace, lost):
    convert_squares(workspace, 1, 0.5)
    model = add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=10, folds=[0])
    next((workspace.raw() / lost).iterdir()).unlink()
    card = card_of(workspace, model, "shared")
    assert "The training data were 10 images, from" in card and "The dataset was not at hand" in card


def test_a_score_of_the_best_checkpoint_is_not_passed_off_as_that_of_the_last(workspace):
    convert_squares(workspace, 1, 0.5)
    model = add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=10, folds=[0, 1])
    assert "raises the scores" not in card_of(workspace, model, "last")
    (model / "fold_1" / "training.json").write_text('{"chosen_on_validation": true}')
    assert "For fold 1, the scored epoch was chosen on these images" in card_of(workspace, model, "best")
