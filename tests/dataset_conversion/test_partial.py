"""Slides of which only some tissue is marked."""

import math
import re

import numpy as np
import pytest

from tests.marked_slides import FIRST, OUTLINES, SMALL, stitched, stroke, write_cohort, write_slide
from tests.one_slide import feature
from tests.pyramids import square

IGNORE = 2
STROKES = [stroke("Tumor", (115, 140), (165, 140)), stroke("Other", (220, 150), (220, 250))]
MARKS = ("--label", "Tumor=1", "--label", "Other=0")


def converting(folder, *options):
    return ("convert", "slides", folder, "-d", 1, *SMALL, *options)


@pytest.mark.parametrize(("options", "width"), [((), 8), (("--line-width", 20), 20)])
def test_strokes_and_glass_are_taught_and_other_tissue_is_not(workspace, options, width):
    folder = write_cohort(workspace.root / "slides", STROKES)
    workspace.ext(*converting(folder, *MARKS, "--unlabelled", "ignore", *options))
    assert workspace.description()["labels"] == {"background": 0, "Tumor": 1, "ignore": IGNORE}
    labels = stitched(workspace, "p0_a")
    on_tissue = labels[64:-64, 64:-64]
    for label, length in ((1, 50), (0, 100)):
        assert (on_tissue == label).sum() == pytest.approx(length * width + math.pi * width**2 / 4, rel=0.03)
    assert labels[105, 170] in (IGNORE, 255) and labels[140, 250] == IGNORE
    assert labels[130, 5] == 0
    sampled = stitched(workspace, "p0_a", "sampled")
    assert set(np.unique(sampled[220:280, 330:390])) <= {IGNORE, 255}


def test_whole_partial_and_regional_slides_mix(workspace):
    folder = write_cohort(workspace.root / "slides", STROKES)
    write_slide(folder, "whole", OUTLINES[:1])
    write_slide(folder, "regional", [OUTLINES[0], feature("Box", square(80, 80, 120)), STROKES[1]])
    write_slide(folder, "normal", None, lesions=())
    options = ("--label", "Box=roi", "--complete", "whole", "--negative", "normal")
    workspace.ext(*converting(folder, *MARKS, "--unlabelled", "ignore", *options))
    assert set(np.unique(stitched(workspace, "whole")[64:-64, 64:-64])) == {0, 1}
    assert not stitched(workspace, "normal")[64:-64, 64:-64].any()
    regional = stitched(workspace, "regional")
    assert np.bincount(regional[80:200, 80:200].ravel()).tolist() == [120**2 - 80**2, 80**2]
    assert (regional[200, 220], regional[200, 240]) == (0, IGNORE)


def test_one_class_keeps_its_meaning_and_the_share_of_background_is_told(workspace):
    text = workspace.ext(*converting(write_cohort(workspace.root / "slides", OUTLINES[:1]), "--label", "Tumor=1"))
    share = int(re.search(r"(\d+)% is taught as background", text)[1])
    assert share == pytest.approx(100 - 100 * FIRST[2] ** 2 / (384 * 256), abs=1.5)
    assert "--unlabelled ignore" in text and stitched(workspace, "p0_a")[250, 360] == 0


def test_several_classes_on_little_tissue_are_ambiguous(workspace):
    folder = write_cohort(workspace.root / "slides", [OUTLINES[0], feature("Stroma", square(220, 100, 40))])
    command = converting(folder, "--label", "Tumor=1", "--label", "Stroma=2")
    assert re.search(r"leave 9\d% of the tissue unmarked.*--unlabelled ignore", workspace.refusal(*command))
    assert not list((workspace.root / "raw").glob("Dataset*"))
    workspace.ext(*command, "--unlabelled", "ignore")
    assert stitched(workspace, "p0_a")[110, 200] == 3


def test_several_classes_on_most_tissue_need_no_option(workspace):
    folder = write_cohort(workspace.root / "slides", [OUTLINES[0], feature("Stroma", square(190, 64, 256))])
    workspace.ext(*converting(folder, "--label", "Tumor=1", "--label", "Stroma=2"))
    assert stitched(workspace, "p0_a")[250, 100] == 0


def test_one_class_and_glass_are_nothing_to_learn_from(workspace):
    folder = write_cohort(workspace.root / "slides", OUTLINES)
    assert "nothing to tell" in workspace.refusal(*converting(folder, "--label", "Tumor=1", "--unlabelled", "ignore"))
