"""The options of `classify train`, `predict`, `test` and `compare`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nnunet_ext.errors import UserError
from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import OUTPUT_FLAGS, Device, FoldsToTrain, PatientPattern, Settings
from nnunet_ext.options.values import NAME_OR_PATH, OnePath, OptionalModelName, OptionalPath, Paths, PatientTable, Texts
from nnunet_ext.slides.options import Mpp

_Source = Annotated[
    OnePath, Option("A folder for each class, a CSV of image,label,patient, GlaS or EBHI-Seg.", "SRC", is_argument=True)
]
_Classifier = Annotated[OnePath, Option("The folder of a trained classifier.", "DIR", ("-m", "--model"))]
_Mpp = Annotated[Mpp, Option("The images' resolution. The default is what they record, or the training's.", "MPP")]
_DistinctPatients = Annotated[bool, Option("The test set has other patients, even where names agree.")]


class _Patients(Options):
    heading = "Patients"
    groups: Annotated[PatientTable, Option("A table of case,patient, where the source names no patients.", "CSV")] = (
        None
    )
    patient_pattern: PatientPattern = None


class TrainingOptions(_Patients):
    """What training one classifier and comparing several have in common."""

    source: _Source
    output: Annotated[OnePath, Option("Gets the trained folds and their report.", "DIR", OUTPUT_FLAGS)]
    nuclei: Annotated[
        OptionalModelName, Option("A segmentation model of nuclei, if the recipe needs one.", "MODEL")
    ] = None
    settings: Settings = ()
    mpp: Annotated[Mpp, Option("The images' resolution. The default is what they record.", "MPP")] = None
    folds: FoldsToTrain = ()
    device: Device = None


class TrainClassifierOptions(TrainingOptions):
    """The options of `classify train`."""

    positional = ("source", "nuclei", "output")
    recipe: Annotated[
        str, NAME_OR_PATH, Option("A DANet recipe from `nnunet-ext list --all`, or a .toml file.", "RECIPE")
    ] = "danet"


class ClassifyOptions(Options):
    """The options of `classify predict`."""

    positional = ("images", "model", "output")
    images: Annotated[Paths, Option("Images, or folders of them.", "IMAGES", is_argument=True)]
    model: _Classifier
    output: Annotated[
        OptionalPath, Option("Gets a row for each image.", "FILE.csv", OUTPUT_FLAGS, is_required=True)
    ] = None
    mpp: _Mpp = None
    device: Device = None


class ScoreClassifierOptions(_Patients):
    """The options of `classify test`."""

    positional = ("source", "model", "output")
    source: _Source
    model: _Classifier
    output: Annotated[OnePath, Option("Gets the report.", "DIR", OUTPUT_FLAGS)]
    mpp: _Mpp = None
    distinct_patients: _DistinctPatients = False
    device: Device = None


class _TestSet(Options):
    heading = "A test set"
    test: Annotated[OptionalPath, Option("Labelled images to score every model on.", "SRC")] = None
    test_mpp: Annotated[Mpp, Option("As --mpp, for the test images.", "MPP")] = None
    distinct_patients: _DistinctPatients = False


class CompareClassifiersOptions(TrainingOptions, _TestSet):
    """The options of `classify compare`."""

    positional = ("source", "output", "recipes")
    recipes: Annotated[
        Texts,
        Option("DANet recipes or .toml files. The first is the baseline.", "RECIPE", ("--recipe",), takes_more=True),
    ] = ()
    table: Annotated[int | None, Option("Take the recipes and figures of this table of the DANet paper.")] = None
    repeats: Annotated[int, Field(ge=1), Option("How often to train each recipe, each time with new folds.")] = 1

    @model_validator(mode="after")
    def _refuse_idle_options(self) -> Self:
        if self.test is None and (self.test_mpp or self.distinct_patients):
            raise UserError("--test-mpp and --distinct-patients are for a test set. Add --test SRC, or leave them out.")
        return self
