"""`nnunet-ext convert`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

import nnunet_ext
from dataset_conversion.options import COHORTS
from nnunet_ext.cli import options
from nnunet_ext.cli.options import DatasetId, Instances, Labels, MaskLabels, print_warnings

if TYPE_CHECKING:
    from dataset_conversion.pipeline.cohort import Cohort
    from dataset_conversion.pipeline.slide_cohort import Estimate

app = typer.Typer(no_args_is_help=True, help="Turn a cohort into a dataset in $nnUNet_raw.")

Source = Annotated[Path, typer.Argument(metavar="SRC", help="The cohort's folder.")]
Name = Annotated[str, typer.Option(help="The dataset's name after its ID.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the dataset with this ID, and its preprocessed cases.")
]
Borders = Annotated[
    bool, typer.Option("--borders", help="Teach the rim of each object, so that touching glands or nuclei come apart.")
]
Seed = Annotated[int, typer.Option(min=0, help="Seed for the split and for sampling.")]
ImageMpp = Annotated[float | None, typer.Option(help="The images' resolution in micrometres per pixel.")]


class GlasProtocol(StrEnum):
    htnet = "htnet"


def convert_and_print(context: typer.Context) -> None:
    from dataset_conversion.pipeline.writer import Converted

    outcome = nnunet_ext.convert(str(context.command.name), **context.params)
    cohort = outcome.cohort
    _print_cautions(cohort)
    if not isinstance(outcome, Converted):
        _print_estimate(outcome)
        return
    counts = f"{len(cohort.in_split('train'))} training and {len(cohort.in_split('test'))} test cases"
    typer.echo(f"Wrote {counts} to {outcome.folder}.")
    typer.echo(f"Look at the labels before you train: {outcome.overview}")


def _print_cautions(cohort: "Cohort") -> None:
    print_warnings(cohort.warnings)
    for note in cohort.notes:
        typer.echo(note)
    by_reason: dict[str, list[str]] = {}
    for name, reason in cohort.skipped:
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        typer.echo(f"Skipped ({reason}): {', '.join(names)}", err=True)


def _print_estimate(estimate: "Estimate") -> None:
    cohort = estimate.cohort
    for record in cohort.slides.values():
        typer.echo(record.caption)
    grid = sum(case.role == "grid" for case in cohort.cases)
    typer.echo(f"Would write {len(cohort.cases)} tiles: {grid} on the grid and {len(cohort.cases) - grid} sampled.")
    raw, preprocessed = decimal(int(estimate.raw_bytes)), decimal(int(estimate.preprocessed_bytes))
    typer.echo(f"Disk: about {raw} raw and {preprocessed} preprocessed.")


@app.command(help=COHORTS["patches"].summary)
def patches(
    context: typer.Context,
    source: Source,
    dataset: DatasetId,
    masks: Annotated[Path | None, typer.Option(metavar="DIR", help="The masks, if not in SRC/masks.")] = None,
    labels: MaskLabels = None,
    label: Labels = None,
    instances: Instances = False,
    groups: options.Groups = None,
    patient_pattern: options.PatientPattern = None,
    mpp: ImageMpp = None,
    borders: Borders = False,
    name: Name = COHORTS["patches"].dataset_name,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    convert_and_print(context)


@app.command(help=COHORTS["ebhi"].summary)
def ebhi(
    context: typer.Context,
    source: Source,
    dataset: DatasetId,
    mpp: ImageMpp = None,
    borders: Borders = False,
    name: Name = COHORTS["ebhi"].dataset_name,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    convert_and_print(context)


@app.command(help=COHORTS["glas"].summary)
def glas(
    context: typer.Context,
    source: Source,
    dataset: DatasetId,
    size: Annotated[int | None, typer.Option(min=32, max=4096, help="Resize to a square of this many pixels.")] = None,
    protocol: Annotated[
        GlasProtocol | None,
        typer.Option(case_sensitive=False, help="The paper's: 256 pixels, and folds by image."),
    ] = None,
    borders: Borders = False,
    name: Name = COHORTS["glas"].dataset_name,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    convert_and_print(context)
