"""Runs the real commands on a GPU, in stages of under eight minutes. Each writes `WORK/<stage>.json`.

Run `prepare` first. Then `train` and `segment` take one recipe each, and `classify` needs a trained `--recipe` to find
nuclei with. The data is GlaS. `train` kills its training after the first checkpoint, and resumes it.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tifffile
from measuring import COMMAND, gland_tissue, hardware, real_data, write_tissue_pyramid
from mosaics import GLAS_MPP, write_slide
from PIL import Image

LIMIT_SECONDS = 450
MIN_AGREEMENT = 0.995
Figures = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    work: Path
    device: str
    recipe: str
    minutes: float
    settings: list[str]
    slide_side: int
    deadline: float

    @property
    def model(self) -> Path:
        return next(self.work.glob(f"nnUNet_results/*/*__{self.recipe}__2d"))

    def start(self, *arguments: object) -> subprocess.Popen[bytes]:
        folders = {name: str(self.work / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
        return subprocess.Popen([COMMAND, *map(str, arguments)], env=os.environ | folders)

    def seconds_of(self, *arguments: object) -> float:
        started, process = time.monotonic(), self.start(*arguments)
        try:
            if process.wait(self.deadline - started):
                raise SystemExit(f"nnunet-ext {arguments[0]} failed.")
        finally:
            process.kill()
        return time.monotonic() - started


def prepare(stage: Stage) -> Figures:
    write_tissue_pyramid(stage.work / "large.tif", stage.slide_side, stage.slide_side, gland_tissue())
    # Of the model's own tissue, so that its masks have both classes to agree on.
    write_slide(stage.work / "small.tif", Image.open(real_data() / "glas" / "testB_1.png").convert("RGB"), GLAS_MPP)
    return {
        "doctor_seconds": stage.seconds_of("doctor"),
        "convert_seconds": stage.seconds_of("convert", "glas", real_data() / "glas", "-d", 1),
        "plan_seconds": stage.seconds_of("plan", "-d", 1, "--recipe", "stock"),
    }


def train(stage: Stage) -> Figures:
    budget = [f"minutes={stage.minutes}", "epochs=8", "validation_iterations=2", *stage.settings]
    command = ["run", "-d", 1, "--recipe", stage.recipe, "--folds", 0, "--device", stage.device]
    command += [f"--set={each}" for each in budget]
    started, first = time.monotonic(), stage.start(*command)
    while not any(stage.work.glob(f"nnUNet_results/*/*__{stage.recipe}__2d/fold_0/checkpoint_latest.pth")):
        if first.poll() is not None or time.monotonic() > stage.deadline:
            first.kill()
            raise SystemExit("The training wrote no checkpoint to resume from.")
        time.sleep(0.2)
    first.kill()
    figures = {"seconds_until_killed": time.monotonic() - started, "seconds_resumed": stage.seconds_of(*command)}
    log = (stage.model / "fold_0" / "run.log").read_text()
    if log.count(": Epoch 0") != 1:
        raise SystemExit("The training started afresh.")
    steps = sum(int(line.split()[-1]) for line in log.splitlines() if "Steps in this epoch" in line)
    validation = json.loads((stage.model / "fold_0" / "validation" / "summary.json").read_text())
    return figures | {"steps": steps, "validation_dice": validation["foreground_mean"]["Dice"]}


def segment(stage: Stage) -> Figures:
    output = stage.work / "segmented" / f"{stage.recipe}-{time.time():.0f}"

    def seconds(slide: str, folder: str, *options: str) -> float:
        where = (stage.work / f"{slide}.tif", "-m", stage.model, "-o", output / folder)
        return stage.seconds_of("segment", *where, *options)

    seconds("small", "exact", "--device", "cpu", "--exact")
    figures: Figures = {
        f"{each}_seconds": seconds(each, "fast", "--device", stage.device) for each in ("small", "large")
    }
    exact, fast = (tifffile.imread(output / folder / "small" / "mask.ome.tif") for folder in ("exact", "fast"))
    timings = json.loads((output / "fast" / "large" / "summary.json").read_text())["timings"]
    figures |= {"agreement_with_cpu": float((exact == fast).mean()), "foreground": float((exact > 0).mean())}
    return figures | timings | {"windows_a_second": timings["windows"] / timings["prediction_seconds"]}


def classify(stage: Stage) -> Figures:
    output, images, device = stage.work / "classifier", real_data() / "glas", ("--device", stage.device)
    recipe = "danet" if stage.device == "cuda" else "danet-cpu"
    training = ("--nuclei", stage.model, "-o", output, "--recipe", recipe, "--folds", 0, "--set=epochs=2")
    figures = {
        "train_seconds": stage.seconds_of(
            "classify", "train", images, *training, *(f"--set={each}" for each in stage.settings), *device
        )
    }
    predicting = (images / "testB_1.png", "-m", output, "--mpp", 0.62, "-o", stage.work / "classified.csv")
    figures["predict_seconds"] = stage.seconds_of("classify", "predict", *predicting, *device)
    history = json.loads((output / "fold_0.json").read_text())
    return figures | {key: history[key] for key in ("losses", "steps", "seconds")}


def main() -> None:
    stages: dict[str, Callable[[Stage], Figures]] = {
        each.__name__: each for each in (prepare, train, segment, classify)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipe", default="htnet")
    parser.add_argument("--device", default="cuda", help="cpu only tries out this script")
    parser.add_argument("--minutes", type=float, default=2, help="of training")
    parser.add_argument("--set", action="append", default=[], help="a key of the recipe that is trained")
    parser.add_argument("--slide-side", type=int, default=40_000, help="in pixels of 0.25 um")
    options = parser.parse_args()
    work, deadline = options.work.absolute(), time.monotonic() + LIMIT_SECONDS
    stage = Stage(work, options.device, options.recipe, options.minutes, options.set, options.slide_side, deadline)
    figures: Figures = stages[options.stage](stage) | {"device": options.device, "hardware": hardware()}
    name = f"{options.stage}-{options.recipe}" if options.stage in ("train", "segment") else options.stage
    (work / f"{name}.json").write_text(json.dumps(figures, indent=2))
    print(json.dumps(figures))
    if figures.get("agreement_with_cpu", 1) < MIN_AGREEMENT:
        raise SystemExit("Its masks differ from the CPU's.")


if __name__ == "__main__":
    main()
