"""`convert slides --extend`, with outlines that a person drew."""

import shutil

import numpy as np
import pytest

from tests.marked_slides import OUTLINES, SMALL, held_out, stitched, write_cohort, write_slide
from tests.one_slide import write_features


@pytest.fixture
def slides(workspace):
    folder = write_cohort(workspace.root / "slides", OUTLINES[:1])
    workspace.ext("convert", "slides", folder, "-d", 1, *SMALL, "--label", "Tumor=1", "--patient-pattern", r"p\d")
    return folder


def extending(folder, *options, old=1):
    return ("convert", "slides", folder, "-d", old + 1, "--extend", old, "--workers", 1, *options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_new_slides_need_neither_the_old_ones_nor_their_options(workspace, slides):
    before = contents(workspace.raw())
    shutil.rmtree(slides)
    for name in ("p1_b", "p7_a", "p8_a"):
        write_slide(slides, name)
    workspace.ext(*extending(slides))
    assert contents(workspace.raw()) == before
    assert np.array_equal(stitched(workspace, "p2_a", dataset_id=2), stitched(workspace, "p2_a"))
    assert (stitched(workspace, "p7_a", dataset_id=2) == 1).sum() == 80**2 + 60**2
    for old, new in zip(held_out(workspace), held_out(workspace, 2), strict=True):
        assert old <= new and ("p1_b" in new) == ("p1_a" in old)
    assert sorted(len(fold & {"p7_a", "p8_a"}) for fold in held_out(workspace, 2)) in ([1, 1], [0, 2])
    manifest = workspace.manifest(2)
    for fold in workspace.folds(2):
        trained, scored = ({manifest[case]["patient"] for case in fold[part]} for part in ("train", "val"))
        assert not trained & scored and len(trained | scored) == 6


def test_one_corrected_slide_among_untouched_ones_is_replaced(workspace, slides):
    assert "No slide has an annotation that" in workspace.refusal(*extending(slides))
    (workspace.root / "corrected").mkdir()
    write_features(workspace.root / "corrected" / "p3_a.geojson", *OUTLINES)
    workspace.ext(*extending(slides, "--annotations", workspace.root / "corrected"))
    assert [(stitched(workspace, f"p{n}_a", dataset_id=2) == 1).sum() for n in range(4)] == [6400] * 3 + [10_000]
    assert held_out(workspace, 2) == held_out(workspace)
    assert len(list((workspace.raw(2) / "imagesTr").iterdir())) == len(workspace.manifest(2))


def test_test_patients_stay_out_of_training(workspace, slides):
    workspace.ext(*extending(write_slide(workspace.root / "test", "p9_a"), "--test-only"))
    workspace.ext(*extending(write_slide(workspace.root / "more", "p9_b"), old=2))
    rows = workspace.manifest(3).values()
    assert {row["slide"] for row in rows if row["split"] == "test"} == {"p9_a", "p9_b"}
    assert not [case for fold in workspace.folds(3) for case in fold["train"] if case.startswith("p9")]


def test_mix_ups_are_refused(workspace, slides):
    renamed = workspace.root / "renamed"
    renamed.mkdir()
    for ending in (".tif", ".geojson"):
        shutil.copy(slides / f"p0_a{ending}", renamed / f"p5_a{ending}")
    assert "p5_a is the dataset's p0_a" in workspace.refusal(*extending(renamed))
    other = write_slide(workspace.root / "other", "p0_a", lesions=[(100, 100, 80)])
    assert "another slide than the dataset's" in workspace.refusal(*extending(other))
    assert "--mpp cannot differ" in workspace.refusal(*extending(renamed, "--mpp", 2))
    assert not list((workspace.root / "raw").glob("Dataset002*"))
