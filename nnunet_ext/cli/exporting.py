"""`nnunet-ext export` and `distill`."""

from pathlib import Path
from typing import Annotated

import typer

import nnunet_ext
from nnunet_ext.cli import options

_Model = Annotated[Path, typer.Argument(help=options.MODEL)]
_Output = Annotated[Path, typer.Option("-o", "--output", metavar="PATH", help="A new folder.")]
_Int8 = Annotated[bool, typer.Option("--int8", help="Add 8-bit graphs for the CPU, if they are as good and faster.")]


def export(
    context: typer.Context,
    model: _Model,
    output: _Output,
    folds: options.Folds = None,
    model_mpp: Annotated[
        str | None, typer.Option(metavar="MPP", help="The resolution to record, as 0.5 or 1.88x1.26.")
    ] = None,
    int8: _Int8 = False,
) -> None:
    """Write a self-contained model, as safetensors and ONNX, with no pickle in it."""
    exported = nnunet_ext.export(**context.params)
    difference = exported.graph_difference
    typer.echo(f"Wrote {output}. Its ONNX logits differ from torch's by at most {difference:.1e} of their range.")
    if exported.int8:
        typer.echo(exported.int8)


def distill(
    context: typer.Context,
    model: _Model,
    output: _Output,
    folds: options.Folds = None,
    slides: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Unlabelled slides to learn from as well. Repeatable.")
    ] = None,
    slide_mpp: options.SlideMpp = None,
    recipe: Annotated[str | None, typer.Option(help="The student's recipe. [student or student-cpu]")] = None,
    settings: options.Settings = None,
    int8: _Int8 = False,
    device: options.Device = None,
) -> None:
    """Train a small, fast model to give the labels of a larger one, and export it."""
    distilled = nnunet_ext.distill(**context.params, announce=typer.echo)
    for title, figures in (("Teacher", distilled.teacher), ("Student", distilled.student)):
        dice = "" if figures.dice is None else f"Dice {figures.dice:.3f} on {distilled.cases} held-out cases, "
        typer.echo(f"{title}: {dice}{figures.speed:.2f} megapixels a second")
    if distilled.int8:
        typer.echo(distilled.int8)
    options.print_warnings(distilled.warnings)
    typer.echo(f"Wrote {output}.")
