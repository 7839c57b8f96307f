"""`overview.html`, as the converters write it."""

import json
import re

import numpy as np
import pytest

from nnunet_ext.imaging.overlays import from_data_url
from tests.pyramids import painted_slide, square, write_geojson, write_pyramid
from tests.workspace import load

DRAWN, GRID, SAMPLED = (0, 255, 128), (40, 40, 220), (220, 0, 110)


@pytest.fixture
def slides(workspace):
    """Five slides of three patients. Only the first says which colour tumour was drawn in."""
    folder = workspace.root / "slides"
    for number, name in enumerate(["p0_a", "p0_b", "p1_a", "p2_a", "p2_b"]):
        left = 60 + 70 * number
        write_pyramid(folder / f"{name}.tif", painted_slide([(left, 100, 120)], seed=number))
        write_geojson(folder / f"{name}.geojson", [("tumour", square(left, 100, 120))])
    first = load(folder / "p0_a.geojson")
    first["features"][0]["properties"]["classification"]["color"] = DRAWN
    (folder / "p0_a.geojson").write_text(json.dumps(first))
    return folder


def convert(workspace, slides, *options):
    small = ("--mpp", 1, "--tile", 64, "--grid-tiles", 6, "--folds", 2, "--workers", 1, "--label", "tumour=1")
    workspace.ext("convert", "slides", slides, "-d", 1, *small, "--patient-pattern", r"(p\d)", *options)
    return (workspace.raw() / "overview.html").read_text()


def slide_figures(page):
    return re.findall("<figure[^>]*>(.*?)</figure>", page.split(">Slides</h2>")[1].split("<h2")[0], re.S)


def pixels_like(url, colour):
    return np.count_nonzero(np.linalg.norm(from_data_url(url) - np.array(colour), axis=2) < 50)


def test_labels_have_their_drawn_colour_and_no_frames_and_patients_have_their_folds(workspace, slides):
    page = convert(workspace, slides, "--borders")
    assert set(re.findall(r'(#\w+)"></span>(?:tumour|border)', page)) == {"#00ff80"}
    figures = slide_figures(page)
    assert len(figures) == 5
    for figure in figures:
        labels, tiles = re.findall('src="(.*?)"', figure)
        assert pixels_like(labels, DRAWN) > 200
        # JPEG gives a few pixels of the tumour such a colour.
        assert all(pixels_like(labels, frame) < 20 and pixels_like(tiles, frame) > 200 for frame in (GRID, SAMPLED))

    for number, fold in enumerate(load(workspace.raw() / "splits_final.json")):
        patients = sorted({case[:2] for case in fold["val"]})
        assert f"Fold {number}</b> ({len(patients)})</summary>{', '.join(patients)}<" in page
        assert all(f"{patient}_a (patient {patient}, fold {number}): " in page for patient in patients)


def test_an_extended_dataset_keeps_the_picture_of_an_earlier_release(workspace, slides):
    convert(workspace, slides, "--skip", "p[01]_a")
    records = load(workspace.raw() / "slides.json")
    records["slides"]["p2_b"]["picture"] = records["slides"]["p2_b"].pop("thumbnail")["image"]
    (workspace.raw() / "slides.json").write_text(json.dumps(records))
    workspace.ext(
        "convert", "slides", slides, "-d", 2, "--extend", 1, "--skip", "p0_b", "--skip", "p2*", "--workers", 1
    )
    page = (workspace.raw(2) / "overview.html").read_text()
    figures = slide_figures(page)
    assert [figure.count("<img") for figure in figures] == [
        2,
        2,
        2,
        2,
        1,
    ] and "colours of an earlier release" in figures[4]
    key = bytes.fromhex(re.search(r'#(\w+)"></span>tumour', page)[1])
    assert all(pixels_like(re.search('src="(.*?)"', figure)[1], list(key)) > 200 for figure in figures[:4])
