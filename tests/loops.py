"""A small cohort to go round the loop of corrections with, through the real commands."""

import numpy as np
import shapely
from PIL import Image

from tests.editors import Drawn, disc, save_from_qupath
from tests.pyramids import TUMOUR, painted_slide, write_pyramid
from tests.stand_ins import write_model

WIDTH, HEIGHT, MARGIN = 384, 320, 32
ON_TISSUE = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
IGNORE = 2
LUMEN = disc(120, 120, 16)
# What the stand-in model takes for tumour: a ring and three discs.
DARK = [disc(120, 120, 50).difference(LUMEN), disc(270, 90, 30), disc(260, 200, 36), disc(110, 220, 20)]
MARKS = [Drawn("tumor", disc(270, 90, 12)), Drawn("Other", shapely.box(60, 268, 300, 280))]


def pixels_of(*geometries):
    """Those whose centres lie inside, with a centre on an edge going to one side."""
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5001
    return np.any([np.zeros(x.shape, bool), *(shapely.contains_xy(each, x, y) for each in geometries)], axis=0)


class Loop:
    """Dataset 1 has `MARKS` on s0 to s3, each of its own patient. `dataset` is the latest."""

    def __init__(self, workspace, *options, marks=MARKS):
        self.workspace, self.root, self.dataset, self.runs = workspace, workspace.root, 1, 0
        self.model = write_model(self.root / "model")
        for number in range(4):
            self.add_slide(f"s{number}")
            save_from_qupath(self.root / "marks" / f"s{number}", marks)
        classes = ("--label", "tumor=1", "--label", "Tumour=1", "--label", "Other=0")
        tiles = ("--mpp", 1, "--tile", 128, "--sampled-tiles", 3, "--folds", 2)
        groups = self.table({f"s{number}": f"P{number}" for number in range(4)})
        options = options or ("--unlabelled", "ignore")
        self.workspace.ext(*self._converting(1, "marks"), *classes, *tiles, "--groups", groups, *options)

    def add_slide(self, name):
        pixels = painted_slide((), (WIDTH, HEIGHT), MARGIN, seed=list(name.encode()))
        pixels[pixels_of(*DARK)] = TUMOUR
        write_pyramid(self.root / "slides" / f"{name}.tif", pixels, mpp=1)

    def table(self, patients):
        rows = "".join(f"{slide}.tif,{patient}\n" for slide, patient in patients.items())
        (self.root / "patients.csv").write_text(f"slide,patient\n{rows}")
        return self.root / "patients.csv"

    def segment(self, slide, *options):
        """Returns the slide's result, in a folder of this run's own."""
        self.runs += 1
        output = self.root / f"drafts{self.runs}"
        file = self.root / "slides" / f"{slide}.tif"
        self.workspace.ext("segment", file, "-m", self.model, "-o", output, "--exact", "--asap", *options)
        return output / slide

    def _converting(self, dataset, folder):
        return (
            "convert",
            "slides",
            self.root / "slides",
            "-d",
            dataset,
            "--annotations",
            self.root / folder,
            "--workers",
            1,
        )

    def extending(self, folder, *options):
        return (*self._converting(self.dataset + 1, folder), "--extend", self.dataset, *options)

    def extend(self, folder, *options):
        text = self.workspace.ext(*self.extending(folder, *options))
        self.dataset += 1
        return text

    def correct(self, slide, objects, *options):
        folder = f"corrected{self.dataset}"
        save_from_qupath(self.root / folder / slide, objects)
        return self.extend(folder, *options)

    def tiles(self, slide, role, kind="labels"):
        for case, row in self.workspace.manifest(self.dataset).items():
            if row["slide"] == slide and role in (None, row["role"]):
                tile = np.asarray(Image.open(self.workspace.raw(self.dataset) / f"{kind}Tr" / f"{case}.png"))
                left, top = int(row["x"]), int(row["y"])
                yield np.s_[top : top + len(tile), left : left + tile.shape[1]], tile

    def labels(self, slide, role=None):
        """What the slide's tiles teach or, for the role grid, score on its tissue. No two may disagree."""
        labels = np.full((HEIGHT, WIDTH), IGNORE, np.uint8)
        for place, tile in self.tiles(slide, role):
            known = labels[place]
            assert ((known == tile) | (known == IGNORE) | (tile == IGNORE)).all()
            known[tile != IGNORE] = tile[tile != IGNORE]
        return labels[ON_TISSUE]

    def folds_of(self, part):
        """The slides in each fold's train or val."""
        manifest = self.workspace.manifest(self.dataset)
        return [{manifest[case]["slide"] for case in fold[part]} for fold in self.workspace.folds(self.dataset)]


def painted(objects):
    """The labels of `objects` alone, where no class overlaps another."""
    labels = np.full((HEIGHT, WIDTH), IGNORE, np.uint8)
    for kind, label in (("Other", 0), ("tumor", 1)):
        labels[pixels_of(*(each.geometry for each in objects if each.kind == kind))] = label
    return labels
