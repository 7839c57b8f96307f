"""What a converter of slides starts from: the user's options, and what it found in the cohort's folders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dataset_conversion.pipeline.cases import Split
from nnunet_ext.datasets.patients import Groups
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import FileError
from nnunet_ext.imaging.classes import Meaning
from nnunet_ext.models.seen import Candidate
from nnunet_ext.slides.annotations.loading import AnnotatedSlide, AnnotationOptions, MaskConvention
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.resolution import StatedResolution

# From slides and the dataset's class names to the folder of each one's result, by a model that never saw it.
Predict = Callable[[Sequence[Candidate], Sequence[str]], Mapping[SlideFile, Path]]


@dataclass(frozen=True)
class SlideOptions:
    """What the user chose. `None` leaves the choice to the cohort. `skip` are name patterns.

    `extends` is the dataset to add to. With `predict`, sampled tiles go where those predictions are wrong.
    """

    mpp: float | None = None
    resolution: StatedResolution = StatedResolution()
    annotations: Path | None = None
    reading: AnnotationOptions = AnnotationOptions()
    tile: int | None = None
    grid_tiles: int | None = None
    sampled_tiles: int | None = None
    skip: Sequence[str] = ()
    groups: Groups | None = None
    patient_pattern: str | None = None
    protocol: Literal["htnet", "dino"] | None = None
    borders: bool = False
    test_only: bool = False
    folds: int = 5
    seed: int = 0
    workers: int | None = None
    dry_run: bool = False
    extends: RawDataset | None = None
    predict: Predict | None = None


@dataclass(frozen=True)
class SlideEntry:
    """A slide of a cohort. `annotated_mpp` is the resolution that its annotation file records."""

    slide: AnnotatedSlide
    split: Split = "train"
    patient: str | None = None
    annotated_mpp: Resolution | None = None

    @property
    def file(self) -> SlideFile:
        return self.slide.file

    @property
    def group(self) -> str:
        """Whose it is, as far as that is known."""
        return self.patient or self.file.stem


@dataclass
class Inventory:
    """What a cohort's module found. `mpp` is the resolution to train at, and `scan_mpp` that of unmarked slides.

    `problems` are files that look like slides and cannot be used. If it `outlines_objects`, they are scored one by one.
    """

    converter: str
    entries: list[SlideEntry]
    meanings: Mapping[str, Meaning] = field(default_factory=dict)
    mask_convention: MaskConvention | None = None
    mpp: float | None = None
    scan_mpp: Resolution | None = None
    credit: str = ""
    outlines_objects: bool = False
    problems: list[FileError] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
