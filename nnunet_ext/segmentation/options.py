"""The options of `segment`, in groups by the stage that they affect."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from nnunet_ext.objects.overrides import CleanupOverrides
from nnunet_ext.recipes.schema import MAX_OVERLAP
from nnunet_ext.runtime.slurm import Slurm
from nnunet_ext.slides.annotations.loading import AnnotationOptions
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.regions import RegionFiles

Forgettable = Literal["patients", "regions", "annotations", "tumour", "lymph-nodes"]


class Options(BaseModel):
    """A group of options."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ResolutionOptions(Options):
    """What the user says of resolutions. `at_model_mpp` takes images that record none to be at the model's."""

    model_mpp: Resolution | None = None
    slide_mpp: Resolution | None = None
    override_mpp: Resolution | Path | dict[str, Resolution] | None = None
    at_model_mpp: bool = False


class PredictionOptions(Options):
    """How the network is run. No `folds` means all, and `overlap` and `mirror` are the model's own unless given."""

    folds: tuple[str, ...] = ()
    overlap: Annotated[float, Field(ge=0, le=MAX_OVERLAP)] | None = None
    mirror: bool | None = None
    exact: bool = False


class CleanupOptions(Options):
    """Whether the model's clean-up is applied. `overrides` change it, or add to none."""

    cleanup: bool | None = None
    overrides: CleanupOverrides = CleanupOverrides()


class OutputOptions(Options):
    """A slide's optional files, and whether its outlines are all QuPath's annotations."""

    probabilities: bool = False
    disagreement: bool = False
    asap: bool = False
    editable: bool = False


class ReferenceOptions(Options):
    """The annotation files in `folder`. The model's own class names need no label in `reading`.

    `distinct_patients` says that the slides and patients are others than the model's own, even where names agree.
    """

    folder: Path
    reading: AnnotationOptions = AnnotationOptions()
    distinct_patients: bool = False


class TableOptions(Options):
    """What a cohort's tables hold. A folder remembers these. `tumour` and `stroma` name classes of the model."""

    groups: Path | dict[str, str] | None = None
    patient_pattern: str | None = None
    regions: RegionFiles | None = None
    annotations: ReferenceOptions | None = None
    tumour: tuple[str, ...] = ()
    stroma: tuple[str, ...] = ()
    lymph_nodes: bool = False
    camelyon16: bool = False

    @property
    def names_patients(self) -> bool:
        return self.groups is not None or self.patient_pattern is not None

    def without(self, forgotten: tuple[Forgettable, ...]) -> "TableOptions":
        fields = {field for name in forgotten for field in _FIELDS_OF[name]}
        return TableOptions(**{field: value for field, value in self if field not in fields})

    def updated_by(self, given: "TableOptions") -> "TableOptions":
        """With each group of which a field is `given` in place of its own."""
        changes: dict[str, object] = {}
        for fields in _GIVEN_TOGETHER:
            if any(getattr(given, field) != TableOptions.model_fields[field].default for field in fields):
                changes |= {field: getattr(given, field) for field in fields}
        return self.model_copy(update=changes)


_FIELDS_OF: dict[Forgettable, tuple[str, ...]] = {
    "patients": ("groups", "patient_pattern"),
    "regions": ("regions",),
    "annotations": ("annotations",),
    "tumour": ("tumour", "stroma"),
    "lymph-nodes": ("lymph_nodes", "camelyon16"),
}
_GIVEN_TOGETHER = [_FIELDS_OF["patients"], _FIELDS_OF["tumour"]]
_GIVEN_TOGETHER += [("regions",), ("annotations",), ("lymph_nodes",), ("camelyon16",)]


class CohortOptions(Options):
    """What to take out of a folder's record: slides, by name patterns, and remembered options."""

    remove: tuple[str, ...] = ()
    forget: tuple[Forgettable, ...] = ()


class RunOptions(Options):
    """Where and how the work is done, which changes no result."""

    device: str | None = None
    batch_size: PositiveInt | None = None
    block_size: PositiveInt | None = None
    workers: PositiveInt | None = None
    slurm: Slurm | None = None


class SegmentOptions(Options):
    """All options of one run."""

    resolution: ResolutionOptions = ResolutionOptions()
    prediction: PredictionOptions = PredictionOptions()
    cleanup: CleanupOptions = CleanupOptions()
    outputs: OutputOptions = OutputOptions()
    tables: TableOptions = TableOptions()
    cohort: CohortOptions = CohortOptions()
    run: RunOptions = RunOptions()
