"""What each release stored still opens, resumes and predicts as it did. `make_samples.py` made the archives."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from nnunet_ext.storage.files import flattened
from nnunet_ext.storage.tables import read_table
from tests.pyramids import write_pyramid
from tests.released.archives import unpacked
from tests.released.make_samples import BUDGET
from tests.workspace import checkpoint, load

TRAINER = "nnUNetTrainerHistology"


@pytest.fixture
def released(workspace):
    return unpacked(workspace, "0.1.0")


def test_the_dataset_and_a_finished_fold_give_the_same_report_in_its_old_folder(released):
    folder = released.model(TRAINER, "mine").parent / "report"
    before = load(folder / "report.json")
    released.ext("report", "-d", 1)
    after = load(folder / "report.json")
    # Its figures are now those without clean-up.
    then, now = (each["sets"]["cross_validation"]["mine"] for each in (before, after))
    assert flattened(then).items() <= flattened(now["without_cleanup"] | {"intervals": then["intervals"]}).items()
    assert any("made by nnunet-ext 0.1.0" in warning for warning in after["warnings"])

    before, labels = load(released.root / "evaluated.json"), released.raw() / "labelsTr"
    released.ext("evaluate", labels, labels, "--json", released.root / "evaluated.json")
    # The second version averages several classes in another order, which changes nothing for one class.
    before["format_version"] = 2
    assert flattened(load(released.root / "evaluated.json")).items() >= flattened(before).items()


def test_the_recipe_finds_its_finished_fold_and_the_plans_resume_the_other(released):
    budget = [f"--set={setting}" for setting in BUDGET]
    text = released.ext("run", "-d", 1, "--recipe", released.root / "mine.toml", "--folds", 0, *budget)
    assert "0 folds to train, 1 finished" in text
    fold = released.model(TRAINER, "mine") / "fold_1"
    so_far = checkpoint(fold / "checkpoint_latest.pth")["logging"]["train_losses"]
    trainer = released.trainer(TRAINER, "mine", fold=1, resume=True)
    assert not trainer.recipe.augmentation.zoom_probability and not trainer.recipe.augmentation.blur_probability
    trainer.run_training()
    assert "zoom_probability" in released.refusal(
        "run", "-d", 1, "--recipe", released.root / "mine.toml", *budget, "--set=augmentation.zoom_probability=0.5"
    )
    losses = checkpoint(fold / "checkpoint_final.pth")["logging"]["train_losses"]
    assert len(so_far) < len(losses) == 6 and losses[: len(so_far)] == so_far and losses[-1] < so_far[0] / 2


@pytest.mark.parametrize("model", ["results", "export-histology", "export-stock"])
def test_models_predict_as_they_did(released, model):
    folder = released.model(TRAINER, "mine") if model == "results" else released.root / model
    released.ext(
        "segment", released.root / "slides/s1.tif", "-m", folder, "-o", released.root / "new", "--exact", "--no-cleanup"
    )
    now, before = (tifffile.imread(released.root / name / "s1/mask.ome.tif") for name in ("new", "segmented"))
    # The stand-in model gets the one pixel of the square that the trained one misses.
    assert before.sum() == 1599 and (now != before).sum() == (model == "export-stock")


def test_a_results_folder_takes_more_slides_and_keeps_its_own(released):
    slides, output = released.root / "slides", released.root / "segmented"
    before = read_table(output / "summary.csv")
    # The same pixels in a file of other bytes, since a copy would count as s0.
    write_pyramid(slides / "s3.tif", tifffile.imread(slides / "s0.tif"), mpp=1, tile=64)
    model = released.model(TRAINER, "mine")
    released.ext("segment", slides / "s3.tif", "-m", model, "-o", output, "--asap", "--exact")
    rows = read_table(output / "summary.csv")
    assert [row["Tumor_area_mm2"] for row in rows] == [row["Tumor_area_mm2"] for row in [*before, before[0]]]
    assert ["0.1.0" in row["warning"] for row in rows] == [True, True, True, False]


def test_a_copied_slide_of_a_result_without_a_hash_never_counts_twice(released):
    slide, output = released.root / "slides" / "s1.tif", released.root / "segmented"
    slide.touch()
    command = ("segment", "-m", released.model(TRAINER, "mine"), "-o", output, "--asap", "--exact")
    assert "--remove s1" in released.refusal(*command, slide)
    released.ext(*command, "--remove", "s1")
    released.ext(*command, slide)
    assert [row["slide"] for row in read_table(output / "summary.csv")] == ["s0", "s1", "s2"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_the_classifier_predicts_as_it_did(workspace, release):
    released = unpacked(workspace, release)
    table = released.root / "classes.csv"
    before = [float(row["probability_dense"]) for row in read_table(table)]
    released.ext("classify", "predict", released.root / "images", "-m", released.root / "classifier", "-o", table)
    assert len(set(before)) == 4
    assert [float(row["probability_dense"]) for row in read_table(table)] == pytest.approx(before, abs=1e-4)


def test_an_image_edited_after_that_release_preprocessed_it_is_noticed(released):
    image = next((released.raw() / "imagesTr").iterdir())
    Image.fromarray(np.asarray(Image.open(image))[..., ::-1]).save(image)
    with pytest.raises(SystemExit, match=f"{image.name} has changed"):
        released.trainer(TRAINER, "mine", fold=1, resume=True)


def test_its_dataset_counts_as_ours_to_overwrite(released):
    options = ("--mpp", 1, "--tile", 64, "--folds", 3, "--workers", 1, "--overwrite")
    released.ext("convert", "slides", released.root / "slides", "-d", 1, "--label", "Tumor=1", *options)
    assert "weight" in next(iter(released.manifest().values()))


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_what_a_later_release_stored_reports_predicts_and_resumes(workspace, monkeypatch, release):
    root = unpacked(workspace, release).root
    monkeypatch.chdir(root)
    model, budget = workspace.model(TRAINER, "mine"), [f"--set={setting}" for setting in BUDGET]
    before = flattened(load(model.parent / "report" / "report.json")["sets"])
    workspace.ext("report", "-d", 1, "-o", "again")
    assert before.items() <= flattened(load(root / "again" / "report.json")["sets"]).items()

    for number, folder in enumerate((model, root / "export-histology")):
        workspace.ext("segment", "slides/s1.tif", "-m", folder, "-o", f"new{number}", "--exact")
        now, then = (tifffile.imread(root / name / "s1/mask.ome.tif") for name in (f"new{number}", "segmented"))
        assert then.sum() > 1000 and np.array_equal(now, then)
    assert "1 folds to train, 1 finished" in workspace.ext(
        "run", "-d", 1, "--recipe", "mine.toml", "-f", "0,1", *budget
    )
    tuning = ("tune", "-d", 1, "--recipe", "mine.toml", "--trials", 2, "--set=epochs=2", *budget)
    assert "0 trials to run" in workspace.ext(*tuning)


def test_results_of_the_second_release_stay_with_a_warning_until_their_slide_is_named(workspace, monkeypatch):
    root = unpacked(workspace, "0.2.0").root
    monkeypatch.chdir(root)
    masks = {path: path.stat().st_mtime_ns for path in root.glob("segmented/*/mask.ome.tif")}
    before = [row["Tumor_area_mm2"] for row in read_table(root / "segmented" / "summary.csv")]
    write_pyramid(root / "slides" / "s3.tif", tifffile.imread("slides/s0.tif"), mpp=1, tile=64)
    command = ("segment", "-m", workspace.model(TRAINER, "mine"), "-o", "segmented", "--exact")
    workspace.ext(*command, "slides/s1.tif", "slides/s3.tif")
    assert [row["Tumor_area_mm2"] for row in read_table(root / "segmented" / "summary.csv")] == [*before, before[0]]
    assert [masks[path] == path.stat().st_mtime_ns for path in sorted(masks)] == [True, False, True]
    warned = ["counted ink as tissue" in row["warning"] for row in read_table(root / "segmented" / "summary.csv")]
    assert warned == [True, False, True, False]
    # Other sizes need the slides, and two of them have yet to be found again.
    assert "s2.tif: is no longer there" in workspace.refusal(*command, "--min-size", 5)
    workspace.ext(*command, "slides", "--min-size", 5)
    assert [row["slide"] for row in read_table(root / "segmented" / "summary.csv")] == ["s0", "s1", "s2", "s3"]
