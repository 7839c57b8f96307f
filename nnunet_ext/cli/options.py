"""Options that several commands share. A command hands its options to the API function of its name."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnunet_ext.errors import UserError

if TYPE_CHECKING:
    from nnunet_ext.pages.tables import Table


class AnnotationFrame(StrEnum):
    level0 = "level0"
    bounds = "bounds"


class Meaning(StrEnum):
    background = "background"
    ignore = "ignore"


class ObjectKind(StrEnum):
    annotation = "annotation"
    detection = "detection"
    cell = "cell"
    tile = "tile"
    core = "core"


MODEL = "An nnU-Net results folder, one fold's folder, or an exported model."
DatasetId = Annotated[int, typer.Option("-d", "--dataset", metavar="ID", help="nnU-Net's dataset ID, from 1 to 999.")]
Device = Annotated[str | None, typer.Option(help="cuda, mps or cpu. The default is the first that is present.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. Repeatable."),
]
MoreRecipes = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE]...", help="Further recipes.")]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="What an annotation class or mask value is: a label number, ignore, roi or skip. Repeatable.",
    ),
]
MaskLabels = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="What mask values mean, as in tumour=1,stroma=#00ff00,ignore=255."),
]
Instances = Annotated[bool, typer.Option("--instances", help="Masks have one value for each object, of one class.")]
Frame = Annotated[
    AnnotationFrame | None,
    typer.Option(case_sensitive=False, help="What outlines count from: the image's corner, or the scanned area's."),
]
Objects = Annotated[
    list[ObjectKind] | None,
    typer.Option(case_sensitive=False, help="The kinds of QuPath's objects that count. Repeatable. [annotation]"),
]
Confirmed = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A slide whose outlines do belong on glass. Repeatable; takes *."),
]
Unlabelled = Annotated[
    Meaning | None, typer.Option(case_sensitive=False, help="What tissue outside all outlines is. [background]")
]
Complete = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="A slide that is outlined in full, whatever the others are. Repeatable; takes *."
    ),
]
LineWidth = Annotated[
    float | None,
    typer.Option(metavar="UM", help="Open lines mark a band of this width. [8 with --unlabelled ignore]"),
]
SlideMpp = Annotated[
    str | None, typer.Option(metavar="MPP", help="Micrometres per level-0 pixel, for slides that record none.")
]
OverrideMpp = Annotated[
    str | None,
    typer.Option(metavar="MPP|CSV", help="The resolution, whatever slides record: for all, or a table of slide,mpp."),
]
Workers = Annotated[int | None, typer.Option(min=1, help="Slides at a time. The default suits the machine.")]
Negative = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A slide with nothing to annotate. Repeatable; takes *.")
]
Groups = Annotated[
    Path | None, typer.Option(metavar="CSV", help="A table with the columns slide, or image, and patient.")
]
PatientPattern = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Finds the patient in a file's name, as in '^(P\\d+)_'.")
]
Baseline = Annotated[
    str | None, typer.Option(metavar="MODEL", help="What to compare against. The default is stock nnU-Net.")
]
Tolerance = Annotated[
    float | None, typer.Option(min=0, help="For surface Dice: 5 micrometres, or 2 pixels without a resolution.")
]
Folds = Annotated[str | None, typer.Option("--folds", "-f", metavar="0,1", help="Which folds. The default is all.")]

OnSlurm = Annotated[bool, typer.Option("--slurm", help="Submit the work as a Slurm job array, and wait for it.")]
Partition = Annotated[str | None, typer.Option(help="Slurm's partition.")]
TimeLimit = Annotated[
    str | None, typer.Option("--time", help="Slurm's time limit, after which a job resumes. [24:00:00]")
]
Gpus = Annotated[int | None, typer.Option(min=0, help="GPUs for each Slurm job. [1, or 0 with --device cpu]")]
Memory = Annotated[str | None, typer.Option(help="Memory for each Slurm job, as in 32G.")]
Cpus = Annotated[int | None, typer.Option(min=1, help="Cores for each Slurm job. [8 a GPU, or 2]")]
Account = Annotated[str | None, typer.Option(help="The Slurm account to charge.")]
Qos = Annotated[str | None, typer.Option(help="Slurm's quality of service.")]
Constraint = Annotated[str | None, typer.Option(help="The features that Slurm's nodes must have.")]
GpuType = Annotated[str | None, typer.Option(help="Slurm's name for the GPU, as in a100.")]


def with_slurm(options: Mapping[str, Any]) -> dict[str, Any]:
    """A command's options as the API takes them, with all those for Slurm as one."""
    from nnunet_ext.runtime.slurm import Slurm

    rest = dict(options)
    asked = {name: rest.pop(name) for name in (field.name for field in fields(Slurm))}
    given = {name: value for name, value in asked.items() if value is not None}
    if not rest.pop("slurm"):
        if given:
            raise UserError(f"--{next(iter(given)).replace('_', '-')} is for Slurm. Add --slurm, or leave it out.")
        return rest
    given.setdefault("gpus", 0 if rest["device"] == "cpu" else 1)
    return rest | {"slurm": Slurm(**given)}


def with_recipes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Joins those of `--recipe` and those that follow it."""
    rest = dict(options)
    recipes = [*(rest.pop("recipe") or ()), *(rest.pop("more_recipes") or ())]
    return rest | {"recipes": recipes}


def print_table(table: "Table") -> None:
    rows = [table.columns, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    typer.secho(table.title, bold=True)
    for row in rows:
        typer.echo("  ".join(["", *map(str.ljust, row, widths)]).rstrip())
    typer.echo(f"{table.note}\n")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
