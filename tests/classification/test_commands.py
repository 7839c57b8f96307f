import shutil
import socket

import numpy as np
import pytest
import torch
from PIL import Image

from nnunet_ext.classification import fitting
from nnunet_ext.classification.nuclei import NucleiMasks
from nnunet_ext.inference.streaming import SlideStream
from nnunet_ext.models.model import load_model
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.tables import read_table
from tests.classification.graded_images import DENSITIES, TINY, write_cohort, write_image
from tests.stand_ins import write_model
from tests.workspace import Workspace, load


def training(root, output="model"):
    options = ["--mpp", 1, "--patient-pattern", r"p\d\d", *TINY]
    return ["classify", "train", root / "source", "--nuclei", root / "nuclei", "-o", root / output, *options]


@pytest.fixture(scope="module")
def _trained_once(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("classified"))
    write_cohort(workspace.root)
    workspace.ext(*training(workspace.root))
    return workspace


@pytest.fixture
def trained(_trained_once, tmp_path):
    return _trained_once.copied_to(tmp_path)


def test_cross_validation_scores_each_image_once_and_apart_from_its_patient(trained):
    rows, metrics = read_table(trained.root / "model" / "held_out.csv"), load(trained.root / "model" / "metrics.json")
    assert len({row["image"] for row in rows}) == len(rows) == 12
    assert len({(row["patient"], row["fold"]) for row in rows}) == 4
    assert all(row["label"] == row["reference"] == row["image"].split("/")[0] for row in rows)
    # 72 x 108 pixels give 2 x 3 patches of 48, and the two small images one each.
    assert (metrics["images"]["auc"], metrics["patches"]["count"]) == (1, 10 * 6 + 2)
    assert sum(metrics["attention"]["=sparse"].values()) == pytest.approx(1)
    page = (trained.root / "model" / "report.html").read_text()
    assert "dense &lt;b&gt;" in page and "<b>" not in page and "allows only 2 folds" in page


def test_the_model_stands_alone_and_a_bad_image_leaves_the_others(trained, monkeypatch):
    root = trained.root
    shutil.rmtree(root / "nuclei")
    write_image(root / "new" / "a.png", 0.8, 100)
    write_image(root / "new" / "c.png", 0.1, 101)
    (root / "new" / "b.png").write_text("not an image")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("tried a connection"))
    text = trained.refusal("classify", "predict", root / "new", "-m", root / "model", "-o", root / "out.csv")
    rows = read_table(root / "out.csv")
    assert "b.png: cannot be read" in text and "Taken to be at 1 um/px, since they record no resolution" in text
    assert list(rows[0])[:2] == ["image", "label"]
    assert [row["label"] for row in rows] == list(DENSITIES)
    assert {path.suffix for path in (root / "model").rglob("[!.]*.*")} == {
        ".json",
        ".safetensors",
        ".csv",
        ".html",
        ".svg",
    }
    assert not (root / "model" / ".unfinished").exists()


def test_another_resolution_gives_patches_of_the_same_tissue(trained):
    root, image = trained.root, trained.root / "source" / "=sparse" / "p11_1.png"
    Image.open(image).resize((216, 144), Image.Resampling.NEAREST).save(root / "fine.png")
    rows = []
    for path, mpp in ((image, 1), (root / "fine.png", 0.5)):
        trained.ext("classify", "predict", path, "-m", root / "model", "-o", root / "out.csv", "--mpp", mpp)
        rows += read_table(root / "out.csv")
    assert rows[0]["patches"] == rows[1]["patches"] == "6"
    assert float(rows[0]["probability_=sparse"]) == pytest.approx(float(rows[1]["probability_=sparse"]), abs=0.05)


def test_an_interrupted_training_resumes_to_the_same_weights(trained, monkeypatch):
    loss, taken = fitting.danet_loss, []

    def interrupted(*given):
        taken.append(1)
        if len(taken) == 70:
            raise KeyboardInterrupt
        return loss(*given)

    monkeypatch.setattr(fitting, "danet_loss", interrupted)
    trained.refusal(*training(trained.root, "again"))
    trained.ext(*training(trained.root, "again"))
    assert len(taken) == 70 + 20
    for name in ("fold_0.safetensors", "fold_1.safetensors", "held_out.csv"):
        assert (trained.root / "again" / name).read_bytes() == (trained.root / "model" / name).read_bytes()


def test_nothing_is_overwritten(trained):
    root, before = trained.root, (trained.root / "model" / "fold_0.safetensors").read_bytes()
    assert "epochs was 2 and is now 3" in trained.refusal(*training(root), "--set=epochs=3")
    assert "holds other files" in trained.refusal(*training(root, "nuclei"))
    (root / "labels.csv").write_text("image,label\na.png,x\n")
    text = trained.refusal("classify", "predict", root / "source", "-m", root / "model", "-o", root / "labels.csv")
    assert "did not write it" in text
    (root / "source" / "=sparse" / "p11_1.png").rename(root / "source" / "dense <b>" / "p11_1.png")
    assert "the images, labels" in trained.refusal(*training(root))
    assert (root / "model" / "fold_0.safetensors").read_bytes() == before


def test_mistakes_are_named_before_training_and_can_be_corrected(workspace):
    root = workspace.root
    write_cohort(root)
    assert "with --mpp" in workspace.refusal(*training(root)[:7])
    assert "timm has no model 'nothing'" in workspace.refusal(*training(root), "--set=network.backbone=nothing")
    assert "htnet segments" in workspace.refusal(*training(root), "--recipe", "htnet")
    write_image(root / "source" / "rare" / "p90_0.png", 0.3, 50)
    write_image(root / "source" / "rare" / "p90_1.png", 0.3, 51)
    assert "'rare' has only one" in workspace.refusal(*training(root))
    shutil.rmtree(root / "source" / "rare")
    single = ["--set=network.inputs=image", "--set=iterations_per_epoch=pass", "--folds", 1]
    assert "Missing folds: 0" in workspace.ext(*training(root), *single)


def test_masks_are_made_at_the_models_resolution_and_cached_by_image_and_model(tmp_path, monkeypatch):
    nuclei = write_image(tmp_path / "a.png", 0.4, 200)
    run, predicted = SlideStream.run, []
    monkeypatch.setattr(SlideStream, "run", lambda *given, **named: predicted.append(1) or run(*given, **named))

    def mask(model, name="a.png"):
        loaded = load_model(model)
        with Slide(tmp_path / name) as slide:
            return NucleiMasks(loaded, loaded.digest(), torch.device("cpu")).of(slide, Resolution(1, 1))

    coarse, same = write_model(tmp_path / "coarse", mpp=(1.5, 1.5)), write_model(tmp_path / "same")
    assert np.array_equal(mask(same) > 0, nuclei)
    assert np.array_equal(mask(coarse) > 0, nuclei[::6, ::6].repeat(4, 0).repeat(4, 1))
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    assert np.array_equal(mask(same, "copy.png") > 0, nuclei) and len(predicted) == 2
    changed = write_image(tmp_path / "a.png", 0.4, 201)
    assert np.array_equal(mask(same) > 0, changed)
