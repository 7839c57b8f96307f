"""The options of `segment`, in groups by what they affect."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnunet_ext.errors import UserError
from nnunet_ext.inference.options import BLOCK_SIZE
from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import (
    MODEL_HELP,
    OUTPUT_FLAGS,
    AnnotationOptions,
    CleanupOverrides,
    Device,
    Exact,
    FoldsToUse,
    Groups,
    PatientPattern,
    Workers,
)
from nnunet_ext.options.values import ALL_IN_ANY_CASE, OnePath, OptionalModelName, OptionalPath, Paths, Texts
from nnunet_ext.recipes.schema import MAX_OVERLAP
from nnunet_ext.runtime.slurm import OnSlurm
from nnunet_ext.slides.options import Mpp, ResolutionOptions

Forgettable = Literal["patients", "regions", "annotations", "tumour", "lymph-nodes", "tissue", "keep-ink", "within"]


class _Resolutions(ResolutionOptions):
    heading = "Resolution"
    model_mpp: Annotated[
        Mpp, Option("The model's resolution, as 0.5 or 1.88x1.26, or that of the mask of --outlines.", "MPP")
    ] = None
    at_model_mpp: Annotated[bool, Option("Slides that record no resolution have the model's.")] = False


class OutputOptions(Options):
    """A slide's optional files, and whether its outlines are all QuPath's annotations."""

    heading = "Further files"
    probabilities: Annotated[bool, Option("Write probabilities.ome.tif.")] = False
    disagreement: Annotated[bool, Option("Write disagreement.ome.tif, between folds.")] = False
    asap: Annotated[bool, Option("Write outlines.xml for ASAP.")] = False
    editable: Annotated[bool, Option("Write nuclei as QuPath's annotations too, so that they can be corrected.")] = (
        False
    )


class _Tables(Options):
    heading = "Tables"
    tumour: Annotated[Texts, Option("A class that is tumour. Repeatable. The default is tumour.", "CLASS")] = ()
    stroma: Annotated[Texts, Option("A class that is stroma. Repeatable. The default is stroma.", "CLASS")] = ()
    lymph_nodes: Annotated[bool, Option("Give each slide's largest deposit and its category.")] = False
    camelyon16: Annotated[bool, Option("Follow that challenge: its outline groups, FROC and detection files.")] = False
    distinct_patients: Annotated[bool, Option("The model saw other slides and patients, even where names agree.")] = (
        False
    )
    remove: Annotated[Texts, Option("Take a slide out of the folder. Repeatable; takes *.", "NAME")] = ()
    forget: Annotated[
        tuple[Forgettable, ...], ALL_IN_ANY_CASE, Option("Drop what the folder remembers of this. Repeatable.")
    ] = ()


class _Compartments(Options):
    heading = "Compartments"
    within: Annotated[
        OptionalPath, Option("Measure the objects within the classes of this other folder of results.", "RESULTS")
    ] = None
    margin: Annotated[
        float | None,
        Field(gt=0, le=10_000),
        Option(
            "How far the invasive margin reaches to either side of the tumour bed's edge. The default is 500.", "UM"
        ),
    ] = None


class _Tissue(Options):
    heading = "Tissue"
    tissue: Annotated[OptionalPath, Option("Your own outlines of the tissue, for any of the slides.", "DIR")] = None
    keep_ink: Annotated[
        bool | None,
        Option("Leave nothing out as pen ink, as for green or blue stains. The default is as in the model's dataset."),
    ] = None


class _Cleanup(CleanupOverrides):
    heading = "Clean-up"
    cleanup: Annotated[bool | None, Option("Apply the model's thresholds and sizes. That is the default.")] = None


class _Prediction(Options):
    heading = "Running the network"
    folds: FoldsToUse = ()
    overlap: Annotated[
        float | None,
        Field(ge=0, le=MAX_OVERLAP),
        Option("How far neighbouring windows overlap; nnU-Net's is 0.5. The default is the recipe's."),
    ] = None
    mirror: Annotated[
        bool | None, Option("Average over mirrored windows, as nnU-Net does. The default is the recipe's.")
    ] = None
    exact: Exact = False
    device: Device = None
    batch_size: Annotated[int | None, Field(ge=1), Option("Windows at a time. The default suits the device.")] = None
    block_size: Annotated[
        int,
        Field(ge=1, le=8192),
        Option("The side of the part of a slide that is in memory, in the network's working pixels.", "PX"),
    ] = BLOCK_SIZE
    workers: Workers = None


class SegmentOptions(
    _Resolutions, OutputOptions, _Tables, _Compartments, _Tissue, _Cleanup, AnnotationOptions, _Prediction, OnSlurm
):
    """All options of one run."""

    positional = ("slides", "model", "output")
    slides: Annotated[Paths, Option("Slides, images or folders of them to add.", "SLIDE", is_argument=True)] = ()
    model: Annotated[OptionalModelName, Option(MODEL_HELP, "MODEL", ("-m", "--model"))] = None
    outlines: Annotated[
        OptionalPath, Option("In place of a model: measure the objects that another tool or a person drew.", "DIR")
    ] = None
    output: Annotated[OnePath, Option("Gets a folder for each slide.", "DIR", OUTPUT_FLAGS)]
    groups: Groups = None
    patient_pattern: PatientPattern = None
    regions: Annotated[OptionalPath, Option("Segment only inside these outlines, and measure each.", "DIR")] = None
    annotations: Annotated[OptionalPath, Option("Score against these annotations.", "DIR")] = None

    @property
    def region_reading(self) -> AnnotationOptions:
        """The two options that say where outlines lie, and so apply to regions and tissue as well."""
        return AnnotationOptions(confirmed=self.confirmed, origin=self.origin)

    @model_validator(mode="after")
    def _has_one_source_of_objects(self) -> Self:
        if (self.model is None) == (self.outlines is None):
            raise UserError("Give either --model, or --outlines with the objects that another tool drew.")
        of_a_model = {*_Cleanup.model_fields, *_Prediction.model_fields} - {"workers"}
        of_a_model |= {"at_model_mpp", "probabilities", "disagreement", "slurm"}
        for declared in self.declarations() if self.outlines else ():
            if declared.name in of_a_model and getattr(self, declared.name) != declared.field.default:
                raise UserError(f"{declared.flags[-1]} is for a model, and --outlines runs none. Leave it out.")
        return self

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.at_model_mpp and self.slide_mpp:
            raise UserError("Give either --slide-mpp or --at-model-mpp, not both.")
        without_annotations = self.region_reading if self.regions or self.tissue else AnnotationOptions()
        if self.outlines:
            without_annotations = self.region_reading.but(objects=self.objects, cells=self.cells)
        describes_annotations = self.distinct_patients or self.group(AnnotationOptions) != without_annotations
        if describes_annotations and self.annotations is None:
            raise UserError(
                "--label, --negative, --distinct-patients and their like describe annotations. "
                "Add --annotations DIR, or leave them out."
            )
        return self
