"""Whether `--mine` lowers false positives, at equal sensitivity and an equal number of tiles.

Slides are tiled from EBHI-Seg, and no two share a patient. The class is the epithelium of adenocarcinoma. Most of a
slide is normal mucosa and polyp, and two of its images are the look-alike: low-grade neoplasia or serrated adenoma.
It uses two dataset IDs from the one given, and goes on from what is finished.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from measuring import SMALL_ENCODER, real_data
from mosaics import GLASS, tiled, write_slide
from PIL import Image

import nnunet_ext
from nnunet_ext.datasets import folders

SLIDES, TEST_SLIDES, IMAGES, SIDE, MPP = 12, 4, 100, 224, 1.0
DIAGNOSES = {
    "target": (["Adenocarcinoma"], 6),
    "look-alike": (["Low-grade IN", "Serrated adenoma"], 2),
    "usual": (["Normal", "Polyp"], IMAGES - 8),
}
SENSITIVITIES = (0.7, 0.8, 0.9)
SEEDS = 2


def images_by_slide() -> list[dict[str, list[Path]]]:
    """Patients are dealt out so that each slide has some images of each kind."""
    root, by_patient = real_data() / "ebhi-seg", dict[str, list[tuple[str, Path]]]()
    for kind, (names, _) in DIAGNOSES.items():
        for path in (path for name in names for path in sorted((root / name / "image").glob("*.png"))):
            if (root / path.parts[-3] / "label" / path.name).exists():
                by_patient.setdefault(re.findall(r"\d+", path.name)[0], []).append((kind, path))
    slides: list[dict[str, list[Path]]] = [{kind: [] for kind in DIAGNOSES} for _ in range(SLIDES)]
    for own in sorted(by_patient.values(), key=len, reverse=True):
        neediest = min(slides, key=lambda slide: sum(len(slide[kind]) for kind, _ in own))
        for kind, path in own:
            neediest[kind].append(path)
    return slides


def write_slides(work: Path) -> None:
    """A slide has more places than its patients have usual images, so those recur, turned and mirrored."""
    generator = np.random.default_rng(0)
    for number, own in enumerate(images_by_slide()):
        pairs = []
        for kind, (_, count) in DIAGNOSES.items():
            for index in np.resize(generator.permutation(len(own[kind])), count):
                path, turn = own[kind][index], Image.Transpose(int(generator.integers(7)))
                epithelium = Image.open(path.parents[1] / "label" / path.name).convert("L")
                mask = (
                    epithelium.point(lambda value: 255 * (value > 127))
                    if kind == "target"
                    else Image.new("L", (SIDE, SIDE))
                )
                pairs.append((Image.open(path).convert("RGB").transpose(turn), mask.transpose(turn)))
        images, masks = zip(*(pairs[index] for index in generator.permutation(len(pairs))), strict=True)
        folder = work / ("test" if number % (SLIDES // TEST_SLIDES) == 1 else "slides")
        write_slide(folder / f"S{number}.tif", tiled(images, GLASS), MPP)
        tiled(masks, 0).save(folder / f"S{number}_mask.png")


def false_positives(model: Path, work: Path) -> list[float]:
    """The share of the test slides' background that is marked, at each sensitivity by area."""
    output = work / "results" / f"{model.parent.name} {model.name}"
    counts = np.zeros((2, 256))
    for slide in nnunet_ext.segment(work / "test", model, output, folds=0, probabilities=True).summaries:
        truth = np.asarray(Image.open(work / "test" / f"{slide}_mask.png")) > 0
        levels = tifffile.imread(output / slide / "probabilities.ome.tif")[1]
        counts += [np.bincount(levels[truth == value], minlength=256) for value in (False, True)]
    marked, found = counts[:, ::-1].cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    return list(np.interp(SENSITIVITIES, found, marked))


def trained(dataset: int, folds: list[int], seed: int) -> Path:
    outcome = nnunet_ext.run(
        dataset, folds=folds, settings=SMALL_ENCODER | {"epochs": 3, "seed": seed}, name=f"seed{seed}", device="cpu"
    )
    assert not outcome.failures, outcome.failures
    return outcome.models["pretrained-cpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=int, help="the first of two free dataset IDs")
    parser.add_argument("work", type=Path, help="gets the slides and results")
    options = parser.parse_args()
    plain, mined, work = options.dataset, options.dataset + 1, options.work
    shared: dict[str, Any] = {"mpp": MPP, "tile": SIDE, "grid_tiles": 12, "sampled_tiles": 24, "folds": 2}
    if not folders.folders_with_id(plain):
        write_slides(work)
        print(len(nnunet_ext.convert("slides", work / "slides", plain, **shared).cohort.cases), "tiles without mining")
    miner = trained(plain, [0, 1], seed=0)
    if not folders.folders_with_id(mined):
        print(len(nnunet_ext.convert("slides", work / "slides", mined, mine=miner, **shared).cohort.cases), "with it")
    for seed in range(SEEDS):
        for title, dataset in (("Without mining", plain), ("With mining", mined)):
            shares = false_positives(trained(dataset, [0], seed), work)
            figures = ", ".join(f"{share:.2%} at {at:.0%}" for share, at in zip(shares, SENSITIVITIES, strict=True))
            print(f"{title}, seed {seed}: false positives {figures}", flush=True)


if __name__ == "__main__":
    main()
