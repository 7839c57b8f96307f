"""`segment --outlines`, on files as QuPath, InstanSeg, StarDist and people write them."""

import gzip
import io
import json
import math
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from skimage.color import rgb2hed
from skimage.draw import disk

import nnunet_ext
from nnunet_ext.slides.outlines import json_stream
from nnunet_ext.slides.outlines.imagej import objects_in_roi_set
from nnunet_ext.slides.outlines.reading import format_of_outlines, objects_in
from tests.one_slide import feature, segmenting, write_features
from tests.pyramids import painted_slide, square, write_asap, write_pyramid
from tests.scanners import write_leica
from tests.segmentation.test_ink import write_marked
from tests.viewer.test_server import get, tile
from tests.workspace import load

# Taller than a strip of the mask, which ends at row 512.
PIXELS = painted_slide([(100, 100, 20), (100, 500, 20)], (320, 640), 32)


def cell(name, left, top, side=10, kind="detection", **properties):
    return feature(name, square(left, top, side), objectType=kind, **properties)


def add_slide(workspace, name, *features):
    pixels = PIXELS.copy()
    pixels[0, 0, 0] = ord(name)
    write_pyramid(workspace.root / "slides" / f"{name}.tif", pixels, mpp=1)
    (workspace.root / "drawn").mkdir(exist_ok=True)
    return write_features(workspace.root / "drawn" / f"{name}.geojson", *features) if features else None


def measuring(workspace, *options, out="out"):
    root = workspace.root
    return ("segment", root / "slides", "--outlines", root / "drawn", "-o", root / out, *options)


def measured(workspace, *options, out="out"):
    outcome = workspace.attempt(*measuring(workspace, *options, out=out))
    assert not outcome.code, outcome.text
    return outcome.text


def objects(workspace, slide="a", out="out"):
    return pd.read_csv(workspace.root / out / slide / "objects.csv").sort_values(["y", "x"])


def test_touching_and_overlapping_outlines_keep_their_own_areas_and_stains(workspace):
    touching, overlapping = [cell("T", 60, 60), cell("T", 70, 60)], [cell("T", 90, 500, 20), cell("L", 100, 505, 12)]
    triangle = feature("L", [(200.5, 200), (230.5, 200), (200.5, 240)], objectType="detection")
    triangle["properties"]["measurements"] = {"Detection probability": 0.75}
    add_slide(workspace, "a", *overlapping, triangle, *touching, cell("T", 60, 60), cell("L", 250.1, 300.1, 0.2))
    assert "repeat another (1)" in measured(workspace)

    found = objects(workspace)
    assert found["area_um2"].tolist() == [100, 100, 600, 0.04, 400, 144]
    drawn = found.iloc[2]
    assert drawn[["perimeter_um", "long_axis_um", "x", "y", "probability"]].tolist() == [120, 50, 210.5, 213.33, 0.75]
    covariance = np.array([[30**2 / 18, -30 * 40 / 36], [-30 * 40 / 36, 40**2 / 18]])
    axes = 4 * np.sqrt(np.linalg.eigvalsh(covariance))
    assert drawn[["minor_axis_um", "major_axis_um"]].tolist() == pytest.approx(axes, abs=1e-3)
    assert found["probability"].isna().sum() == 5
    stains = rgb2hed(PIXELS)[..., :2]
    expected = [stains[300, 250], stains[500:520, 90:110].mean(axis=(0, 1)), stains[505:517, 100:112].mean(axis=(0, 1))]
    assert found[["haematoxylin", "eosin"]].to_numpy()[3:] == pytest.approx(np.array(expected), abs=1e-5)

    results = nnunet_ext.open_results(workspace.root / "out")
    assert (results.mask("a")[505:517, 100:112] == 1).all()
    assert results.slides["T_area_mm2"][0] * 1e6 == pytest.approx(200 + 400 - 120)
    assert sorted(shape.area for shape in results.outlines("a")["geometry"]) == pytest.approx(sorted(found["area_um2"]))
    assert "null" not in (workspace.root / "out/a/outlines.geojson").read_text()


def test_a_label_image_is_measured_as_a_model_that_finds_the_same_pixels(workspace):
    pixels, labels = painted_slide([], (320, 320), 32), np.zeros((320, 320), np.int32)
    labels[disk((100, 100), 14.5)], labels[150:180, 200:220] = 70_000, 3
    pixels[labels > 0] = PIXELS[110, 110]
    write_pyramid(workspace.root / "slides/a.tif", pixels, mpp=1)
    (workspace.root / "drawn").mkdir()
    tifffile.imwrite(workspace.root / "drawn/a_instanseg_prediction.tiff", labels)
    assert not workspace.attempt(*segmenting(workspace)).code
    measured(workspace, out="measured")
    ours, models = (objects(workspace, out=out).drop(columns=["class", "probability"]) for out in ("measured", "out"))
    pd.testing.assert_frame_equal(ours, models)
    files = [{path.name for path in (workspace.root / out / "a").iterdir()} for out in ("measured", "out")]
    assert files[0] == files[1]

    labels[250:260, 50:60] = 3
    tifffile.imwrite(workspace.root / "drawn/a_instanseg_prediction.tiff", labels)
    assert "one value for several separate objects" in workspace.attempt(*measuring(workspace, out="measured")).text


def test_later_runs_leave_what_a_clean_run_would(workspace):
    add_slide(workspace, "a", cell("Tumor", 60, 60), cell("", 100, 60))
    add_slide(workspace, "b")
    outcome = workspace.attempt(*measuring(workspace))
    assert outcome.code and "has no outlines in" in outcome.text
    assert len(objects(workspace)) == 2

    add_slide(workspace, "b", cell("tumor", 60, 60), cell("Immune", 100, 60))
    add_slide(workspace, "c", cell("Tumor", 60, 60))
    measured(workspace)
    untouched = (workspace.root / "out/a/objects.csv").stat().st_mtime_ns
    (workspace.root / "drawn/c.geojson").write_text("[]")
    assert "no object to measure" in measured(workspace)
    assert (workspace.root / "out/a/objects.csv").stat().st_mtime_ns == untouched
    measured(workspace, out="clean")
    table, clean = (pd.read_csv(workspace.root / out / "summary.csv") for out in ("out", "clean"))
    pd.testing.assert_frame_equal(table, clean)
    counts = table[["Immune_lesions", "Tumor_lesions", "unclassified_lesions"]]
    assert counts.to_numpy().tolist() == [[0, 1, 1], [1, 1, 0], [0, 0, 0]]


def test_annotations_around_qupaths_cells_are_named_and_not_measured(workspace):
    cells = [cell("T", left, 60, 20, "cell") for left in (60, 100, 140)]
    for outline, left in zip(cells[:2], (65, 105), strict=True):
        outline["nucleusGeometry"] = cell("", left, 65)["geometry"]
    point = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [70, 70]}, "properties": {}}
    add_slide(workspace, "a", cell("Stroma", 50, 50, 200, "annotation", childObjects=cells), point)
    text = measured(workspace)
    assert all(words in text for words in ("passed over (1 Stroma)", "were read whole", "'point or line'"))
    assert objects(workspace)["area_um2"].tolist() == [400] * 3

    add_slide(workspace, "b", cell("Stroma", 50, 50, 200, "annotation"))
    assert "If no cell was found" in workspace.attempt(*measuring(workspace)).text
    assert "without a nucleus (1)" in measured(workspace, "--cells", "nuclei", "--objects", "cell")
    assert objects(workspace)["area_um2"].tolist() == [100] * 2
    assert objects(workspace, "b").empty


def test_a_persons_outlines_lose_their_frame_and_do_not_become_drafts(workspace):
    nuclei = [
        feature("", list(shapely.Point(x, 110).buffer(8).exterior.coords), objectType="annotation") for x in (110, 150)
    ]
    frames = [cell("", 50, 50, 200, "annotation"), cell("Region*", 40, 40, 230, "annotation")]
    add_slide(workspace, "a", *frames, *nuclei)
    assert "'enclosing annotation'" in measured(workspace, out="measured")
    assert objects(workspace, out="measured")["x"].tolist() == [110, 150]

    write_features(workspace.root / "drawn/a.geojson", *nuclei)
    outcome = workspace.attempt(*segmenting(workspace, "--annotations", workspace.root / "drawn", "--label", "*=1"))
    assert not outcome.code and "drafted" not in outcome.text


def test_instansegs_whole_slide_file_counts_from_the_image_and_qupaths_from_the_scan(workspace):
    write_leica(workspace.root / "slides/a.scn", PIXELS, (300, 200))
    (workspace.root / "drawn").mkdir()
    file = workspace.root / "drawn/a.geojson.gz"
    file.write_bytes(gzip.compress(json.dumps([cell("T", 100, 100, 20)]).encode()))
    measured(workspace)
    of_qupath = objects(workspace)[["x", "y", "haematoxylin"]].to_numpy().tolist()
    assert of_qupath == [[110, 110, pytest.approx(rgb2hed(PIXELS)[100:120, 100:120, 0].mean(), abs=1e-5)]]
    assert "on the glass" in workspace.attempt(*measuring(workspace, "--annotation-frame", "level0")).text

    def traced(name, left, side):
        properties = {"object_type": "detection", "measurements": [{"name": "Label", "value": 0}]}
        return json.dumps(cell("", left, 300, side) | {"properties": properties | {"classification": name}})

    file.unlink()
    windows = [traced("Nucleus", 400, 20), traced("Cell", 395, 30), traced("Nucleus", 400.6, 20)]
    (workspace.root / "drawn/a_instanseg_prediction.geojson").write_text("[\n" + ",\n".join(windows) + ",\n]")
    (workspace.root / "drawn/a_instanseg_prediction.tiff").write_bytes(b"the same objects")
    measured(workspace, "--cells", "nuclei")
    assert objects(workspace)[["x", "y", "haematoxylin"]].to_numpy().tolist() == of_qupath


def test_stardists_rois_and_asaps_holes(workspace):
    add_slide(workspace, "a")
    add_slide(workspace, "b")
    x, y = np.array([(60.25, 60), (90.25, 60), (60.25, 100)]).T
    header = bytearray(64)
    header[:4], header[8:18], header[50:52] = b"Iout", struct.pack(">4hH", 60, 60, 100, 90, 3), struct.pack(">h", 128)
    whole = np.concatenate([x - 60, y - 60]).astype(">i2").tobytes()
    with zipfile.ZipFile(workspace.root / "drawn/a.zip", "w") as archive:
        archive.writestr("001_001.roi", bytes(header) + whole + np.concatenate([x, y]).astype(">f4").tobytes())
    write_asap(workspace.root / "drawn/b.xml", [("Tumor", square(60, 60, 100)), ("Exclusion", square(80, 80, 20))])
    measured(workspace)
    assert objects(workspace)[["area_um2", "x"]].to_numpy().tolist() == [[600, 70.25]]
    assert objects(workspace, "b")[["class", "area_um2"]].to_numpy().tolist() == [["Tumor", 9600]]


def test_overlapping_objects_count_in_the_region_of_their_own_centre(workspace):
    add_slide(
        workspace, "a", cell("T", 135, 60, 20), cell("T", 142, 60, 20), cell("T", 60, 145, 20), cell("T", 60, 300)
    )
    (workspace.root / "regions").mkdir()
    halves = [feature("R", square(left, 50, 100), name=name) for name, left in (("left", 50), ("right", 150))]
    write_features(workspace.root / "regions/a.geojson", *halves)
    assert "outside all regions (1)" in measured(workspace, "--regions", workspace.root / "regions")
    rows = (
        objects(workspace)
        .astype({"region": object})
        .fillna({"region": ""})[["region", "area_um2", "touches_edge"]]
        .to_numpy()
        .tolist()
    )
    assert rows == [["left", 400, 0], ["right", 400, 0], ["", 100, 1]]
    regions = load(workspace.root / "out/a/summary.json")["regions"]
    figures = {name: region["classes"]["T"] for name, region in regions.items()}
    assert {name: (own["lesions"], round(own["area_mm2"] * 1e6)) for name, own in figures.items()} == {
        "left": (1, 400),
        "right": (1, 240),
    }


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (json.dumps([cell("T", 60, 60)])[:-1], (), "cut off"),
        ('{"nuclei": 3}', (), "not GeoJSON"),
        (json.dumps([cell("T", 6000, 60)]), (), "lies outside"),
        ("[]", ("--min-size", 3), "--min-size is for a model"),
        ("[]", ("-m", "."), "Give either --model"),
    ],
)
def test_refusals(workspace, text, options, words):
    add_slide(workspace, "a")
    (workspace.root / "drawn/a.geojson").write_text(text)
    outcome = workspace.attempt(*measuring(workspace, *options))
    assert outcome.code and words in outcome.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_with_nan_is_read_in_any_of_jsons_encodings(tmp_path, encoding):
    file = tmp_path / "a.geojson"
    file.write_text(json.dumps([cell("Tumör", 60, 60, measurements={"Area": np.nan})], ensure_ascii=False), encoding)
    assert [drawn.name for drawn in objects_in(file, format_of_outlines(file))] == ["Tumör"]


def test_features_are_the_same_wherever_the_chunks_end(tmp_path, monkeypatch):
    features = [cell('a "}] b', left, 60) for left in range(9)]
    file = tmp_path / "a.geojson"
    file.write_text(json.dumps({"version": 123456, "features": features, "type": "FeatureCollection"}, indent=1))
    for size in (70, 71, 333):
        monkeypatch.setattr(json_stream, "_CHUNK", size)
        with file.open() as text:
            assert list(json_stream.features_in(text)) == json.loads(file.read_text())["features"]


@pytest.mark.slow
def test_it_imports_no_torch(workspace):
    add_slide(workspace, "a", cell("T", 60, 60))
    code = "import sys, nnunet_ext as n; r = n.segment('slides', outlines='drawn', output='out', patient_pattern='a')\n"
    code += "assert len(r.results.objects) == 1 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=workspace.root, check=True)


def test_a_text_that_may_be_a_class_is_named(workspace):
    add_slide(workspace, "a", cell("", 60, 60, phenotype="CD8+"), cell("T", 100, 60, phenotype="CD4+"))
    add_slide(workspace, "b", cell("", 60, 60, object_id="f3a"))
    text = measured(workspace)
    assert text.count("carry a text") == 1 and "(phenotype: CD8+)" in text


@pytest.mark.parametrize("background", [1, 255])
def test_a_label_images_background_is_never_an_object(workspace, background):
    add_slide(workspace, "a")
    labels = np.full(PIXELS.shape[:2], background, np.uint8)
    for value in range(2, 7):
        labels[100:110, 30 * value : 30 * value + 10] = value
    tifffile.imwrite(workspace.root / "drawn/a.tif", labels)
    outcome = workspace.attempt(*measuring(workspace))
    assert outcome.code and f"a background of the value {background}." in outcome.text


def test_an_object_too_long_to_hold_is_refused_with_its_cause(monkeypatch):
    monkeypatch.setattr(json_stream, "_MAX_FEATURE", 1000)
    cells = [cell("T", left, 60) for left in range(30)]
    assert len(list(json_stream.features_in(io.StringIO(json.dumps(cells))))) == 30
    with pytest.raises(ValueError, match="nested in it"):
        list(json_stream.features_in(io.StringIO(json.dumps([cell("", 0, 0, childObjects=cells)]))))


def test_a_folder_changes_between_a_model_and_outlines(workspace):
    root = workspace.root
    add_slide(workspace, "a", cell("T", 60, 60), cell("L", 200, 300, 20))

    def state(out):
        tables = [(root / out / name).read_text() for name in ("summary.csv", "a/objects.csv", "cohort.json")]
        return tables, sorted(path.name for path in (root / out / "a").iterdir())

    with_model = segmenting(workspace, "--probabilities")
    workspace.ext(*with_model)
    of_model = state("out")
    (prediction,) = (root / "out/.predictions").iterdir()
    written = prediction.stat().st_mtime_ns

    workspace.ext("segment", "--outlines", root / "drawn", "-o", root / "out")
    measured(workspace, out="clean")
    assert state("out") == state("clean")
    assert objects(workspace)["class"].tolist() == ["T", "L"]
    page = (root / "out/index.html").read_text()
    assert "drawn by another tool" in page and "This model" not in page and "connected part" not in page

    workspace.ext(*with_model)
    assert state("out") == of_model
    assert prediction.stat().st_mtime_ns == written


def test_drawn_cells_within_drawn_compartments_in_the_tables_and_the_viewer(workspace):
    root = workspace.root
    # The last two touch, and the edge of the tumour cuts the first of them to the left of its centre.
    lymphocytes = [(70, 70), (100, 70), (130, 100), (70, 500), (180, 200), (158, 100), (168, 100)]
    add_slide(workspace, "a", *(cell("L", *corner) for corner in lymphocytes), cell("F", 200, 400))
    add_slide(workspace, "b", cell("L", 70, 70))
    (root / "areas").mkdir()
    stroma = feature("stroma", [(60, 60), (260, 60), (260, 560), (60, 560)], objectType="annotation")
    write_features(root / "areas/a.geojson", stroma, cell("tumour", 60, 60, 100, "annotation"))
    write_features(root / "areas/b.geojson", cell("tumour", 60, 60, 200, "annotation"))
    (root / "patients.csv").write_text("slide,patient\na,P\nb,P\n")
    workspace.ext("segment", root / "slides", "--outlines", root / "areas", "--model-mpp", 4, "-o", root / "tissue")
    measured(workspace, "--within", root / "tissue", "--groups", root / "patients.csv")

    def densities():
        table = pd.read_csv(root / "out/by_compartment.csv").set_index(["slide", "compartment", "class"])
        places = [("a", "tumour", "L"), ("a", "stroma", "L"), ("a", "stroma", "F"), ("b", "tumour", "L")]
        return table.loc[places, "objects_per_mm2"].tolist()

    assert densities() == pytest.approx([3 / 0.01, 4 / 0.09, 1 / 0.09, 1 / 0.04])
    assert pd.read_csv(root / "out/study.csv")["L_in_tumour_objects_per_mm2"].tolist() == [4 / 0.05]
    distances = objects(workspace).set_index(["x", "y"])["distance_to_tumour_um"]
    assert distances[[(75, 75), (163, 105), (75, 505), (185, 205)]].tolist() == pytest.approx(
        [0, 3, 345, math.hypot(25, 45)], abs=0.01
    )

    with nnunet_ext.view(root / "out", browser=False) as viewer:
        layers = {layer["key"]: layer["title"] for layer in json.loads(get(viewer, "slide?slide=b")[1])["layers"]}
        assert layers["prediction"] == "Outlines"
        assert all(get(viewer, f"tile/{layer}/0/0/0?slide=b")[0] == 200 for layer in layers)
        assert np.argwhere(tile(viewer, "prediction/0/0/0?slide=b")[..., 3])[[0, -1]].tolist() == [[70, 70], [79, 79]]
        (row,) = json.loads(get(viewer, "objects?slide=b&sort=probability")[1])["rows"]
        assert (row["probability"], row["compartment"]) == (None, "tumour")
        assert get(viewer, f"object/{row['id']}?slide=b")[0] == 200

    add_slide(workspace, "b", cell("L", 70, 70), cell("L", 90, 70))
    measured(workspace)
    assert densities() == pytest.approx([3 / 0.01, 4 / 0.09, 1 / 0.09, 2 / 0.04])


def test_outlines_are_scored_as_a_models_are_and_touching_ones_count_apart(workspace):
    add_slide(workspace, "a", cell("T", 60, 60), cell("T", 70, 60), cell("T", 150, 60))
    (workspace.root / "truth").mkdir()
    write_features(workspace.root / "truth/a.geojson", cell("T", 60, 60), cell("T", 70, 60))
    measured(workspace, "--annotations", workspace.root / "truth")
    scores = load(workspace.root / "out/a/summary.json")["scores"]
    assert scores["dice"] == pytest.approx(2 * 200 / 500)
    assert [scores["objects"]["T"][key] for key in ("predicted", "annotated")] == [3, 2]


def test_a_density_counts_only_the_cells_on_the_users_own_tissue(workspace):
    cells = [cell("T", 60, top) for top in range(60, 560, 20)]
    add_slide(workspace, "a", cell("Stroma", 40, 40, 120, "annotation"), *cells)
    assert "densities are too low" in measured(workspace)
    text = measured(workspace, "--tissue", workspace.root / "drawn")
    assert "outside the tissue that --tissue gives (20)" in text and "densities are too low" not in text
    slides = nnunet_ext.open_results(workspace.root / "out").slides
    assert slides["T_objects_per_mm2"][0] == pytest.approx(5 / 0.12**2, rel=1e-4)


def test_cells_under_ink_are_left_out_as_the_tissue_under_it_is(workspace):
    add_slide(workspace, "a", cell("T", 100, 100), cell("T", 370, 200))
    write_marked(workspace.root / "slides/a.tif")
    assert "only with --keep-ink (1)" in measured(workspace)
    assert objects(workspace)["x"].tolist() == [105]
    measured(workspace, "--keep-ink")
    assert objects(workspace)["x"].tolist() == [105, 375]


def test_compartments_on_oblong_pixels_within_a_scans_bounds_and_a_searched_area(workspace):
    root = workspace.root
    write_leica(root / "slides/a.scn", PIXELS, (300, 200))
    (root / "drawn").mkdir()
    write_features(root / "drawn/a.geojson", cell("Tumor", 100, 100, 40, "annotation"))
    measured(workspace, "--override-mpp", "1x2", "--model-mpp", 2, out="tissue")
    cells = [cell("L", 115, 115), cell("L", 165, 115), cell("L", 115, 165), cell("L", 115, 400)]
    write_features(root / "drawn/a.geojson", cell("Region*", 60, 60, 160, "annotation"), *cells)
    measured(workspace, "--override-mpp", "1x2", "--within", root / "tissue", "--regions", root / "drawn")
    assert objects(workspace)["distance_to_Tumor_um"].tolist() == [0, 30, 60]
    table = nnunet_ext.open_results(root / "out").compartments.set_index("compartment").loc[["Tumor", "other_tissue"]]
    assert table["objects"].tolist() == [1, 2]
    assert table["compartment_area_mm2"].tolist() == pytest.approx([0.04 * 0.08, 0.16 * 0.32 - 0.04 * 0.08])


def test_imagejs_coordinates_may_exceed_a_signed_short():
    header, content = bytearray(64), io.BytesIO()
    header[:4], header[6], header[8:16] = b"Iout", 1, struct.pack(">hHhH", -3, 40_000, 7, 40_020)
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("1.roi", bytes(header))
        assert [roi.shape().bounds for roi in objects_in_roi_set(archive)] == [(40_000, -3, 40_020, 7)]
