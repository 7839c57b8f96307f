"""The options of `report` and `evaluate`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nnunet_ext.errors import UserError
from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import DATASET_IDS, OUTPUT_FLAGS, DatasetId, Device, MaskOptions
from nnunet_ext.options.values import OnePath, OptionalPath, Pairs, Texts
from nnunet_ext.runtime.slurm import OnSlurm
from nnunet_ext.slides.options import SquareMpp

Baseline = Annotated[str | None, Option("What to compare against. The default is stock nnU-Net.", "MODEL")]
_Tolerance = Annotated[
    float | None,
    Field(ge=0),
    Option("For surface Dice. The default is 5 micrometres, or 2 pixels without a resolution."),
]


class _ExternalTest(Options):
    heading = "Another dataset"
    external: Annotated[int | None, DATASET_IDS, Option("Score the models on this other dataset.", "ID")] = None
    match: Annotated[Pairs, Option("A class that --external names differently. Repeatable.", "OURS=THEIRS")] = ()
    same_resolution: Annotated[bool, Option("Do not resample for --external.")] = False
    distinct_patients: Annotated[bool, Option("--external has other patients, even where names agree.")] = False


class _WholeSlides(Options):
    heading = "Whole slides"
    slides: Annotated[
        OptionalPath, Option("Score the dataset's slides whole, each by the fold that held it out.", "DIR")
    ] = None
    annotations: Annotated[OptionalPath, Option("The slides' annotations, if not beside them.", "DIR")] = None


class ReportOptions(_ExternalTest, _WholeSlides, OnSlurm):
    """The options of `report`. Only `run` may `choose_cleanups`, so that writing a report never changes a model."""

    positional = ("dataset", "output")
    dataset: DatasetId
    output: Annotated[
        OptionalPath, Option("Gets the report. The default is beside the models.", "DIR", OUTPUT_FLAGS)
    ] = None
    baseline: Baseline = None
    predict_test: Annotated[bool, Option("Predict the test set where that is not done.")] = False
    case: Annotated[Texts, Option("An image or tile to make a figure of. Repeatable; takes *.", "NAME")] = ()
    tolerance: _Tolerance = None
    device: Device = None
    choose_cleanups: bool = False

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.slides and self.external is not None:
            raise UserError("--slides scores the dataset's own slides. For others, use `segment` with annotations.")
        if not self.slides and (self.annotations or self.slurm):
            raise UserError("--annotations and --slurm are for whole slides. Add --slides DIR, or leave them out.")
        return self


class EvaluateOptions(MaskOptions):
    """The options of `evaluate`."""

    positional = ("predicted", "reference")
    predicted: Annotated[OnePath, Option("A folder of predicted masks.", "PRED", is_argument=True)]
    reference: Annotated[OnePath, Option("A folder of reference masks with the same names.", "REF", is_argument=True)]
    json_file: Annotated[OptionalPath, Option("Write every figure here too.", "FILE", ("--json",))] = None
    mpp: Annotated[SquareMpp, Option("The masks' resolution in micrometres per pixel.", "MPP")] = None
    tolerance: _Tolerance = None
