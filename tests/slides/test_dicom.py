"""DICOM slides in luma and chroma, which OpenSlide does not read."""

import copy

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from nnunet_ext.errors import FileError
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.reader import Slide
from tests.one_slide import PIXELS, areas, segmenting
from tests.scanners import write_dicom


def ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def pairs_sharing_chroma(tile):
    pairs = ycbcr(tile).reshape(-1, 2, 3)
    return np.column_stack([pairs[..., 0], pairs[:, 0, 1:]]).tobytes()


def jpeg(tile, colours="YCbCr"):
    return imagecodecs.jpeg8_encode(tile, level=98, subsampling="444", colorspace="RGB", outcolorspace=colours)


def jpeg_with_adobes_marker(tile):
    stream = jpeg(tile)
    return stream[:2] + b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01" + stream[20:]


def jpeg2000(tile, transform=False, container="j2k"):
    stored = tile if transform else ycbcr(tile)
    return imagecodecs.jpeg2k_encode(stored, codecformat=container, mct=transform, reversible=True)


JPEG = {"colours": "YBR_FULL", "syntax": uid.JPEGBaseline8Bit, "encode": jpeg}
JPEG2000 = {"colours": "YBR_FULL", "syntax": uid.JPEG2000, "encode": jpeg2000}
PLAIN = {"colours": "YBR_FULL", "encode": lambda tile: ycbcr(tile).tobytes()}


def fragmented(has_table):
    def edit(data):
        frames = list(generate_frames(data.PixelData, number_of_frames=data.NumberOfFrames))
        data.PixelData = encapsulate(frames, fragments_per_frame=3, has_bot=has_table)

    return edit


def by_plane(data):
    frames = np.frombuffer(data.PixelData, np.uint8).reshape(data.NumberOfFrames, -1, 3)
    data.PixelData, data.PlanarConfiguration = frames.transpose(0, 2, 1).tobytes(), 1


def only_the_label_in_ybr(data):
    if "VOLUME" in data.ImageType:
        data.PhotometricInterpretation = "RGB"


KINDS = {
    "plain": PLAIN,
    "implicit": PLAIN | {"syntax": uid.ImplicitVRLittleEndian},
    "planes": PLAIN | {"edit": by_plane},
    "pairs": {"colours": "YBR_FULL_422", "encode": pairs_sharing_chroma},
    "run lengths": PLAIN | {"edit": lambda data: data.compress(uid.RLELossless, encoding_plugin="pydicom")},
    "jpeg": JPEG,
    "adobe": JPEG | {"encode": jpeg_with_adobes_marker},
    "fragments": JPEG | {"edit": fragmented(has_table=True)},
    "fragments without a table": JPEG | {"edit": fragmented(has_table=False)},
    "label": JPEG | {"encode": lambda tile: jpeg(tile, "RGB"), "edit": only_the_label_in_ybr},
    "jpeg 2000": JPEG2000,
    "jp2": JPEG2000 | {"encode": lambda tile: jpeg2000(tile, container="jp2")},
    "aperio's jpeg 2000": JPEG2000 | {"colours": "YBR_ICT"},
    "true ict": JPEG2000 | {"colours": "YBR_ICT", "encode": lambda tile: jpeg2000(tile, transform=True)},
}


def read(folder, scale=1, box=None):
    with Slide(folder / "level-1.dcm") as slide:
        frame = Frame.over(slide.box, scale, scale)
        return slide.read(frame, box or frame.box).astype(int)


@pytest.mark.parametrize("kind", KINDS)
def test_both_levels_have_the_right_colours(tmp_path, kind):
    write_dicom(tmp_path, PIXELS, **KINDS[kind])
    for scale in (1, 2):
        assert np.abs(read(tmp_path, scale) - PIXELS[::scale, ::scale]).max() <= 7
    assert np.array_equal(read(tmp_path, box=Box(101, 57, 190, 90)), read(tmp_path)[57:147, 101:291])


def test_a_series_is_segmented_at_its_pixel_spacing(workspace):
    def spaced(data):
        measures = data.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        measures.PixelSpacing = [2 * measures.PixelSpacing[0], measures.PixelSpacing[1]]

    folder = write_dicom(workspace.root / "slides" / "a", PIXELS, spaced, **JPEG)
    with Slide(folder / "label.dcm") as slide:
        assert slide.recorded_resolution == (1, 2)
    workspace.ext(*segmenting(workspace))
    assert areas(workspace) == {"a": pytest.approx(20_000, rel=0.02)}


@pytest.mark.parametrize("has_length", [True, False])
def test_sparse_tiles_lie_where_they_say(tmp_path, has_length):
    def edit(data):
        data["PerFrameFunctionalGroupsSequence"].is_undefined_length = not has_length

    write_dicom(tmp_path, PIXELS, edit, **JPEG, keep=[(256, 128), (128, 0)])
    expected = np.full_like(PIXELS, 255)
    for part in (np.s_[128:256, 256:], np.s_[:128, 128:256]):
        expected[part] = PIXELS[part]
    assert np.abs(read(tmp_path) - expected).max() <= 7


def test_the_parts_of_a_concatenation_are_one_level_and_none_may_be_missing(tmp_path):
    whole = pydicom.dcmread(write_dicom(tmp_path, PIXELS, **PLAIN) / "level-0.dcm")
    frames = np.frombuffer(whole.PixelData, np.uint8).reshape(9, -1)
    for name, first, count in (("level-0", 4, 5), ("part", 0, 4), ("copy", 0, 4)):
        part = copy.deepcopy(whole)
        part.SOPInstanceUID, part.ConcatenationFrameOffsetNumber = f"1.2.{first}", first
        part.NumberOfFrames, part.PixelData = count, frames[first : first + count].tobytes()
        part.save_as(tmp_path / f"{name}.dcm")
    assert np.abs(read(tmp_path) - PIXELS).max() <= 3
    (tmp_path / "level-0.dcm").unlink()
    with pytest.raises(FileError, match="lacks some tiles"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (JPEG | {"encode": lambda tile: jpeg(tile, "RGB")}, "its tiles differ"),
        (JPEG2000 | {"encode": lambda tile: jpeg2000(tile, transform=True)}, "its tiles differ"),
        (JPEG | {"encode": lambda tile: jpeg(tile)[:800]}, "cannot be read"),
        (JPEG | {"encode": lambda tile: jpeg(tile[1:])}, "another size"),
        (PLAIN | {"edit": lambda data: data.update({"TotalPixelMatrixFocalPlanes": 2})}, "is a stack"),
        (PLAIN | {"edit": lambda data: data.update({"BitsAllocated": 16})}, "8-bit"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(tmp_path, options, cause):
    with pytest.raises(FileError, match=cause):
        read(write_dicom(tmp_path, PIXELS, **options))


@pytest.mark.parametrize("options", [PLAIN, JPEG], ids=["plain", "jpeg"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, options):
    path = write_dicom(tmp_path, PIXELS, **options) / "level-0.dcm"
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(FileError, match=r"level-\d\.dcm"):
        read(tmp_path)
