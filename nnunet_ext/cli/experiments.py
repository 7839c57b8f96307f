"""`nnunet-ext run`, `report` and `evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import nnunet_ext
from nnunet_ext.cli import options
from nnunet_ext.errors import refuse_all

if TYPE_CHECKING:
    from nnunet_ext.comparison.report import Report


def _print_report(report: "Report") -> None:
    options.print_warnings(report.warnings)
    typer.echo(f"Report: {report.page}")


def run(
    context: typer.Context,
    dataset: options.DatasetId,
    recipe: Annotated[
        list[str] | None,
        typer.Option(help="A name from `nnunet-ext list`, or a .toml file. Repeatable. [pretrained or pretrained-cpu]"),
    ] = None,
    more_recipes: options.MoreRecipes = None,
    folds: options.Folds = None,
    settings: options.Settings = None,
    name: Annotated[str | None, typer.Option(help="The name of the plans. The default is each recipe's.")] = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune each fold from the same fold of this model."),
    ] = None,
    distinct_patients: Annotated[
        bool, typer.Option("--distinct-patients", help="--from saw other patients, even where names agree.")
    ] = False,
    baseline: options.Baseline = None,
    device: options.Device = None,
    slurm: options.OnSlurm = False,
    partition: options.Partition = None,
    time: options.TimeLimit = None,
    gpus: options.Gpus = None,
    memory: options.Memory = None,
    cpus: options.Cpus = None,
    account: options.Account = None,
    qos: options.Qos = None,
    constraint: options.Constraint = None,
    gpu_type: options.GpuType = None,
) -> None:
    """Plan, train, predict the test set and report. What is finished is passed over."""
    outcome = nnunet_ext.run(**options.with_recipes(options.with_slurm(context.params)), announce=typer.echo)
    if outcome.report:
        _print_report(outcome.report)
    refuse_all("Not everything finished. Put this right and run again:", outcome.failures)


def report(
    context: typer.Context,
    dataset: options.DatasetId,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="The default is beside the models.")
    ] = None,
    baseline: options.Baseline = None,
    tolerance: options.Tolerance = None,
    predict_test: Annotated[
        bool, typer.Option("--predict-test", help="Predict the test set where that is not done.")
    ] = False,
    external: Annotated[int | None, typer.Option(metavar="ID", help="Score the models on this other dataset.")] = None,
    match: Annotated[
        list[str] | None, typer.Option(metavar="OURS=THEIRS", help="A class that --external names differently.")
    ] = None,
    same_resolution: Annotated[bool, typer.Option("--same-resolution", help="Do not resample for --external.")] = False,
    distinct_patients: Annotated[
        bool, typer.Option("--distinct-patients", help="--external has other patients, even where names agree.")
    ] = False,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An image or tile to make a figure of. Repeatable; takes *."),
    ] = None,
    slides: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Score the dataset's slides whole, each by the fold that held it out."),
    ] = None,
    annotations: Annotated[Path | None, typer.Option(metavar="DIR", help="If not beside --slides.")] = None,
    device: options.Device = None,
    slurm: options.OnSlurm = False,
    partition: options.Partition = None,
    time: options.TimeLimit = None,
    gpus: options.Gpus = None,
    memory: options.Memory = None,
    cpus: options.Cpus = None,
    account: options.Account = None,
    qos: options.Qos = None,
    constraint: options.Constraint = None,
    gpu_type: options.GpuType = None,
) -> None:
    """Compare every model trained on a dataset."""
    _print_report(nnunet_ext.report(**options.with_slurm(context.params), announce=typer.echo))


def evaluate(
    context: typer.Context,
    predicted: Annotated[Path, typer.Argument(metavar="PRED", help="A folder of predicted masks.")],
    reference: Annotated[Path, typer.Argument(metavar="REF", help="A folder of reference masks with the same names.")],
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write every figure here too.")
    ] = None,
    labels: options.MaskLabels = None,
    label: options.Labels = None,
    instances: options.Instances = False,
    mpp: Annotated[float | None, typer.Option(help="The masks' resolution in micrometres per pixel.")] = None,
    tolerance: options.Tolerance = None,
) -> None:
    """Metrics for two folders of masks."""
    from nnunet_ext.pages.tables import summary_tables

    evaluation = nnunet_ext.evaluate(**context.params)
    options.print_warnings(evaluation.warnings)
    for table in summary_tables({"": evaluation.figures}):
        typer.secho(table.title, bold=True)
        for row in table.rows:
            for column, cell in zip(table.columns[1:], row[1:], strict=True):
                typer.echo(f"  {column:26}{cell}")
            typer.echo()
