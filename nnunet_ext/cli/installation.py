"""`nnunet-ext list` and `doctor`."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

_PICKS = {
    "pretrained": "Segmenting, with a GPU. `run` takes it by itself",
    "pretrained-cpu": "Segmenting, without a GPU. `run` takes it by itself",
    "stock": "Stock nnU-Net, as the baseline of a comparison",
    "danet-single": "Classifying images with one backbone; danet-single-cpu without a GPU",
}


def list_recipes() -> None:
    """Show which recipe to pick, and then every trainer with its recipes."""
    from nnunet_ext.recipes import loading

    by_trainer: dict[str, dict[str, str]] = {}
    for name in loading.shipped_recipes():
        recipe = loading.load_recipe(name)
        by_trainer.setdefault(recipe.trainer, {})[name] = recipe.description
    classifiers = {
        name: loading.load_classifier_recipe(name).description for name in loading.shipped_classifier_recipes()
    }
    sections = {"What to pick": _PICKS, **dict(sorted(by_trainer.items())), "nnunet-ext classify": classifiers}
    for heading, descriptions in sections.items():
        typer.secho(heading, bold=True)
        width = max(map(len, descriptions))
        for name, description in descriptions.items():
            typer.echo(f"  {name:{width}}  {description}")
        typer.echo()


def doctor() -> None:
    """Check the installation."""
    from nnunet_ext.cli.doctor import Severity, check_installation

    findings = check_installation()
    styles = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.FAULT: "red"}
    table = Table(box=None, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(finding.severity, styles[finding.severity]), Text(finding.topic), Text(finding.detail))
    Console().print(table)
    if any(finding.severity is Severity.FAULT for finding in findings):
        raise typer.Exit(1)
