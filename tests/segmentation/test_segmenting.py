import math
import time

import numpy as np
import pytest
import shapely
import tifffile
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from PIL import Image
from scipy import ndimage

from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.windows import WindowGrid, window_weights
from nnunet_ext.slides.annotations.reading import read_outlines
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.storage.tables import read_table
from tests.pyramids import GLASS, NORMAL, TUMOUR, painted_slide, square, write_asap, write_pyramid
from tests.scanners import write_leica
from tests.stand_ins import STROMA, write_model
from tests.workspace import load


def segment(workspace, slide, model, *options, output="out"):
    workspace.ext("segment", slide, "-m", model, "-o", workspace.root / output, *options)
    return workspace.root / output / slide.name.split(".")[0]


def mask_of(folder):
    return tifffile.imread(folder / "mask.ome.tif")


@pytest.fixture
def model(workspace):
    return write_model(workspace.root / "model")


def test_outputs_hold_the_known_areas_in_the_slides_coordinates(workspace):
    pixels = painted_slide([(1800, 400, 600), (200, 200, 40)], size=(2600, 1300), margin=100)
    pixels[500:700, 2000:2200] = STROMA
    model = write_model(workspace.root / "model", names=("Tumour", "<stroma>"), mpp=(1, 2))
    folder = segment(
        workspace, write_pyramid(workspace.root / "s.tif", pixels, downsamples=[1]), model, "--probabilities"
    )

    with tifffile.TiffFile(folder / "mask.ome.tif") as file:
        assert [level.shape for level in file.series[0].levels] == [(325, 1300), (163, 650), (82, 325)]
        assert file.pages.first.is_tiled and len(file.pages.first.subifds) == 2
        assert 'PhysicalSizeX="1.0"' in file.ome_metadata and 'PhysicalSizeY="2.0"' in file.ome_metadata
        assert np.array_equal(file.series[0].levels[1].asarray(), file.asarray()[::2, ::2])
    assert np.array_equal(tifffile.imread(folder / "probabilities.ome.tif").argmax(0), mask_of(folder))

    summary = load(folder / "summary.json")
    tumour = summary["classes"]["Tumour"]
    assert (tumour["lesions"], tumour["area_mm2"]) == (2, pytest.approx(0.3**2 - 0.1**2 + 0.02**2, rel=0.002))
    assert tumour["largest_long_axis_mm"] == pytest.approx(0.3 * math.sqrt(2), rel=0.01)
    assert summary["tissue_area_mm2"] == pytest.approx(1.2 * 0.55, rel=0.08)
    features = load(folder / "outlines.geojson")["features"]
    found = {
        (
            each["properties"]["classification"]["name"],
            shapely.geometry.shape(each["geometry"]).bounds,
            len(each["geometry"]["coordinates"]),
        )
        for each in features
    }
    assert found == {
        ("Tumour", (1800, 400, 2400, 1000), 2),
        ("Tumour", (200, 200, 240, 240), 1),
        ("<stroma>", (2000, 500, 2200, 700), 1),
    }
    assert "&lt;stroma&gt;" in (folder.parent / "index.html").read_text()
    assert [path.name for path in (folder.parent / ".unfinished").iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("seed", range(2))
def test_outlines_read_back_as_the_mask_to_within_a_pixel(workspace, seed):
    generator = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(generator.standard_normal((1100, 1200)), 14)
    labels = np.digitize(field, [-0.002, 0.02])
    labels[1000:1050, 1000:1050] = generator.integers(3, size=(50, 50))
    slide = write_pyramid(
        workspace.root / "s.tif", np.array([NORMAL, TUMOUR, STROMA], np.uint8)[labels], mpp=1, downsamples=[1]
    )
    folder = segment(
        workspace,
        slide,
        write_model(workspace.root / "m", names=("tumor", "stroma")),
        "--asap",
        "--overlap",
        0,
        "--no-cleanup",
    )
    assert np.array_equal(mask_of(folder), labels)
    polygons = [shapely.geometry.shape(each["geometry"]) for each in load(folder / "outlines.geojson")["features"]]
    assert shapely.is_valid(polygons).all()
    assert len(polygons) == sum(ndimage.label(labels == label)[1] for label in (1, 2))
    assert load(folder / "summary.json")["ratios"]["tumour_to_stroma"] == pytest.approx(
        (labels == 1).sum() / (labels == 2).sum()
    )
    frame = Frame(1200, 1100, 1, 1)
    for name in ("outlines.geojson", "outlines.xml"):
        read = SlideLabels(Labelling.drawn(read_outlines(folder / name), ClassMap.parse(["tumor=1", "stroma=2"])))
        differs = read.rasterize(frame, frame.box) != labels
        is_on_an_edge = ndimage.morphological_gradient(np.pad(labels, 1), 3)[1:-1, 1:-1] > 0
        assert differs.mean() < 0.015 and is_on_an_edge[differs].all(), name


@pytest.mark.parametrize("scheme", ["RGBTo01Normalization", "ZScoreNormalization"])
@pytest.mark.parametrize("size", [(150, 600), (41, 90)])
def test_agrees_with_nnunets_predictor_on_an_image(workspace, scheme, size):
    image = synthetic_tissue(*size, np.random.default_rng(0))[0]
    image[:, :7] = 0
    Image.fromarray(image).save(workspace.root / "i.png")
    model = write_model(workspace.root / "m", (0, 1), random=True, scheme=scheme)
    options = ("--at-model-mpp", "--overlap", 0.5, "--mirror", "--exact", "--disagreement", "--block-size", 512)
    folder = segment(workspace, workspace.root / "i.png", model, *options)
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), (0, 1))
    expected = predictor.predict_single_npy_array(
        np.moveaxis(image, 2, 0)[:, None].astype(np.float32), {"spacing": (999, 1, 1)}
    )[0]
    assert 0.02 < expected.mean() < 0.98
    assert (mask_of(folder) == expected).mean() >= 0.999
    assert np.unique(tifffile.imread(folder / "disagreement.ome.tif")).tolist() == [0, 128]


def textured_slide(path, size, mpp=1):
    pixels = np.tile(synthetic_tissue(300, 300, np.random.default_rng(0))[0], (size // 300, size // 300, 1))
    pixels[500:1100, :700] = GLASS
    return write_pyramid(path, pixels, mpp=mpp, downsamples=[1])


def test_blocks_and_batches_change_nothing_and_glass_is_skipped(workspace):
    slide = textured_slide(workspace.root / "s.tif", 1200, mpp=2)
    model = write_model(workspace.root / "m", mpp=(2, 2), random=True, scheme="ZScoreNormalization")
    first = segment(workspace, slide, model, "--block-size", 512, "--batch-size", 7, output="a")
    second = segment(workspace, slide, model, "--block-size", 2048, output="b")
    assert (mask_of(first) != mask_of(second)).mean() < 1e-5 and 0.02 < mask_of(first).mean() < 0.98
    windows = [load(folder / "summary.json")["timings"]["windows"] for folder in (first, second)]
    assert windows[0] == windows[1] < 0.85 * 25**2


@pytest.mark.slow
def test_goes_on_inside_a_slide_after_a_kill_but_only_with_the_same_model(workspace, monkeypatch):
    slide, model = textured_slide(workspace.root / "s.tif", 2100), write_model(workspace.root / "m", random=True)
    output, record = workspace.root / "out", workspace.root / "out" / ".unfinished" / "s" / "progress.json"
    process = workspace.start("nnunet-ext", "segment", slide, "-m", model, "-o", output, "--block-size", 512)
    while not record.exists() or load(record)["blocks"] < 7:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert sorted(path.name for path in output.iterdir()) == [".unfinished", "cohort.json"]
    done, other = load(record)["windows"], workspace.copied_to(workspace.root.parent / "other")

    calls, run = [], Backend.run
    monkeypatch.setattr(
        Backend, "run", lambda self, windows, *rest: calls.append(len(windows)) or run(self, windows, *rest)
    )
    resumed = segment(workspace, slide, model, "--block-size", 512)
    total = load(resumed / "summary.json")["timings"]["windows"]
    # The last row of blocks may run again, for what its windows add to the next.
    assert total - done <= sum(calls) < total
    assert np.array_equal(
        mask_of(resumed), mask_of(segment(workspace, slide, model, "--block-size", 512, output="unbroken"))
    )
    calls.clear()
    segment(other, slide, write_model(workspace.root / "m2", random=True, seed=1), "--block-size", 512)
    assert sum(calls) == total


def test_a_cohort_with_bad_blank_and_same_named_slides(workspace, model):
    first, second, output = (workspace.root / name for name in ("a", "b", "out"))
    write_pyramid(first / "s.tif", painted_slide([(100, 100, 80)]))
    write_pyramid(second / "s.tif", painted_slide([(100, 100, 160)]))
    write_pyramid(first / "=blank.tif", np.full((300, 300, 3), 243, np.uint8))
    (first / "torn.svs").write_bytes(b"II*\0" + bytes(99))
    Image.new("RGB", (99, 99), NORMAL).save(first / "unknown.png")
    text = workspace.refusal("segment", first, second, "-m", model, "-o", output)
    assert "torn.svs: cannot be read" in text and "unknown.png: records no resolution" in text
    rows = read_table(output / "summary.csv")
    assert [row["state"] for row in rows] == ["done"] * 3 + ["failed"] * 2
    assert [float(row["tumor_area_mm2"]) for row in rows[:3]] == pytest.approx([0, 0.0016, 0.0064], rel=0.01)
    assert load(output / "=blank" / "outlines.geojson")["features"] == []

    before = {path: path.stat().st_mtime_ns for path in output.glob("*/mask.ome.tif")}
    workspace.ext("segment", second, "-m", model, "-o", output, "--remove", "torn", "--remove", "unknown.png")
    assert before == {path: path.stat().st_mtime_ns for path in output.glob("*/mask.ome.tif")}
    (output / "s" / "corrected.geojson").touch()
    assert load(segment(workspace, first / "s.tif", model, "--mirror") / "summary.json")["settings"]["mirror"]
    assert len(list(output.glob("replaced/*/corrected.geojson"))) == 1


def test_scores_against_camelyon16s_annotations(workspace):
    # The challenge takes every slide for 0.243 um/px, so only lesions of about 1,000 pixels count.
    slides, found, missed = workspace.root / "images", (96, 96, 1024), (1600, 96, 1024)
    truths = {"test_001": [found, missed], "test_002": [], "test_114": [missed], "test_049": [missed]}
    # Equal pixels tie in the AUC. Other tiles keep their files from being copies.
    for tile, (name, lesions) in zip((128, 144, 160, 176), truths.items(), strict=True):
        pixels = painted_slide([found] * (name == "test_001"), (2720, 1216))
        write_pyramid(slides / f"{name}.tif", pixels, mpp=1, tile=tile)
        if lesions:
            write_asap(workspace.root / "annotations" / f"{name}.xml", [("_0", square(*each)) for each in lesions])
    command = (
        "segment",
        slides,
        "-m",
        write_model(workspace.root / "m", mpp=(4, 4)),
        "-o",
        workspace.root / "out",
        "--annotations",
        workspace.root / "annotations",
        "--camelyon16",
    )
    assert "test_002.tif: has no annotation" in workspace.refusal(*command)
    (workspace.root / "reference.csv").write_text("test_002,Normal,None,None")
    workspace.ext(*command)
    scores = load(workspace.root / "out" / "scores.json")
    assert (scores["camelyon16"]["froc"], scores["camelyon16"]["slide_auc"]) == (0.5, 0.75)
    assert scores["camelyon16"]["excluded_from_froc"] == ["test_049", "test_114"]
    assert [row["dice"][:6] for row in read_table(workspace.root / "out" / "summary.csv")] == [
        "0.6666",
        "absent",
        "",
        "0.0",
    ]


def test_a_model_without_a_resolution_asks_for_one(workspace):
    slide, model = write_pyramid(workspace.root / "s.tif", painted_slide()), write_model(workspace.root / "m", mpp=None)
    assert "--model-mpp" in workspace.refusal("segment", slide, "-m", model, "-o", workspace.root / "out")
    assert mask_of(segment(workspace, slide, model, "--model-mpp", "2x1")).shape == (256, 160)


def test_a_model_of_nested_regions(workspace):
    regions = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    model = write_model(
        workspace.root / "m", random=True, description={"channel_names": dict(enumerate("RGB"))} | regions
    )
    image = synthetic_tissue(64, 64, np.random.default_rng(0))[0]
    Image.fromarray(image).save(workspace.root / "i.png")
    folder = segment(
        workspace,
        workspace.root / "i.png",
        model,
        "--model-mpp",
        1,
        "--at-model-mpp",
        "--probabilities",
        "--no-cleanup",
    )
    whole, core = tifffile.imread(folder / "probabilities.ome.tif") > 127
    assert (mask_of(folder) == np.where(core, 2, whole)).mean() > 0.999 and len(np.unique(mask_of(folder))) == 3


def test_running_out_of_memory_halves_the_batch():
    class Small(torch.nn.Module):
        def forward(self, windows):
            if len(windows) > 3:
                raise torch.OutOfMemoryError
            return windows[:, :2]

    backend, windows = Backend([Small()], torch.device("cpu"), batch_size=16), torch.rand(12, 3, 8, 8)
    assert torch.equal(backend.run(windows, ()).logits[:, 0], windows[:, :2]) and backend.batch_size == 3


@pytest.mark.parametrize("name", ["cmu-1-small-region", "tcga-cr-7395-01a-01-ts1"])
def test_the_real_slides(workspace, real_data, name):
    path, model = real_data / "slides" / f"{name}.svs", write_model(workspace.root / "m", mpp=(2, 2))
    folder = segment(workspace, path, model, "--slide-mpp", 0.5, "--exact", "--no-cleanup")
    mask = mask_of(folder)
    # The stand-in model's rule, on pixels that were read and shrunk by other code.
    with tifffile.TiffFile(path) as file:
        whole = Image.fromarray(file.pages.first.asarray())
    assert mask.shape[1] == pytest.approx(whole.width / 4, rel=0.01)
    pixels = np.asarray(whole.resize(mask.shape[::-1], Image.Resampling.BOX), float)
    to_tumour, to_rest = (np.linalg.norm(pixels - colour, axis=2) for colour in (TUMOUR, np.mean([GLASS, NORMAL], 0)))
    expected = to_tumour < to_rest
    assert 2 * (mask * expected).sum() / (mask.sum() + expected.sum()) > 0.9
    assert load(folder / "summary.json")["classes"]["tumor"]["area_mm2"] == pytest.approx(
        expected.sum() * 4e-6, rel=0.03
    )


def test_geojson_counts_from_the_scanned_area_and_asap_from_the_slide(workspace, model):
    path = write_leica(workspace.root / "s.scn", painted_slide([(100, 100, 80)]), origin=(30, 50))
    folder = segment(workspace, path, model, "--asap")
    assert read_outlines(folder / "outlines.geojson").shapes[0].geometry.bounds == (100, 100, 180, 180)
    assert read_outlines(folder / "outlines.xml").shapes[0].geometry.bounds == (130, 150, 210, 230)


def test_windows_that_disagree_fade_into_each_other():
    grid = WindowGrid.over(Box(0, 0, 224, 128), (128, 128), overlap=0.25)
    assert grid.lefts == [0, 96]
    weights = window_weights(128, 128, 0.25, torch.device("cpu"))
    leaving, arriving = weights[64, 96:], weights[64, :32]
    share = (arriving / (leaving + arriving)).numpy()
    assert np.abs(np.diff([0, *share, 1])).max() < 0.05


def test_only_the_mask_of_another_file_is_passed_over(workspace):
    folder = workspace.root / "slides"
    folder.mkdir()
    for name in ("a.tif", "a_mask.tif", "biopsy_gt.tif"):
        write_pyramid(folder / name, painted_slide(size=(200, 200), seed=len(name)), mpp=1)
    text = workspace.ext("segment", folder, "-m", write_model(workspace.root / "m"), "-o", workspace.root / "out")
    assert "a_mask.tif" in text
    assert {path.parent.name for path in (workspace.root / "out").glob("*/summary.json")} == {"a", "biopsy_gt"}
