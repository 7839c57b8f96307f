"""What a converter of slides starts from: what it found in the cohort's folders."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dataset_conversion.pipeline.cases import Split
from nnunet_ext.errors import FileError, refuse_all
from nnunet_ext.imaging.classes import Meaning
from nnunet_ext.slides.annotations.finding import find_annotations, find_cohort
from nnunet_ext.slides.annotations.loading import AnnotatedSlide, MaskConvention
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile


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

    entries: list[SlideEntry]
    meanings: Mapping[str, Meaning] = field(default_factory=dict)
    mask_convention: MaskConvention | None = None
    mpp: float | None = None
    scan_mpp: Resolution | None = None
    credit: str = ""
    outlines_objects: bool = False
    problems: list[FileError] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


def take_inventory(source: Path, annotations: Path | None) -> Inventory:
    """Finds the slides in `source` and pairs each with its annotation file."""
    found, folder = find_cohort(source, annotations)
    paired = find_annotations(found.slides, folder)
    refuse_all("Nothing was converted:", paired.problems)
    failed = {Path(failure.path).resolve() for failure in found.failures}
    accounted = {path.resolve() for path in (*paired.of.values(), *paired.orphans)}
    return Inventory(
        [SlideEntry(AnnotatedSlide(slide, paired.of.get(slide))) for slide in found.slides],
        problems=found.failures,
        skipped=[(path.name, "has no slide of its name") for path in paired.orphans if path.resolve() not in failed]
        + [(path.name, f"passed over {why}") for path, why in found.passed_over if path.resolve() not in accounted],
    )
