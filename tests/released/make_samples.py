"""Makes a tiny synthetic sample of everything that a release stores, in two archives.

Run it once for each release, with that release's code:

    python -m tests.released.make_samples basics <version>.tar.xz
    python -m tests.released.make_samples studies <version>-studies.tar.xz
"""

import base64
import io
import json
import re
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from PIL import Image

from dataset_conversion.synthetic import write_synthetic_patches
from tests.encoders import tiny_convnext
from tests.marked_slides import stroke
from tests.one_slide import feature, write_features
from tests.pyramids import NORMAL, TUMOUR, painted_slide, square, write_asap, write_geojson, write_pyramid
from tests.stand_ins import STROMA, write_model
from tests.workspace import TINY, Workspace, checkpoint, load

BUDGET = ("iterations_per_epoch=25", "batch_size=4", "patch_size=32", "validation_iterations=1", "network.width=2")
CLASSIFIER = ("network.backbone=test_resnet", "network.pretrained=false", "network.width=4", "network.inputs=image")
CLASSIFIER += ("patch_size=32", "input_size=32", "batch_size=4", "epochs=1", "iterations_per_epoch=10")
RECIPE = 'extends = "histology-cpu"\nepochs = 6\n[optimizer]\nlearning_rate = 0.02\n'
TRAINER = "nnUNetTrainerHistology"
TILES = ("--mpp", 1, "--tile", 64, "--sampled-tiles", 2, "--folds", 2, "--workers", 1)
SETTINGS = [f"--set={setting}" for setting in BUDGET]
# Every slide of the loop has these two dark squares. The strokes lie on the first and on normal tissue.
MARKED, UNMARKED = (24, 24, 32), (76, 76, 24)
STROKES = [stroke("Tumor", (32, 40), (48, 40)), stroke("Other", (24, 66), (104, 66))]
REVIEWED = (70, 72, 36)
COMPARING = ("classify", "compare", "images", "-o", "study", "--recipe", "slow.toml", "fast.toml", "--mpp", 1)
COMPARING += ("--folds", 0, "--patient-pattern", r"p\d", *(f"--set={setting}" for setting in CLASSIFIER))
SCORING = ("segment", "cohort", "--exact", "--annotations", "cohort")
MEASURED = (*SCORING, "-m", "two-classes", "-o", "measured", "--negative", "normal_001", "--probabilities")
MEASURED += ("--regions", "regions", "--groups", "cohort.csv")
CHALLENGE = (*SCORING, "-m", "one-class", "-o", "challenge", "--camelyon16")
COUNTING = ("segment", "cohort", "--outlines", "cells", "-o", "counted", "--within", "measured")
COUNTING += ("--groups", "cohort.csv")
RECOMMENDED = "nnUNetTrainerPretrained"
ZIPPED = ("-tr", RECOMMENDED, "-p", "pretrained-cpu", "-f", 0)
# Logs name the machine, and nothing reads them.
LEFT_OUT = (
    "training_log_*",
    "progress.png",
    "run.log",
    "training.log",
    "preprocessing.log",
    "*.lock",
    ".partial-*",
    "checkpoint_best.pth",
)
READ_OF_DEBUG = ("nnunet_ext", "num_iterations_per_epoch", "device", "is_ddp", "torch_version")
# Pages and charts are large, and are only ever written anew.
LEFT_OUT += ("*.html", "*.svg")


def write_inputs(root):
    for number in range(3):
        lesion = (40 + 8 * number, 40, 40)
        write_pyramid(root / "slides" / f"s{number}.tif", painted_slide([lesion], (128, 128), 16, number), mpp=1)
        write_geojson(root / "slides" / f"s{number}.geojson", [("Tumor", square(*lesion))])
    write_images(root / "images", ["{label}0", "{label}1"])
    (root / "mine.toml").write_text(RECIPE)


def write_images(folder, names, first_seed=0):
    for label, density in (("dense", 0.8), ("sparse", 0.1)):
        (folder / label).mkdir(parents=True)
        for seed, name in enumerate(names, start=first_seed):
            nuclei = (np.random.default_rng(seed).random((8, 8)) < density).repeat(4, 0).repeat(4, 1)
            pixels = np.where(nuclei[..., None], TUMOUR, NORMAL).astype(np.uint8)
            Image.fromarray(pixels).save(folder / label / f"{name.format(label=label)}.png")


def write_loop_slide(folder, name, seed):
    """Its noise is in blocks of 4 x 4 pixels, which compress well."""
    lesions = [(left // 4, top // 4, side // 4) for left, top, side in (MARKED, UNMARKED)]
    write_pyramid(folder / f"{name}.tif", painted_slide(lesions, (32, 32), 4, seed).repeat(4, 0).repeat(4, 1), mpp=1)


def coarsen(weights):
    """Kernels of few distinct values compress well."""
    tensors = safetensors.numpy.load_file(weights)
    kernels = {name: np.round(tensor * 8) / 8 + 0 for name, tensor in tensors.items() if tensor.ndim == 4}
    safetensors.numpy.save_file(tensors | kernels, weights)


def forget_momentum(model, coarse=False):
    """It is two thirds of a checkpoint, and a finished fold has no use for it."""
    file = model / "fold_0" / "checkpoint_final.pth"
    content = checkpoint(file)
    for state in content["optimizer_state"]["state"].values():
        for tensor in state.values():
            tensor.zero_()
    for tensor in content["network_weights"].values():
        if coarse and tensor.ndim > 1:
            tensor.copy_(torch.round(tensor * 32) / 32 + 0)
    torch.save(content, file)


def shrink_pictures(root):
    def smaller(match):
        picture, encoded = Image.open(io.BytesIO(base64.b64decode(match[1]))), io.BytesIO()
        picture.reduce(16).save(encoded, picture.format)
        return "base64," + base64.b64encode(encoded.getvalue()).decode()

    for records in root.rglob("slides.json"):
        records.write_text(re.sub(r'base64,([^"]+)', smaller, records.read_text()))
    for picture in (*root.rglob("preview.png"), *root.rglob("comparison.png")):
        Image.open(picture).reduce(16).save(picture)


def make_basics(workspace):
    def ext(*arguments):
        workspace.run("nnunet-ext", *arguments)

    write_inputs(workspace.root)
    tiles = ("--mpp", 1, "--tile", 64, "--grid-tiles", 3, "--sampled-tiles", 1, "--folds", 3)
    ext("convert", "slides", "slides", "-d", 1, "--label", "Tumor=1", *tiles)
    ext("run", "-d", 1, "--recipe", "mine.toml", "--folds", 0, *SETTINGS)
    model = workspace.model(TRAINER, "mine")
    training = workspace.start("nnUNetv2_train", 1, "2d", 1, "-tr", TRAINER, "-p", "mine", "-device", "cpu")
    while not (model / "fold_1" / "checkpoint_latest.pth").exists():
        time.sleep(0.01)
    training.kill()
    training.communicate()

    ext("tune", "-d", 1, "--recipe", "mine.toml", "--trials", 2, "--set=epochs=2", *SETTINGS)
    stock = write_model(workspace.root / "stock")
    ext("export", model, "-o", "export-histology")
    ext("export", stock, "-o", "export-stock")
    ext("segment", "slides", "-m", model, "-o", "segmented", "--annotations", "slides", "--asap", "--exact")
    ext("evaluate", workspace.raw() / "labelsTr", workspace.raw() / "labelsTr", "--json", "evaluated.json")
    settings = [f"--set={setting}" for setting in CLASSIFIER]
    ext("classify", "train", "images", "-o", "classifier", "--mpp", 1, "--folds", 0, *settings)
    coarsen(workspace.root / "classifier" / "fold_0.safetensors")
    ext("classify", "predict", "images", "-m", "classifier", "-o", "classes.csv")
    shutil.rmtree(stock)


def make_loop(workspace, ext):
    """Dataset 1 has strokes, 2 a corrected slide, and 3 a test slide. The model of 1 is fine-tuned on 3."""
    root = workspace.root
    for folder in ("marks", "corrected"):
        (root / folder).mkdir()
    for number in range(4):
        write_loop_slide(root / "slides", f"s{number}", number)
        write_features(root / "marks" / f"s{number}.geojson", *STROKES)
    (root / "patients.csv").write_text("case,patient\ns0,Ann\ns1,Ann\ns2,Bo\ns3,Cy\nt0,Di\n")
    marks = ("--annotations", "marks", "--label", "Tumor=1", "--label", "Other=0", "--unlabelled", "ignore")
    ext("convert", "slides", "slides", "-d", 1, *TILES, *marks, "--line-width", 6, "--groups", "patients.csv")
    ext("run", "-d", 1, "--recipe", "mine.toml", "--folds", 0, *SETTINGS)
    first = workspace.model(TRAINER, "mine").relative_to(root)
    forget_momentum(root / first)
    ext("segment", "slides", "-m", first, "-o", "drafts", "--exact")

    # Fold 0 trains on this slide. The draft of the second square is checked, and that of the first is not.
    slide = workspace.manifest()[workspace.folds()[1]["val"][0]]["slide"]
    drafts = load(root / "drafts" / slide / "outlines.geojson")["features"]
    write_features(root / "corrected" / f"{slide}.geojson", *STROKES, *drafts, feature("Reviewed", square(*REVIEWED)))
    ext("convert", "slides", "slides", "-d", 2, "--extend", 1, "--annotations", "corrected", "--workers", 1)
    write_loop_slide(root / "slides", "t0", 9)
    (root / "tested").mkdir()
    write_geojson(root / "tested" / "t0.geojson", [("Tumor", square(*each)) for each in (MARKED, UNMARKED)])
    testing = ("--annotations", "tested", "--complete", "t0", "--test-only", "--groups", "patients.csv")
    ext("convert", "slides", "slides", "-d", 3, "--extend", 2, *testing, "--workers", 1)
    ext("run", "-d", 3, "--from", first, "--folds", 0)
    tuned = workspace.model(TRAINER, "mine-tuned", 3).relative_to(root)
    forget_momentum(root / tuned)

    for folder in ("marks", "corrected", "tested"):
        shutil.copytree(root / folder, root / "latest", dirs_exist_ok=True)
    ext("report", "-d", 3, "--predict-test", "--slides", "slides", "--annotations", "latest")
    ext("distill", tuned, "-o", "student", "--recipe", "mine.toml", *SETTINGS)
    ext("segment", "slides/t0.tif", "-m", "student", "-o", "by-student", "--exact")


def make_borders(workspace, ext):
    """Dataset 4 names no patients, and its first square is two objects that touch."""
    root, (left, top, side) = workspace.root, MARKED
    halves = [[(x, top), (x + side // 2, top), (x + side // 2, top + side), (x, top + side)] for x in (left, left + 16)]
    for number in range(2):
        write_loop_slide(root / "touching", f"b{number}", 20 + number)
        outlines = [("Tumor", points) for points in (*halves, square(*UNMARKED))]
        write_geojson(root / "touching" / f"b{number}.geojson", outlines)
    ext("convert", "slides", "touching", "-d", 4, *TILES, "--label", "Tumor=1", "--borders")
    ext("run", "-d", 4, "--recipe", "mine.toml", "--folds", 0, *SETTINGS)
    forget_momentum(workspace.model(TRAINER, "mine", 4))
    ext("segment", "touching/b0.tif", "-m", workspace.model(TRAINER, "mine", 4), "-o", "split", "--exact")


def make_results(workspace, ext):
    root, lesion = workspace.root, (40, 40, 40)
    write_model(root / "one-class")
    write_model(root / "two-classes", names=("tumor", "stroma"))
    (root / "regions").mkdir()
    for seed, name in enumerate(("tumor_001", "tumor_002", "normal_001")):
        pixels = painted_slide([(10, 10, 10)] if "tumor" in name else [], (32, 32), 4, 30 + seed)
        pixels[13:17, 13:17] = STROMA
        write_pyramid(root / "cohort" / f"{name}.tif", pixels.repeat(4, 0).repeat(4, 1), mpp=1)
        if "tumor" in name:
            write_asap(root / "cohort" / f"{name}.xml", [("Tumor", square(*lesion))])
        write_geojson(root / "regions" / f"{name}.geojson", [("Section", square(20, 20, 88))])
    (root / "cohort.csv").write_text("case,patient\ntumor_001,Ed\ntumor_002,Flo\nnormal_001,Flo\n")
    ext(*MEASURED)
    ext(*CHALLENGE)


def make_study(workspace, ext):
    root = workspace.root
    write_images(root / "images", ["p0_{label}", "p1_{label}"])
    write_images(root / "other-images", ["p2_{label}", "p3_{label}"], first_seed=2)
    for name, rate in (("slow", 0.0009), ("fast", 0.001)):
        (root / f"{name}.toml").write_text(f'extends = "danet"\n[optimizer]\nlearning_rate = {rate}\n')
    ext(*COMPARING)
    for weights in (root / "study").rglob("*.safetensors"):
        coarsen(weights)
    ext(*COMPARING, "--test", "other-images")
    ext("classify", "test", "other-images", "-m", "study/fast/repeat_0", "-o", "classifier-test")


def make_cells(workspace, ext):
    """The recommended model, in nnU-Net's zip and as an export, and another tool's cells within compartments."""
    root = workspace.root
    write_synthetic_patches(root / "patches", patients=5, images_each=3, size=128)
    ext("convert", "patches", "patches", "-d", 6, "--patient-pattern", r"p\d", "--mpp", 1)
    encoder = [f"--set={setting}" for setting in (*TINY, *tiny_convnext(root)[0], "network.width=4")]
    run = ("run", "-d", 6, "--recipe", "pretrained-cpu", "--folds", 0, *encoder)
    ext(*run)
    model = workspace.model(RECOMMENDED, "pretrained-cpu", 6)
    forget_momentum(model, coarse=True)
    # The clean-up and the features hold only for the checkpoint that they were made with.
    ext(*run)
    trim_debug_files(model)
    Image.new("L", (1, 1)).save(model / "fold_0" / "progress.png")
    workspace.run("nnUNetv2_export_model_to_zip", "-d", 6, "-o", "model.zip", "-c", "2d", *ZIPPED)
    ext("segment", "cohort/tumor_001.tif", "-m", model, "-o", "by-zipped", "--exact", "--probabilities")
    for folder in (model.parent, workspace.preprocessed(6), workspace.raw(6), root / "patches"):
        shutil.rmtree(folder)
    (root / "encoder.pth").unlink()

    (root / "cells").mkdir()
    for name in ("tumor_001", "tumor_002", "normal_001"):
        write_geojson(root / "cells" / f"{name}.geojson", [("lymphocyte", square(x, 42, 6)) for x in (42, 70, 90)])
    ext(*COUNTING)


def make_studies(workspace):
    def ext(*arguments):
        workspace.run("nnunet-ext", *arguments)

    (workspace.root / "mine.toml").write_text(RECIPE)
    for make in (make_loop, make_borders, make_results, make_study, make_cells):
        make(workspace, ext)


def trim_debug_files(root):
    """Most of their keys describe the machine, and nothing reads those."""
    for file in root.rglob("debug.json"):
        file.write_text(json.dumps({key: value for key, value in load(file).items() if key in READ_OF_DEBUG}))


def pack(folder, file):
    trim_debug_files(folder)
    for pattern in LEFT_OUT:
        for path in folder.rglob(pattern):
            path.unlink()
    shrink_pictures(folder)
    with tarfile.open(file, "w:xz", preset=9) as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"basics": make_basics, "studies": make_studies}[sys.argv[1]](Workspace(Path(folder)))
        pack(Path(folder), sys.argv[2])
