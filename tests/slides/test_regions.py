"""Which objects of a file `segment --regions` takes for regions. The slide has tumour from 100 to 200 on both axes."""

import json

import pytest
import shapely

from nnunet_ext.slides.regions import Region
from nnunet_ext.storage.tables import read_table
from tests.one_slide import feature, segmenting, slide_folder, write_features
from tests.pyramids import NORMAL, TUMOUR, painted_slide, square, write_asap
from tests.stand_ins import STROMA, write_model


def core(name, left, top, side=60, **properties):
    return feature(None, square(left, top, side), **{"objectType": "tmaCore", "name": name} | properties)


# Each holds a corner of the tumour: of 30 x 30, 40 x 30 and 30 x 20 pixels.
A1, A2, B1 = core("A-1", 70, 70, isMissing=False), core("A-2", 160, 70), core("B-1", 70, 180)
SECTION = feature("Section", square(50, 50, 200))
BOX = feature("Reviewed", square(40, 40, 240))
CELL = feature("Lymphocyte", square(110, 110, 8), objectType="cell")
DRAFT = feature("tumor", name="1 (draft 9f2c)")
POINT = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [90, 90]}, "properties": {"name": "Pin"}}


@pytest.fixture
def folder(workspace):
    slide_folder(workspace)
    (workspace.root / "regions").mkdir()
    return workspace.root / "regions"


def command(workspace):
    return segmenting(workspace, "--exact", "--workers", 1, "--regions", workspace.root / "regions")


def measured(workspace):
    """Square micrometres of tumour by region, and the slide's row."""
    workspace.ext(*command(workspace))
    rows = [row for row in read_table(workspace.root / "out" / "by_region.csv") if row["class"] == "tumor"]
    (slide,) = read_table(workspace.root / "out" / "summary.csv")
    return {row["region"]: round(float(row["area_mm2"]) * 1e6) for row in rows}, slide


# The file's objects, the tumour in each region, and what the warning says.
READ = {
    "cores beside an annotation": (
        [A1, A2, feature(None, square(100, 100, 20), name="fold")],
        {"A-1": 900, "A-2": 1200, "fold": 400},
        [],
    ),
    "cores with holes": (
        [A1, A2, feature("Ignore*", square(100, 100, 10)), feature("Exclusion", square(170, 100, 20))],
        {"A-1": 800, "A-2": 800},
        [],
    ),
    "a hole by itself": ([A1, feature("Ignore*", square(150, 150, 40))], {"A-1": 900}, []),
    "missing cores": (
        [A1, core("A-2", 160, 70, isMissing=True), core("B-1", 70, 180, isMissing="true")],
        {"A-1": 900},
        ["marked as missing (A-2, B-1)"],
    ),
    "cores of QuPath 0.2": (
        [feature(None, square(x, 70, 60), isMissing=x == 160) | {"id": "TMACoreObject"} for x in (70, 160)],
        {"region": 900},
        ["missing (one at x 190 and y 100)"],
    ),
    "missing cores off the slide": (
        [A1, core("A-2", 900, 70, 300, isMissing=True), core("A-3", 1300, 70, 300, isMissing=True)],
        {"A-1": 900},
        ["missing (A-2, A-3)"],
    ),
    "an annotation in a missing core": (
        [A1, core("A-2", 160, 70, isMissing=True, childObjects=[feature("Nest", square(170, 100, 20))])],
        {"A-1": 900, "Nest": 400},
        ["inside a missing core (Nest), which are measured"],
    ),
    "cores under holes": (
        [A1, A2, B1, feature("Ignore*", square(150, 60, 80)), feature("Exclusion", square(60, 170, 80))],
        {"A-1": 900},
        ["cover wholly (A-2, B-1)"],
    ),
    "a field under a hole": (
        [*(feature("Field", square(x, 100, 20)) for x in (100, 140, 180)), feature("Ignore*", square(130, 90, 40))],
        {"Field 1": 400, "Field 3": 400},
        ["cover wholly (Field 2)"],
    ),
    "an island": (
        [SECTION, feature("Exclusion", square(110, 110, 40)), feature("Island", square(120, 120, 10))],
        {"Section": 10_000 - 1600, "Island": 100},
        ["inside an Exclusion (Island), which are measured"],
    ),
    "small objects in a core": (
        [core("A-1", 70, 70, childObjects=[CELL, CELL]), feature("Ignore*", objectType="tile"), POINT],
        {"A-1": 900},
        ["cells, detections or tiles (2 Lymphocyte, 1 Ignore*)", "points or open lines (1 Pin)"],
    ),
    "a corrected file": (
        [A1, BOX, DRAFT, CELL, feature("tumor", objectType="detection", measurements={"nnunet-ext ID": 2})],
        {"A-1": 900},
        ["Reviewed boxes (1)", "a model drafted (2 tumor)", "1 Lymphocyte"],
    ),
    "a draft that was made a hole": (
        [SECTION, feature("Ignore*", square(100, 100, 50), name="1 (draft 9f2c)")],
        {"Section": 7500},
        [],
    ),
    "a bed by another name": (
        [feature("Bed of the tumour")],
        {"Bed of the tumour": 10_000},
        ["'Bed of the tumour', but no tumour bed"],
    ),
}


@pytest.mark.parametrize("case", READ)
def test_regions_are_measured_and_all_else_is_named(workspace, folder, case):
    features, expected, phrases = READ[case]
    write_features(folder / "a.geojson", *features)
    areas, slide = measured(workspace)
    assert areas == expected
    assert [phrase for phrase in phrases if phrase not in slide["warning"]] == []
    assert ("a.geojson" in slide.get("warning", "")) == bool(phrases)


REFUSED = {
    "nothing": ([], "has no region. Draw a region"),
    "cells": ([CELL], "only cells, detections or tiles (1 Lymphocyte). Draw a region"),
    "drafts": ([DRAFT], "only outlines that a model drafted (1 tumor). Draw a region"),
    "boxes": ([BOX, DRAFT], "To measure in a Reviewed box, give it another class"),
    "points": ([POINT], "only points or open lines (1 Pin)"),
    "missing cores": ([core("A-1", 70, 70, isMissing=True)], "only cores that are marked as missing (A-1). Mark"),
    "holes": ([feature("Ignore*")], "only holes (Ignore*). Draw a region around"),
    "covered": ([feature("Field"), feature("Ignore*", square(90, 90, 120))], "cover wholly (Field). Redraw"),
    "an unclear core": ([core("A-1", 70, 70, isMissing="maybe")], "isMissing is 'maybe'"),
    "a misplaced core": ([core("A-1", 900, 900), DRAFT], "lies outside a.tif"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_without_a_usable_region_is_refused_with_its_cause(workspace, folder, case):
    features, phrase = REFUSED[case]
    write_features(folder / "a.geojson", *features)
    message = " ".join(workspace.refusal(*command(workspace)).split())
    assert "a.geojson" in message and phrase in message


@pytest.mark.parametrize("name", ["outlines.geojson", "outlines.xml"])
def test_a_models_own_outlines_are_neither_regions_nor_holes(workspace, folder, name):
    pixels = painted_slide([(100, 100, 100)], (384, 320), 32)
    pixels[140:160, 140:160] = NORMAL
    slide_folder(workspace, pixels)
    workspace.ext(*segmenting(workspace, "--exact", "--asap"))
    drafted = (workspace.root / "out" / "a" / name).read_text()
    if name.endswith("xml"):
        own = write_asap(folder / "a.xml", [("Section", square(50, 50, 200))]).read_text()
        section = own[own.index("<Annotation ") : own.index("</Annotations>")]
        (folder / "a.xml").write_text(drafted.replace("</Annotations>", f"{section}</Annotations>"))
    else:
        write_features(folder / "a.geojson", *json.loads(drafted)["features"], SECTION)
    areas, slide = measured(workspace)
    assert list(areas.values()) == [100**2 - 20**2] and "a model drafted (1 tumor" in slide["warning"]
    (row,) = read_table(workspace.root / "out" / "by_region.csv")
    assert float(row["region_area_mm2"]) == pytest.approx(0.04)


def test_what_lies_outside_the_bed_is_no_bed(workspace, folder):
    pixels = painted_slide([], (384, 320), 32)
    pixels[100:140, 100:200], pixels[140:150, 100:200], pixels[100:180, 240:320] = TUMOUR, STROMA, STROMA
    slide_folder(workspace, pixels)
    write_model(workspace.root / "model", names=("tumor", "stroma"))
    bed = feature("Region", square(90, 90, 120), name="Tumour bed")
    write_features(folder / "a.geojson", bed, feature("Region", square(230, 90, 100), name="Outside tumour bed"))
    _, slide = measured(workspace)
    assert slide["bed_source"] == "drawn"
    assert float(slide["bed_stroma_share_of_tumour_and_stroma"]) == pytest.approx(1000 / 5000)


BEDS = ["Tumour bed", "tumor_bed", "TumorBed", "BED", "Bed2", "tumor-bulk", "Tumour bulk 12", "Tumor: Bed", "bed (2)"]
OTHERS = ["Outside tumour bed", "non-bed", "Tumour bed margin", "Bed +500", "Embedded", "Nail bed", "Bulk", "Tumour"]


@pytest.mark.parametrize("text", BEDS + OTHERS)
def test_a_bed_is_called_that_and_nothing_more(text):
    box = shapely.box(0, 0, 1, 1)
    assert Region(text, "Region", box).is_tumour_bed == Region("Left", text, box).is_tumour_bed == (text in BEDS)
