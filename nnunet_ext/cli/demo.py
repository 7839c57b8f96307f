"""`nnunet-ext demo`: runs the commands that a user would type, on synthetic data in a folder of its own."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dataset_conversion.synthetic import write_synthetic_patches
from nnunet_ext import folders
from nnunet_ext.devices import pick_device
from nnunet_ext.errors import FileError
from nnunet_ext.files import atomic_path
from nnunet_ext.images import decode, read_rgb
from nnunet_ext.pictures import class_colour, overlay

_MARKER = ".nnunet-ext-demo"
_MADE = ("synthetic", "unseen", "predicted", *folders.VARIABLES)
_SIZE = 128
_BUDGET = (
    "epochs=4",
    "iterations_per_epoch=50",
    "patch_size=64",
    "network.width=8",
    "validation_iterations=2",
)


@dataclass(frozen=True)
class DemoOutcome:
    dice: float
    overlay: Path


def run_demo(folder: Path, device: str | None, announce: Callable[[str], None]) -> DemoOutcome:
    on_device = ["-device", pick_device(device).type]
    folder = _claim(folder.absolute())
    announce(f"Generating synthetic images in {folder}")
    write_synthetic_patches(folder / "synthetic", patients=10, images_each=3, size=_SIZE)
    write_synthetic_patches(folder / "unseen", patients=4, images_each=1, size=_SIZE, seed=1)
    for image in list((folder / "unseen" / "images").iterdir()):
        image.rename(image.with_stem(f"{image.stem}_0000"))

    model = ["-tr", "nnUNetTrainerHTNet", "-p", "htnet-cpu", *on_device]
    source = ["synthetic", "-d", "1", "--name", "Synthetic", "--mpp", "1", "--patient-pattern", r"p\d+"]
    for command in (
        ["nnunet-ext", "convert", "patches", *source],
        ["nnunet-ext", "plan", "-d", "1", "--recipe", "htnet-cpu", *(f"--set={key}" for key in _BUDGET)],
        ["nnUNetv2_train", "1", "2d", "0", *model],
        [
            "nnUNetv2_predict",
            "-i",
            "unseen/images",
            "-o",
            "predicted",
            "-d",
            "1",
            "-c",
            "2d",
            "-f",
            "0",
            *model,
            "-npp",
            "0",
            "-nps",
            "0",
        ],
    ):
        announce(f"$ {shlex.join(command)}")
        _run(command, folder)
    return _score_and_draw(folder)


def _claim(folder: Path) -> Path:
    """Clears an earlier demo, and nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise FileError(folder, "holds other files. Give the demo a new or empty folder.")
    (folder / _MARKER).touch()
    for name in _MADE:
        shutil.rmtree(folder / name, ignore_errors=True)
    return folder


def _run(command: list[str], folder: Path) -> None:
    environment = os.environ | {name: str(folder / name) for name in folders.VARIABLES} | {"nnUNet_def_n_proc": "1"}
    program = shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]
    with (folder / "demo.log").open("a") as log:
        finished = subprocess.run([program, *command[1:]], cwd=folder, env=environment, stdout=log, stderr=log)
    if finished.returncode:
        raise FileError(folder / "demo.log", f"{command[0]} failed. The cause is at the end of this file.")


def _score_and_draw(folder: Path) -> DemoOutcome:
    masks = sorted((folder / "unseen" / "masks").iterdir())
    side, caption = 2 * _SIZE, 20
    sheet = Image.new("RGB", (side * len(masks), 2 * (side + caption)), "white")
    scores = []
    for column, mask in enumerate(masks):
        image = read_rgb(folder / "unseen" / "images" / f"{mask.stem}_0000.png")
        truth, predicted = (decode(path)[0][..., 0] > 0 for path in (mask, folder / "predicted" / mask.name))
        scores.append(2 * (truth & predicted).sum() / (truth.sum() + predicted.sum()))
        for row, (title, labels) in enumerate(
            (("Synthetic truth", truth), (f"Predicted, Dice {scores[-1]:.3f}", predicted))
        ):
            left, top = column * side, row * (side + caption)
            picture = overlay(image, labels.astype(np.uint8), {1: class_colour(1)}, side - 4)
            sheet.paste(picture, (left, top + caption))
            ImageDraw.Draw(sheet).text((left + 2, top + 3), title, fill="black", font_size=13)
    with atomic_path(folder / "overlay.png") as partial:
        sheet.save(partial)
    return DemoOutcome(float(np.mean(scores)), folder / "overlay.png")
