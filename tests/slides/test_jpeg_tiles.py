"""Tiles that are decoded directly, against the same file through OpenSlide."""

import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image

from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.errors import FileError
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.reader import Slide
from tests.scanners import write_aperio

PIXELS = synthetic_tissue(700, 900, np.random.default_rng(0))[0]


def write(path, **options):
    tifffile.imwrite(path, PIXELS, tile=(128, 128), compression="jpeg", **{"metadata": None} | options)
    return path


def assert_reads_as_openslide(path, monkeypatch):
    with openslide.OpenSlide(path) as file:
        whole = file.read_region((0, 0), 0, (880, 640)).convert("RGB")
    with Slide(path) as slide:
        # No tile may be left to the format's own reader.
        monkeypatch.setattr(openslide.OpenSlide, "read_region", None)
        monkeypatch.setattr(zarr.Array, "__getitem__", None)
        for scale, tolerance in ((1, 0), (2, 3), (2.5, 5)):
            box = Box(0, 0, int(880 / scale), int(640 / scale))
            expected = whole.resize((box.width, box.height), Image.Resampling.BOX if scale == 2 else Image.BILINEAR)
            frame = Frame.over(slide.box, scale, scale)
            pixels = slide.read(frame, box)
            assert np.abs(pixels - np.asarray(expected, float)).mean() <= tolerance
            part = Box(101, 57, 150, 90)
            assert np.abs(slide.read(frame, part).astype(int) - pixels[part.within(box)]).max() <= 1


@pytest.mark.parametrize("options", [{}, {"subsampling": (1, 1)}, {"ome": True, "metadata": {}}], ids=str)
def test_generated_files(tmp_path, monkeypatch, options):
    assert_reads_as_openslide(write(tmp_path / "s.tif", **options), monkeypatch)


def test_a_real_aperio_slide(real_data, monkeypatch):
    assert_reads_as_openslide(real_data / "slides" / "cmu-1-small-region.svs", monkeypatch)


@pytest.mark.parametrize("empty", [{(0, 18)}, {(1, 5)}, {(0, 0), (1, 15)}, {(2, 0)}], ids=str)
def test_aperios_empty_tiles_and_the_coarser_ones_above_them_read_as_in_openslide(tmp_path, empty):
    # The levels differ, so a pixel shows which one it was taken from.
    colours = {512: (200, 60, 60), 256: (60, 200, 60), 128: (60, 60, 200)}
    levels = [np.full((side, side, 3), colour, np.uint8) for side, colour in colours.items()]
    path = write_aperio(tmp_path / "s.svs", levels, empty)
    with openslide.OpenSlide(path) as file, Slide(path) as slide:
        for level, scale in ((0, 1), (1, 2), (2, 4), (2, 8)):
            drawn = file.read_region((0, 0), level, file.level_dimensions[level])
            expected = Image.alpha_composite(Image.new("RGBA", drawn.size, "white"), drawn).convert("RGB")
            frame = Frame.over(slide.box, scale, scale)
            expected = expected.resize((frame.width, frame.height), Image.Resampling.BILINEAR)
            assert np.abs(slide.read(frame, frame.box) - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(("part", "damage"), [(slice(0, 2000), b"\0"), (slice(2000, 2002), b"\xff\xd9")])
def test_a_damaged_tile_is_refused(tmp_path, scale, part, damage):
    path = write(tmp_path / "s.tif")
    with tifffile.TiffFile(path) as file:
        start = file.pages[0].dataoffsets[9]
    content = np.fromfile(path, np.uint8)
    content[start:][part] = list(damage)
    content.tofile(path)
    with Slide(path) as slide, pytest.raises(FileError, match="cannot be read"):
        frame = Frame.over(slide.box, scale, scale)
        slide.read(frame, frame.box)


def test_one_large_strip_is_decoded_once(tmp_path, monkeypatch):
    pixels = np.tile(PIXELS, (2, 2, 1))
    tifffile.imwrite(tmp_path / "s.ome.tif", pixels, compression="zlib", rowsperstrip=len(pixels))
    with Slide(tmp_path / "s.ome.tif") as slide:
        frame = Frame.over(slide.box, 1, 1)
        slide.read(frame, Box(0, 0, 8, 8))
        monkeypatch.setattr(tifffile.FileHandle, "read", None)
        assert all(
            np.array_equal(slide.read(frame, box), pixels[box.within(frame.box)]) for box in frame.box.tiles(500)
        )
