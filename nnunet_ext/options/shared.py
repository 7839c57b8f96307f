"""The options, and the groups of them, that several commands take."""

from typing import Annotated, Literal

from pydantic import Field

from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.values import (
    ALL_IN_ANY_CASE,
    IN_ANY_CASE,
    FoldNames,
    FoldNumbers,
    NumbersByClass,
    Pairs,
    PatientTable,
    Pattern,
    RecipeKeys,
    Texts,
)

ObjectKind = Literal["annotation", "detection", "cell", "tile", "core"]
CellPart = Literal["nuclei", "whole"]
Unlabelled = Literal["background", "ignore"]

MODEL_HELP = "A dataset's number, an nnU-Net results folder, a fold in it, an exported model, or hf-hub:ORG/NAME."
OUTPUT_FLAGS = ("-o", "--output")
_FOLDS = Option("Which folds. The default is all.", "0,1", ("-f", "--folds"))

DATASET_IDS = Field(ge=1, le=999)
DatasetId = Annotated[int, DATASET_IDS, Option("nnU-Net's dataset ID.", "ID", ("-d", "--dataset"))]
Device = Annotated[str | None, Option("cuda, mps or cpu. The default is the first that is present.", "NAME")]
Settings = Annotated[RecipeKeys, Option("Change a key of the recipe. Repeatable.", "KEY=VALUE", ("--set",))]
FoldsToUse = Annotated[FoldNames, _FOLDS]
FoldsToTrain = Annotated[FoldNumbers, _FOLDS]
Exact = Annotated[bool, Option("Compute in torch with fp32, which is slower.")]
Workers = Annotated[int | None, Field(ge=1), Option("Worker processes. The default suits the machine.")]
Groups = Annotated[PatientTable, Option("A table with the columns slide, or image, and patient.", "CSV")]
PatientPattern = Annotated[Pattern, Option(r"Finds the patient in a file's name, as in '^(P\d+)_'.", "REGEX")]
Labels = Annotated[
    Pairs,
    Option(
        "What an annotation class is, as in Tumor=1, or a mask's value, as in 255=tumour. Also 0, ignore, roi or skip. "
        "Repeatable.",
        "NAME=MEANING",
        keyword="label",
    ),
]


class MaskOptions(Options):
    """What the classes of annotations and the values in masks mean."""

    heading = "Classes"
    labels: Labels = ()
    mask_labels: Annotated[
        Pairs,
        Option(
            "Another spelling of --label for masks, class first, as in tumour=1,stroma=#00ff00,ignore=255.",
            "CLASS=VALUE",
            keyword="labels",
        ),
    ] = ()
    instances: Annotated[bool, Option("Masks have one value for each object, of one class.")] = False


class AnnotationOptions(MaskOptions):
    """How a cohort's annotation files are read. Results store these under the fields' names."""

    heading = "Reading annotations"
    negative: Annotated[Texts, Option("A slide with nothing to annotate. Repeatable; takes *.", "NAME")] = ()
    unlabelled: Annotated[
        Unlabelled | None, IN_ANY_CASE, Option("What tissue outside all outlines is. The default is background.")
    ] = None
    complete: Annotated[
        Texts, Option("A slide that is outlined in full, whatever the others are. Repeatable; takes *.", "NAME")
    ] = ()
    line_width: Annotated[
        float | None,
        Field(gt=0, le=1000),
        Option("Open lines mark a band of this many micrometres. The default is 8 with --unlabelled ignore.", "UM"),
    ] = None
    objects: Annotated[
        tuple[ObjectKind, ...],
        ALL_IN_ANY_CASE,
        Option("The kinds of QuPath's objects that count. Repeatable. The default is annotation."),
    ] = ()
    cells: Annotated[
        CellPart | None, IN_ANY_CASE, Option("Read QuPath's cells, by the outlines of their nuclei or whole.")
    ] = None
    origin: Annotated[
        Literal["level0", "bounds"] | None,
        IN_ANY_CASE,
        Option("What outlines count from: the image's corner, or the scanned area's.", keyword="annotation_frame"),
    ] = None
    confirmed: Annotated[
        Texts,
        Option("A slide whose outlines do belong on glass. Repeatable; takes *.", "NAME", keyword="confirm_outlines"),
    ] = ()


class CleanupOverrides(Options):
    """What a user changes of a model's clean-up. Each text is `VALUE` for all classes, or `CLASS=VALUE`, which wins."""

    heading = "Clean-up"
    min_size: Annotated[NumbersByClass, Option("Drop smaller objects, in square micrometres.", "[CLASS=]AREA")] = ()
    max_hole: Annotated[NumbersByClass, Option("Fill holes up to this many square micrometres.", "[CLASS=]AREA")] = ()
    threshold: Annotated[
        NumbersByClass, Option("The probability that a class needs against background.", "[CLASS=]P")
    ] = ()
