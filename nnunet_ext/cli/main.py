"""The `nnunet-ext` command."""

import os
import sys
import warnings

import click

from dataset_conversion.options import COHORTS
from nnunet_ext.cli import commands
from nnunet_ext.cli.building import ModelCommand
from nnunet_ext.errors import OptionError, UserError, is_disk_full
from nnunet_ext.runtime import progress


class _Group(click.Group):
    """Lists its commands in the order in which they are used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _converter(cohort: str) -> ModelCommand:
    kind = COHORTS[cohort]
    protocols = f" --protocol can be {' or '.join(kind.protocols)}." if kind.protocols else ""
    applies = {"protocol": bool(kind.protocols), "extend": cohort == "slides"}
    hidden = [name for name in applies if not applies[name]]
    return ModelCommand(cohort, commands.convert, kind.options, kind.summary + protocols, {"cohort": cohort}, hidden)


_CLASSIFY = [
    ModelCommand("train", commands.train_classifier),
    ModelCommand("predict", commands.classify),
    ModelCommand("test", commands.score_classifier),
    ModelCommand("compare", commands.compare_classifiers),
]
app = _Group(
    "nnunet-ext",
    [
        ModelCommand("demo", commands.demo),
        _Group("convert", list(map(_converter, COHORTS)), help="Turn a cohort into a dataset in $nnUNet_raw."),
        ModelCommand("run", commands.run),
        ModelCommand("report", commands.report),
        ModelCommand("segment", commands.segment),
        ModelCommand("view", commands.view),
        _Group("classify", _CLASSIFY, help="Classify or grade images with DANet."),
        ModelCommand("evaluate", commands.evaluate),
        ModelCommand("export", commands.export),
        ModelCommand("distill", commands.distill),
        ModelCommand("plan", commands.plan),
        ModelCommand("tune", commands.tune),
        ModelCommand("measure", commands.measure),
        ModelCommand("list", commands.list_recipes),
        ModelCommand("doctor", commands.doctor),
    ],
    help="H&E histology for stock nnU-Net v2.",
    context_settings={"max_content_width": 120},
)
click.version_option(package_name="nnunet-ext", message="nnunet-ext %(version)s")(app)


def main() -> None:
    """Runs a command, and shows what a user can put right without a traceback."""
    # Libraries tell each other of coming changes, about which a user can do nothing. Workers get the variable.
    warnings.simplefilter("ignore", FutureWarning)
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")
    progress.show()
    try:
        app(prog_name="nnunet-ext")
    except OptionError as error:
        sys.exit(f"Error: {error.with_flags}")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if is_disk_full(error):
            sys.exit("Error: the disk is full. Free some space and run again; finished work is kept.")
        if error.filename is None:
            raise
        sys.exit(f"Error: {error.filename}: {error.strerror}. Check the path and its permissions.")
