import math

import numpy as np
import pytest
import shapely
from scipy import ndimage
from skimage import measure as skimage_measure

from nnunet_ext.objects.measurements import measure
from nnunet_ext.objects.simplification import with_corners
from nnunet_ext.objects.tracing import trace_objects
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.tile_store import TileStore


def traced(folder, mask):
    """The labels, the exact polygons and the simplified ones."""
    box = Box(0, 0, mask.shape[1], mask.shape[0])
    labels = TileStore(folder / "labels", box)
    labels.write(box, mask.astype(np.uint8))
    found = list(trace_objects(labels, TileStore(folder / "confidence", box)))
    parts = [(each.labels, each.polygons, with_corners(each.polygons, each.kept)) for each in found]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def blobs(seed, smoothness, shape=(300, 1150)):
    """Three classes and background, which meet everywhere, across a block's edge too."""
    noise = np.random.default_rng(seed).standard_normal((4, *shape))
    return ndimage.gaussian_filter(noise, (0, smoothness, smoothness)).argmax(0)


@pytest.mark.parametrize(
    ("seed", "smoothness", "shape"),
    [(0, 0, (12, 1040)), (1, 0.8, (1040, 24)), (2, 1.5, (270, 300)), (3, 5, (300, 1150)), (4, 25, (1100, 1150))],
)
def test_simplified_outlines_stay_within_a_pixel_and_share_their_edges(tmp_path, seed, smoothness, shape):
    mask = blobs(seed, smoothness, shape)
    labels, exact, simple = traced(tmp_path, mask)
    assert [shapely.area(exact[labels == label]).sum() for label in (1, 2, 3)] == np.bincount(mask.flat)[1:].tolist()
    assert len(exact) == sum(ndimage.label(mask == label)[1] for label in (1, 2, 3))
    assert shapely.is_valid(simple).all() and shapely.coverage_is_valid(simple)
    assert shapely.hausdorff_distance(shapely.boundary(exact), shapely.boundary(simple)).max() <= 1
    if smoothness >= 5:
        assert shapely.get_num_coordinates(simple).sum() < shapely.get_num_coordinates(exact).sum() / 3


@pytest.mark.parametrize("smoothness", [0.7, 4])
def test_classes_that_fill_an_image_leave_no_gap(tmp_path, smoothness):
    *_, simple = traced(tmp_path, 1 + blobs(5, smoothness, (40, 1100)))
    whole = shapely.union_all(simple)
    assert whole.geom_type == "Polygon" and not whole.interiors
    assert shapely.area(simple).sum() == pytest.approx(whole.area)


def drawn(shape, resolution, size=(300, 1300)):
    y, x = np.indices(size) + 0.5
    return shapely.contains_xy(shape, x * resolution.x, y * resolution.y)


@pytest.mark.parametrize("resolution", [Resolution(0.5, 0.5), Resolution(0.5, 0.8)])
@pytest.mark.parametrize("angle", [0, 10, 22.5, 45, 70])
@pytest.mark.parametrize(("long", "short"), [(60, 60), (60, 25), (7, 5)])
def test_ellipses_of_known_size(tmp_path, resolution, angle, long, short):
    disc = shapely.Point(512.1, 75.3).buffer(1, quad_segs=256)
    ellipse = shapely.affinity.rotate(shapely.affinity.scale(disc, long, short), angle)
    _, exact, _ = traced(tmp_path, drawn(ellipse, resolution))
    found, tolerance = measure(exact, resolution), 0.015 if long > 10 else 0.04
    assert found.area == pytest.approx([math.pi * long * short], rel=tolerance)
    assert found.perimeter == pytest.approx([ellipse.length], rel=tolerance)
    axes = np.concatenate([found.long_axis, found.major_axis, found.minor_axis])
    assert axes == pytest.approx([2 * long, 2 * long, 2 * short], rel=tolerance)
    assert found.circularity == pytest.approx([4 * math.pi * ellipse.area / ellipse.length**2], rel=2 * tolerance)
    assert found.solidity == pytest.approx([1], abs=tolerance)
    assert found.centre[0] * resolution == pytest.approx([512.1, 75.3], abs=0.2)


@pytest.mark.parametrize("angle", [0, 15, 30, 45])
def test_a_square_frame_has_one_perimeter_at_every_angle(tmp_path, angle):
    frame = shapely.affinity.rotate(shapely.box(950, 60, 1110, 220) - shapely.box(990, 100, 1070, 180), angle)
    found = measure(traced(tmp_path, drawn(frame, Resolution(1, 1)))[1], Resolution(1, 1))
    assert found.perimeter == pytest.approx([4 * 160 + 4 * 80], rel=0.02)
    assert found.long_axis == pytest.approx([160 * math.sqrt(2)], rel=0.015)
    assert found.solidity == pytest.approx([0.75], abs=0.01)


def test_measurements_agree_with_scikit_image(tmp_path):
    mask = blobs(6, 12) == 1
    found = measure(traced(tmp_path, mask)[1], Resolution(0.5, 0.5))
    compared = [each for each in skimage_measure.regionprops(ndimage.label(mask)[0]) if each.axis_minor_length > 20]
    assert len(compared) > 15
    for each in compared:
        (index,) = np.flatnonzero(np.abs(found.centre - 0.5 - each.centroid[::-1]).max(axis=1) < 1e-6)
        assert found.area[index] == pytest.approx(each.area / 4)
        assert found.major_axis[index] == pytest.approx(each.axis_major_length / 2, rel=0.002)
        assert found.minor_axis[index] == pytest.approx(each.axis_minor_length / 2, rel=0.002)
        assert found.perimeter[index] == pytest.approx(each.perimeter_crofton / 2, rel=0.04)
        assert found.long_axis[index] == pytest.approx(each.feret_diameter_max / 2, abs=1)
        # Its hull is of whole pixels, and so up to half a pixel wider all round.
        assert found.solidity[index] == pytest.approx(each.solidity, abs=0.5 * each.perimeter / each.area)


def test_a_single_pixel_has_finite_measurements(tmp_path):
    found = measure(traced(tmp_path, np.ones((1, 1)))[1], Resolution(2, 2))
    assert (found.area, found.circularity, found.solidity) == pytest.approx((4, 1, 1))
