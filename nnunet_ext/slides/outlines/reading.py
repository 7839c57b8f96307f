"""Opens a file of outlines, whose format is known by its content."""

import io
import json
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from shapely.errors import ShapelyError

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.classes import EXCLUSION_NAME
from nnunet_ext.slides.annotations.reading import is_mask, place_on_slide, read_outlines, unpacked
from nnunet_ext.slides.annotations.shapes import Origin, cut_out
from nnunet_ext.slides.outlines.drawn import Drawn
from nnunet_ext.slides.outlines.geojson import objects_among, objects_in_geojson
from nnunet_ext.slides.outlines.imagej import objects_in_roi_set
from nnunet_ext.slides.outlines.label_images import objects_in_label_image
from nnunet_ext.slides.reader import Slide, naming_failures
from nnunet_ext.storage.names import match_key

Format = Literal["geojson", "xml", "imagej", "labels"]
_FORMATS = "Give GeoJSON, a label image, a zip of ImageJ's ROIs, or XML of ASAP, ImageScope, HALO or NDP.view."


def format_of_outlines(path: Path) -> Format:
    """Which of the formats a file has."""
    if is_mask(path):
        return "labels"
    with naming_failures(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.lower().endswith(".roi") for name in archive.namelist()):
                    return "imagej"
        with unpacked(path) as file:
            first_character = file.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]
    if first_character not in (b"<", b"{", b"["):
        raise FileError(path, f"is {'of no known format' if first_character else 'empty'}. {_FORMATS}")
    return "xml" if first_character == b"<" else "geojson"


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Names the file in any error that its content causes, also in building its objects' shapes."""
    try:
        yield
    except UnicodeError as error:
        raise FileError(path, "is not text in an encoding that JSON allows. Save it as UTF-8.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, ShapelyError, struct.error) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(path, f"cannot be read as outlines: {cause}. {_FORMATS}") from error


def objects_in(path: Path, form: Format, slide: Slide | None = None, origin: Origin | None = None) -> Iterator[Drawn]:
    """A file's objects in its order. Only a label image needs its `slide`, on which XML is placed too."""
    if form == "labels":
        assert slide
        yield from objects_in_label_image(path, slide.box)
    elif form == "xml":
        annotations = read_outlines(path)
        if slide:
            place_on_slide(annotations, path, slide, origin)
        holes = [shape.geometry for shape in annotations.shapes if match_key(shape.name) == match_key(EXCLUSION_NAME)]
        shapes = [shape for shape in annotations.shapes if match_key(shape.name) != match_key(EXCLUSION_NAME)]
        remains = cut_out([shape.geometry for shape in shapes], holes)
        annotations.shapes = [replace(shape, geometry=rest) for shape, rest in zip(shapes, remains, strict=True)]
        yield from objects_among(annotations, "annotation")
    elif form == "imagej":
        with naming_failures(path), naming_faults(path), zipfile.ZipFile(path) as archive:
            yield from objects_in_roi_set(archive)
    else:
        with naming_failures(path), naming_faults(path), unpacked(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            yield from objects_in_geojson(io.TextIOWrapper(file, encoding))
