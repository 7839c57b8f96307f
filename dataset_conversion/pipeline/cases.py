"""One case of a dataset: its name, its files and its row in the manifest."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.datasets.format import case_file
from nnunet_ext.errors import UserError
from nnunet_ext.imaging.images import image_digest, write_png

Split = Literal["train", "test"]
Role = Literal["grid", "sampled"]
CASE_COLUMNS = ("split", "role", "patient", "slide", "x", "y", "mpp_x", "mpp_y", "weight")


@dataclass(frozen=True)
class Content:
    """A hash of a case's image and labels, and how many pixels have each label. `image` is as `image_digest` says."""

    digest: str
    pixel_counts: list[int]
    image: str | None = None

    def count(self, label: int) -> int:
        """The number of pixels with this label."""
        return self.pixel_counts[label] if label < len(self.pixel_counts) else 0


@dataclass(frozen=True)
class Case:
    """An image with its labels: a tile of a slide, or a whole patch.

    `x` and `y` are level-0 pixels of `slide`. `weight` is the number of its slide's tiles that a scored one stands for.
    `extra` holds further manifest columns.
    """

    name: str
    content: Content
    patient: str
    slide: str
    split: Split = "train"
    role: Role = "grid"
    x: int = 0
    y: int = 0
    mpp_x: float | None = None
    mpp_y: float | None = None
    weight: float = 1.0
    extra: dict[str, str] = field(default_factory=dict)

    def manifest_row(self) -> dict[str, object]:
        """Its row of `manifest.csv`."""
        return {"case": self.name, **{column: getattr(self, column) for column in CASE_COLUMNS}, **self.extra}


def case_files(dataset: Path, name: str, split: Split = "train") -> tuple[Path, Path]:
    """The image and the label file."""
    return case_file(dataset, "images", name, split), case_file(dataset, "labels", name, split)


def instances_file(dataset: Path, name: str) -> Path:
    """The file in a draft that numbers a case's objects."""
    return case_file(dataset, "instances", name, "train")


def write_instances(dataset: Path, name: str, instances: NDArray[Any]) -> None:
    """Writes the mask that numbers a case's objects, at its own size. Object metrics need it where objects touch."""
    if instances.max() > np.iinfo(np.uint16).max:
        raise UserError(f"The case {name} has more than 65,535 objects. Use smaller tiles or images.")
    file = instances_file(dataset, name)
    file.parent.mkdir(exist_ok=True)
    write_png(file, instances.astype(np.uint16, copy=False))


def write_case(dataset: Path, name: str, image: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Content:
    """Writes a case's image and labels among the training cases. Publishing moves test cases to their own folders."""
    for path, pixels in zip(case_files(dataset, name), (image, labels), strict=True):
        write_png(path, pixels)
    return content_of(image, labels)


def content_of(image: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Content:
    """Hashes a case and counts its labels."""
    digest = hashlib.sha256(str(labels.shape).encode())
    for pixels in (image, labels):
        digest.update(np.ascontiguousarray(pixels).data)
    return Content(digest.hexdigest(), pixel_counts(labels), image_digest(image))


def pixel_counts(labels: NDArray[np.uint8]) -> list[int]:
    """The number of pixels with each label, up to the highest."""
    return [int(np.count_nonzero(labels == value)) for value in range(labels.max() + 1)]
