"""`segment --annotations` scores only what a person drew, on slides that the model never saw."""

import pytest
import shapely

import nnunet_ext
from nnunet_ext.storage.tables import read_table
from tests.editors import Drawn, open_in_qupath, reviewed, save_from_qupath
from tests.loops import DARK, Loop, pixels_of
from tests.pyramids import painted_slide, write_pyramid
from tests.stand_ins import write_model
from tests.workspace import load

HALF = Drawn("tumor", shapely.box(40, 40, 200, 280))
ALL = [Drawn("tumor", each) for each in DARK]


@pytest.fixture
def loop(workspace):
    return Loop(workspace, "--unlabelled", "background", marks=ALL)


def score(loop, *options, model=None, slides="slides"):
    folders = ("-m", model or loop.model, "-o", loop.root / "out", "--annotations", loop.root / "marks")
    return loop.workspace.ext("segment", loop.root / slides, *folders, "--exact", *options)


def left_out(loop):
    return {row["slide"]: row["left_out"] for row in read_table(loop.root / "out" / "summary.csv") if row["left_out"]}


def test_training_slides_and_patients_are_in_no_pooled_figure(loop):
    model = loop.workspace.model("nnUNetTrainer", "nnUNetPlans")
    write_model(model, (0, 1), description=loop.workspace.description())
    trained, (first, second) = loop.folds_of("train")[0], sorted(loop.folds_of("val")[0])
    known = min(trained)
    (loop.root / "slides" / f"{known}.tif").rename(loop.root / "slides" / "copy.tif")
    loop.add_slide("later")
    for slide in ("copy", "later", first, second):
        save_from_qupath(loop.root / "marks" / slide, [HALF] if slide == first else ALL)
    groups = loop.table(
        {f"s{number}": f"CASE-{number}" for number in range(4)} | {"copy": "X", "later": f"CASE-{known[1]}"}
    )
    text = score(loop, "--folds", 0, "--groups", groups, model=model)

    expected = dict.fromkeys({*trained, "copy"} - {known}, "training slide") | {"later": "training patient"}
    assert left_out(loop) == expected and "2 slides are left out of every pooled score" in text
    dark, half = pixels_of(*DARK), pixels_of(HALF.geometry)
    scores = load(loop.root / "out" / "scores.json")
    assert scores["pooled_dice"] == pytest.approx(
        2 * ((dark & half).sum() + dark.sum()) / (3 * dark.sum() + half.sum())
    )
    assert scores["dice_by_slide"]["mean"] == pytest.approx((dark & half).sum() / (dark.sum() + half.sum()) + 0.5)
    results = nnunet_ext.open_results(loop.root / "out")
    assert set(results.agreement["name"]) == {first, second, f"CASE-{first[1]}", f"CASE-{second[1]}"}
    assert results.patients["dice"].notna().sum() == 2
    assert "left out of every pooled score" in (loop.root / "out" / "index.html").read_text()

    # The ensemble has seen them all, and an export knows them by their hashes alone.
    assert "pooled_dice" not in score(loop, "--groups", groups, model=model)
    assert not (loop.root / "out" / "scores.json").exists()
    loop.workspace.ext("export", model, "-o", loop.root / "exported", "--folds", 0)
    handed_over = load(loop.root / "exported" / "fold_0.seen.json")
    assert handed_over["slides"] == handed_over["patients"] == []
    assert "does not record" not in score(loop, model=loop.root / "exported")
    assert left_out(loop) == dict.fromkeys({*trained, "copy"} - {known}, "training slide")


def test_a_namesake_of_a_training_slide_is_scored_once_the_user_says_so(loop):
    model = write_model(
        loop.workspace.model("nnUNetTrainer", "nnUNetPlans"), (0, 1), description=loop.workspace.description()
    )
    write_pyramid(loop.root / "other" / "s0.tif", painted_slide([(100, 100, 40)], (384, 320), 32), mpp=1)
    assert "give --distinct-patients" in score(loop, model=model, slides="other")
    assert "pooled_dice" in score(loop, "--distinct-patients", model=model, slides="other")


@pytest.mark.parametrize("mpp", [1, 1.7])
def test_the_models_own_outlines_are_no_reference_whatever_they_have_lost(loop, mpp):
    assert "does not record what it was trained on" in score(loop, "--model-mpp", mpp)
    drafts = {slide: open_in_qupath(loop.root / "out" / slide) for slide in ("s0", "s1", "s2")}
    save_from_qupath(loop.root / "marks" / "s0", [Drawn("Tumour", each.geometry) for each in drafts["s0"]])
    whole_pixels = [shapely.transform(each.geometry.reverse(), lambda points: points.round()) for each in drafts["s1"]]
    save_from_qupath(loop.root / "marks" / "s1", [Drawn("tumor", each) for each in whole_pixels])
    save_from_qupath(loop.root / "marks" / "s2", [*drafts["s2"], reviewed(60, 60, 120)])
    # Other settings set those outlines aside, and they are still known.
    score(loop, "--model-mpp", 1.2)
    assert left_out(loop) == dict.fromkeys(drafts, "drafted")
    assert load(loop.root / "out" / "scores.json")["slides"] == 1


def test_a_class_that_no_file_annotates_is_not_scored(workspace):
    pixels = painted_slide([(100, 100, 100)], (384, 320), 32)
    pixels[100:200, 180:280] = (200, 60, 60)
    write_pyramid(workspace.root / "slides" / "a.tif", pixels, mpp=1)
    save_from_qupath(workspace.root / "marks" / "a", [Drawn("tumor", shapely.box(100, 100, 200, 200))])
    model = write_model(workspace.root / "model", names=("tumor", "stroma"))
    command = ("segment", workspace.root / "slides", "-m", model, "-o", workspace.root / "out", "--exact")
    command += ("--annotations", workspace.root / "marks")
    text = workspace.ext(*command)
    assert "No file annotates stroma" in text and f"pooled_dice: {16 / 18:.3f}" in text
    assert read_table(workspace.root / "out" / "summary.csv")[0]["dice_stroma"] == "not scored"
    draft = Drawn("stroma", shapely.box(100, 100, 200, 200), "1 (draft 0a1b)")
    save_from_qupath(workspace.root / "marks" / "b", [draft])
    assert "No file annotates stroma" in workspace.ext(*command)
    # Another slide's file shows that stroma was looked for.
    save_from_qupath(workspace.root / "marks" / "b", [Drawn("stroma", shapely.box(100, 100, 200, 200))])
    assert f"pooled_dice: {8 / 18:.3f}" in workspace.ext(*command)
