import math

import numpy as np
import pytest
import shapely
from scipy import ndimage
from scipy.spatial.distance import pdist
from skimage import measure as skimage_measure

from nnunet_ext.objects.measurements import long_axes, measure
from nnunet_ext.objects.runs import Runs
from nnunet_ext.objects.simplification import simplified
from nnunet_ext.objects.tracing import trace
from nnunet_ext.slides.geometry import Resolution


def outlines_of(mask):
    runs = Runs.of(mask)
    return trace(runs, runs.objects())


def traced(mask):
    """The labels, the exact polygons and the simplified ones."""
    outlines = outlines_of(mask)
    exact = outlines.polygons()
    x, y = shapely.get_coordinates(shapely.point_on_surface(exact)).astype(int).T
    return mask[y, x], exact, simplified(outlines).polygons()


def blobs(seed, smoothness, shape=(300, 1150)):
    """Three classes and background, which meet everywhere."""
    noise = np.random.default_rng(seed).standard_normal((4, *shape))
    return ndimage.gaussian_filter(noise, (0, smoothness, smoothness)).argmax(0)


@pytest.mark.parametrize(
    ("seed", "smoothness", "shape"),
    [(0, 0, (12, 1040)), (1, 0.8, (1040, 24)), (2, 1.5, (270, 300)), (3, 5, (300, 1150)), (4, 25, (1100, 1150))],
)
def test_simplified_outlines_stay_within_a_pixel_and_share_their_edges(seed, smoothness, shape):
    mask = blobs(seed, smoothness, shape)
    labels, exact, simple = traced(mask)
    assert [shapely.area(exact[labels == label]).sum() for label in (1, 2, 3)] == np.bincount(mask.flat)[1:].tolist()
    assert len(exact) == sum(ndimage.label(mask == label)[1] for label in (1, 2, 3))
    assert shapely.is_valid(simple).all() and shapely.coverage_is_valid(simple)
    assert shapely.hausdorff_distance(shapely.boundary(exact), shapely.boundary(simple)).max() <= 1
    if smoothness >= 5:
        assert shapely.get_num_coordinates(simple).sum() < shapely.get_num_coordinates(exact).sum() / 3


@pytest.mark.parametrize("smoothness", [0.7, 4])
def test_classes_that_fill_an_image_leave_no_gap(smoothness):
    *_, simple = traced(1 + blobs(5, smoothness, (40, 1100)))
    whole = shapely.union_all(simple)
    assert whole.geom_type == "Polygon" and not whole.interiors
    assert shapely.area(simple).sum() == pytest.approx(whole.area)


def drawn(shape, resolution, size=(300, 1300)):
    y, x = np.indices(size) + 0.5
    return shapely.contains_xy(shape, x * resolution.x, y * resolution.y)


@pytest.mark.parametrize("resolution", [Resolution(0.5, 0.5), Resolution(0.5, 0.8)])
@pytest.mark.parametrize("angle", [0, 10, 22.5, 45, 70])
@pytest.mark.parametrize(("long", "short"), [(60, 60), (60, 25), (7, 5)])
def test_ellipses_of_known_size(resolution, angle, long, short):
    disc = shapely.Point(512.1, 75.3).buffer(1, quad_segs=256)
    ellipse = shapely.affinity.rotate(shapely.affinity.scale(disc, long, short), angle)
    exact = outlines_of(drawn(ellipse, resolution))
    found, tolerance = measure(exact, resolution), 0.015 if long > 10 else 0.04
    assert found.area == pytest.approx([math.pi * long * short], rel=tolerance)
    assert found.perimeter == pytest.approx([ellipse.length], rel=tolerance)
    axes = np.concatenate([found.long_axis, found.major_axis, found.minor_axis])
    assert axes == pytest.approx([2 * long, 2 * long, 2 * short], rel=tolerance)
    assert found.circularity == pytest.approx([4 * math.pi * ellipse.area / ellipse.length**2], rel=2 * tolerance)
    assert found.solidity == pytest.approx([1], abs=tolerance)
    assert found.centre[0] * resolution == pytest.approx([512.1, 75.3], abs=0.2)


@pytest.mark.parametrize("angle", [0, 15, 30, 45])
def test_a_square_frame_has_one_perimeter_at_every_angle(angle):
    frame = shapely.affinity.rotate(shapely.box(950, 60, 1110, 220) - shapely.box(990, 100, 1070, 180), angle)
    found = measure(outlines_of(drawn(frame, Resolution(1, 1))), Resolution(1, 1))
    assert found.perimeter == pytest.approx([4 * 160 + 4 * 80], rel=0.02)
    assert found.long_axis == pytest.approx([160 * math.sqrt(2)], rel=0.015)
    assert found.solidity == pytest.approx([0.75], abs=0.01)


def test_measurements_agree_with_scikit_image():
    mask = blobs(6, 12) == 1
    found = measure(outlines_of(mask), Resolution(0.5, 0.5))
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


def test_a_single_pixel_has_finite_measurements():
    found = measure(outlines_of(np.ones((1, 1))), Resolution(2, 2))
    assert (found.area, found.circularity, found.solidity) == pytest.approx((4, 1, 1))


@pytest.mark.parametrize("seed", range(40))
def test_outlines_of_noise_hold_their_pixels_and_stay_a_valid_coverage(seed):
    mask = blobs(seed, seed % 4 * 0.5, (30, 40)) % (2 + seed % 3)
    # Where the grid that cuts long arcs has a corner.
    mask = np.pad(mask, ((240, 0), (235, 0)))
    labels, exact, simple = traced(mask)
    y, x = np.nonzero(mask)
    pixels, owners = shapely.STRtree(exact).query(shapely.points(x + 0.5, y + 0.5), predicate="within")
    assert np.array_equal(pixels, np.arange(len(x))) and np.array_equal(labels[owners], mask[y, x])
    assert shapely.is_valid(exact).all() and shapely.area(exact).sum() == len(x)
    assert shapely.is_valid(simple).all() and shapely.coverage_is_valid(simple)
    assert simplified(outlines_of(mask)).areas() == pytest.approx(shapely.area(simple))
    assert np.array_equal(outlines_of(mask).bounds(), shapely.bounds(exact))


def test_the_long_axis_is_the_greatest_distance_between_any_two_corners():
    _, exact, _ = traced(blobs(7, 3, (200, 200)))
    expected = [pdist(shapely.get_coordinates(polygon) * (0.5, 0.8)).max() for polygon in exact]
    assert long_axes(exact, Resolution(0.5, 0.8)) == pytest.approx(expected)
