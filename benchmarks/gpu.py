"""Runs the real commands on a GPU, in stages of under eight minutes. Each writes `WORK/<stage>.json`.

Run `prepare` first. Then `train` and `segment` take one recipe each, and `classify` needs a trained `--recipe` to find
nuclei with. The data is GlaS. `train` kills its training after the first checkpoint, and resumes it.

Three stages print their figures beside our targets, and need no `prepare`. `folds` times five folds with their report,
and `slides` then segments with one of them. `nuclei` trains on MoNuSeg, and segments a slide that is tiled from it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tifffile
from measuring import COMMAND, MPP, gland_tissue, hardware, real_data, write_tissue_pyramid
from mosaics import GLAS_MPP, GLASS, tiled, write_slide
from PIL import Image, ImageChops

LIMIT_SECONDS = 450
MIN_AGREEMENT = 0.995
TARGETS = {"seconds_with_report": 300, "seconds_a_further_slide": 6, "seconds_a_square_millimetre": 0.2}
TARGET_STEPS_A_SECOND = 80
FURTHER_SLIDES = 2
# The IDs of GlaS and MoNuSeg with borders.
GLANDS, NUCLEI = 2, 3
Figures = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    work: Path
    device: str
    recipe: str
    minutes: float
    settings: list[str]
    folds: str
    slide_side: int
    deadline: float

    @property
    def model(self) -> Path:
        return self.model_of(1)

    @property
    def environment(self) -> dict[str, str]:
        folders = {name: str(self.work / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
        return os.environ | folders

    def model_of(self, dataset: int) -> Path:
        return next(self.work.glob(f"nnUNet_results/Dataset{dataset:03d}_*/*__{self.recipe}__2d"))

    def start(self, *arguments: object) -> subprocess.Popen[bytes]:
        return subprocess.Popen([COMMAND, *map(str, arguments)], env=self.environment)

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
    while not any(stage.work.glob(f"nnUNet_results/Dataset001_*/*__{stage.recipe}__2d/fold_0/checkpoint_latest.pth")):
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


def folds(stage: Stage) -> Figures:
    seconds = _seconds_to_train(stage, "glas", GLANDS, stage.folds)
    steps = [sys.executable, Path(__file__).with_name("gpu_steps.py"), GLANDS, stage.recipe, "--device", stage.device]
    print(f"Steps a second, for a target of {TARGET_STEPS_A_SECOND}:", flush=True)
    subprocess.run(list(map(str, steps)), env=stage.environment, check=True)
    (recipe,) = json.loads((stage.model_of(GLANDS) / "plans.json").read_text())["nnunet_ext"]["recipes"].values()
    return {"seconds_with_report": seconds, "folds": stage.folds, "epochs": recipe["epochs"]}


def _seconds_to_train(stage: Stage, cohort: str, dataset: int, folds: str) -> float:
    """From a dataset that has just been converted to its report."""
    for earlier in stage.work.glob(f"nnUNet_*/Dataset{dataset:03d}_*"):
        shutil.rmtree(earlier)
    stage.seconds_of("convert", cohort, real_data() / cohort, "-d", dataset, "--borders")
    settings = [f"--set={each}" for each in stage.settings]
    return stage.seconds_of(
        "run", "-d", dataset, "--recipe", stage.recipe, "--folds", folds, "--device", stage.device, *settings
    )


def slides(stage: Stage) -> Figures:
    files = _write_slides(stage, gland_tissue(), 1 + FURTHER_SLIDES)
    one, _ = _segmented(stage, GLANDS, files[:1])
    several, _ = _segmented(stage, GLANDS, files)
    shutil.rmtree(files[0].parent)
    further = (several - one) / FURTHER_SLIDES
    return {"seconds_a_further_slide": further, "seconds_of_one_slide": one, "slide_mm": stage.slide_side * MPP / 1000}


def nuclei(stage: Stage) -> Figures:
    _seconds_to_train(stage, "monuseg", NUCLEI, "0")
    images = [Image.open(file).convert("RGB") for file in sorted((real_data() / "monuseg").glob("*.tif"))]
    (file,) = _write_slides(stage, tiled([image.crop((0, 0, 512, 512)) for image in 2 * images[:8]], GLASS), 1)
    seconds, results = _segmented(stage, NUCLEI, [file])
    shutil.rmtree(file.parent)
    area = json.loads((results / file.stem / "summary.json").read_text())["tissue_area_mm2"]
    with (results / file.stem / "objects.csv").open() as table:
        objects = sum(1 for _ in table) - 1
    return {"seconds_a_square_millimetre": seconds / area, "seconds": seconds, "tissue_mm2": area, "nuclei": objects}


def _write_slides(stage: Stage, tissue: Image.Image, count: int) -> list[Path]:
    """Each is shifted, since a copy would be known by its content. `warm-up.tif` lies beside them."""
    folder, side = stage.work / "slides", stage.slide_side
    write_tissue_pyramid(folder / "warm-up.tif", 1024, 1024, tissue)
    shifted = (ImageChops.offset(tissue, 100 * number) for number in range(count))
    return [write_tissue_pyramid(folder / f"{number}.tif", side, side, each) for number, each in enumerate(shifted)]


def _segmented(stage: Stage, dataset: int, files: list[Path]) -> tuple[float, Path]:
    """The seconds of the whole command with one fold, and its results. What is compiled only once is not counted."""
    options = ("-m", stage.model_of(dataset), "--folds", 0, "--device", stage.device)
    output = stage.work / "segmented" / f"{dataset}-{time.time():.0f}"
    stage.seconds_of("segment", files[0].with_name("warm-up.tif"), "-o", output / "warm-up", *options)
    return stage.seconds_of("segment", *files, "-o", output / "timed", *options), output / "timed"


def main() -> None:
    stages: dict[str, Callable[[Stage], Figures]] = {
        each.__name__: each for each in (prepare, train, segment, classify, folds, slides, nuclei)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipe", help="The default is htnet, or pretrained for the stages with a target.")
    parser.add_argument("--device", default="cuda", help="cpu only tries out this script")
    parser.add_argument("--minutes", type=float, default=2, help="of training")
    parser.add_argument("--set", action="append", default=[], help="a key of the recipe that is trained")
    parser.add_argument("--limit", type=float, default=LIMIT_SECONDS, help="the seconds that a stage may take")
    parser.add_argument("--folds", default="0,1,2,3,4", help="for the stage folds")
    parser.add_argument("--slide-side", type=int, help="in pixels of 0.25 um: 60,000 for slides, and else 40,000")
    options = parser.parse_args()
    recipe = options.recipe or ("pretrained" if options.stage in ("folds", "slides", "nuclei") else "htnet")
    side = options.slide_side or (60_000 if options.stage == "slides" else 40_000)
    work, deadline = options.work.absolute(), time.monotonic() + options.limit
    stage = Stage(work, options.device, recipe, options.minutes, options.set, options.folds, side, deadline)
    figures: Figures = stages[options.stage](stage) | {"device": options.device, "hardware": hardware()}
    name = f"{options.stage}-{recipe}" if options.stage in ("train", "segment") else options.stage
    (work / f"{name}.json").write_text(json.dumps(figures, indent=2))
    print(json.dumps(figures))
    for key in TARGETS.keys() & figures.keys():
        print(f"{key.replace('_', ' ').capitalize()}: {figures[key]:.2f}, for a target of at most {TARGETS[key]}.")
    if figures.get("agreement_with_cpu", 1) < MIN_AGREEMENT:
        raise SystemExit("Its masks differ from the CPU's.")


if __name__ == "__main__":
    main()
