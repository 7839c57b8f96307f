"""Prediction on the CPU against nnUNetPredictor, MONAI and TIAToolbox, with the same weights and windows.

The networks have their full width, and a few training steps on synthetic tissue so that they draw lesions.
Ours goes from the slide's file to all of its outputs. nnUNetPredictor and MONAI get the normalised pixels in
memory and write nothing. Loading and converting a model is in nobody's time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
import torch
from measuring import alternating, hardware, timed
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.windows import DEFAULT_OVERLAP
from nnunet_ext.models.model import load_model
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.results.result_folders import MASK_FILE
from nnunet_ext.results.slide_result import SlideSettings, SlideTask, segment_slide
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.files import write_json
from nnunet_ext.trainers.catalogue import TRAINERS
from nnunet_ext.trainers.plans import Task

PATCH = 256
STRIDE = round(PATCH * (1 - DEFAULT_OVERLAP))
CPU = torch.device("cpu")
OURS, ALONE, STOCK = "segment", "our network alone", "nnUNetPredictor"


def write_model(folder: Path, recipe_name: str) -> Path:
    """A results folder with as much as prediction reads."""
    recipe = load_recipe(recipe_name)
    entry = TRAINERS[recipe.trainer].architecture(recipe, Task(3, 2, True, (PATCH, PATCH), {}))
    torch.manual_seed(0)
    network, generator = get_network_from_plans(*entry.values(), 3, 2, deep_supervision=False), np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(40):
        images, masks = map(np.stack, zip(*(synthetic_tissue(64, 64, generator) for _ in range(2)), strict=True))
        logits = network(torch.tensor(images).permute(0, 3, 1, 2) / 255)
        torch.nn.functional.cross_entropy(logits, torch.tensor(masks).long()).backward()
        optimizer.step()
        optimizer.zero_grad()
    configuration = {
        "patch_size": [PATCH, PATCH],
        "normalization_schemes": ["RGBTo01Normalization"] * 3,
        "use_mask_for_norm": [False] * 3,
        "architecture": entry,
    }
    plans = {
        "dataset_name": "Dataset001_Synthetic",
        "transpose_forward": [0, 1, 2],
        "configurations": {"2d": configuration},
        "foreground_intensity_properties_per_channel": {channel: {} for channel in "012"},
    }
    (folder / "fold_0").mkdir(parents=True)
    write_json(folder / "plans.json", plans)
    write_json(
        folder / "dataset.json", {"channel_names": dict(enumerate("RGB")), "labels": {"background": 0, "gland": 1}}
    )
    checkpoint = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "2d"}}
    torch.save(checkpoint | {"network_weights": network.state_dict()}, folder / "fold_0" / "checkpoint_final.pth")
    return folder


def peer(python: Path, name: str, model: Path, slide: Path) -> float:
    command = [python, Path(__file__).with_name("peers.py"), name, model, slide, str(PATCH), str(STRIDE)]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stderr[-3000:]}")
    return float(result.stdout.split()[-1])


def race(folder: Path, recipe: str, windows_a_side: int, rounds: int, peers: Path | None) -> dict[str, float]:
    side, windows = PATCH + STRIDE * (windows_a_side - 1), windows_a_side**2
    pixels, slide = synthetic_tissue(side, side, np.random.default_rng(1))[0], folder / f"{recipe}.tif"
    tifffile.imwrite(
        slide, pixels, tile=(256, 256), compression="zlib", resolution=(1e4, 1e4), resolutionunit=3, metadata=None
    )
    model = load_model(write_model(folder / recipe, recipe))
    backend = Backend.for_model(model, CPU)
    predictor = nnUNetPredictor(1 - DEFAULT_OVERLAP, True, False, False, CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model.folder), (0,))
    image, batch = torch.tensor(pixels).permute(2, 0, 1)[:, None] / 255, torch.rand(windows, 3, PATCH, PATCH)
    masks: dict[str, Callable[[], np.ndarray]] = {}

    def ours() -> None:
        output = Path(tempfile.mkdtemp(dir=folder)) / "result"
        mpp = Resolution(1, 1)
        summary = segment_slide(
            SlideTask(
                SlideFile.at(slide),
                mpp,
                output,
                model.card,
                "",
                mpp,
                SlideSettings(cleanup=Cleanup.off(model.card.class_names)),
            ),
            lambda: backend,
        )
        assert summary["timings"]["windows"] == windows
        masks[OURS] = lambda: tifffile.imread(output / MASK_FILE)

    def stock() -> None:
        logits = predictor.predict_sliding_window_return_logits(image)
        masks[STOCK] = lambda: logits[:, 0].argmax(0).numpy()

    backend.engines[0](batch[:2])
    predictor.predict_sliding_window_return_logits(image[..., :PATCH, :PATCH])
    contestants = {OURS: timed(ours), ALONE: timed(lambda: backend.engines[0](batch)), STOCK: timed(stock)}
    if peers:
        contestants |= {name: partial(peer, peers, name, model.folder, slide) for name in ("MONAI", "TIAToolbox")}
    seconds = alternating(contestants, rounds)
    print(f"{recipe}, {windows} windows in {backend.engines[0].name}:")
    for name, median in seconds.items():
        print(f"  {name:18} {median:6.1f} s {windows / median:6.2f} windows/s  {median / seconds[OURS]:5.2f} x ours")
    mask = masks[OURS]()
    print(f"  {(mask == masks[STOCK]()).mean():.3%} of pixels as {STOCK}'s; {mask.mean():.0%} are foreground")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="gets HT-Net's ratio_same_settings and pipeline_share")
    parser.add_argument("--peers", type=Path, metavar="PYTHON", help="a Python that has monai and tiatoolbox")
    parser.add_argument("--recipes", nargs="+", default=["htnet", "dino-nestedunet", "wnet"])
    parser.add_argument("--windows", type=int, default=8, help="windows along each side of the region")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        seconds = {
            recipe: race(
                Path(name), recipe, options.windows, options.rounds, options.peers if recipe == "htnet" else None
            )
            for recipe in options.recipes
        }
    if options.json:
        htnet = seconds.get("htnet") or sys.exit("--json needs htnet among the recipes.")
        ratios = {"ratio_same_settings": htnet[STOCK] / htnet[OURS], "pipeline_share": htnet[ALONE] / htnet[OURS]}
        options.json.write_text(json.dumps(ratios | {"hardware": hardware(), "seconds": seconds}, indent=2))


if __name__ == "__main__":
    main()
