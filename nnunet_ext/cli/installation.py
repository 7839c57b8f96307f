"""`nnunet-ext list` and `doctor`."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text


def list_recipes() -> None:
    """Show the trainers and their recipes."""
    from nnunet_ext.recipes.loading import load_recipe, shipped_recipes

    recipes = {name: load_recipe(name) for name in shipped_recipes()}
    width = max(map(len, recipes))
    for trainer in sorted({recipe.trainer for recipe in recipes.values()}):
        typer.secho(trainer, bold=True)
        for name, recipe in recipes.items():
            if recipe.trainer == trainer:
                typer.echo(f"  {name:{width}}  {recipe.description}")


def doctor() -> None:
    """Check the installation."""
    from nnunet_ext.experiments.checkup import Verdict, check_installation

    findings = check_installation()
    styles = {Verdict.OK: "green", Verdict.WARNING: "yellow", Verdict.FAULT: "red"}
    table = Table(box=None, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(finding.verdict, styles[finding.verdict]), Text(finding.topic), Text(finding.detail))
    Console().print(table)
    if any(finding.verdict is Verdict.FAULT for finding in findings):
        raise typer.Exit(1)
