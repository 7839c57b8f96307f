"""The code of `docs/python.md`, as one script with no `__main__` guard."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dataset_conversion.synthetic import write_synthetic_patches, write_synthetic_slide
from tests.classification.graded_images import write_image
from tests.stand_ins import write_model

PAGE = Path(__file__).parents[2] / "docs" / "python.md"
RECIPE = """
extends = "htnet-cpu"
epochs = 2
iterations_per_epoch = 100
batch_size = 4
patch_size = 64
network.width = 8
"""
CLASSIFIER = """
extends = "danet"
epochs = 1
iterations_per_epoch = 40
batch_size = 8
patch_size = 48
input_size = 32
optimizer.learning_rate = 3e-3
network = { backbone = "test_resnet", pretrained = false, width = 16 }
"""
HELD_OUT_MASKS = """
import shutil, pathlib
pathlib.Path("held-out-masks").mkdir()
for case in converted.cases.query("fold == 0")["case"]:
    shutil.copy(f"my-patches/masks/{case}.png", "held-out-masks")
"""
CHECKS = """
assert sorted(folds_by_patient) == [0, 1, 2, 3, 4]
assert dice_by_model["my-recipe"] > 0.7
assert abs(report.comparison["without_cleanup.pooled.dice"][0] - evaluation.pooled_dice) < 1e-6
assert len(segmented.summaries) == len(results.slides) == 2 and results.pooled_dice > 0.7
assert mask.shape == (768, 1152) and abs(sum(shape.area for shape in outlines["geometry"]) / mask.sum() - 1) < 0.03
assert results.objects_of(first)["area_um2"].sum() == mask.sum() and len(median_area) == 2
assert (labels == (np.asarray(Image.open("my-patches/masks/synthetic_p0_1.png")) > 0)).mean() > 0.8
assert len(trained.held_out) == len(grades) == 10
assert (grades["label"] == grades["image"].str.extract("(dense|sparse)")[0]).all()
"""


def write_inputs(root):
    write_synthetic_patches(root / "my-patches", patients=5, images_each=2, size=128)
    shutil.copy(root / "my-patches" / "images" / "synthetic_p0_1.png", root / "field.png")
    write_synthetic_slide(root / "slides", mpp=1)
    write_synthetic_slide(root / "second", mpp=1, seed=2)
    for path in (root / "second").iterdir():
        path.rename(root / "slides" / path.name.replace("synthetic", "second"))
    for kind, (label, density) in enumerate({"dense": 0.8, "sparse": 0.1}.items()):
        for number in range(5):
            write_image(root / "graded" / label / f"{label}{number}.png", density, [kind, number])
    write_model(root / "nuclei-model")
    (root / "my-recipe.toml").write_text(RECIPE)
    (root / "my-danet.toml").write_text(CLASSIFIER)


@pytest.mark.slow
def test_the_pages_code_runs_and_prints_nothing(workspace):
    write_inputs(workspace.root)
    first, *others = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    (workspace.root / "script.py").write_text("\n".join([first, HELD_OUT_MASKS, *others, CHECKS]))
    environment = os.environ | workspace.variables
    script = subprocess.run(
        [sys.executable, "script.py"], cwd=workspace.root, env=environment, capture_output=True, text=True
    )
    assert script.returncode == 0 and not script.stdout + script.stderr, script.stdout + script.stderr
