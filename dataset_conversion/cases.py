"""One case of a dataset: its name, its files and its row in the manifest."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.images import write_png

Split = Literal["train", "test"]
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Content:
    """A hash of a case's pixels, and how many pixels have each label."""

    digest: str
    pixel_counts: list[int]

    def count(self, label: int) -> int:
        return self.pixel_counts[label] if label < len(self.pixel_counts) else 0


@dataclass(frozen=True)
class Case:
    """`x` and `y` are level-0 pixels of `slide`. `extra` holds further manifest columns."""

    name: str
    content: Content
    patient: str
    slide: str
    split: Split = "train"
    role: Literal["grid", "sampled"] = "grid"
    x: int = 0
    y: int = 0
    mpp_x: float | None = None
    mpp_y: float | None = None
    extra: dict[str, str] = field(default_factory=dict)

    def manifest_row(self) -> dict[str, object]:
        columns = ("split", "role", "patient", "slide", "x", "y", "mpp_x", "mpp_y")
        return {"case": self.name, **{column: getattr(self, column) for column in columns}, **self.extra}


def split_folder(dataset: Path, kind: str, split: Split) -> Path:
    return dataset / f"{kind}{'Tr' if split == 'train' else 'Ts'}"


def case_files(dataset: Path, name: str, split: Split = "train") -> tuple[Path, Path]:
    """The image and the label file."""
    return (
        split_folder(dataset, "images", split) / f"{name}_0000.png",
        split_folder(dataset, "labels", split) / f"{name}.png",
    )


def write_case(dataset: Path, name: str, image: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Content:
    """Writes among the training cases; publishing moves test cases to their own folders."""
    digest = hashlib.sha256(str(labels.shape).encode())
    for path, pixels in zip(case_files(dataset, name), (image, labels), strict=True):
        write_png(path, pixels)
        digest.update(np.ascontiguousarray(pixels).data)
    counts = [int(np.count_nonzero(labels == value)) for value in range(int(labels.max()) + 1)]
    return Content(digest.hexdigest(), counts)


def match_key(name: str) -> str:
    """Equal for names that people take to be the same, such as a file's name and its spelling in a table."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def safe_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct name for each, fit for any file system and for nnU-Net. Plain names stay as they are."""
    plain = {name: _plain(name) for name in names}
    uses = Counter(text.lower() for text in plain.values())
    return {
        # nnU-Net takes a preprocessed file that ends in "seg" for a label.
        name: text
        if text == name and uses[text.lower()] == 1 and not text.endswith("seg")
        else f"{text}-{_tag(name)}"
        for name, text in plain.items()
    }


def _plain(name: str) -> str:
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "_", unaccented).strip("_-")[:_LONGEST_NAME] or "case"


def _tag(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:8]
