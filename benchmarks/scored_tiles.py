"""How well a slide's scored tiles estimate its whole Dice, on a real slide that is small enough to score whole.

The reference and the prediction are two thresholds of the slide's darkness, so neither is anybody's annotation.
"""

import numpy as np
from measuring import real_data
from scipy import ndimage

from dataset_conversion.pipeline.tiling import Tiler
from nnunet_ext.datasets.protocols import TileRules
from nnunet_ext.evaluation.overlap import count_pixels, foreground_dice, recall
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.raster import trace
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import find_tissue

SEEDS = 1000
RULES = TileRules(side=64)
LEVEL0 = Resolution(0.5, 0.5)


def measure(name: str, lesion_share: float) -> None:
    with Slide(real_data() / "slides" / name) as slide:
        frame, tissue = slide.frame_at(LEVEL0, LEVEL0), find_tissue(slide, LEVEL0)
        darkness = 255 - slide.read(frame, frame.box)[..., 0].astype(np.float32)
    coarse, fine = ndimage.gaussian_filter(darkness, 40), ndimage.gaussian_filter(darkness, 15)
    truth = (coarse > np.quantile(coarse, 1 - lesion_share)).astype(np.uint8)
    predicted = (fine > np.quantile(fine, 1 - lesion_share)).astype(np.uint8)
    annotations = Annotations()
    for polygon, _ in trace(truth.astype(np.int32), frame, frame.box):
        annotations.add("lesion", polygon)
    tiler = Tiler(frame, tissue, SlideLabels(Labelling.drawn(annotations, ClassMap.parse(["lesion=1"]))), RULES)
    grid = tiler.full_grid()
    counts = {tile: count_pixels(truth[tile.within(frame.box)], predicted[tile.within(frame.box)], 2) for tile in grid}

    weighted, blind = [], []
    for seed in range(SEEDS):
        generator = np.random.default_rng(seed)
        weights = tiler.scored(grid, generator)
        weighted.append(np.sum([weight * counts[tile] for tile, weight in weights.items()], axis=0))
        drawn = generator.choice(len(grid), RULES.grid_limit, replace=False)
        blind.append(np.sum([counts[grid[number]] for number in drawn], axis=0))
    whole = foreground_dice(count_pixels(truth, predicted, 2))
    print(f"{name}, {len(annotations.shapes)} lesions on {lesion_share:.1%} of it, {len(weights)} of {len(grid)} tiles")
    print(f"  whole slide {whole:.3f}")
    for method, sums in (("weighted", np.array(weighted)), ("at random", np.array(blind))):
        each, pooled = foreground_dice(sums), foreground_dice(sums.sum(0))
        without_lesion = np.isnan(recall(sums)[:, 1]).mean()
        print(f"  {method}: pooled {pooled:.3f}, one draw {np.nanmean(each):.3f} +- {np.nanstd(each):.3f}", end="")
        print(f", no lesion scored in {without_lesion:.0%}")


if __name__ == "__main__":
    for slide_name in ("cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs"):
        for share in (0.002, 0.05):
            measure(slide_name, share)
