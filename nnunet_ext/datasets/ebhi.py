"""Facts about the EBHI-Seg release, for its converter and for classifying its diagnoses."""

import re
from pathlib import Path

from nnunet_ext.errors import FileError
from nnunet_ext.storage.pairing import subfolder

CREDIT = "EBHI-Seg: images and labels by Shi, Hu, Li et al.; CC BY 4.0."
# The letters before it vary within one case.
_CASE_NUMBER = re.compile(r"[A-Za-z]*(\d+)-")


def root_of(source: Path) -> Path:
    """The folder that holds the diagnoses, from it or from its parent."""
    return subfolder(source, "ebhi-seg") or source


def case_number(image: Path) -> str:
    """The number in an image's name that we take for its case."""
    found = _CASE_NUMBER.match(image.name)
    if not found:
        raise FileError(image, "is not named like GT2001837-1-400-001.png, so its case is unknown. Move it away.")
    return found[1]
