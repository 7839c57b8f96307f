"""Other people's slides: how they are found, read and measured."""

import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.inputs import find_slides
from nnunet_ext.slides.levels import true_downsamples
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import find_tissue
from nnunet_ext.storage.tables import read_table
from tests.one_slide import PIXELS, areas, converting, feature, label_counts, segmenting, write_features
from tests.pyramids import GLASS, NORMAL, TUMOUR, painted_slide, write_pyramid
from tests.scanners import write_dicom, write_ome_zarr, write_zeiss
from tests.stand_ins import write_model
from tests.workspace import load

ONE_MICROMETRE = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER", "metadata": None}
TILED = ONE_MICROMETRE | {"tile": (128, 128)}
HEALTHY = painted_slide([], (384, 320), 32)


@pytest.fixture
def folder(workspace):
    (workspace.root / "slides").mkdir()
    return workspace.root / "slides"


def write_scenes(path, *scenes):
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels, mpp in scenes:
            sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            file.write(pixels, tile=(64, 64), metadata={"Name": name, **sizes})


def test_slides_of_every_kind_are_found_by_content(workspace, folder):
    for codec in ("jpeg2000", "webp", "jpegxl", "zstd"):
        lossless = {"lossless": True} if codec in ("webp", "jpegxl") else {}
        tifffile.imwrite(folder / f"{codec}.tif", PIXELS, compression=codec, compressionargs=lossless, **TILED)
    tifffile.imwrite(folder / "imagej.tif", PIXELS, imagej=True, resolution=(1, 1), metadata={"unit": "micron"})
    tifffile.imwrite(folder / "widened.tif", PIXELS.astype(np.uint16), **TILED)
    write_scenes(folder / "deep.ome.tif", ("scan", PIXELS.astype(np.uint16) * 257, 1))
    write_scenes(
        folder / "first.ome.tif", ("Image0", PIXELS[::4, ::4], 4), ("20x", PIXELS, 1), ("tag", PIXELS[:64], None)
    )
    write_scenes(folder / "two.ome.tif", ("Scene 1", HEALTHY, 1), ("Scene 2", PIXELS, 1), ("macro image", PIXELS, 1))
    for name, tile in (("akoya.qptiff", 128), ("no_ending", 64)):
        write_pyramid(folder / name, PIXELS, mpp=1, tile=tile)
    write_zeiss(folder / "zeiss.czi", [PIXELS, HEALTHY])
    write_ome_zarr(folder / "zarr.ome.zarr", PIXELS)
    write_dicom(folder / "dicom" / "study" / "series", PIXELS)
    (folder / "notes.docx").write_text("about the cohort")
    (folder / "older").mkdir()

    text = workspace.ext(*segmenting(workspace))
    single = ["jpeg2000", "webp", "jpegxl", "zstd", "imagej", "widened", "deep", "first", "akoya", "no_ending"]
    with_lesion = [*single, "zarr", "dicom", "two_scene2", "zeiss_scene1"]
    assert areas(workspace) == dict.fromkeys(with_lesion, 10_000) | {"two_scene1": 0, "zeiss_scene2": 0}
    for passed_over in ("notes.docx", "older", "first.ome.tif (image 1)", "two.ome.tif (image 3)"):
        assert passed_over in text and passed_over in (workspace.root / "out" / "index.html").read_text()


def test_a_dicom_series_is_one_slide_however_it_is_given(workspace, folder):
    series = write_dicom(folder / "caseA", PIXELS)
    workspace.ext(*segmenting(workspace, *series.iterdir(), slides=series))
    assert areas(workspace) == {"caseA": 10_000}
    write_features(folder / "caseA.geojson", feature("Tumor"))
    workspace.ext(*converting(workspace, "--label", "Tumor=1"))
    assert label_counts(workspace) == {"Tumor": 10_000}


def test_each_scene_has_its_own_annotation_and_all_share_a_patient(workspace, folder):
    write_scenes(folder / "a.ome.tif", ("Scene 1", HEALTHY, 1), ("Scene 2", PIXELS, 1))
    outlines = write_features(folder / "a.geojson", feature("Tumor"))
    command = converting(workspace, "--label", "Tumor=1", "--negative", "a_scene1")
    assert "does not say which scene" in workspace.refusal(*command)
    outlines.rename(folder / "a.ome.tif - Scene 2.geojson")
    workspace.ext(*command)
    assert label_counts(workspace) == {"Tumor": 10_000}
    assert [(row["slide"], row["patient"]) for row in workspace.manifest().values()] == [
        ("a_scene1", "a"),
        ("a_scene2", "a"),
    ]


def test_tiled_images_meet_the_guards_of_plain_ones(workspace, folder):
    unusable = {
        "twelve": (PIXELS.astype(np.uint16) * 16, {}, "white point is unknown"),
        "fractions": (PIXELS / np.float32(255), {"photometric": "rgb"}, ""),
        "turned": (PIXELS, {"extratags": [(274, "H", 1, 6)]}, "rotation tag"),
        "stack": (np.stack([PIXELS, HEALTHY]), {}, "is a stack"),
    }
    for name, (pixels, options, _) in unusable.items():
        tifffile.imwrite(folder / f"{name}_plain.tif", pixels, **options, **ONE_MICROMETRE)
        tifffile.imwrite(folder / f"{name}_tiled.tif", pixels, **options, **TILED)
    tifffile.imwrite(folder / "previews.vsi", PIXELS)
    lines = workspace.refusal(*segmenting(workspace, "--slide-mpp", 1, "--workers", 1)).splitlines()
    assert areas(workspace) == {}
    causes = {f"{name}_{kind}.tif": cause for name, (_, _, cause) in unusable.items() for kind in ("plain", "tiled")}
    for name, cause in (causes | {"previews.vsi": "holds only previews"}).items():
        assert any(f"{name}:" in line and cause in line for line in lines), name


@pytest.mark.parametrize("form", ["grey", "inverted", "palette", "alpha", "16-bit alpha"])
def test_tiled_pixels_read_as_the_plain_ones(tmp_path, form):
    grey, alpha = PIXELS[..., 0], np.where(PIXELS[..., :1] == GLASS[0], 0, 255).astype(np.uint8)
    colours = np.random.default_rng(0).integers(256, size=(3, 256)).astype(np.uint16) * 257
    pixels, options = {
        "grey": (grey, {}),
        "inverted": (grey, {"photometric": "miniswhite"}),
        "palette": (grey, {"colormap": colours}),
        "alpha": (np.dstack([PIXELS, alpha]), {}),
        "16-bit alpha": (np.dstack([PIXELS, alpha]).astype(np.uint16) * 257, {}),
    }[form]
    read = []
    for name, layout in (("plain.tif", ONE_MICROMETRE), ("tiled.tif", TILED)):
        tifffile.imwrite(tmp_path / name, pixels, **options, **layout)
        with Slide(tmp_path / name) as slide:
            read.append(slide.read(slide.thumbnail_frame(999), slide.box))
    assert np.array_equal(*read) and read[0].std() > 10


def test_padded_levels_in_steps_of_four(workspace, folder):
    pixels = painted_slide([(3000, 2000, 100)], (4099, 3001))
    write_pyramid(folder / "a.tif", pixels, mpp=1, downsamples=(1, 4, 16), pad_to=512, tile=512)
    workspace.ext(*segmenting(workspace, "--model-mpp", 4))
    assert areas(workspace) == {"a": 10_000}


@pytest.mark.parametrize("seed", range(4))
def test_a_level_has_its_true_downsample_or_is_not_used(seed):
    generator, used = np.random.default_rng(seed), 0
    for _ in range(500):
        full, step = generator.integers(1000, 10 ** generator.uniform(3.2, 5.3), 2), int(generator.choice([2, 3, 4]))
        tile = int(generator.choice([256, 512]))
        padding = int(generator.choice([1, tile, 512]))
        sizes = [tuple(full.tolist())]
        while len(sizes) == 1 or max(full // step ** (len(sizes) - 1)) > 600:
            sizes.append(tuple((-(-(full // step ** len(sizes)) // padding) * padding).tolist()))
        found = true_downsamples(sizes, tile)
        assert found == {level: step**level for level in found}, (sizes, tile)
        used += len(found) / len(sizes)
    assert used / 500 > 0.7


def test_a_wrong_tag_is_never_overruled_or_obeyed_in_silence(workspace, folder):
    write_pyramid(folder / "a.tif", PIXELS, mpp=10)
    text = workspace.refusal(*segmenting(workspace, "--slide-mpp", 1))
    assert "gives 1 um/px, but a.tif records 10 um/px" in text and "--override-mpp" in text
    workspace.ext(*segmenting(workspace, "--override-mpp", 1))
    assert areas(workspace) == {"a": 10_000}
    write_features(folder / "a.geojson", feature("Tumor"))
    assert "records 10 um/px" in workspace.refusal(*converting(workspace, "--label", "Tumor=1", "--slide-mpp", 1))
    workspace.ext(*converting(workspace, "--label", "Tumor=1", "--override-mpp", 1))
    assert label_counts(workspace) == {"Tumor": 10_000}


def test_a_missing_resolution_is_filled_in_and_a_table_overrides_by_slide(workspace, folder):
    write_pyramid(folder / "007.tif", PIXELS, mpp=10)
    write_pyramid(folder / "right.tif", PIXELS, mpp=0.5)
    tifffile.imwrite(folder / "print.tif", PIXELS, resolution=(72, 72), tile=(128, 128))
    Image.fromarray(PIXELS).save(folder / "plain.png", dpi=(9000, 9000))
    (workspace.root / "mpp.csv").write_text("Slide ID;MPP\n7;1,0\n")
    command = segmenting(workspace, "--override-mpp", workspace.root / "mpp.csv")
    text = workspace.refusal(*command)
    assert "print.tif: records an absurd resolution" in text and "plain.png: records no resolution" in text
    assert "record no resolution: plain, print." in workspace.ext(*command, "--slide-mpp", 1)
    assert areas(workspace) == pytest.approx({"007": 10_000, "right": 2_500, "print": 10_000, "plain": 10_000}, abs=5)


@pytest.mark.parametrize("layout", [TILED, ONE_MICROMETRE], ids=["tiled", "plain"])
def test_glass_is_no_class_but_a_lumen_is_tissue(workspace, folder, layout):
    pixels = painted_slide(size=(1500, 1400), margin=200)
    pixels[500:900, 500:1000] = GLASS
    tifffile.imwrite(folder / "a.tif", pixels, **layout)
    write_pyramid(folder / "blank.tif", np.full((300, 300, 3), GLASS, np.uint8), mpp=1)
    write_model(workspace.root / "model", everywhere=True)
    assert "No tissue was found" in workspace.ext(*segmenting(workspace))
    rows, columns = np.nonzero(mask := tifffile.imread(workspace.root / "out/a/mask.ome.tif"))
    assert mask[200:1200, 200:1300].all()
    # The thumbnail's pixels of 8 um add to the reach of 25.
    assert 160 <= min(rows.min(), columns.min()) <= 180 and 1320 <= columns.max() <= 1340
    assert load(workspace.root / "out/a/summary.json")["classes"]["tumor"]["share_of_tissue"] == pytest.approx(
        1, abs=0.01
    )
    assert [bool(row["warning"]) for row in read_table(workspace.root / "out/summary.csv")] == [False, True]


@pytest.mark.parametrize("millimetres", [3, 25, 50])
def test_fat_is_tissue_whatever_the_size_of_the_slide(tmp_path, millimetres):
    lobule = Image.new("RGB", (2048, 2048), GLASS)
    for row, column in np.ndindex(18, 16):
        centre = (250 + 100 * column + 50 * (row % 2), 250 + 86.6 * row)
        ImageDraw.Draw(lobule).regular_polygon((centre, 57.7), 6, rotation=30, outline=NORMAL)
    pixels = np.asarray(lobule.reduce(2))
    pixels = np.pad(pixels, ((0, 0), (0, 500 * millimetres - 1024), (0, 0)), constant_values=GLASS[0])
    with Slide(write_pyramid(tmp_path / "s.tif", pixels, mpp=2, tile=512)) as slide:
        tissue = find_tissue(slide, Resolution(2, 2))
        assert tissue.within(slide.thumbnail_frame(10**6), Box(150, 150, 700, 680)).mean() > 0.99
        assert tissue.mask.sum() * tissue.mpp**2 < 1.2 * 1600 * 1560


def test_a_tiff_with_missing_tiles_counts_from_its_corner(tmp_path):
    tiles = (np.full((128, 128, 3), TUMOUR, np.uint8) if number == 5 else None for number in range(16))
    tiles = (b"" if tile is None else zlib.compress(tile.tobytes()) for tile in tiles)
    tifffile.imwrite(tmp_path / "s.tif", tiles, shape=(512, 512, 3), dtype=np.uint8, compression="zlib", **TILED)
    with Slide(tmp_path / "s.tif") as slide:
        assert slide.origin == (0, 0)


def test_a_slide_given_twice_is_found_once_and_each_failure_is_named(tmp_path):
    slide = write_pyramid(tmp_path / "full" / "a.tif", PIXELS)
    Image.fromarray(PIXELS).save(tmp_path / "full" / "b.mrxs", "JPEG")
    (tmp_path / "empty").mkdir()
    found = find_slides([slide, tmp_path / "full", tmp_path / "empty", tmp_path / "absent"])
    assert [file.path for file in found.slides] == [slide]
    causes = {"b.mrxs": "holds only previews", "empty": "holds no slide", "absent": "does not exist"}
    assert [failure.path.name for failure in found.failures] == list(causes)
    assert all(causes[failure.path.name] in failure.problem for failure in found.failures)
