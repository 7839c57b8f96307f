import pytest

from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.resolution import StatedResolution, decide_resolutions
from tests.one_slide import PIXELS, areas, segmenting
from tests.pyramids import write_pyramid


@pytest.fixture
def slides(workspace):
    folder, tiles = workspace.root / "slides", {"S-01": 128, "S-02": 64}
    return [write_pyramid(folder / f"{name}.tif", PIXELS, mpp=2, tile=tile) for name, tile in tiles.items()]


def with_rows(workspace, rows):
    (workspace.root / "mpp.csv").write_text(f"slide,mpp\n{rows}")
    return segmenting(workspace, "--override-mpp", workspace.root / "mpp.csv")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("S-01,1\nS_02,1", "match no slide (S_02), and no row for S-02"),
        ("S-01,1\nS-01.tif,2", "gives S-01 two resolutions"),
        ("", "lists no slide"),
    ],
)
def test_a_row_that_may_miss_its_slide_is_refused(workspace, slides, rows, cause):
    assert cause in workspace.refusal(*with_rows(workspace, rows))


def test_a_cohorts_table_serves_a_batch_whose_slides_all_have_a_row(workspace, slides):
    assert "were not used: S-03" in workspace.ext(*with_rows(workspace, "S-01,1\nS-02,1\nS-03,4"))
    assert areas(workspace) == {"S-01": 10_000, "S-02": 10_000}


def test_the_rows_of_other_known_slides_are_not_stray(slides):
    stated = StatedResolution({"skipped.svs": Resolution(1, 1)})
    decided = decide_resolutions(list(map(SlideFile.at, slides)), stated, also_known=["Skipped", "Skipped.svs"])
    assert list(decided.of.values()) == [Resolution(2, 2)] * 2 and not decided.notes
