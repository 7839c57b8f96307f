"""`nnunet-ext plan` and `demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import nnunet_ext
from nnunet_ext.cli.options import DatasetId, Device, Settings


def plan(
    context: typer.Context,
    dataset: DatasetId,
    recipe: Annotated[str, typer.Option(help="A name from `nnunet-ext list`, or a .toml file.")],
    settings: Settings = None,
    name: Annotated[str | None, typer.Option(help="The name of the plans. The default is the recipe's.")] = None,
) -> None:
    """Preprocess a dataset where needed, and write plans that follow a recipe."""
    from nnunet_ext.runtime.devices import pick_device

    planned = nnunet_ext.plan(**context.params, announce=typer.echo)
    typer.echo(f"Wrote the plans {planned.plans_name}. Train fold 0 with:")
    typer.echo(
        f"  nnUNetv2_train {dataset} 2d 0 -tr {planned.recipe.trainer} -p {planned.plans_name} -device {pick_device()}"
    )


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to work.")] = Path("nnunet-ext-demo"),
    device: Device = None,
) -> None:
    """Convert, train, report and segment a slide, on small synthetic data."""
    from nnunet_ext.cli.demo import run_demo

    outcome = run_demo(folder, device, announce=typer.echo)
    typer.echo(f"Dice on an unseen synthetic slide: {outcome.dice:.3f}")
    typer.echo(f"Report: {outcome.report}")
    typer.echo(f"Overlay: {outcome.overlay}")
    typer.echo(f"To zoom into the slide: {shlex.join(['nnunet-ext', 'view', str(outcome.overlay.parents[1])])}")
