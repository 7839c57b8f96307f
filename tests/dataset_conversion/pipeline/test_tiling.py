"""The scored tiles of a slide hold every object, and their weighted sums estimate the whole slide's."""

import numpy as np
import pytest
from PIL import Image

from dataset_conversion.pipeline.tiling import Tiler
from nnunet_ext.datasets.protocols import TileRules
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations, Shape, outline
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.tissue import Tissue
from tests.one_slide import converting, feature, slide_folder, write_features
from tests.pyramids import painted_slide, square
from tests.workspace import load

LESIONS = [(100, 100, 420), (800, 820, 12), (890, 120, 9)]


def predicted_from(truth):
    """Misses a band of every 64 columns, and marks a speck in every 64 x 64 pixels of the slide's upper part."""
    rows, columns = np.indices(truth.shape)
    return (truth * (columns % 64 >= columns // 32)) | ((rows % 64 < 12) & (columns % 64 < 12) & (rows < 700))


def test_weighted_counts_have_no_bias_and_every_object_is_scored():
    frame = Frame(1024, 1024, 1, 1)
    labels = SlideLabels(
        Labelling.drawn(Annotations([Shape("t", outline(square(*each))) for each in LESIONS]), ClassMap.parse(["t=1"]))
    )
    tissue = Tissue(frame, np.zeros(0), np.ones((1024, 1024), bool), Resolution(1, 1))
    tiler, truth = Tiler(frame, tissue, labels, TileRules(side=64, grid_limit=40)), labels.rasterize(frame, frame.box)
    guess, grid = predicted_from(truth), tiler.full_grid()
    kinds = np.stack([truth & guess, guess > truth, guess < truth])
    counts = {tile: kinds[:, *tile.within(frame.box)].sum((1, 2)) for tile in grid}
    estimates = []
    for seed in range(400):
        weights = tiler.scored(grid, np.random.default_rng(seed))
        covered = np.zeros_like(truth)
        for tile in weights:
            covered[tile.within(frame.box)] = 1
        assert len(weights) == 40 and sum(weights.values()) == pytest.approx(256)
        assert all(covered[top : top + side, left : left + side].all() for left, top, side in LESIONS[1:])
        estimates.append(sum(weight * counts[tile] for tile, weight in weights.items()))
    errors = np.mean(estimates, axis=0) - kinds.sum((1, 2))
    assert (np.abs(errors) < 3 * np.std(estimates, axis=0) / np.sqrt(400)).all()


def test_evaluate_weighs_the_tiles(workspace):
    folder = slide_folder(workspace, painted_slide(LESIONS, (1024, 1024), margin=0))
    write_features(folder / "a.geojson", *(feature("Tumor", square(*each)) for each in LESIONS))
    dice = []
    for dataset_id, limit in ((1, 0), (2, 100)):
        options = ("--label", "Tumor=1", "--tile", 64, "--grid-tiles", limit)
        workspace.ext(*converting(workspace, *options, dataset_id=dataset_id))
        labels, predicted = workspace.raw(dataset_id) / "labelsTs", workspace.root / f"predicted{dataset_id}"
        predicted.mkdir()
        for case in workspace.manifest(dataset_id):
            truth = np.asarray(Image.open(labels / f"{case}.png"))
            # Large false positives, which an unweighted sample that is rich in lesions would underrate.
            guess = truth | (np.arange(64) < 24).astype(np.uint8)
            Image.fromarray(guess).save(predicted / f"{case}.png")
        workspace.ext("evaluate", predicted, labels, "--json", predicted / "scores.json")
        scores = load(predicted / "scores.json")
        dice.append(
            [scores["pooled"]["dice"], scores["per_slide"]["dice"]["mean"], scores["intervals"]["pooled_dice"]["value"]]
        )
    assert len(workspace.manifest(2)) == 100 and dice[1] == pytest.approx(dice[0], abs=0.02)
