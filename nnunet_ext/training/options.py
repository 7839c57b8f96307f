"""The options of `plan`, `run`, `tune`, `measure` and `distill`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nnunet_ext.comparison.options import Baseline
from nnunet_ext.errors import UserError
from nnunet_ext.exporting.options import ModelToExport
from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import OUTPUT_FLAGS, DatasetId, Device, FoldsToTrain, Settings
from nnunet_ext.options.values import NAME_OR_PATH, OptionalModelName, OptionalPath, Paths, Texts
from nnunet_ext.runtime.slurm import OnSlurm
from nnunet_ext.slides.options import SlideMpp

_RECIPE_HELP = "A name from `nnunet-ext list`, or a .toml file."
_Recipe = Annotated[str, NAME_OR_PATH, Option(_RECIPE_HELP, "RECIPE")]
_PlansName = Annotated[str | None, Option("The name of the plans. The default is the recipe's.", "NAME")]


class PlanOptions(Options):
    """The options of `plan`."""

    positional = ("dataset", "recipe")
    dataset: DatasetId
    recipe: _Recipe
    settings: Settings = ()
    name: _PlansName = None


class _FineTuning(Options):
    heading = "Fine-tuning"
    start_from: Annotated[
        OptionalModelName, Option("Fine-tune each fold from the same fold of this model.", "MODEL", ("--from",))
    ] = None
    distinct_patients: Annotated[bool, Option("--from saw other patients, even where names agree.")] = False


class RunOptions(_FineTuning, OnSlurm):
    """The options of `run`."""

    positional = ("dataset", "recipes")
    dataset: DatasetId
    recipes: Annotated[
        Texts,
        Option(
            f"{_RECIPE_HELP} Takes several. The default is pretrained, or pretrained-cpu without a GPU.",
            "RECIPE",
            ("--recipe",),
            takes_more=True,
        ),
    ] = ()
    folds: FoldsToTrain = ()
    settings: Settings = ()
    name: _PlansName = None
    baseline: Baseline = None
    device: Device = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.start_from and self.recipes:
            raise UserError(
                "--from goes on with its model's own recipe. Leave out --recipe, and change keys with --set."
            )
        return self


class TuneOptions(OnSlurm):
    """The options of `tune`."""

    positional = ("dataset", "recipe", "output")
    dataset: DatasetId
    recipe: _Recipe
    output: Annotated[
        OptionalPath, Option("The new recipe. The default is RECIPE-tuned.toml.", "FILE.toml", OUTPUT_FLAGS)
    ] = None
    fold: Annotated[int, Field(ge=0), Option("The fold whose training patients the search may see.")] = 0
    trials: Annotated[int, Field(ge=2), Option("The number of trainings, of which the first is the recipe itself.")] = (
        20
    )
    settings: Settings = ()
    workers: Annotated[
        int | None, Field(ge=1), Option("Trials at a time. The default is one a GPU, or 4 on Slurm.")
    ] = None
    device: Device = None

    @model_validator(mode="after")
    def _refuse_several_gpus(self) -> Self:
        if self.slurm and self.slurm.gpus > 1:
            raise UserError("A trial trains on one GPU. Ask Slurm for one, and run more at a time with --workers.")
        return self


class MeasureOptions(Options):
    """The options of `measure`."""

    positional = ("recipes",)
    recipes: Annotated[
        Texts, Option("The recipes to measure. The default is those of HT-Net's Table 8.", "RECIPE", is_argument=True)
    ] = ()
    settings: Settings = ()
    batch_size: Annotated[int | None, Field(ge=1), Option("Images in a pass. The default is 32 on a GPU, or 2.")] = None
    passes: Annotated[
        int | None,
        Field(ge=1),
        Option("Timed passes, after half as many to warm up. The default is 100 on a GPU, or 4."),
    ] = None
    device: Device = None


class DistillOptions(ModelToExport):
    """The options of `distill`."""

    slides: Annotated[Paths, Option("Unlabelled slides to learn from as well. Repeatable.", "DIR")] = ()
    slide_mpp: SlideMpp = None
    recipe: Annotated[
        str | None, NAME_OR_PATH, Option("The student's recipe. The default is student or student-cpu.", "RECIPE")
    ] = None
    settings: Settings = ()
    device: Device = None
