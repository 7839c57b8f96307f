"""`distill`, with a stand-in teacher that marks whatever is dark."""

import pytest

import nnunet_ext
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
    card = (distilled.folder / "README.md").read_text()
    assert f"student's pooled Dice was {distilled.student.dice:.3f}, and the teacher's was 1.000" in card
    assert "The teacher was fold 0" in card and "of 2 further slides" in card and "2 epochs with 80 steps" in card
    assert "Lessons" not in card
    workspace.ext("segment", unlabelled / "new.tif", "-m", distilled.folder, "-o", workspace.root / "out")
    assert load(workspace.root / "out/new/summary.json")["classes"]["Tumor"]["area_mm2"] == pytest.approx(0.01, rel=0.2)


def test_what_cannot_work_is_refused_before_any_training(workspace, teacher):
    output = ("-o", workspace.root / "small")
    assert "no training images at hand" in workspace.refusal("distill", write_model(workspace.root / "m"), *output)
    assert "exists already" in workspace.refusal("distill", teacher, "-o", workspace.root / "slides")
