"""Facts about Camelyon16, from the cohort's own description."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.classes import Meaning
from nnunet_ext.slides.annotations.loading import AnnotatedSlide
from nnunet_ext.slides.annotations.reading import is_mask
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.files import read_text

# The groups of outlines. Nobody has defined the group "None", so it is neither taught nor scored.
MEANINGS: dict[str, Meaning] = {
    **dict.fromkeys(("tumor", "_0", "_1", "metastases"), 1),
    **dict.fromkeys(("exclusion", "_2", "normal"), 0),
    "None": "ignore",
}
_PARTLY_ANNOTATED_TRAINING = (10, 15, 18, 20, 25, 29, 33, 34, 44, 46, 51, 54, 55, 56, 67, 79, 85, 92, 95, 110)
PARTLY_ANNOTATED = frozenset({*(f"tumor_{number:03d}" for number in _PARTLY_ANNOTATED_TRAINING), "test_114"})
WITHDRAWN = {
    "normal_086": "withdrawn by the organisers: it holds tumour, and is now tumor_111",
    "test_049": "withdrawn by the organisers as a duplicate",
}


def mask_convention(values: Collection[int]) -> dict[int, Meaning]:
    """What masks' values mean. The release has 1 for normal tissue and 2 for tumour; ASAP has 1 or 255 for tumour."""
    return {1: 0, 2: 1, 255: 1} if 2 in values else {1: 1}


def annotated(file: SlideFile, annotation: Path | None, normal_slides: Collection[str]) -> AnnotatedSlide:
    """What the cohort's description says of a slide. `normal_slides` are those that `reference.csv` calls so."""
    name = official_name(file.name) or ""
    is_normal = name not in WITHDRAWN and (name.startswith("normal") or name in normal_slides)
    if is_normal and annotation and not is_mask(annotation):
        raise FileError(annotation, "outlines a slide that its name or reference.csv calls normal. Check both.")
    return AnnotatedSlide(
        file,
        None if is_normal else annotation,
        exhaustive=name not in PARTLY_ANNOTATED,
        known_negative=is_normal or name in WITHDRAWN,
        known_positive=bool(name and annotation and not is_normal),
    )


def official_name(stem: str) -> str | None:
    """A slide's name in the cohort, as `tumor_001` for `Tumor_1`. None for a name from outside it."""
    found = re.fullmatch(r"(normal|tumor|test)_(\d+)", stem.lower())
    return f"{found[1]}_{int(found[2]):03d}" if found else None


def normal_test_slides(files: Iterable[Path]) -> set[str]:
    """The slides that any `reference.csv` among `files` calls normal, whatever its header and order of columns."""
    lines = [line for path in files if path.name.lower() == "reference.csv" for line in read_text(path).splitlines()]
    rows = [set(re.findall(r"\w+", line.lower())) for line in lines]
    return {name for row in rows if "normal" in row and "tumor" not in row for name in map(official_name, row) if name}
