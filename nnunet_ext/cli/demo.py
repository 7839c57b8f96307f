"""`nnunet-ext demo`: runs the commands that a user would type, on synthetic data in a folder of its own."""

import itertools
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dataset_conversion.synthetic import write_synthetic_patches, write_synthetic_slide
from nnunet_ext.datasets import folders
from nnunet_ext.errors import FileError
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.programs import run_program
from nnunet_ext.storage.files import read_json

_MARKER = ".nnunet-ext-demo"
_BUDGET = ("epochs=4", "iterations_per_epoch=40", "patch_size=64", "network.width=8", "validation_iterations=2")
_DATASET = "Dataset001_Synthetic"


@dataclass(frozen=True)
class DemoOutcome:
    """What the demo made."""

    dice: float
    report: Path
    overlay: Path


def run_demo(folder: Path, device: str | None, announce: Callable[[str], None]) -> DemoOutcome:
    """Converts, trains and segments in `folder`, each with the real command."""
    on_device = ["--device", pick_device(device).type]
    folder = _claim(folder.absolute())
    announce(f"Generating synthetic images and a synthetic slide in {folder}")
    write_synthetic_patches(folder / "synthetic", patients=10, images_each=3, size=128)
    write_synthetic_slide(folder / "slide", mpp=1)
    results = Path(folders.RESULTS) / _DATASET
    model = results / "nnUNetTrainerHTNet__htnet-cpu__2d"
    for arguments in (
        [
            "convert",
            "patches",
            "synthetic",
            "-d",
            "1",
            "--name",
            "Synthetic",
            "--mpp",
            "1",
            "--patient-pattern",
            r"p\d+",
        ],
        ["run", "-d", "1", "--recipe", "htnet-cpu", "--folds", "0", *(f"--set={key}" for key in _BUDGET), *on_device],
        ["segment", "slide", "-m", str(model), "-o", "segmented", "--annotations", "slide", *on_device],
    ):
        announce(f"$ nnunet-ext {shlex.join(arguments)}")
        _run(arguments, folder)
    dice = read_json(folder / "segmented" / "scores.json")["pooled_dice"]
    return DemoOutcome(
        dice, folder / results / "report" / "report.html", folder / "segmented" / "synthetic" / "preview.png"
    )


def _claim(folder: Path) -> Path:
    """`folder` the first time, and later a new one inside it, since people add their own files to a demo's."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / _MARKER).touch()
        return folder
    if not (folder / _MARKER).exists():
        raise FileError(folder, "holds other files. Give the demo a new or empty folder.")
    fresh = next(path for number in itertools.count(2) if not (path := folder / f"run-{number}").exists())
    fresh.mkdir()
    return fresh


def _run(arguments: list[str], folder: Path) -> None:
    environment = os.environ | {name: str(folder / name) for name in folders.VARIABLES} | {"nnUNet_def_n_proc": "1"}
    with (folder / "demo.log").open("a") as log:
        code = run_program("nnunet-ext", arguments, environment, log, folder)
    if code:
        raise FileError(
            folder / "demo.log", f"`nnunet-ext {arguments[0]}` failed. The cause is at the end of this file."
        )
