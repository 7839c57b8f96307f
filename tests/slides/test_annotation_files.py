"""Other people's annotation files, through the one loader that `convert` and `segment --annotations` share."""

import gzip
import re
import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.imaging.mask_legend import Legend
from nnunet_ext.slides.annotations.masks import read_mask
from nnunet_ext.slides.annotations.reading import read_outlines
from nnunet_ext.slides.annotations.stamps import class_code
from nnunet_ext.slides.geometry import Box
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from tests.marked_slides import stroke
from tests.one_slide import (
    LESION,
    PIXELS,
    converting,
    feature,
    label_counts,
    segmenting,
    slide_folder,
    write_features,
)
from tests.pyramids import GLASS, NORMAL, square, write_asap
from tests.scanners import write_hamamatsu, write_leica
from tests.stand_ins import write_model
from tests.workspace import load

TUMOUR = ("--label", "Tumor=1")
BOTH = (*TUMOUR, "--label", "Stroma=2", "--unlabelled", "background")
STROMA_AREA = feature("Stroma", square(50, 50, 200), objectType="annotation")
CELL = feature("Stroma", square(110, 110, 10), objectType="cell")
ROOT = {"type": "Feature", "geometry": {}, "properties": {"objectType": "root", "classification": {"name": "Image"}}}
CORE = feature(None, square(40, 40, 240), objectType="tmaCore", name="A-1")


def line(left, side, reverse=False, name="Tumor"):
    return feature(name, square(left, left, side)[:: -1 if reverse else 1], "LineString")


GEOJSON = {
    "HALO's hole": ([line(50, 200), line(100, 100, reverse=True)], TUMOUR, {"Tumor": 30_000}),
    "HALO's island": ([line(120, 20), line(100, 100, True), line(50, 200)], TUMOUR, {"Tumor": 30_400}),
    "lines wound alike": ([line(50, 200, True), line(100, 100, True)], TUMOUR, {"Tumor": 40_000}),
    "a line of another class": (
        [line(50, 200), line(100, 100, True, "Stroma")],
        BOTH,
        {"Tumor": 30_000, "Stroma": 10_000},
    ),
    "cells in an annotation": ([feature("Tumor", objectType="annotation"), CELL, CORE], TUMOUR, {"Tumor": 10_000}),
    "cells on request": (
        [feature("Tumor"), CELL],
        (*BOTH, "--objects", "annotation", "--objects", "cell"),
        {"Tumor": 9_900, "Stroma": 100},
    ),
    "cells alone": ([feature("Tumor", square(110, 110, 10)) | {"id": "PathCellObject"}], TUMOUR, {"Tumor": 100}),
    "children": (
        [feature("Stroma", square(50, 50, 200), childObjects=[feature("Tumor", objectType="annotation"), CELL])],
        BOTH,
        {"Tumor": 10_000, "Stroma": 30_000},
    ),
    "the root": ([ROOT, STROMA_AREA, feature("Tumor")], BOTH, {"Tumor": 10_000, "Stroma": 30_000}),
    **{
        f"classes in '{key}'": (
            [feature(None, **{key: "Tumor"}), feature(None, square(220, 100, 50), **{key: "Stroma"})],
            BOTH,
            {"Tumor": 10_000, "Stroma": 2_500},
        )
        for key in ("label", "className", "tissue")
    },
}


@pytest.mark.parametrize("case", GEOJSON)
def test_geojson(workspace, case):
    features, options, expected = GEOJSON[case]
    write_features(slide_folder(workspace) / "a.geojson", *features)
    workspace.ext(*converting(workspace, *options))
    assert label_counts(workspace) == expected


@pytest.mark.parametrize("form", ["gz", "zip", "utf-16", "cp1252"])
def test_packed_and_re_encoded_files(workspace, form):
    plain = write_features(workspace.root / "a.geojson", feature("Tumor"))
    text, folder = plain.read_text().replace("Tumor", "Läsion"), slide_folder(workspace)
    if form == "gz":
        (folder / "a.geojson.gz").write_bytes(gzip.compress(text.encode()))
    elif form == "zip":
        with zipfile.ZipFile(folder / "a.zip", "w") as archive:
            archive.writestr("a.geojson", text)
            archive.writestr("__MACOSX/._a.geojson", "junk")
    else:
        (folder / "a.json").write_bytes(text.encode(form))
    workspace.ext(*converting(workspace, "--label", "Läsion=1"))
    assert label_counts(workspace) == {"Läsion": 10_000}


def write_ndpa(path, offset):
    """The lesion, a circle of radius 20, and an open line. The slide's centre is at (192, 160), at 1,000 nm a pixel."""

    def at(x, y):
        return f"<x>{(x - 192) * 1000 + offset[0]}</x><y>{(y - 160) * 1000 + offset[1]}</y>"

    def state(title, kind, body):
        return f'<ndpviewstate><title>{title}</title><annotation type="{kind}">{body}</annotation></ndpviewstate>'

    points = "<pointlist>" + "".join(f"<point>{at(*point)}</point>" for point in square(*LESION)) + "</pointlist>"
    states = state("Tumor", "freehand", f"<closed>1</closed>{points}")
    states += state("Stroma", "circle", f"{at(280, 150)}<radius>20000</radius>")
    states += state("Note", "freehand", f"<closed>0</closed>{points}")
    path.write_text(f'<?xml version="1.0" encoding="utf-8"?><annotations>{states}</annotations>')


def test_ndpa_counts_from_the_centre_of_the_glass(workspace):
    offset = (4_000_000, -900_000)
    slide = write_hamamatsu(workspace.root / "slides" / "a.ndpi", PIXELS, 1, offset)
    write_ndpa(slide.with_name("a.ndpi.ndpa"), offset)
    workspace.ext(*converting(workspace, *BOTH))
    assert label_counts(workspace) == {"Tumor": 10_000, "Stroma": pytest.approx(400 * np.pi, rel=0.01)}
    assert (np.asarray(Image.open(next(workspace.raw().glob("labelsTs/*"))))[100:200, 100:200] == 1).all()


def other_plane():
    on_plane = feature("Tumor")
    on_plane["geometry"]["plane"] = {"c": -1, "z": 3, "t": 0}
    return on_plane


def open_line():
    almost = feature("Tumor", kind="LineString")
    almost["geometry"]["coordinates"][-1] = (100, 101)
    return almost


REFUSED = {
    "another plane": (lambda path: write_features(path, other_plane()), "another plane"),
    "outside": (lambda path: write_features(path, feature("Tumor", square(5000, 5000, 100))), "lies outside a.tif"),
    "four times too large": (
        lambda path: write_features(path, feature("Tumor", square(300, 200, 400))),
        "lies outside",
    ),
    "on glass": (lambda path: write_features(path, feature("Tumor", square(1, 1, 15))), "wholly on the glass"),
    "an open line": (lambda path: write_features(path, open_line()), "outlines no foreground"),
    "only cells are tumour": (
        lambda path: write_features(path, feature("Exclusion"), feature("Tumor", objectType="cell"), CORE),
        "--objects",
    ),
    "NDPA without its slide": (lambda path: write_ndpa(path.with_suffix(".xml"), (0, 0)), "original .ndpi"),
    "another program's XML": (
        lambda path: path.with_suffix(".xml").write_text("<annotations><image><polygon/></image></annotations>"),
        "is not that of ASAP",
    ),
    "QuPath's own file": (lambda path: path.with_suffix(".qpdata").write_bytes(b"\xac\xed\0\5"), "no known annotation"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_converting_and_scoring_refuse_alike(workspace, case):
    write, cause = REFUSED[case]
    folder = slide_folder(workspace)
    write(folder / "a.geojson")
    options = ("--label", "*=1")
    assert cause in workspace.refusal(*converting(workspace, *options))
    assert cause in workspace.refusal(*segmenting(workspace, "--annotations", folder, *options))
    assert not (workspace.root / "out" / "scores.json").exists()


def test_a_file_of_an_unknown_format_is_never_a_negative_slide(workspace):
    (slide_folder(workspace) / "a.qpdata").write_bytes(b"\xac\xed")
    assert "declared --negative but has a.qpdata" in workspace.refusal(*converting(workspace, "--negative", "*"))


def test_outlines_on_glass_can_be_confirmed(workspace):
    write_features(slide_folder(workspace) / "a.geojson", feature("Tumor", square(1, 1, 15)))
    workspace.ext(*converting(workspace, *TUMOUR, "--confirm-outlines", "a"))
    assert label_counts(workspace) == {"Tumor": 225}


def test_the_frame_of_a_slide_with_bounds(workspace):
    folder = write_leica(workspace.root / "slides" / "a.scn", PIXELS, origin=(200, 300)).parent
    scoring = segmenting(workspace, "--annotations", folder)

    def dice(*options):
        workspace.ext(*scoring, *options)
        return load(workspace.root / "out" / "scores.json")["pooled_dice"]

    level0 = write_features(folder / "a.geojson", feature("Tumor", square(300, 400, 100)))
    assert "--annotation-frame" in workspace.refusal(*converting(workspace, *TUMOUR))
    assert dice("--annotation-frame", "level0") == 1
    level0.unlink()
    vertices = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in square(*LESION))
    region = f'<Region Type="Polygon"><Vertices>{vertices}</Vertices></Region>'
    (folder / "a.annotations").write_text(
        f'<Annotations><Annotation Name="Tumor"><Regions>{region}</Regions></Annotation></Annotations>'
    )
    assert dice() == 1


def test_labels_must_agree_with_the_model_and_match_something(workspace):
    write_model(workspace.root / "model", names=("tumor", "stroma"))
    write_features(slide_folder(workspace) / "a.geojson", feature("Tumor"))
    scoring = segmenting(workspace, "--annotations", workspace.root / "slides")
    for labels in (("Tumor=2", "Stroma=1"), ("tumour=2",), ("Other=3",)):
        assert "contradicts the model" in workspace.refusal(*scoring, *(f"--label={each}" for each in labels))
    assert "Tumr=1 matches nothing" in workspace.refusal(*scoring, "--label", "Tumr=1")
    assert "Tumr=1 matches nothing" in workspace.refusal(*converting(workspace, "--label", "Tumr=1", "--label", "*=0"))
    assert not (workspace.root / "out").exists()
    assert "pooled_dice: 1.000" in workspace.ext(*scoring, *BOTH, "--label", "Fold=ignore")


def test_our_asap_outlines_read_back_with_their_holes(workspace):
    pixels = PIXELS.copy()
    pixels[120:150, 120:150] = NORMAL
    slide_folder(workspace, pixels)
    workspace.ext(*segmenting(workspace, "--asap"))
    (workspace.root / "out/a/outlines.xml").rename(workspace.root / "slides/a.xml")
    assert "drafted by a model" in workspace.refusal(*converting(workspace, *TUMOUR))
    (shape,) = [each for each in read_outlines(workspace.root / "slides/a.xml").shapes if each.name == "tumor"]
    assert shape.draft == "unchanged"
    drawn = workspace.root / "slides/a.xml"
    drawn.write_text(re.sub(r"\(draft [^)]*\)", "", drawn.read_text()))
    assert "drafted by a model" in workspace.refusal(*converting(workspace, *TUMOUR))
    (workspace.root / "out/a/outlines.geojson").unlink()
    workspace.ext(*converting(workspace, *TUMOUR))
    assert label_counts(workspace) == {"Tumor": 9_100}


def test_camelyon16s_rules_are_an_option_and_not_a_name(workspace):
    folder = slide_folder(workspace)
    (folder / "a.tif").rename(folder / "tumor_10.tif")
    write_asap(folder / "tumor_10.xml", [("Tumor", square(100, 100, 50))])
    scoring = segmenting(workspace, "--annotations", folder)
    assert "pooled_dice: 0.400" in workspace.ext(*scoring)
    assert "camelyon16" not in load(workspace.root / "out/scores.json")
    # There, the slide is known to be partly annotated.
    assert "pooled_dice: 1.000" in workspace.ext(*scoring, "--camelyon16")
    probability, x, y = (workspace.root / "out/camelyon16/tumor_10.csv").read_text().split(",")
    assert float(probability) > 0.5 and 100 <= int(x) < 200 and 100 <= int(y) < 200


@pytest.mark.parametrize(("normal", "tumour"), [(0, 1), (0, 255), (1, 2)])
def test_camelyon16s_masks_in_each_convention(workspace, normal, tumour):
    folder = slide_folder(workspace)
    (folder / "a.tif").rename(folder / "tumor_001.tif")
    mask = np.where((PIXELS[..., 0] == GLASS[0]), 0, np.where(PIXELS[..., 0] < 150, tumour, normal))
    tifffile.imwrite(folder / "tumor_001_mask.tif", mask.astype(np.uint8), tile=(128, 128))
    assert "pooled_dice: 1.000" in workspace.ext(*segmenting(workspace, "--annotations", folder, "--camelyon16"))
    workspace.ext("convert", "camelyon16", folder, "-d", 1, "--test-only", "--mpp", 1)
    assert label_counts(workspace) == {"tumor": 10_000}


def test_a_masks_blocks_are_no_lesions(tmp_path):
    mask = np.zeros((2300, 4300), np.uint8)
    mask[2000:2200, 1000:4200], mask[10:20, 10:20] = 1, 1
    Image.fromarray(mask).save(tmp_path / "m.png")
    annotations = read_mask(tmp_path / "m.png", Box(0, 0, 10_000, 5349), Legend({0: "background", 1: "t"}))
    assert (
        len(annotations.shapes),
        len(SlideLabels(Labelling.drawn(annotations, ClassMap.parse(["t=1"]))).objects),
    ) == (7, 2)


@pytest.mark.parametrize(
    ("file", "name", "colour"),
    [
        ("halo/luna_123456_annotation_from_halo.xml", "Tumor", (255, 0, 0)),
        ("halo/multiple_holes.annotations", "Layer 1", (255, 255, 0)),
        ("qupath/pjl54_TCGA-EJ-5519-01Z-00-DX1.json", "Tumor", (200, 0, 0)),
    ],
)
def test_classes_have_the_colours_that_they_were_drawn_in(real_data, file, name, colour):
    assert read_outlines(real_data / "annotations" / file).colours[name] == colour


def test_lines_need_a_label_as_outlines_do_and_take_the_one_for_all_others(workspace):
    folder = slide_folder(workspace)
    write_features(folder / "a.geojson", feature("Tumor"), stroke("Tumour", (220, 60), (320, 60)))
    assert "no --label for 'Tumour'" in workspace.refusal(*converting(workspace, *TUMOUR, "--line-width", 10))
    workspace.ext(*converting(workspace, *TUMOUR, "--label", "*=1", "--line-width", 10))
    assert label_counts(workspace)["Tumor"] == pytest.approx(100**2 + 100 * 10 + np.pi * 5**2, abs=10)


@pytest.mark.parametrize(("end", "length"), [((100, 250), 150), ((300, 100), 100)])
def test_a_stroke_is_as_wide_in_any_direction_where_pixels_are_not_square(workspace, end, length):
    write_features(slide_folder(workspace) / "a.geojson", stroke("Tumor", (100, 100), end))
    workspace.ext(*converting(workspace, *TUMOUR, "--line-width", 8, "--override-mpp", "0.5x1"))
    assert label_counts(workspace)["Tumor"] == pytest.approx(length * 8 + np.pi * 4**2, abs=8)


@pytest.mark.parametrize(("layer", "label"), [("", "Lymphocyte"), ("Layer 1", "Lymphocyte"), ("Layer 1", "Layer 1")])
def test_imagescopes_own_name_for_a_layer_hides_no_class(workspace, layer, label):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in square(100, 100, 40))
    (slide_folder(workspace) / "a.xml").write_text(
        f'<Annotations><Annotation Id="1" Name="{layer}"><Attributes><Attribute Name="Lymphocyte"/></Attributes>'
        f'<Regions><Region Type="0" Text=""><Vertices>{vertices}</Vertices></Region></Regions>'
        "</Annotation></Annotations>"
    )
    workspace.ext(*converting(workspace, "--label", f"{label}=1", "--label", "*=0"))
    assert label_counts(workspace) == {label: 1600}


def test_an_outline_drawn_twice_is_one_object_and_is_named(workspace):
    corners = [(100, 100), (102, 101), (124, 100), (200, 200)]
    write_features(slide_folder(workspace) / "a.geojson", *(feature("Tumor", square(x, y, 24)) for x, y in corners))
    text = workspace.ext(*converting(workspace, *TUMOUR, "--borders"))
    assert "has 1 outlines that double another" in text
    assert np.asarray(Image.open(workspace.raw() / "instancesTs" / "a_x0_y0.png")).max() == 3


def test_an_untouched_draft_is_known_after_qupath_has_rounded_it(workspace):
    corners = [(47177.297, 62539.867), (52175.236, 62539.867), (52175.236, 67537.806), (47177.297, 67537.806)]
    measurements = {"Draft area px": float(np.float32(4997.939**2)), "Draft class": class_code("tumor")}
    rounded = [(round(x, 2), round(y, 2)) for x, y in corners]
    file = write_features(workspace.root / "a.geojson", feature("tumor", rounded, measurements=measurements))
    assert [shape.draft for shape in read_outlines(file).shapes] == ["unchanged"]
