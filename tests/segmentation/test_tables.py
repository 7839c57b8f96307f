import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw

import nnunet_ext
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.reading import read_outlines
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.storage.tables import read_table
from tests.pyramids import NORMAL, TUMOUR, square, write_asap, write_geojson, write_pyramid
from tests.scanners import write_leica
from tests.stand_ins import STROMA, write_model
from tests.workspace import load


def picture(tumour=(), stroma=(), size=(600, 400)):
    """Tissue from edge to edge, with rectangles of (left, top, width, height)."""
    pixels = np.full((size[1], size[0], 3), NORMAL, np.uint8)
    for colour, boxes in ((STROMA, stroma), (TUMOUR, tumour)):
        for left, top, width, height in boxes:
            pixels[top : top + height, left : left + width] = colour
    return pixels


@pytest.fixture
def cohort(workspace):
    """Writes slides, and segments them all with a model that knows their colours."""

    class Cohort:
        slides, output, drawn = (workspace.root / name for name in ("slides", "out", "drawn"))
        drawn.mkdir()

        def add(self, name, pixels, mpp=1):
            return write_pyramid(self.slides / f"{name}.tif", pixels, mpp=mpp, downsamples=[1])

        def command(self, *options, names=("tumour", "stroma"), mpp=1):
            model = workspace.root / "model"
            if not model.exists():
                write_model(model, names=names, mpp=(mpp, mpp))
            return "segment", self.slides, "-m", model, "-o", self.output, "--exact", "--workers", 1, *options

        def segment(self, *options, **model):
            workspace.ext(*self.command(*options, **model))
            return nnunet_ext.open_results(self.output)

    return Cohort()


def test_objects_are_measured_in_micrometres_and_are_the_same_in_the_geojson(cohort):
    image = Image.fromarray(picture(stroma=[(0, 0, 100, 40)]))
    ImageDraw.Draw(image).ellipse((300, 100, 499, 299), TUMOUR)
    cohort.slides.mkdir()
    write_leica(cohort.slides / "s.scn", np.asarray(image), origin=(30, 50))
    results = cohort.segment("--override-mpp", 0.5, names=("=tumour", "stroma"), mpp=0.5)
    disc = results.objects.set_index("class").loc["=tumour"]
    assert (disc["x"], disc["y"], disc["slide"], disc["region"]) == (400, 200, "s", "")
    measured = disc[["area_um2", "perimeter_um", "long_axis_um", "minor_axis_um", "circularity"]].tolist()
    assert measured == pytest.approx([math.pi * 50**2, math.pi * 100, 100, 100, 1], rel=0.012)
    assert 0.9 < disc["probability"] <= 1
    assert ",'=tumour," in (cohort.output / "s" / "objects.csv").read_text()

    features = load(cohort.output / "s" / "outlines.geojson")["features"]
    for feature, row in zip(features, results.objects.to_dict("records"), strict=True):
        properties, outline = feature["properties"], shapely.geometry.shape(feature["geometry"])
        assert (properties["name"].partition(" (draft ")[0], properties["objectType"]) == (str(row["id"]), "annotation")
        assert properties["measurements"]["nnunet-ext ID"] == row["id"]
        assert all(properties["measurements"][key] == row[key] for key in ("area_um2", "solidity", "probability"))
        assert outline.centroid.coords[0] == pytest.approx((row["x"], row["y"]), abs=0.5)
        assert len(outline.exterior.coords) < 70


def test_many_small_objects_are_detections_and_still_read_back(cohort):
    nuclei = [(10 + 20 * column, 10 + 20 * row, 8, 8) for column in range(12) for row in range(10)]
    cohort.add("s", picture(tumour=nuclei, stroma=[(300, 0, 100, 100)]))
    objects = cohort.segment().objects
    assert objects.groupby("class")["touches_edge"].sum().to_dict() == {"tumour": 0, "stroma": 1}
    file = cohort.output / "s" / "outlines.geojson"
    every = [each["properties"] for each in load(file)["features"]]
    kinds = {(each["classification"]["name"], each["objectType"]) for each in every}
    assert kinds == {("tumour", "detection"), ("stroma", "annotation")}
    assert (
        len(SlideLabels(Labelling.drawn(read_outlines(file), ClassMap.parse(["tumour=1", "stroma=2"]))).objects) == 121
    )


def test_tables_depend_neither_on_the_block_size_nor_on_processes(cohort, workspace, monkeypatch):
    corners = np.random.default_rng(0).integers(0, 1100, (60, 2))
    boxes = [(left, top // 2, 90, 70) for left, top in corners.tolist()]
    cohort.add("s", picture(boxes[:30], boxes[30:], (1200, 640)))
    write_geojson(cohort.drawn / "s.geojson", [("a", [(3, 5), (1190, 40), (700, 630)]), ("b", square(400, 300, 300))])
    tables = []
    for size in (512, 2048):
        cohort.output = workspace.root / f"out{size}"
        cohort.segment("--block-size", size, "--regions", cohort.drawn)
        files = ("s/objects.csv", "s/outlines.geojson", "by_region.csv", "summary.csv")
        tables.append([(cohort.output / name).read_text() for name in files])
    assert tables[0] == tables[1] and tables[0][0].count("\n") > 10


def feature(name, kind, *outlines):
    geometry = {"type": "MultiPolygon", "coordinates": [[[*points, points[0]]] for points in outlines]}
    return {"type": "Feature", "geometry": geometry, "properties": {"name": name, "classification": {"name": kind}}}


def test_each_region_is_measured_apart_and_nothing_outside_them(cohort):
    tumour = [(20, 20, 50, 40), (120, 20, 60, 30), (500, 300, 50, 50), (330, 30, 20, 20)]
    cohort.add("s", picture(tumour, stroma=[(20, 100, 100, 20)]))
    regions = [
        feature("Left", "Core", square(0, 0, 150)),
        feature(None, "Tumor bed", square(10, 10, 100)),
        feature("=Two", "Core", square(300, 0, 100), square(300, 200, 100)),
    ]
    (cohort.drawn / "s.geojson").write_text(json.dumps(regions))
    write_geojson(cohort.slides / "s.geojson", [("tumour", square(20, 20, 40)), ("tumour", square(500, 300, 50))])
    results = cohort.segment("--regions", cohort.drawn, "--annotations", cohort.slides)

    rows = results.regions.set_index(["region", "class"])
    assert (rows["area_mm2"] * 1e6).round().to_dict() == {
        ("Left", "tumour"): 2000 + 900,
        ("Left", "stroma"): 2000,
        ("Tumor bed", "tumour"): 2000,
        ("Tumor bed", "stroma"): 900,
        ("=Two", "tumour"): 400,
        ("=Two", "stroma"): 0,
    }
    assert rows.loc["Left", "tumour"][["objects", "tumour_to_stroma"]].tolist() == pytest.approx([1, 1.45])
    assert rows.loc["=Two", "tumour"][["region_area_mm2", "share_of_tissue"]].tolist() == pytest.approx([0.02, 0.02])
    objects = results.objects.query("`class` == 'tumour'").set_index("area_um2")
    assert objects["region"].to_dict() == {2000: "Tumor bed", 900: "", 400: "=Two"}
    assert objects["touches_edge"].to_dict() == {2000: 0, 900: 1, 400: 0}
    (slide,) = results.slides.to_dict("records")
    assert (slide["bed_source"], slide["bed_tumour_to_stroma"]) == ("drawn", pytest.approx(2000 / 900))
    assert slide["tissue_area_mm2"] == pytest.approx(0.0425)
    # The tumour outside the regions is not counted as missed.
    assert slide["dice_tumour"] == pytest.approx(2 * 1600 / (1600 + 3300))

    write_geojson(cohort.drawn / "s.geojson", [("Core", square(480, 280, 100))])
    assert cohort.segment("--regions", cohort.drawn).objects["area_um2"].tolist() == [2500]


@pytest.mark.parametrize(
    ("kind", "names"),
    [("asap", ["core 1", "core 2"]), ("white", ["region 1", "region 2"]), ("values", ["value 3", "value 7"])],
)
def test_regions_in_other_formats(cohort, kind, names):
    cohort.add("s", picture([(20, 20, 60, 60), (320, 20, 30, 30)]))
    if kind == "asap":
        outlines = [("core", square(0, 0, 100)), ("core", square(300, 0, 100)), ("Exclusion", square(40, 40, 20))]
        write_asap(cohort.drawn / "s.xml", outlines)
    else:
        mask = np.zeros((200, 300), np.uint8)
        mask[:50, :50], mask[:50, 150:200] = (255, 255) if kind == "white" else (3, 7)
        mask[20:30, 20:30] = 0
        Image.fromarray(mask).save(cohort.drawn / "s.png")
    rows = cohort.segment("--regions", cohort.drawn).regions.query("`class` == 'tumour'")
    assert dict(zip(rows["region"], rows["area_mm2"] * 1e6, strict=True)) == pytest.approx(
        dict(zip(names, (3200, 900), strict=True))
    )


def test_missing_or_misplaced_regions_are_refused_and_lose_nothing(cohort, workspace):
    cohort.add("s", picture([(20, 20, 60, 60)]))
    cohort.segment()
    assert "s.tif: has no regions in" in workspace.refusal(*cohort.command("--regions", cohort.drawn))
    write_geojson(cohort.drawn / "s.geojson", [("core", square(5000, 5000, 100))])
    assert "lies outside s.tif" in workspace.refusal(*cohort.command("--regions", cohort.drawn))
    assert (cohort.output / "s" / "objects.csv").is_file()


def test_the_derived_bed_leaves_out_distant_stroma_and_classes_can_be_named_afterwards(cohort, workspace):
    # At 4 um a pixel: two nests with 80 um of stroma between them, a third 1 mm away, and stroma all round.
    nests = [(100, 100, 40, 200), (160, 100, 40, 200), (460, 100, 40, 40)]
    cohort.add("s", picture(nests, stroma=[(0, 0, 600, 400)]), mpp=4)
    model = {"names": ("carcinoma", "desmoplasia"), "mpp": 4}
    assert "tumour_to_stroma" not in cohort.segment(**model).slides
    predicted = (cohort.output / "s" / "mask.ome.tif").stat().st_mtime_ns
    (slide,) = cohort.segment("--tumour", "Carcinoma", "--stroma", "desmoplasia").slides.to_dict("records")
    assert (cohort.output / "s" / "mask.ome.tif").stat().st_mtime_ns == predicted
    assert slide["stroma_share_of_tumour_and_stroma"] == pytest.approx(1 - 17_600 / 240_000)
    assert (slide["bed_source"], slide["bed_tumour_mm2"]) == ("derived", pytest.approx(17_600 * 16e-6))
    assert slide["bed_stroma_share_of_tumour_and_stroma"] == pytest.approx(4000 / 21_600, abs=0.005)
    bed = read_outlines(cohort.output / "s" / "tumour_bed.geojson")
    # QuPath refuses a class without a colour.
    assert len(bed.shapes) == 2 and bed.colours.keys() == bed.names
    assert "--tumour nests is no class" in workspace.refusal(*cohort.command("--tumour", "nests"))
    assert "with --tumour" in workspace.refusal(*cohort.command("--lymph-nodes", "--forget", "tumour"))


def test_a_nodes_category_goes_by_the_longest_deposit_and_not_the_largest(cohort):
    deposits = {
        "P1_a": [],
        "P1_b": [(20, 20, 30, 30)],
        "P2_a": [(20, 20, 30, 30), (20, 100, 60, 4)],
        "P2_b": [(20, 20, 200, 200), (20, 300, 510, 4)],
    }
    for name, boxes in deposits.items():
        cohort.add(name, picture(boxes), mpp=4)
    cohort.add("P3_glass", np.full((200, 200, 3), 243, np.uint8), mpp=4)
    results = cohort.segment("--lymph-nodes", "--patient-pattern", r"P\d", names=("metastasis",), mpp=4)
    categories = ["negative", "isolated tumour cells", "micrometastasis", "macrometastasis", ""]
    assert results.slides["node_category"].tolist() == categories
    assert results.slides["largest_deposit_mm"][:4].tolist() == pytest.approx([0, 0.17, 0.24, 2.04], abs=0.008)
    assert results.patients["node_category"].tolist() == ["isolated tumour cells", "macrometastasis", ""]


def test_patients_are_summed_from_areas_and_scored_by_class(cohort, workspace):
    cohort.add("a", picture([(0, 0, 100, 100)], [(200, 0, 10, 10)]))
    cohort.add("b", picture([(0, 0, 10, 10)], [(200, 0, 100, 200)]))
    cohort.add("c", picture([(0, 0, 100, 100)], [(200, 0, 4, 4)]))
    for name, side in zip("abc", (100, 20, 80), strict=True):
        write_geojson(cohort.drawn / f"{name}.geojson", [("tumour", square(0, 0, side))])
    write_geojson(cohort.drawn / "a.geojson", [("tumour", square(0, 0, 100)), ("stroma", square(200, 0, 10))])
    groups = workspace.root / "groups.csv"
    groups.write_text("Slide ID;Patient\na.tif;007\nb;007\n")
    assert "has no row for c" in workspace.refusal(*cohort.command("--groups", groups))
    groups.write_text(groups.read_text() + "c;8\n")
    results = cohort.segment("--groups", groups, "--annotations", cohort.drawn)

    rows = results.patients.set_index(["patient", "class"])
    first = rows.loc["007", "tumour"]
    assert first[["slides", "objects", "area_mm2"]].tolist() == pytest.approx([2, 2, 0.0101])
    assert first["tumour_to_stroma"] == pytest.approx(10_100 / 20_100)
    assert first["dice"] == pytest.approx(2 * 10_100 / (10_100 + 10_400))
    last = results.slides.iloc[2]
    assert last[["dice", "dice_tumour", "dice_stroma"]].tolist() == pytest.approx([6400 / 16_400, 12_800 / 16_400, 0])
    figures = load(cohort.output / "scores.json")["agreement"]
    assert figures["slide"]["tumour"]["bias"] == pytest.approx((0 - 300 + 3600) / 3e6)
    assert figures["patient"]["tumour"]["bias"] == pytest.approx((-300 / 2 + 3600) / 2e6)
    assert len(results.agreement) == 2 * (3 + 2)
    assert "Annotated (mm²)" in (cohort.output / "figures" / "agreement_by_patient.svg").read_text()

    # A slide of an earlier run still counts for its patient, and a failed one may be anybody's.
    (cohort.slides / "a.tif").unlink()
    assert cohort.segment("--groups", groups).patients["slides"].tolist() == [2, 2, 1, 1]
    assert len(cohort.segment().agreement) == 2 * (3 + 2)
    (cohort.slides / "d.svs").write_bytes(b"II*\0" + bytes(99))
    workspace.refusal(*cohort.command("--groups", groups))
    assert {row["lacks"] for row in read_table(cohort.output / "by_patient.csv")} == {"perhaps d"}
    assert len(read_table(cohort.output / "summary.csv")) == 4


def test_circularity_differs_from_qupaths_as_the_manual_says(cohort):
    rows, columns = np.ogrid[:400, :900]
    small, large, ring = (np.hypot(rows - 200, columns - x) for x in (50, 200, 450))
    pixels = picture(size=(900, 400))
    oval = np.hypot(rows - 200, (columns - 700) / 2) <= 50
    pixels[(small <= 12) | (large <= 100) | ((ring <= 100) & (ring > 50)) | oval] = TUMOUR
    cohort.add("s", pixels)
    results = cohort.segment()
    # QuPath's `ObjectMeasurements.addShapeMeasurements` takes the polygon's outer ring as it is.
    outer = shapely.polygons(shapely.get_exterior_ring(results.outlines("s")["geometry"].to_numpy()))
    objects = results.objects.assign(qupath=4 * np.pi * shapely.area(outer) / shapely.length(outer) ** 2)
    measured = objects.sort_values("x")[["circularity", "qupath"]].to_numpy()
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text().split("### Circularity")[1].split("\n#")[0]
    stated = np.array(re.findall(r"\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", page, re.M), float)
    assert stated[:, 1:] == pytest.approx(measured, abs=0.006)
    assert stated[:, 0] == pytest.approx([1, 1, 1 / 3, 0.841], abs=0.006)
    assert measured[:, 0] == pytest.approx(stated[:, 0], abs=0.025)
