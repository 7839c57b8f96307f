"""The commands of `docs/loop.md`, with only a smaller network and budget."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import shapely

from nnunet_ext.storage.tables import read_table
from tests.encoders import tiny_convnext
from tests.marked_slides import SECOND, held_out, stitched, stroke, write_slide
from tests.one_slide import feature, write_features
from tests.pyramids import square
from tests.workspace import load

PAGE = Path(__file__).parents[2] / "docs" / "loop.md"
MARKS = [stroke("Gland", (115, 140), (165, 140)), stroke("Other", (220, 100), (220, 280))]
BUDGET = ("epochs=3", "iterations_per_epoch=10", "batch_size=4", "patch_size=64", "validation_iterations=1")


def correct(root, slide):
    """As a person would, in one box, which is returned."""
    drafts = load(root / "drafts" / slide / "outlines.geojson")["features"]
    boxes = [feature("Reviewed", square(310, 200, 100))]
    box = shapely.geometry.shape(boxes[0]["geometry"])
    kept = [each for each in drafts if not box.intersects(shapely.geometry.shape(each["geometry"]))]
    drawn = [feature("Gland", square(*SECOND))]
    (root / "corrected").mkdir()
    write_features(root / "corrected" / f"{slide}.geojson", *MARKS, *kept, *drawn, *boxes)
    return box


@pytest.mark.slow
def test_the_page_by_the_letter(workspace, monkeypatch):
    root = workspace.root
    monkeypatch.chdir(root)
    (root / "marks").mkdir()
    for number in range(5):
        write_slide(root / "slides", f"s{number}", None)
        write_features(root / "marks" / f"s{number}.geojson", *MARKS)
    (root / "patients.csv").write_text("case,patient\n" + "".join(f"s{n},P{n}\n" for n in range(5)))
    page = PAGE.read_text()
    convert, train, segment, extend, tune = map(shlex.split, re.findall(r"^    nnunet-ext (.*)", page, re.M))
    add, mine = map(shlex.split, re.findall(r"^nnunet-ext (.*)", page, re.M))

    workspace.ext(*convert)
    workspace.ext(*train, "--folds", 0, *(f"--set={each}" for each in (*tiny_convnext(root)[0], *BUDGET)))
    workspace.ext(*segment)
    # Fold 0, the only one trained, cannot learn from a slide that it holds out.
    correct(root, min(held_out(workspace)[0]))
    assert "0 in fold 0" in workspace.ext(*extend)
    assert "Fold 0 has no new tile" in workspace.refusal(*tune, "--folds", 0)
    shutil.rmtree(root / "corrected")
    slide = min(held_out(workspace)[1])
    left, top, right, bottom = map(int, correct(root, slide).bounds)
    workspace.ext(*extend, "--overwrite")
    assert (stitched(workspace, slide, "sampled", 2)[top:bottom, left:right] < 2).all()
    assert held_out(workspace, 2)[0] == held_out(workspace)[0]

    assert re.search(r"New tiles to train on: [1-9]\d* in fold 0\.", workspace.ext(*tune, "--folds", 0))
    report = workspace.model("nnUNetTrainerPretrained", "glands-tuned", 2).parent / "report"
    assert {row["model"] for row in read_table(report / "comparison.csv")} == {"glands-tuned", "before glands-tuned"}
    assert "only what was marked" in (report / "report.html").read_text()
    assert "Train its other folds first" in workspace.refusal(*mine)

    write_slide(root / "more-slides", "s5", None)
    write_features(root / "more-slides" / "s5.geojson", *MARKS)
    (root / "more-patients.csv").write_text("slide,patient\ns5,P5\n")
    workspace.ext(*add)
    assert set().union(*held_out(workspace, 3)) == {f"s{number}" for number in range(6)}
