"""How the time to choose a slide's tiles grows with its outlines: at a size, and at ten times the shapes and area."""

import math
import time

import numpy as np
import shapely

from dataset_conversion.pipeline.tiling import Tiler
from nnunet_ext.datasets.protocols import TileRules
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.tissue import Tissue

CLASSES = ClassMap.parse(["Tumour=1", "Region=roi", "Exclusion=0"], {}, [])
# The class of the large outline, that of the small ones or None for its holes, and how many there are at first.
CASES = {
    "Cells in a region with as many vertices": ("Region", "Tumour", 1000),
    "Cells in an exclusion": ("Exclusion", "Tumour", 1000),
    "A lesion with holes": ("Tumour", None, 2000),
    "A lesion with exclusions": ("Tumour", "Exclusion", 2000),
}


def seconds(large_class: str, small_class: str | None, count: int) -> float:
    rows = math.isqrt(count)
    side, angles = 100 * rows + 400, np.linspace(0, 2 * np.pi, count, endpoint=False)
    radii = side / 2 - 20 + 10 * np.sin(angles * count / 4)
    rim = side / 2 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    places = np.linspace(0.17 * side, 0.83 * side, rows)
    small = shapely.buffer(shapely.points(*np.meshgrid(places, places)).ravel(), 10, quad_segs=3)
    annotations = Annotations()
    annotations.add(large_class, shapely.Polygon(rim, None if small_class else [each.exterior for each in small]))
    for each in small if small_class else ():
        annotations.add(str(small_class), each)
    frame = Frame(side, side, 1, 1)
    coarse = Frame.over(frame.box, 16, 16)
    everywhere = np.ones((coarse.height, coarse.width), bool)
    tissue = Tissue(coarse, np.zeros((*everywhere.shape, 3), np.uint8), everywhere, Resolution(0.5, 0.5))

    started, generator = time.process_time(), np.random.default_rng(0)
    tiler = Tiler(frame, tissue, SlideLabels(Labelling.drawn(annotations, CLASSES)), TileRules())
    tiler.sampled(list(tiler.scored(tiler.full_grid(), generator)), generator)
    return time.process_time() - started


if __name__ == "__main__":
    for title, (large_class, small_class, count) in CASES.items():
        few, many = (min(seconds(large_class, small_class, each) for _ in range(3)) for each in (count, 10 * count))
        print(f"{title}: {few:.2f} s for {count:,} and {many:.2f} s for {10 * count:,}, {many / few:.0f} times as long")
