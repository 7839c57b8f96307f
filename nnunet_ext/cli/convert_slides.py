"""The converters for whole slides. They are presets of one command, and so share its options."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dataset_conversion.options import SLIDE_COHORTS, CohortKind
from nnunet_ext.cli import options
from nnunet_ext.cli.convert import (
    Borders,
    Name,
    Overwrite,
    Seed,
    Source,
    app,
    convert_and_print,
)
from nnunet_ext.cli.options import DatasetId, Labels, Negative, SlideMpp, Workers


class Protocol(StrEnum):
    htnet = "htnet"
    dino = "dino"


def _add_command(cohort: str, kind: CohortKind) -> None:
    @app.command(cohort, help=kind.summary)
    def command(
        context: typer.Context,
        source: Source,
        dataset: DatasetId,
        mpp: Annotated[float | None, typer.Option(help="The resolution to train at, in micrometres per pixel.")] = None,
        slide_mpp: SlideMpp = None,
        override_mpp: options.OverrideMpp = None,
        annotations: Annotated[Path | None, typer.Option(metavar="DIR", help="If not beside the slides.")] = None,
        label: Labels = None,
        labels: options.MaskLabels = None,
        instances: options.Instances = False,
        objects: options.Objects = None,
        annotation_frame: options.Frame = None,
        confirm_outlines: options.Confirmed = None,
        unlabelled: options.Unlabelled = None,
        complete: options.Complete = None,
        line_width: options.LineWidth = None,
        extend: Annotated[
            int | None,
            typer.Option(metavar="ID", hidden=cohort != "slides", help="Add to this dataset, or replace its slides."),
        ] = None,
        mine: Annotated[
            Path | None, typer.Option(metavar="MODEL", help="Put sampled tiles where this model is wrong.")
        ] = None,
        tile: Annotated[int | None, typer.Option(min=32, max=8192, metavar="PX", help="A tile's side. [1024]")] = None,
        grid_tiles: Annotated[int | None, typer.Option(min=0, help="Scored tiles a slide; 0 is all. [100]")] = None,
        sampled_tiles: Annotated[
            int | None, typer.Option(min=0, help="Most training-only tiles a slide. [100]")
        ] = None,
        negative: Negative = None,
        skip: Annotated[
            list[str] | None, typer.Option(metavar="NAME", help="A slide to leave out. Repeatable; takes *.")
        ] = None,
        groups: options.Groups = None,
        patient_pattern: options.PatientPattern = None,
        protocol: Annotated[
            Protocol | None,
            typer.Option(
                case_sensitive=False,
                hidden=not kind.protocols,
                metavar="|".join(kind.protocols),
                help="A paper's tiles and split.",
            ),
        ] = None,
        borders: Borders = False,
        test_only: Annotated[bool, typer.Option("--test-only", help="Make every slide a test slide.")] = False,
        folds: Annotated[int, typer.Option(min=2, help="The number of folds.")] = 5,
        name: Name = kind.dataset_name,
        seed: Seed = 0,
        workers: Workers = None,
        dry_run: Annotated[
            bool, typer.Option("--dry-run", help="Count tiles and disk space, and write nothing.")
        ] = False,
        overwrite: Overwrite = False,
    ) -> None:
        convert_and_print(context)


def add_commands() -> None:
    for cohort, kind in SLIDE_COHORTS.items():
        _add_command(cohort, kind)
