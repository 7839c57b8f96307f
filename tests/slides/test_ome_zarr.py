"""OME-Zarr's versions, layouts, units and scales."""

import numpy as np
import pytest
import zarr

from nnunet_ext.errors import FileError
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import find_tissue
from tests.one_slide import PIXELS, areas, segmenting
from tests.pyramids import painted_slide
from tests.scanners import describe_zarr, write_ome_zarr

ODD = np.random.default_rng(0).integers(256, size=(201, 303, 3), dtype=np.uint8)


def read(path, scale=1):
    with Slide(path) as slide:
        frame = Frame.over(slide.box, scale, scale)
        return slide.read(frame, frame.box)


def edit(path, change):
    """`change` gets the multiscale."""
    group = zarr.open_group(path)
    metadata = group.attrs["ome"]
    change(metadata["multiscales"][0])
    describe_zarr(group, metadata)
    return path


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("order", ["cyx", "cxy", "tczyx", "cyxz", "yxc"])
def test_each_level_is_read_at_its_stated_scale_in_any_order_of_axes(tmp_path, version, order):
    path = write_ome_zarr(tmp_path / "s.zarr", ODD, (0.5, 0.25), version=version, order=order, steps=(1, 2, 4))
    with Slide(path) as slide:
        assert slide.recorded_resolution == (0.5, 0.25)
    for step in (1, 2, 4):
        rows, columns = 201 // step, 303 // step
        assert np.array_equal(read(path, step)[:rows, :columns], ODD[::step, ::step][:rows, :columns])


def test_grey_and_16_bits_become_rgb(tmp_path):
    path = write_ome_zarr(tmp_path / "s.zarr", ODD[..., :1].astype(np.uint16) * 257, order="yx")
    assert np.array_equal(read(path), ODD[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("size", "unit", "whole", "expected"),
    [
        (250, "nanometer", 1, 0.25),
        (0.0005, "millimeter", 1, 0.5),
        (2e-6, "meter", 1, 2),
        (1, "micrometer", 0.25, 0.25),
        (2, "nanometer", 250, 0.5),
        (1, None, 1, None),
        (1, None, 0.5, None),
        (1, "pixel", 1, None),
    ],
)
def test_the_resolution_needs_a_unit_and_takes_the_scale_of_the_whole(tmp_path, size, unit, whole, expected):
    steps = [{"type": "scale", "scale": [1, whole, whole]}, {"type": "translation", "translation": [0, 70, 90]}]
    with Slide(write_ome_zarr(tmp_path / "s.zarr", ODD, size, unit, coordinateTransformations=steps)) as slide:
        assert slide.recorded_resolution == (expected and pytest.approx((expected, expected)))


@pytest.mark.parametrize(
    ("scale", "shift", "is_used"), [(2, 0.5, True), (1, 0, True), (2, 40, False)], ids=["centres", "wrong", "moved"]
)
def test_a_level_is_used_only_where_it_fits(tmp_path, scale, shift, is_used):
    steps = [{"type": "scale", "scale": [1, scale, scale]}, {"type": "translation", "translation": [0, shift, shift]}]
    path = write_ome_zarr(tmp_path / "s.zarr", ODD[:200, :300], steps=(1, 2))
    edit(path, lambda multiscale: multiscale["datasets"][1].update(coordinateTransformations=steps))
    assert np.array_equal(read(path, 2), ODD[:200:2, :300:2]) == is_used


def test_the_thumbnail_is_the_one_that_stored_datasets_know(tmp_path):
    """Release 0.2.0 gave this hash."""
    rows, columns, channels = np.indices((201, 303, 3))
    pixels = (rows * columns + 80 * channels).astype(np.uint8)
    with Slide(write_ome_zarr(tmp_path / "s.zarr", pixels, steps=(1, 2, 4))) as slide:
        assert find_tissue(slide, Resolution(1, 1)).digest() == "225149e76bcabd94"


@pytest.mark.parametrize(("version", "series"), [("0.4", "0123"), ("0.5", "abcd")])
def test_each_series_of_bioformats2raw_is_a_scene(workspace, version, series):
    path = workspace.root / "slides" / "s.ome.zarr"
    root = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    describe_zarr(root, {"bioformats2raw.layout": 3})
    describe_zarr(root.create_group("OME"), {} if series.isdigit() else {"series": list(series)})
    images = "".join(f'<Image Name="{name}"/>' for name in ("one", "two", "", "label image"))
    (path / "OME" / "METADATA.ome.xml").write_text(f"<OME>{images}</OME>")
    options = {"version": version, "order": "tczyx", "steps": (1, 2)}
    write_ome_zarr(path / series[0], painted_slide([], (384, 320), 32), **options)
    write_ome_zarr(path / series[1], PIXELS, 1000, "nanometer", **options)
    write_ome_zarr(path / series[2], PIXELS, name="macro image", **options)
    write_ome_zarr(path / series[3], PIXELS, **options)
    text = workspace.ext(*segmenting(workspace))
    assert areas(workspace) == {"s_scene1": 0, "s_scene2": 10_000}
    assert "s.ome.zarr (image 3), s.ome.zarr (image 4)" in text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda multiscale: multiscale["axes"][0].update(name="z", type="space"), "is a stack"),
        (lambda multiscale: multiscale["axes"].pop(), "other axes"),
        (lambda multiscale: multiscale["axes"][2].update(name="z"), "no x and y"),
        (lambda multiscale: multiscale["datasets"].reverse(), "largest level first"),
        (lambda multiscale: multiscale.update(coordinateTransformations=[{"type": "affine"}]), "coordinateTransf"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(tmp_path, change, cause):
    with pytest.raises(FileError, match=cause):
        read(edit(write_ome_zarr(tmp_path / "s.zarr", ODD, steps=(1, 2)), change))


def test_other_versions_plates_and_plain_arrays_are_refused_as_such(workspace):
    folder = workspace.root / "slides"
    write_ome_zarr(folder / "old.zarr", PIXELS, version="0.3")
    describe_zarr(zarr.open_group(folder / "plate.zarr"), {"bioformats2raw.layout": 3, "plate": {}})
    zarr.create_array(folder / "plain.zarr", data=PIXELS)
    text = workspace.refusal(*segmenting(workspace))
    assert "is OME-Zarr 0.3" in text and "is a plate" in text and "describes no OME image" in text
