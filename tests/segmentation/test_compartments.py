"""`segment --within` on painted slides, against figures that are worked out from the painting."""

import math
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

import nnunet_ext
from nnunet_ext.segmentation.distances import distances_to, edge_pixels
from nnunet_ext.segmentation.hotspots import densest_square
from nnunet_ext.slides.geometry import Resolution
from tests.pyramids import square, write_geojson
from tests.released.archives import unpacked
from tests.segmentation.cells_in_tissue import lattice, write_models, write_slide
from tests.segmentation.test_ink import write_marked
from tests.stand_ins import write_model
from tests.viewer.test_server import tile

PAGE = Path(__file__).parents[2] / "docs" / "compartments.md"
TUMOUR, STROMA = (160, 160, 480, 480), (480, 160, 720, 480)
IN_TUMOUR, IN_STROMA = lattice(180, 180, 480, 480, 80), lattice(500, 180, 720, 480, 40)
ELSEWHERE = [(120, 130), (800, 560)]


def segment(workspace, model, output, *arguments, attempt=False):
    root = workspace.root
    run = workspace.attempt if attempt else workspace.ext
    return run("segment", "-m", root / f"{model}-model", "-o", root / output, "--exact", *arguments)


def figures(table, compartment, kind="lymphocyte", **others):
    for column, value in ({"compartment": compartment, "class": kind} | others).items():
        table = table[table[column] == value]
    (row,) = table[["objects", "compartment_area_mm2", "objects_per_mm2", "share_of_objects"]].to_numpy(float)
    return pytest.approx(row.tolist(), nan_ok=True)


def test_the_page_by_the_letter(workspace, monkeypatch):
    root, page = workspace.root, PAGE.read_text()
    monkeypatch.chdir(root)
    write_models(root)
    lymphocytes, tumour_cells = [*IN_TUMOUR, *IN_STROMA, *ELSEWHERE], lattice(220, 220, 480, 480, 80)
    write_slide(root / "slides" / "s1.tif", (880, 640), [TUMOUR], [STROMA], lymphocytes, tumour_cells, margin=32)
    write_slide(root / "slides" / "s2.tif", (320, 320), [(80, 80, 240, 240)], [], [(100, 100)], margin=32)
    write_slide(root / "slides" / "s3.tif", (320, 320), [], [(80, 80, 240, 240)], margin=32)
    (root / "patients.csv").write_text(re.search("```csv\n(.*?)```", page, re.S)[1])
    tissue, cells, view, narrower = map(shlex.split, re.findall(r"^    nnunet-ext (.*)", page, re.M))
    for command in (tissue, cells, narrower):
        workspace.ext(*command, "--exact")
    results = nnunet_ext.open_results("cells")

    table = results.compartments
    assert figures(table, "tumour", slide="s1") == [16, 0.1024, 16 / 0.1024, 0.5]
    assert figures(table, "stroma", slide="s1") == [48, 0.0768, 48 / 0.0768, 1]
    assert figures(table, "stroma", slide="s2") == [0, 0, math.nan, math.nan]
    assert figures(table, "stroma", slide="s3") == [0, 0.0256, 0, math.nan]
    assert figures(table, "tumour_centre", slide="s1") == [4, 0.12**2, 4 / 0.12**2, 0.8]
    of_first = table.query("slide == 's1' and `class` == 'lymphocyte'").set_index("compartment")
    outer = 4 * 0.32 * 0.1 + math.pi * 0.1**2
    assert of_first.loc["outer_margin", "compartment_area_mm2"] == pytest.approx(outer, rel=0.002)
    # The finder of tissue places the section's edge, on its thumbnail.
    assert of_first.query("kind == 'tissue'")["compartment_area_mm2"].sum() == pytest.approx(0.816 * 0.576, rel=0.01)

    objects = results.objects_of("s1")
    centres = shapely.points(2 * objects[["x", "y"]].to_numpy())
    assert sorted(map(tuple, shapely.get_coordinates(centres))) == sorted([*lymphocytes, *tumour_cells])
    for name, painted in (("tumour", shapely.box(*TUMOUR)), ("stroma", shapely.box(*STROMA))):
        assert objects[f"distance_to_{name}_um"].tolist() == pytest.approx(painted.distance(centres), abs=0.006)
        assert ((objects["compartment"] == name) == painted.contains(centres)).all()
    assert results.objects_of("s2")["distance_to_stroma_um"].isna().all()

    example = {}
    exec(re.search("```python\n(.*?)```", page, re.S)[1], example)
    assert example["near"]["slide"].tolist() == ["s1"] * sum(x <= TUMOUR[2] + 50 for x, _ in IN_STROMA)

    study = results.study.set_index("patient")
    first = {
        "lymphocyte_in_tumour_objects_per_mm2": 17 / 0.128,
        "lymphocyte_in_stroma_objects": 48,
        "lymphocyte_densest_mm2_objects": 66,
        "compartment_tumour_area_mm2": 0.128,
        "compartment_stroma_share_of_tumour_and_stroma": 0.375,
        "compartment_bed_stroma_share_of_tumour_and_stroma": 0,
    }
    assert study.loc["P1", list(first)].tolist() == pytest.approx(list(first.values()), rel=5e-4)
    assert math.isnan(study.loc["P2", "lymphocyte_in_tumour_objects_per_mm2"])
    assert set(re.findall(r"`((?:lymphocyte|compartment_(?:tumour|stroma|bed))_\w+)`", page)) <= set(study.columns)

    # The viewer needs nothing of the other folder.
    shutil.rmtree("tissue")
    with nnunet_ext.view(view[1], browser=False) as viewer:
        near = tile(viewer, "within/0/0/0?slide=s1")
        in_tumour, in_stroma, on_glass, cell = near[100, 100], near[100, 300], near[4, 4], near[90, 90]
        assert in_tumour[:3].tolist() == [255, 255, 0] and in_stroma[:3].tolist() == [125, 70, 0] and not on_glass[3]
        assert cell.tolist() == [0, 200, 0, 255]
        # The lattice in the stroma has 625 cells in a square millimetre, which is in the step from 400.
        assert tile(viewer, "density/0/0/0?slide=s1")[160, 300, :3].tolist() == [45, 180, 120]
        assert not tile(viewer, "density/0/0/0?slide=s1&hide=1")[160, 330, 3]


@pytest.mark.slow(warm=True)
def test_later_runs_follow_the_other_folder(workspace):
    root = workspace.root
    write_models(root)
    tumours = [(80, 80, 240, 240), (260, 80, 280, 100)]
    slide = write_slide(root / "slides" / "a.tif", (320, 320), tumours, [], [(100, 100), (270, 90)])
    other = write_slide(root / "slides" / "b.tif", (320, 320), tumours[:1], [], [(120, 100)])
    renamed = shutil.copy(slide, root / "z.tif")
    segment(workspace, "tissue", "one/tissue", renamed, other, "--min-size", 0)
    segment(workspace, "nuclei", "one/cells", slide, other, "--patient-pattern", ".")
    plain = (root / "one/cells/a/objects.csv").read_bytes()
    for within, cause in (("one/cells", "a folder of its own"), ("slides", "no folder of results")):
        assert cause in segment(workspace, "nuclei", "one/cells", "--within", root / within, attempt=True).text
    segment(workspace, "nuclei", "one/cells", "--within", root / "one/tissue")
    assert nnunet_ext.open_results(root / "one/cells").objects_of("a")["compartment"].tolist() == ["tumour"] * 2

    segment(workspace, "tissue", "one/tissue", "--min-size", 1000, "--remove", "b")
    (root / "one").rename(root / "two")
    outcome, results = (
        segment(workspace, "nuclei", "two/cells", attempt=True),
        nnunet_ext.open_results(root / "two/cells"),
    )
    assert outcome.code and "has no result in" in outcome.text
    assert figures(results.compartments, "tumour", slide="a") == [1, 0.0256, 1 / 0.0256, 1]
    assert figures(results.compartments, "tumour", slide="b") == [math.nan] * 4
    assert results.study["lacks"].tolist() == ["", "b (failed)"] and "compartment" not in results.objects_of("b")

    shutil.copytree(root / "two", root / "copy")
    assert "Give --within again" in segment(workspace, "nuclei", "copy/cells", attempt=True).text
    (root / "two/tissue").rename(root / "tissue")
    assert "--within where it now is" in segment(workspace, "nuclei", "two/cells", attempt=True).text
    segment(workspace, "tissue", "tissue", other, "--min-size", 1000)
    segment(workspace, "nuclei", "two/cells", "--within", root / "tissue")
    segment(workspace, "nuclei", "clean", slide, other, "--within", root / "tissue", "--patient-pattern", ".")
    for file in ("by_compartment.csv", "study.csv", "a/objects.csv", "b/objects.csv"):
        assert (root / "two/cells" / file).read_bytes() == (root / "clean" / file).read_bytes()

    segment(workspace, "nuclei", "two/cells", "--forget", "within")
    assert (root / "two/cells/a/objects.csv").read_bytes() == plain
    left = [
        path.name for path in (root / "two/cells").rglob("*") if re.search("compartment|margin|replaced", path.name)
    ]
    assert not left


def test_the_denominator_is_what_both_runs_looked_at(workspace):
    root = workspace.root
    write_models(root, tissue_mpp=(8, 4))
    slide = write_slide(root / "s.tif", (640, 320), [(0, 0, 640, 320)], [], lattice(20, 20, 640, 320, 40))

    def drawn(folder, *outlines):
        (root / folder).mkdir()
        return write_geojson(root / folder / "s.geojson", outlines).parent

    def box(left, top, right, bottom):
        return shapely.get_coordinates(shapely.box(left / 2, top / 2, right / 2, bottom / 2))[:-1].tolist()

    everything = drawn("everything", ("tissue", box(0, 0, 640, 320)))
    segment(
        workspace,
        "tissue",
        "tissue",
        slide,
        "--tissue",
        everything,
        "--regions",
        drawn("r", ("r", box(0, 0, 480, 320))),
    )
    upper = drawn("upper", ("tissue", box(0, 0, 640, 160)))
    regions = drawn("regions", ("large", box(160, 0, 640, 320)), ("small", box(160, 0, 320, 80)))
    segment(workspace, "nuclei", "cells", slide, "--within", root / "tissue", "--tissue", upper, "--regions", regions)
    results = nnunet_ext.open_results(root / "cells")
    assert figures(results.compartments, "tumour") == [32, 0.32 * 0.16, 625, 1]
    assert figures(results.region_compartments, "tumour", region="large") == [32, 0.32 * 0.16, 625, 1]
    assert figures(results.region_compartments, "tumour", region="small") == [8, 0.16 * 0.08, 625, 1]
    unseen = results.objects.query("x > 240")
    assert len(unseen) == 16 and (unseen["compartment"] == "").all() and unseen["distance_to_tumour_um"].isna().all()
    assert results.regions.query("`class` == 'lymphocyte'")["objects_per_mm2"].tolist() == pytest.approx([625, 625])


def test_tissue_under_ink_is_in_no_denominator_though_the_other_run_kept_it(workspace):
    write_models(workspace.root)
    slide = write_marked(workspace.root / "s.tif")
    segment(workspace, "tissue", "tissue", slide, "--keep-ink")
    segment(workspace, "nuclei", "cells", slide, "--within", workspace.root / "tissue")
    tissue, cells = (nnunet_ext.open_results(workspace.root / name) for name in ("tissue", "cells"))
    assert tissue.slides["tumour_area_mm2"][0] > 0.05
    areas = cells.compartments.query("kind == 'tissue'").groupby("compartment")["compartment_area_mm2"].first()
    assert areas["tumour"] == pytest.approx(0.0064)
    assert areas.sum() == pytest.approx(cells.slides["tissue_area_mm2"][0], rel=0.01)


def test_a_doubt_about_the_tissue_is_passed_on_and_an_edited_mask_is_never_read(workspace):
    root = workspace.root
    write_models(root)
    slide = write_marked(root / "s.tif")
    segment(workspace, "tissue", "tissue", slide)
    segment(workspace, "nuclei", "cells", slide, "--within", root / "tissue")
    results = nnunet_ext.open_results(root / "cells")
    assert results.compartments["flags"].unique().tolist() == ["ink compartments"]

    shutil.copy(root / "cells/s/mask.ome.tif", root / "tissue/s/mask.ome.tif")
    assert "mask.ome.tif was changed" in segment(workspace, "nuclei", "cells", "--margin", 50, attempt=True).text
    assert results.compartments["objects"].isna().all() and "compartment" not in results.objects_of("s")


def test_results_of_the_second_release_serve_as_compartments(workspace):
    root = unpacked(workspace, "0.2.0").root
    before = {path: path.read_bytes() for path in (root / "segmented").rglob("*") if path.is_file()}
    write_model(root / "nuclei-model")
    segment(workspace, "nuclei", "cells", root / "slides/s1.tif", "--within", root / "segmented")
    area = tifffile.imread(root / "segmented/s1/mask.ome.tif").sum() / 1e6
    assert figures(nnunet_ext.open_results(root / "cells").compartments, "Tumor", "tumor") == [1, area, 1 / area, 1]
    assert before == {path: path.read_bytes() for path in (root / "segmented").rglob("*") if path.is_file()}


def test_from_afar_the_viewer_shows_the_density_in_place_of_the_cells(workspace):
    write_models(workspace.root)
    slide = write_slide(workspace.root / "s.tif", (1200, 400), [(40, 40, 600, 360)], [], lattice(60, 60, 400, 360, 20))
    segment(workspace, "tissue", "tissue", slide)
    segment(workspace, "nuclei", "cells", slide, "--within", workspace.root / "tissue")
    with nnunet_ext.view(workspace.root / "cells", browser=False) as viewer:
        # At 4 um a pixel: among 2,500 cells a square millimetre, on the tumour's edge, and in tumour without cells.
        shown = tile(viewer, "within/1/0/0?slide=s")[50, [55, 149, 145]]
    assert shown[:2, :3].tolist() == [[200, 220, 45], [255, 255, 0]] and not shown[2, 3]


def test_an_arrays_cores_have_their_own_patients(workspace):
    root = workspace.root
    write_models(root)
    tumours, cells = [(40, 40, 120, 120), (200, 40, 240, 120), (520, 40, 600, 120)], [(60, 60), (220, 60), (220, 100)]
    slide = write_slide(root / "tma.tif", (640, 160), tumours, [], [*cells, (340, 80), (540, 60)])
    (root / "cores").mkdir()
    names = ("A-1", "A-2", "B-1", "control")
    write_geojson(root / "cores/tma.geojson", [(name, square(80 * at + 4, 4, 72)) for at, name in enumerate(names)])
    table = root / "patients.csv"
    table.write_text("slide,region,patient\ntma,A-1,PA\ntma,a-2,pa\ntma,B-1,PB\ntma,B-2,PB\ntma,C-1,PC\n")
    assert "--regions" in segment(workspace, "tissue", "tissue", slide, "--groups", table, attempt=True).text
    segment(workspace, "tissue", "tissue", slide)
    options = ("--regions", root / "cores", "--groups", table, "--within", root / "tissue")
    said = segment(workspace, "nuclei", "cells", slide, *options)
    assert "count for none: control" in said and "lacks: B-2, C-1" in said
    results = nnunet_ext.open_results(root / "cells")
    expected = {
        "patient": ["PA", "PB", "PC"],
        "cores": [2, 1, 0],
        "lacks": ["", "core B-2 of tma", "core C-1 of tma"],
        "lymphocyte_objects": [3, 1, None],
        "lymphocyte_densest_mm2_objects": [2, 1, None],
        "compartment_tumour_area_mm2": [0.0096, 0, None],
        "lymphocyte_in_tumour_objects_per_mm2": [312.5, None, None],
    }
    pd.testing.assert_frame_equal(results.study[list(expected)], pd.DataFrame(expected), check_dtype=False)
    assert figures(results.compartments, "tumour", patient="PA") == [3, 0.0096, 312.5, 1]
    assert results.objects.query("region == 'B-1'")["distance_to_tumour_um"].isna().all()

    # A region of the body is no core.
    table.write_text("slide,region,patient\ntma,colon,PA\n")
    segment(workspace, "nuclei", "cells")
    assert results.study[["patient", "lymphocyte_objects"]].to_numpy().tolist() == [["PA", 5]]
    assert results.objects.query("region == 'B-1'")["distance_to_tumour_um"].tolist() == [100]


def test_distances_and_the_densest_square_equal_those_of_trying_all():
    random = np.random.default_rng(0)
    for share in (0.001, 0.05, 0.7):
        mask = (random.random((50, 70)) < share).astype(np.uint8)
        points = random.random((200, 2)) * (70, 50)
        points = points[mask[tuple(points.astype(int).T[::-1])] == 0]
        y, x = np.nonzero(mask)
        painted = shapely.multipolygons(shapely.box(3 * x, y / 2, 3 * (x + 1), (y + 1) / 2))
        edge = np.argwhere(edge_pixels(mask))[:, ::-1].astype(np.int32)
        found = distances_to(edge, points, Resolution(3, 0.5))
        assert found == pytest.approx(painted.distance(shapely.points(points * (3, 0.5))))
    for count in (1, 2, 7, 30, 120):
        points = 100.0 * random.integers(40, size=(count, 2))
        across, down = ((axis >= axis[:, None]) & (axis < axis[:, None] + 1000) for axis in points.T)
        most, centre = densest_square(points)
        assert most == (across.astype(int) @ down.T).max() == (np.abs(points - centre) < 500).all(axis=1).sum()
