"""`distill` and `--int8`, with a stand-in teacher that marks whatever is dark."""

import numpy as np
import pytest
import tifffile

import nnunet_ext
from nnunet_ext.training.distillation import quantisation
from nnunet_ext.training.distillation.quantisation import Int8Trial
from tests.encoders import tiny_convnext
from tests.marked_slides import CONVERTING, held_out, write_cohort, write_slide
from tests.stand_ins import stand_in, write_model
from tests.workspace import load

BUDGET = ("epochs=2", "iterations_per_epoch=40", "batch_size=4", "patch_size=64")


@pytest.fixture
def teacher(workspace):
    workspace.ext("convert", "slides", write_cohort(workspace.root / "slides"), "-d", 1, *CONVERTING)
    return stand_in(workspace)


@pytest.mark.slow
def test_a_student_learns_and_is_scored_only_on_what_neither_saw(workspace, teacher):
    unlabelled, (shown, kept_apart) = workspace.root / "unlabelled", sorted(held_out(workspace)[0])
    write_slide(write_slide(unlabelled, "new", None), shown, None)
    settings = [*BUDGET, *tiny_convnext(workspace.root)[0]]
    with workspace.activated():
        distilled = nnunet_ext.distill(teacher, workspace.root / "small", folds=0, slides=unlabelled, settings=settings)
    rows = workspace.manifest().values()
    assert distilled.cases == sum((row["slide"], row["role"]) == (kept_apart, "grid") for row in rows)
    assert distilled.teacher.dice == 1 and distilled.student.dice > 0.85 and not distilled.warnings
    assert not list(workspace.root.glob(".distilling*")) and len(list((workspace.root / "raw").glob("Dataset*"))) == 1
    workspace.ext("segment", unlabelled / "new.tif", "-m", distilled.folder, "-o", workspace.root / "out")
    assert load(workspace.root / "out/new/summary.json")["classes"]["Tumor"]["area_mm2"] == pytest.approx(0.01, rel=0.2)


def test_what_cannot_work_is_refused_before_any_training(workspace, teacher):
    output = ("-o", workspace.root / "small")
    assert "no training images at hand" in workspace.refusal("distill", write_model(workspace.root / "m"), *output)
    assert "a test set must not decide" in workspace.refusal("distill", teacher, *output, "--int8")
    assert "exists already" in workspace.refusal("distill", teacher, "-o", workspace.root / "slides")
    assert "no dataset at hand" in workspace.refusal("export", workspace.root / "m", *output, "--int8")


@pytest.mark.parametrize(("change", "gain", "kept"), [(-0.002, 1.5, True), (-0.004, 1.5, False), (0, 1.02, False)])
def test_int8_must_be_as_good_and_faster(change, gain, kept):
    assert Int8Trial(change, gain).is_kept == kept


@pytest.mark.slow
@pytest.mark.parametrize("is_faster", [True, False])
def test_an_int8_model_segments_alike_or_leaves_nothing(workspace, teacher, monkeypatch, is_faster):
    monkeypatch.setattr(quantisation, "speeds_of", lambda *_: [1, 1 + is_faster])
    exported, slide = workspace.root / "exported", workspace.root / "slides" / "p0_a.tif"
    assert f"int8 is {'kept' if is_faster else 'not kept'}" in workspace.ext(
        "export", teacher, "-o", exported, "--int8"
    )
    assert len(list(exported.glob("*.int8.*"))) == 4 * is_faster
    workspace.ext("segment", slide, "-m", exported, "-o", workspace.root / "out")
    assert ("int8" in load(workspace.root / "out/p0_a/summary.json")["timings"]["engine"]) == is_faster
    assert np.count_nonzero(tifffile.imread(workspace.root / "out/p0_a/mask.ome.tif")) == 80**2 + 60**2
