"""`nnunet-ext segment` and `view`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import nnunet_ext
from nnunet_ext.cli import options
from nnunet_ext.errors import refuse_all
from nnunet_ext.storage.files import flattened

_HEADLINE_SCORES = ("pooled_dice", "dice_by_slide.mean", "camelyon16.froc", "camelyon16.slide_auc")


def segment(
    context: typer.Context,
    model: Annotated[Path, typer.Option("-m", "--model", help=options.MODEL)],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Gets a folder for each slide.")],
    slides: Annotated[
        list[Path] | None, typer.Argument(metavar="[SLIDE]...", help="Slides, images or folders of them to add.")
    ] = None,
    folds: options.Folds = None,
    model_mpp: Annotated[
        str | None, typer.Option(metavar="MPP", help="The model's resolution, as 0.5 or 1.88x1.26.")
    ] = None,
    slide_mpp: options.SlideMpp = None,
    override_mpp: options.OverrideMpp = None,
    at_model_mpp: Annotated[
        bool, typer.Option("--at-model-mpp", help="Slides that record no resolution have the model's.")
    ] = False,
    overlap: Annotated[
        float | None,
        typer.Option(min=0, max=0.9, help="Of neighbouring windows; nnU-Net's is 0.5. [the recipe's]"),
    ] = None,
    mirror: Annotated[
        bool | None, typer.Option(help="Average over mirrored windows, as nnU-Net does. [the recipe's]")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Compute in torch with fp32, which is slower.")] = False,
    cleanup: Annotated[bool | None, typer.Option(help="Apply the model's thresholds and sizes. [yes]")] = None,
    min_size: Annotated[
        list[str] | None, typer.Option(metavar="[CLASS=]AREA", help="Drop smaller objects, in square micrometres.")
    ] = None,
    max_hole: Annotated[
        list[str] | None, typer.Option(metavar="[CLASS=]AREA", help="Fill holes up to this many square micrometres.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="[CLASS=]P", help="The probability that a class needs against background."),
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Write probabilities.ome.tif.")] = False,
    disagreement: Annotated[
        bool, typer.Option("--disagreement", help="Write disagreement.ome.tif, between folds.")
    ] = False,
    asap: Annotated[bool, typer.Option("--asap", help="Write outlines.xml for ASAP.")] = False,
    editable: Annotated[
        bool,
        typer.Option("--editable", help="Write nuclei as QuPath's annotations too, so that they can be corrected."),
    ] = False,
    regions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Segment only inside these outlines, and measure each.")
    ] = None,
    groups: options.Groups = None,
    patient_pattern: options.PatientPattern = None,
    tumour: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="A class that is tumour. Repeatable. [tumour]")
    ] = None,
    stroma: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="A class that is stroma. Repeatable. [stroma]")
    ] = None,
    lymph_nodes: Annotated[
        bool, typer.Option("--lymph-nodes", help="Give each slide's largest deposit and its category.")
    ] = False,
    annotations: Annotated[Path | None, typer.Option(metavar="DIR", help="Score against these annotations.")] = None,
    label: options.Labels = None,
    labels: options.MaskLabels = None,
    instances: options.Instances = False,
    objects: options.Objects = None,
    annotation_frame: options.Frame = None,
    confirm_outlines: options.Confirmed = None,
    negative: options.Negative = None,
    unlabelled: options.Unlabelled = None,
    complete: options.Complete = None,
    line_width: options.LineWidth = None,
    distinct_patients: Annotated[
        bool,
        typer.Option("--distinct-patients", help="The model saw other slides and patients, even where names agree."),
    ] = False,
    camelyon16: Annotated[
        bool, typer.Option("--camelyon16", help="Follow that challenge: its outline groups, FROC and detection files.")
    ] = False,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Take a slide out of the folder. Repeatable; takes *.")
    ] = None,
    forget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Drop what the folder remembers: patients, regions, annotations, tumour or lymph-nodes.",
        ),
    ] = None,
    device: options.Device = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Windows at a time. The default suits the device.")
    ] = None,
    block_size: Annotated[
        int | None, typer.Option(min=1, max=8192, help="The side of the part of a slide that is in memory. [2048]")
    ] = None,
    workers: options.Workers = None,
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
    """Segment whole slides into masks, QuPath outlines and tables. For research, not for diagnosis."""
    # Only now, since `--help` needs no torch.
    from nnunet_ext.runtime.devices import pick_device, reuse_freed_memory

    reuse_freed_memory(pick_device("cpu"))
    segmented = nnunet_ext.segment(**options.with_slurm(context.params), announce=typer.echo)
    for key, value in flattened(segmented.scores).items():
        if key in _HEADLINE_SCORES and value is not None:
            typer.echo(f"{key}: {value:.3f}")
    if segmented.index.exists():
        typer.echo(f"Index: {segmented.index}")
        typer.echo(f"To look at the slides: {shlex.join(['nnunet-ext', 'view', str(output)])}")
    refuse_all("These failed. Put them right and run again; finished slides are passed over:", segmented.failures)


def view(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `segment -o` wrote.")],
    slides: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="Where to look for slides that have moved. Repeatable.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The default is any free one.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the address in a browser.")] = True,
) -> None:
    """Zoom into segmented slides in a browser, on this machine only."""
    with suppress(KeyboardInterrupt), nnunet_ext.view(**context.params) as viewer:
        typer.echo(f"Open {viewer.url}\nAnyone on this machine who has that address can see the slides. Ctrl+C stops.")
        viewer.wait()
