"""`report --slides` and `convert slides --mine`, with a stand-in that marks whatever is dark."""

import shutil

import pytest

from nnunet_ext.storage.tables import read_table
from tests.marked_slides import CONVERTING, FIRST, OUTLINES, held_out, write_cohort, write_slide
from tests.one_slide import feature
from tests.pyramids import painted_slide, square, write_geojson, write_pyramid
from tests.stand_ins import stand_in
from tests.workspace import load


def test_each_slide_is_scored_whole_by_the_folds_that_never_saw_it(workspace):
    # The model finds the first outline, misses the pale one, and marks a dark square that has none.
    slides = write_cohort(workspace.root / "slides", [OUTLINES[0], feature("Tumor", square(220, 100, 40))])
    workspace.ext("convert", "slides", slides, "-d", 1, *CONVERTING, "--grid-tiles", 2)
    test = write_slide(workspace.root / "test", "t")
    workspace.ext("convert", "slides", test, "-d", 2, "--extend", 1, "--test-only")
    shutil.copytree(test, slides, dirs_exist_ok=True)
    model = stand_in(workspace, 2)
    command = ("report", "-d", 2, "--slides", slides, "-o", workspace.root / "report")
    workspace.ext(*command)

    rows = {row["slide"]: row for row in read_table(workspace.root / "report" / "whole_slides.csv")}
    assert [{name for name in rows if rows[name]["folds"] == fold} for fold in "01"] == held_out(workspace, 2)
    assert rows["t"]["folds"] == "0 1"
    figures = load(workspace.root / "report" / "report.json")["whole_slides"]
    (validated,), (tested,) = figures["cross_validation"].values(), figures["test"].values()
    assert validated["pooled_dice"] == pytest.approx(2 * 80**2 / (2 * 80**2 + 40**2 + 60**2))
    assert (validated["lesions"], validated["lesion_sensitivity"], validated["false_positives_a_slide"]) == (8, 0.5, 1)
    assert (tested["pooled_dice"], tested["lesion_sensitivity"], tested["false_positives_a_slide"]) == (1, 1, 0)
    assert "False positives a slide" in (workspace.root / "report" / "report.html").read_text()

    masks = {path: path.stat().st_mtime_ns for path in model.rglob("mask.ome.tif")}
    workspace.ext(*command)
    assert len(masks) == 5 and masks == {path: path.stat().st_mtime_ns for path in masks}

    write_slide(slides, "t", lesions=[FIRST])
    assert "another slide than the dataset's" in workspace.refusal(*command)


def test_mining_puts_tiles_on_errors_and_changes_no_scored_tile(workspace):
    slides, look_alike = workspace.root / "slides", (1300, 900, 24)
    for number in range(2):
        write_pyramid(slides / f"s{number}.tif", painted_slide([FIRST, look_alike], (1536, 1152), seed=number), mpp=1)
        write_geojson(slides / f"s{number}.geojson", [("Tumor", square(*FIRST))])
    command = ("convert", "slides", slides, *CONVERTING, "--grid-tiles", 6, "--sampled-tiles", 4)
    workspace.ext(*command, "-d", 1)
    workspace.ext(*command, "-d", 2, "--mine", stand_in(workspace))

    def tiles(dataset_id, role):
        return [row for row in workspace.manifest(dataset_id).values() if row["role"] == role]

    def on_look_alike(rows):
        return {row["slide"] for row in rows if 0 < 1312 - int(row["x"]) < 128 and 0 < 912 - int(row["y"]) < 128}

    assert (on_look_alike(tiles(1, "sampled")), on_look_alike(tiles(2, "sampled"))) == (set(), {"s0", "s1"})
    assert len(tiles(1, "sampled")) == len(tiles(2, "sampled")) and tiles(1, "grid") == tiles(2, "grid")


def test_mining_needs_a_fold_that_held_each_slide_out(workspace):
    slides = write_cohort(workspace.root / "slides")
    workspace.ext("convert", "slides", slides, "-d", 1, *CONVERTING)
    text = workspace.refusal(
        "convert", "slides", slides, "-d", 2, *CONVERTING, "--mine", stand_in(workspace, folds=[0])
    )
    assert "in every finished fold" in text and all(name in text for name in held_out(workspace)[1])
