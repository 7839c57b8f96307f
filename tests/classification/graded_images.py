"""Generated images in two grades, and a recipe that is small enough to train on them."""

import numpy as np
from PIL import Image

from tests.pyramids import NORMAL, TUMOUR
from tests.stand_ins import write_model

DENSITIES = {"dense <b>": 0.8, "=sparse": 0.1}
TINY = [
    f"--set={setting}"
    for setting in (
        "network.backbone=test_resnet",
        "network.pretrained=false",
        "network.width=16",
        "optimizer.learning_rate=3e-3",
        "patch_size=48",
        "input_size=32",
        "batch_size=8",
        "epochs=2",
        "iterations_per_epoch=20",
    )
]


def write_image(path, density, seed, cells=(12, 18)):
    """Squares of 6 pixels, in the colour that the stand-in model takes for a nucleus."""
    nuclei = (np.random.default_rng(seed).random(cells) < density).repeat(6, 0).repeat(6, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.where(nuclei[..., None], TUMOUR, NORMAL).astype(np.uint8)).save(path)
    return nuclei


def write_cohort(root):
    for kind, (label, density) in enumerate(DENSITIES.items()):
        for number in range(4 + 4 * kind):
            cells = (5, 6) if number == 0 else (12, 18)
            write_image(root / "source" / label / f"p{kind}{number % 2}_{number}.png", density, [kind, number], cells)
    write_model(root / "nuclei")
