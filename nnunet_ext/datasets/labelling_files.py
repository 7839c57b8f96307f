"""`labellings/<slide>.json.gz`: a slide's marks and `Reviewed` boxes, which later rounds build on."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import shapely
from pydantic import BaseModel, ValidationError

from nnunet_ext.errors import FileError
from nnunet_ext.slides.labelling import Labelling, Mark, Review, geometries_of
from nnunet_ext.storage.files import atomic_path

LABELLINGS_FOLDER = "labellings"
# Its label, its instance and its geometry, as well-known binary in hexadecimal.
_StoredMark = tuple[int, int | None, str]


class _Stored(BaseModel):
    format_version: Literal[1] = 1
    ignore_label: int
    is_exhaustive: bool
    is_partial: bool
    is_drafted: bool
    tells_objects_apart: bool
    keeps_grid: bool
    runs: list[str]
    region: str | None
    marks: list[_StoredMark]
    reviews: list[tuple[str, list[_StoredMark], bool]]


_PLAIN_FIELDS = ("ignore_label", "is_exhaustive", "is_partial", "is_drafted", "tells_objects_apart", "keeps_grid")


def write_labelling(path: Path, labelling: Labelling) -> None:
    """Stores a slide's labelling. Equal labellings give equal bytes."""
    stored = _Stored(
        **{name: getattr(labelling, name) for name in _PLAIN_FIELDS},
        runs=sorted(labelling.runs),
        region=shapely.to_wkb(labelling.region, hex=True),
        marks=_packed(labelling.marks),
        reviews=[(review.box.wkb_hex, _packed(review.marks), review.is_traced) for review in labelling.reviews],
    )
    path.parent.mkdir(exist_ok=True)
    with atomic_path(path) as partial:
        partial.write_bytes(gzip.compress(stored.model_dump_json().encode(), compresslevel=1, mtime=0))


def read_labelling(path: Path) -> Labelling:
    """Reads what `write_labelling` stored, or refuses a damaged file."""
    try:
        stored = _Stored.model_validate_json(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, zlib.error, ValidationError) as error:
        raise FileError(
            path, f"is lost, damaged or from a newer nnunet-ext ({error}). Restore it, or convert the slides anew."
        ) from error
    return Labelling(
        **{name: getattr(stored, name) for name in _PLAIN_FIELDS},
        runs=frozenset(stored.runs),
        region=shapely.from_wkb(stored.region),
        marks=_unpacked(stored.marks),
        reviews=[Review(shapely.from_wkb(box), _unpacked(marks), traced) for box, marks, traced in stored.reviews],
    )


def _packed(marks: Sequence[Mark]) -> list[_StoredMark]:
    texts = shapely.to_wkb(geometries_of(marks), hex=True)
    return [(mark.label, mark.instance, text) for mark, text in zip(marks, texts, strict=True)]


def _unpacked(marks: Sequence[_StoredMark]) -> list[Mark]:
    return [Mark(shapely.from_wkb(text), label, instance) for label, instance, text in marks]
