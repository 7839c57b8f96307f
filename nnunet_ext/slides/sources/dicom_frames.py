"""One file of a DICOM slide: where each tile's frame lies in it, and that frame's RGB pixels."""

import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from pydicom import Dataset, encaps, filereader, uid
from pydicom.pixels import as_pixel_options, convert_color_space, get_decoder
from pydicom.tag import Tag

from nnunet_ext.errors import FileError
from nnunet_ext.slides.sources.jpeg_tiles import NOT_TRANSFORMED

_PER_FRAME_GROUPS, _PIXEL_DATA = Tag("PerFrameFunctionalGroupsSequence"), Tag("PixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_START_OF_CODESTREAM, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"
CONVERT_AGAIN = "Convert the slide again, or use the scanner's own file."


class DicomFrames:
    """The frames of one DICOM file, which threads can share. Only its header is read until a frame is needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.header = filereader.read_partial(file, stop_when=lambda tag, *_: tag >= _PER_FRAME_GROUPS)
            self._end_of_header = file.tell()
        self.syntax = self.header.file_meta.TransferSyntaxUID
        self.colours = self.header.get("PhotometricInterpretation")

    @property
    def count(self) -> int:
        return int(self.header.get("NumberOfFrames") or 1)

    def corners(self) -> list[tuple[int, int]]:
        """The (left, top) of each frame. Empty where the frames simply follow each other, row by row."""
        if self.header.get("DimensionOrganizationType") == "TILED_FULL":
            return []
        with self.path.open("rb") as file:
            places = (group.PlanePositionSlideSequence[0] for group in self._frame_groups(file))
            return [
                (place.ColumnPositionInTotalImagePixelMatrix - 1, place.RowPositionInTotalImagePixelMatrix - 1)
                for place in places
            ]

    def _frame_groups(self, file: BinaryIO) -> Iterator[Dataset]:
        """One at a time, since all together can take gigabytes. Afterwards, `file` is at what follows them."""
        file.seek(self._end_of_header)
        tag, length = self._element_header(file)
        if tag != _PER_FRAME_GROUPS:
            file.seek(self._end_of_header)
            return
        end = file.tell() + length
        while length == _UNDEFINED_LENGTH or file.tell() < end:
            if (group := filereader.read_sequence_item(file, self.syntax.is_implicit_VR, True, "iso8859")) is None:
                return
            yield group

    def _element_header(self, file: BinaryIO) -> tuple[int, int]:
        """The tag and the length of a sequence, or of the pixel data."""
        layout = struct.Struct("<HHL" if self.syntax.is_implicit_VR else "<HH4xL")
        group, element, length = layout.unpack(file.read(layout.size))
        return Tag(group, element), length

    def _seek_pixel_data(self, file: BinaryIO) -> int:
        """Goes to its first byte, and gives its length."""
        for _ in self._frame_groups(file):
            pass
        filereader.read_dataset(file, self.syntax.is_implicit_VR, True, stop_when=lambda tag, *_: tag == _PIXEL_DATA)
        return self._element_header(file)[1]

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        """Where each frame starts in the file, and where the last one ends."""
        with self.path.open("rb") as file:
            length = self._seek_pixel_data(file)
            if self.syntax.is_encapsulated:
                return self._compressed_bounds(file)
            size = self.header.Rows * self.header.Columns * (2 if self.colours == "YBR_FULL_422" else 3)
            if length // size != self.count:
                raise self._incomplete()
            return file.tell() + size * np.arange(self.count + 1)

    def _compressed_bounds(self, file: BinaryIO) -> NDArray[np.int64]:
        offsets = encaps.parse_basic_offsets(file)
        starts = [file.tell() + offset for offset in offsets] or encaps.parse_fragments(file)[1]
        if len(starts) > self.count:
            # Without a table, only its first bytes tell a frame's first fragment from its others.
            openings = [_opening(file, start) for start in starts]
            starts = [start for start, opening in zip(starts, openings, strict=True) if opening == openings[0]]
        if len(starts) != self.count:
            raise self._incomplete()
        file.seek(starts[-1])
        return np.array([*starts, starts[-1] + sum(8 + len(part) for part in encaps.generate_fragments(file))])

    def _incomplete(self) -> FileError:
        return FileError(self.path, f"does not hold the {self.count} tiles that it lists. Copy it again whole.")

    def _stored(self, number: int) -> bytes:
        start, end = self._bounds[number : number + 2]
        with self.path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        if len(data) < end - start:
            raise self._incomplete()
        return b"".join(encaps.generate_fragments(data)) if self.syntax.is_encapsulated else data

    @property
    def leaves_ycbcr(self) -> bool:
        """Whether decoding a frame can leave luma and chroma, although the header does not say YBR_FULL.

        Converters copy the JPEG 2000 tiles of Aperio's scanners, which have no transform to undo, as YBR_ICT.
        """
        if self.colours != "YBR_ICT" or self.syntax not in uid.JPEG2000TransferSyntaxes:
            return False
        with self.path.open("rb") as file:
            self._seek_pixel_data(file)
            encaps.parse_basic_offsets(file)
            return not _has_colour_transform(_codestream(next(encaps.generate_fragments(file))))

    def pixels(self, number: int) -> NDArray[np.uint8]:
        """Decodes one frame to RGB."""
        data = self._stored(number)
        # pydicom would convert the colours of some JPEG and JPEG 2000 frames twice: its decoder does so too.
        if self.syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
            pixels = self._from_jpeg(data)
        elif self.syntax in uid.JPEG2000TransferSyntaxes:
            pixels = self._from_jpeg2000(_codestream(data))
        else:
            frame = encaps.encapsulate([data]) if self.syntax.is_encapsulated else data
            options = as_pixel_options(self.header, number_of_frames=1, pixel_keyword="PixelData")
            pixels, _ = get_decoder(self.syntax).as_array(frame, **options)
        if pixels.shape != (self.header.Rows, self.header.Columns, 3) or pixels.dtype != np.uint8:
            raise FileError(self.path, f"has a tile of another size or depth than its header says. {CONVERT_AGAIN}")
        return pixels

    def _from_jpeg(self, data: bytes) -> NDArray[np.uint8]:
        is_rgb = self.colours == "RGB"
        stream = data[:2] + NOT_TRANSFORMED + data[2:] if is_rgb else data
        if simplejpeg.decode_jpeg_header(stream)[2] != ("RGB" if is_rgb else "YCbCr"):
            raise self._contradiction()
        return np.asarray(simplejpeg.decode_jpeg(stream, strict=True))

    def _from_jpeg2000(self, stream: bytes) -> NDArray[np.uint8]:
        pixels = imagecodecs.jpeg2k_decode(stream)
        if _has_colour_transform(stream):
            if self.colours in ("YBR_FULL", "YBR_FULL_422"):
                raise self._contradiction()
            return pixels
        if self.colours == "YBR_RCT":
            raise self._contradiction()
        # The decoder takes subsampled components for chroma, and converts them itself.
        is_subsampled = stream[43:45] != stream[46:48]
        return pixels if is_subsampled or self.colours == "RGB" else convert_color_space(pixels, "YBR_FULL", "RGB")

    def _contradiction(self) -> FileError:
        return FileError(self.path, f"says that its colours are {self.colours}, but its tiles differ. {CONVERT_AGAIN}")


def _opening(file: BinaryIO, fragment: int) -> bytes:
    file.seek(fragment + 8)
    return file.read(3)


def _codestream(frame: bytes) -> bytes:
    """A JPEG 2000 frame without the boxes of a JP2 file, which some writers leave around it."""
    return frame[frame.index(_START_OF_CODESTREAM) :]


def _has_colour_transform(stream: bytes) -> bool:
    """Whether a JPEG 2000 codestream tells its decoder to turn the components into RGB."""
    segment = 2
    while stream[segment : segment + 2] != _CODING_STYLE:
        segment += 2 + struct.unpack_from(">H", stream, segment + 2)[0]
    return bool(stream[segment + 8])
