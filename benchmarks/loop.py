"""Strokes against full outlines, and what one round of corrections adds.

Each GlaS patient's images are one slide. Every third patient is kept for testing. Strokes and corrections are
simulated from the true masks. It uses four dataset IDs from the one given, and goes on from what is finished.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from measuring import SMALL_ENCODER, real_data
from mosaics import GLAS_MPP, GLASS, tiled, write_slide
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

import nnunet_ext
from nnunet_ext.datasets import folders
from nnunet_ext.slides.geometry import Frame
from nnunet_ext.slides.raster import trace

MARKED_SHARE = 0.049
# In pixels: the default width of a line, and the longest stroke.
WIDTH, LONGEST = 8 / GLAS_MPP, 200
ROUNDS, PLACE = 2, 320
Outline = tuple[str, shapely.Geometry]
# 0 where there is no image, 1 for other tissue and 2 for gland.
Truth = NDArray[np.uint8]


def write_slides(work: Path) -> dict[str, Truth]:
    """Returns the truth of the training slides."""
    glas, by_patient, truths = real_data() / "glas", dict[int, list[str]](), {}
    for name, patient, *_ in (line.split(",") for line in (glas / "Grade.csv").read_text().splitlines()[1:]):
        if name.startswith("train"):
            by_patient.setdefault(int(patient), []).append(name)
    for number, (patient_number, names) in enumerate(sorted(by_patient.items())):
        folder, slide = work / ("test" if number % 3 == 2 else "slides"), f"P{patient_number}"
        masks = [np.asarray(Image.open(glas / f"{name}_anno.png")) > 0 for name in names]
        truth = np.asarray(tiled([Image.fromarray(mask + np.uint8(1)) for mask in masks], 0))
        if not (folder / f"{slide}.tif").exists():
            images = [Image.open(glas / f"{name}.png").convert("RGB") for name in names]
            write_slide(folder / f"{slide}.tif", tiled(images, GLASS), GLAS_MPP)
        write_outlines(work / "outlines" / f"{slide}.geojson", [("Gland", each) for each in glands(truth)])
        if folder.name == "slides":
            truths[slide] = truth
    return truths


def glands(truth: Truth) -> list[shapely.Geometry]:
    frame = Frame(truth.shape[1], truth.shape[0], 1, 1)
    return list(trace((truth == 2).astype(np.int32), frame, frame.box)[0])


def write_outlines(path: Path, outlines: Sequence[Outline]) -> None:
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": {"classification": name}}
        for name, geometry in outlines
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(features))


def strokes(truth: Truth) -> list[Outline]:
    """Straight lines through random points, in turn of each class, which stop just short of the class's edge."""
    generator, drawn, spent = np.random.default_rng(0), list[Outline](), 0.0
    room = {
        name: ndimage.distance_transform_edt(np.pad(truth == value, 1))[1:-1, 1:-1] > WIDTH / 2 + 1
        for name, value in (("Gland", 2), ("Other", 1))
    }
    starts = {name: np.argwhere(mask)[:, ::-1] for name, mask in room.items()}
    while True:
        name = "Other" if len(drawn) % 2 else "Gland"
        start, angle = generator.choice(starts[name]), generator.uniform(0, math.pi)
        ends = []
        for sign in (1, -1):
            path = start + sign * np.arange(LONGEST // 2)[:, None] * (math.cos(angle), math.sin(angle))
            x, y = np.round(path).astype(int).clip(0, np.array(truth.shape[::-1]) - 1).T
            ends.append(path[int(np.cumprod(room[name][y, x]).sum()) - 1] + 0.5)
        line = shapely.LineString(ends)
        spent += line.buffer(WIDTH / 2).area
        if spent > MARKED_SHARE * np.count_nonzero(truth):
            return drawn
        drawn.append((name, line))


def random_places(truth: Truth, seed: int) -> list[shapely.Geometry]:
    """Up to five on a tenth of the tissue, and one at least. They lie wholly on tissue and apart from each other."""
    generator, places = np.random.default_rng(seed), list[shapely.Geometry]()
    width = height = PLACE
    while len(places) < min(max(int(np.count_nonzero(truth)) // (10 * PLACE**2), 1), 5):
        x, y = generator.integers(0, (truth.shape[1] - width + 1, truth.shape[0] - height + 1))
        box = shapely.box(x, y, x + width, y + height)
        if truth[y : y + height, x : x + width].all() and not shapely.intersects(box, places).any():
            places.append(box)
    return places


def corrected(truth: Truth, places: Sequence[shapely.Geometry]) -> list[Outline]:
    inside = shapely.get_parts(shapely.intersection(glands(truth), shapely.union_all(places)))
    return [*(("Reviewed", place) for place in places), *(("Gland", part) for part in inside if part.area)]


def trained(dataset: int, work: Path, annotations: str, run: dict[str, Any], **options: Any) -> Path:
    if not folders.folders_with_id(dataset):
        converted = nnunet_ext.convert("slides", work / "slides", dataset, annotations=work / annotations, **options)
        print(annotations, *converted.cohort.notes, flush=True)
    outcome = nnunet_ext.run(dataset, folds=0, device="cpu", **run)
    assert not outcome.failures, outcome.failures
    return next(iter(outcome.models.values()))


def test_dice(model: Path, work: Path) -> float:
    output = work / "results" / f"{model.parent.name} {model.name}"
    return float(nnunet_ext.segment(work / "test", model, output, annotations=work / "outlines").scores["pooled_dice"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=int, help="the first of four free dataset IDs")
    parser.add_argument("work", type=Path, help="gets the slides, outlines and results")
    options = parser.parse_args()
    first, work = options.dataset, options.work
    truths = write_slides(work)
    drawn = {slide: strokes(truth) for slide, truth in truths.items()}
    for slide, lines in drawn.items():
        write_outlines(work / "strokes" / f"{slide}.geojson", lines)
    shared: dict[str, Any] = {"mpp": GLAS_MPP, "tile": 512, "patient_pattern": r"P\d+"}
    marks = {"Gland": 1, "Other": 0}
    model = trained(first + 1, work, "strokes", {"settings": SMALL_ENCODER}, label=marks, unlabelled="ignore", **shared)
    print(f"From strokes: Dice {test_dice(model, work):.4f}", flush=True)
    full = trained(first, work, "outlines", {"settings": SMALL_ENCODER}, label={"Gland": 1}, **shared)
    print(f"From full outlines: Dice {test_dice(full, work):.4f}", flush=True)

    for seed in range(ROUNDS):
        for slide, truth in truths.items():
            outlines = drawn[slide] + corrected(truth, random_places(truth, seed))
            write_outlines(work / f"corrected{seed}" / f"{slide}.geojson", outlines)
        run = {"start_from": model, "settings": {"seed": seed}, "name": f"seed{seed}"}
        tuned = trained(first + 2 + seed, work, f"corrected{seed}", run, extend=first + 1)
        print(f"After corrections, seed {seed}: Dice {test_dice(tuned, work):.4f}", flush=True)


if __name__ == "__main__":
    main()
