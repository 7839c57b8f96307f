import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import shapely
from PIL import Image

from nnunet_ext.errors import FileError, UserError
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.imaging.mask_legend import fit_legend
from nnunet_ext.slides.annotations import reading
from nnunet_ext.slides.annotations.masks import read_mask, survey_mask
from nnunet_ext.slides.annotations.reading import read_outlines
from nnunet_ext.slides.annotations.shapes import Annotations, Shape, outline
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from tests.pyramids import square, write_asap, write_geojson, write_pyramid

FRAME = Frame(100, 100, 1, 1)


def labels_of(annotations, *options, frame=FRAME, exhaustive=True):
    return SlideLabels(
        replace(Labelling.drawn(annotations, ClassMap.parse(options)), is_exhaustive=exhaustive)
    ).rasterize(frame, frame.box)


def areas(annotations):
    totals = Counter()
    for shape in annotations.shapes:
        totals[shape.name] += shape.geometry.area
    return totals


def winds_around(points, xs, ys):
    """The winding number of each position, from the angles that the edges subtend."""
    spokes = (np.array(points) @ [1, 1j])[:, None] - (xs + 1j * ys).ravel()
    return np.abs(np.angle(np.roll(spokes, -1, axis=0) / spokes).sum(0)).reshape(xs.shape) > 1


@pytest.mark.parametrize("seed", range(15))
def test_self_crossing_outlines_rasterise_by_pixel_centre_in_any_tiling(seed):
    generator = np.random.default_rng(seed)
    points, (scale_x, scale_y) = generator.uniform(-20, 320, (3 + seed, 2)), generator.uniform(1.5, 4, 2)
    frame = Frame.over(Box(0, 0, 300, 300), scale_x, scale_y)
    labels = SlideLabels(Labelling.drawn(Annotations([Shape("a", outline(points))]), ClassMap.parse(["A=1"])))
    whole = labels.rasterize(frame, frame.box)
    rows, columns = np.indices(whole.shape) + 0.5
    assert (whole != winds_around(points, columns * scale_x, rows * scale_y)).sum() <= 2
    area = outline(points).intersection(shapely.box(*frame.extent(frame.box))).area
    assert whole.sum() * scale_x * scale_y == pytest.approx(area, rel=0.03)
    for tile in frame.box.tiles(37):
        assert np.array_equal(labels.rasterize(frame, tile), whole[tile.within(frame.box)])


def test_outlines_through_pixel_centres_keep_their_area():
    assert (
        labels_of(Annotations([Shape("a", outline(square(3, 5, 20)))]), "a=1", frame=Frame(50, 50, 2, 2)).sum() == 100
    )


NESTED = [
    ("Tumor", square(0, 0, 80)),
    ("cut", square(10, 10, 40)),
    ("tumor", square(20, 20, 20)),
    ("cut", square(25, 25, 5)),
]


@pytest.mark.parametrize("write", [write_asap, write_geojson])
def test_islands_and_exclusions_in_any_order(tmp_path, write):
    for outlines in itertools.permutations(NESTED):
        assert (
            labels_of(read_outlines(write(tmp_path / "a", outlines)), "TUMOR=1", "cut=0").sum()
            == 6400 - 1600 + 400 - 25
        )


def test_a_large_exclusion_cuts_a_small_object_that_it_only_touches(tmp_path):
    annotations = read_outlines(write_asap(tmp_path / "a", [("cut", square(10, 0, 80)), ("t", square(0, 0, 20))]))
    assert labels_of(annotations, "t=1", "cut=0").sum() == 200


def test_classes_regions_and_partly_annotated_slides(tmp_path):
    outlines = [
        ("b", square(10, 10, 10)),
        ("a", square(0, 0, 40)),
        ("fold", square(30, 0, 20)),
        ("area", square(0, 0, 60)),
    ]
    annotations, options = read_outlines(write_asap(tmp_path / "a", outlines)), ("a=1", "b=2", "fold=ignore")
    assert np.bincount(labels_of(annotations, *options, "area=roi").ravel()).tolist() == [1800, 1300, 100, 6800]
    partly = labels_of(annotations, *options, "area=skip", exhaustive=False)
    assert np.bincount(partly.ravel()).tolist() == [0, 1300, 100, 8600]
    with pytest.raises(UserError, match=r"no --label for 'area'\. Classes found: 'a', 'area', 'b', 'fold'"):
        labels_of(annotations, *options)
    with pytest.raises(UserError, match="200 classes, and a dataset can have 126"):
        ClassMap.parse([f"c{number}={number}" for number in range(1, 201)])
    with pytest.raises(UserError, match="without gaps"):
        ClassMap.parse(["a=1", "b=3"])


def region(points, vertex="Vertex", **attributes):
    spelt = " ".join(f'{key}="{value}"' for key, value in attributes.items())
    vertices = "".join(f'<{vertex} X="{x}" Y="{y}"/>' for x, y in points)
    return f"<Region {spelt}><Vertices>{vertices}</Vertices></Region>"


def test_imagescope(tmp_path):
    (tmp_path / "a").write_text(
        '<Annotations MicronsPerPixel="0,25"><Annotation Id="1" Name="" Type="4">'
        + region(square(10, 10, 40), NegativeROA=1)
        + region(square(0, 0, 80), Text="Tumor", Type=0)
        + region(square(20, 20, 20), Text="Tumor", Type=1)
        + region([(0, 0), (90, 90)], Type=4)
        + region([("0,5", 0), (10, 10)], Type=1)
        + region([(100, 0), (140, 20)], Type=2, Text="oval")
        + '</Annotation><Annotation Id="2" Name="result" Type="3">'
        + region(square(0, 0, 80))
        + "</Annotation></Annotations>"
    )
    annotations = read_outlines(tmp_path / "a")
    assert areas(annotations) == pytest.approx({"Tumor": 5200, "Layer 1": 95, "oval": 200 * np.pi}, rel=1e-4)
    assert (len(annotations.without_area), annotations.mpp) == (1, 0.25)


def test_halo_holes_cut_their_own_layer(tmp_path):
    def layer(name, *regions):
        return f'<Annotation Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'

    whole, hole = (
        region([(0, 0), (50, 50)], "V", Type="Rectangle"),
        region([(20, 20), (10, 10)], "V", Type="Rectangle", NegativeROA=1),
    )
    layers = layer("a", whole, hole) + layer("b", whole) + layer("c", whole) + layer("c", hole)
    (tmp_path / "a").write_text(f"<Annotations>{layers}</Annotations>")
    assert areas(read_outlines(tmp_path / "a")) == {"a": 2400, "b": 2500, "c": 2400}


def test_geojson_lines_count_only_if_closed(tmp_path):
    ring = [*square(0, 0, 10), (0, 0)]
    geometries = [("LineString", ring), ("LineString", ring[:3]), ("Point", (1, 1))]
    features = [{"geometry": {"type": kind, "coordinates": points}, "properties": None} for kind, points in geometries]
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbf\r\n" + json.dumps(features).encode())
    annotations = read_outlines(tmp_path / "a")
    assert [(shape.name, shape.geometry.bounds) for shape in annotations.shapes] == [("unclassified", (0, 0, 10, 10))]
    assert len(annotations.without_area) == 2


@pytest.mark.parametrize("form", ["png", "white png", "pyramid", "ome", "quarter", "padded quarter"])
def test_masks_at_any_scale(tmp_path, form):
    mask = np.zeros((603, 2501), np.uint8)
    mask[100:500, 1900:2400], mask[200:300, 2000:2100] = 1, 0
    path = tmp_path / ("m.png" if "png" in form else "m.tif")
    if "png" in form:
        Image.fromarray(mask * (255 if "white" in form else 1)).save(path)
    elif "quarter" in form:
        write_pyramid(path, np.pad(mask[::4, ::4], [(0, 105), (0, 14)] if "padded" in form else 0), downsamples=[1])
    else:
        write_pyramid(path, mask, ome=form == "ome")
    legend = fit_legend({path: survey_mask(path)}, {1: "tumour"}).legend
    assert np.array_equal(
        labels_of(read_mask(path, Box(0, 0, 2501, 603), legend), "tumour=1", frame=Frame(2501, 603, 1, 1)), mask
    )
    with pytest.raises(FileError, match="not the shape of its slide"):
        read_mask(path, Box(0, 0, 2501, 2000), legend)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "EntitiesForbidden"),
        ("<Annotations>" + "<a>" * 100, "nests deeper"),
        ("[" * 100_000, "nests too deeply"),
        ("<html></html>", "not that of ASAP"),
        ('<annotations><image name="a"><polygon points="0,0;9,0;9,9"/></image></annotations>', "not that of ASAP"),
        ('<Annotations><Annotation class="Tumor"><Polygon/></Annotation></Annotations>', "not that of ASAP"),
        ("<ASAP_Annotations><Shapes/></ASAP_Annotations>", "not that of ASAP"),
        ("x,y\n0,0\n9,0\n9,9", "no known annotation format"),
        ("<ASAP_Annotations><Annotations>", "no element found"),
        ('{"positive": []}', "not GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [NaN, 1], [1, 1]]]}', "not pixel positions"),
        (
            json.dumps({"type": "Polygon", "coordinates": [np.random.default_rng(0).random((9999, 2)).tolist()]}),
            "crosses itself",
        ),
    ],
    ids=range(12),
)
def test_unusable_files_are_named(tmp_path, content, message):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(FileError, match=f"bad: .*{message}"):
        read_outlines(tmp_path / "bad")


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        file.truncate(reading.MAX_FILE_MB * 2**20 + 1)
    with pytest.raises(FileError, match="larger than"):
        read_outlines(tmp_path / "a")


@pytest.mark.parametrize(
    ("file", "names", "without_area"),
    [
        ("aperio/TCGA-EJ-5518-01Z-00-DX1.xml", {"CaP", "Layer 3", "Layer 4"}, 0),
        (
            "aperio/e39a8d60a56844d695e9579bce8f0335.xml",
            {"Region", "malignant", "normal", "fat", "null", "lymph", "ink"},
            1,
        ),
        ("asap/CMU-1_detection.xml", {"malignant", "benign"}, 1),
        ("asap/CMU-1_segmentation.xml", {"malignant", "benign"}, 0),
        ("asap/camelyon17_patient_004_node_4.xml", {"Tumor"}, 0),
        ("halo/luna_123456_annotation_from_halo.xml", {"Layer 1", "Tumor"}, 0),
        ("halo/test_types.annotations", {"Layer 1"}, 4),
        ("qupath/dlup_qupath05.geojson", {"UT", "I"}, 0),
        ("qupath/histoqc_geojson_example.json", {"Tumor", "Invborder"}, 0),
        ("qupath/histoqc_holed.geojson", {"unclassified"}, 0),
        ("qupath/luna_region_annotation_results.geojson", {"Other"}, 0),
        ("qupath/luna_test_cell_detections.geojson", {"Other"}, 0),
    ],
)
def test_real_exports(real_data, file, names, without_area):
    annotations = read_outlines(real_data / "annotations" / file)
    assert (annotations.names, len(annotations.without_area)) == (names, without_area)
    assert all(shape.geometry.is_valid for shape in annotations.shapes)


def test_real_holes_and_the_area_that_imagescope_recorded(real_data):
    (holed,) = read_outlines(real_data / "annotations/halo/multiple_holes.annotations").shapes
    assert sum(len(part.interiors) for part in shapely.get_parts(holed.geometry)) == 3
    assert areas(read_outlines(real_data / "annotations/aperio/TCGA-EJ-5519-01Z-00-DX1.xml"))["CaP"] == pytest.approx(
        3050322256, rel=0.01
    )


def test_the_island_of_tumor_088_survives(real_data, tmp_path):
    polygons = json.loads((real_data / "camelyon16/polygons/Tumor_088.json").read_text())
    groups = {"_0": polygons["positive"], "_2": polygons["negative"]}
    outlines = [(group, each["vertices"]) for group, members in groups.items() for each in members]
    annotations = read_outlines(write_asap(tmp_path / "a", outlines))
    tumours, exclusions = ([shape.geometry for shape in annotations.shapes if shape.name == name] for name in groups)
    islands = [tumour for tumour in tumours if any(exclusion.contains(tumour) for exclusion in exclusions)]
    labels = SlideLabels(Labelling.drawn(annotations, ClassMap.parse(["_0=1", "_2=0"])))
    assert islands
    for island in islands:
        x, y = map(int, island.representative_point().coords[0])
        assert labels.rasterize(FRAME, Box(x, y, 1, 1)).item() == 1


def test_an_empty_file_is_no_negative_slide(tmp_path):
    (tmp_path / "a.xml").touch()
    with pytest.raises(FileError, match=r"a\.xml: is empty"):
        read_outlines(tmp_path / "a.xml")
