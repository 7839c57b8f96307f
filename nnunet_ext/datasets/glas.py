"""Facts about the GlaS release, for its converter and for classifying its grades."""

import re
from pathlib import Path

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import IMAGE_SUFFIXES
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.names import match_key
from nnunet_ext.storage.tables import read_user_table

MPP = 0.62
CREDIT = "GlaS: images and labels by Sirinukunwattana et al., University of Warwick; for research use only."
FILE_NAME = re.compile(r"(?P<part>train|testa|testb)_(?P<number>\d+)(?P<mask>_anno)?", re.IGNORECASE)


def images_in(source: Path) -> list[Path]:
    """The files under `source` that are named like GlaS images, without their masks."""
    files = visible_files(source, IMAGE_SUFFIXES, recursive=True)
    return [path for path in files if (found := FILE_NAME.fullmatch(path.stem)) and not found["mask"]]


def grade_table(source: Path) -> Path | None:
    """The release's `Grade.csv`, anywhere under `source`."""
    tables = visible_files(source, frozenset({".csv"}), recursive=True)
    return next((path for path in tables if path.stem.lower() == "grade"), None)


def read_grades(source: Path, *further_columns: str) -> dict[str, dict[str, str]]:
    """The rows of `Grade.csv`, by the `match_key` of each image's name."""
    if (table := grade_table(source)) is None:
        raise FileError(source, "has no Grade.csv, which names the patients. Copy it there from the release.")
    return {match_key(row["name"]): row for row in read_user_table(table, ("name", "patient id", *further_columns))}
