"""A folder of small slides and one of their results, for tests that run `segment` several times."""

import os

import nnunet_ext
from nnunet_ext.storage.tables import read_table
from tests.pyramids import painted_slide, write_geojson, write_pyramid
from tests.stand_ins import STROMA, write_model


class Study:
    def __init__(self, workspace, names=("tumor", "stroma")):
        self.workspace, self.root, self.output = workspace, workspace.root, workspace.root / "out"
        self.model = write_model(self.root / "model", names=names)

    def add(self, name, *tumours, stroma=None):
        pixels = painted_slide(tumours, (384, 320), 32, seed=list(os.fsencode(name)))
        if stroma:
            pixels[40 : 40 + stroma, 250:300] = STROMA
        return write_pyramid(self.root / "slides" / f"{name}.tif", pixels, mpp=1)

    def draw(self, folder, name, *outlines):
        (self.root / folder).mkdir(exist_ok=True)
        return write_geojson(self.root / folder / f"{name}.geojson", outlines).parent

    def command(self, *arguments):
        return ("segment", "-m", self.model, "-o", self.output, "--exact", *arguments)

    def run(self, *arguments):
        self.workspace.ext(*self.command(*arguments))
        return nnunet_ext.open_results(self.output)

    def column(self, name, table="summary.csv"):
        return [row[name] for row in read_table(self.output / table)]
