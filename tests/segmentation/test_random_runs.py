"""Whatever runs came before, a folder's tables are those of one clean run."""

import shutil

import numpy as np
import pytest

import nnunet_ext
from nnunet_ext.storage.tables import read_table
from tests.pyramids import painted_slide, square, write_geojson, write_pyramid
from tests.stand_ins import STROMA, write_model

TABLES = ("summary.csv", "by_region.csv", "by_patient.csv", "study.csv", "agreement.csv", "scores.json")
STEPS = 7
OPTIONS = {
    "min_size": [None, 300],
    "threshold": [None, 0.9],
    "mirror": [None, True],
    "asap": [False, True],
    "probabilities": [False, True],
}


class Killed(BaseException):
    pass


class Lab:
    """Has slides, regions and annotations that keep changing. `typed` are the options that the folder should recall."""

    def __init__(self, root, generator):
        self.root, self.generator, self.count = root, generator, 0
        self.model = write_model(root / "model", names=("tumor", "stroma"))
        self.slides, self.options, self.typed = root / "slides", {}, {}
        for folder in ("regions", "annotations", "slides"):
            (root / folder).mkdir()

    def any_slide(self):
        return self.generator.choice(sorted(self.slides.glob("P?_[0-9].tif")))

    def new_name(self):
        self.count += 1
        name = f"P{self.generator.integers(2)}_{self.count}"
        self.draw("regions", name)
        self.draw("annotations", name)
        return self.slides / f"{name}.tif"

    def draw(self, folder, name):
        side = int(self.generator.integers(40, 90))
        outlines = [("tumor", square(40, 40, side)), ("stroma", square(140, 40, 20))]
        write_geojson(self.root / folder / f"{name}.geojson", outlines)

    def scan(self, path):
        tumours = [(40, 40, int(self.generator.integers(20, 80))), (130, 100, 12)]
        pixels = painted_slide(tumours, (192, 160), 16, seed=self.generator.integers(2**30))
        pixels[40:70, 140:170] = STROMA
        return write_pyramid(path, pixels, mpp=1)

    def change(self):
        """Returns the slides that the next run names, and its further options."""
        kinds = ["add", "rename", "copy", "rescan", "damage", "remove", "option", "draw", "tables", "tables", "forget"]
        kind, slide = self.generator.choice(kinds), self.any_slide()
        if kind == "add":
            return [self.scan(self.new_name())], {}
        if kind == "rename":
            return [slide.rename(self.new_name())], {}
        if kind == "copy":
            return [shutil.copy(slide, self.root / f"{slide.stem} - Copy.tif")], {}
        if kind == "rescan":
            self.scan(slide)
        elif kind == "damage":
            slide.write_bytes(b"II*\0" + self.generator.bytes(50))
        elif kind == "remove" and len(list(self.slides.iterdir())) > 1:
            slide.unlink()
            return [], {"remove": slide.stem}
        elif kind == "option":
            name = self.generator.choice(list(OPTIONS))
            self.options[name] = OPTIONS[name][self.options.get(name) in (None, False)]
        elif kind == "draw":
            self.draw(self.generator.choice(["regions", "annotations"]), slide.stem)
        elif kind == "tables":
            name = self.generator.choice(["regions", "annotations", "patient_pattern", "lymph_nodes"])
            self.typed[name] = {"patient_pattern": r"P\d", "lymph_nodes": True}.get(name, self.root / name)
            return [self.any_slide()], {name: self.typed[name]}
        elif kind == "forget":
            name = self.generator.choice(["regions", "annotations"])
            self.typed.pop(name, None)
            return [], {"forget": name}
        return [self.any_slide()], {}

    def run(self, slides, output="out", lines_until_a_kill=None, **options):
        said = []

        def announce(line):
            said.append(line)
            if lines_until_a_kill is not None and len(said) > lines_until_a_kill:
                raise Killed

        return nnunet_ext.segment(
            slides, self.model, self.root / output, exact=True, announce=announce, **self.options, **options
        )

    def tables(self, output):
        return {name: file.read_text() for name in TABLES if (file := self.root / output / name).exists()}


@pytest.mark.parametrize("seed", range(3))
def test_the_tables_always_equal_those_of_one_clean_run(tmp_path, seed):
    generator = np.random.default_rng(seed)
    lab = Lab(tmp_path, generator)
    lab.typed = {"patient_pattern": r"P\d"} | ({"annotations": tmp_path / "annotations"} if seed % 2 else {})
    lab.run([lab.scan(lab.new_name()) for _ in range(2)], **lab.typed)
    for step in range(STEPS):
        slides, options = lab.change()
        lab.run(lab.slides, f"clean{step}", **lab.typed)
        try:
            lab.run(slides, lines_until_a_kill=generator.choice([0, 1, None, None]), **options)
        except Killed:
            clean = {row["slide"]: row for row in read_table(tmp_path / f"clean{step}" / "summary.csv")}
            rows = read_table(tmp_path / "out" / "summary.csv")
            assert [row["slide"] for row in rows] == list(clean)
            for row in rows:
                assert row == clean[row["slide"]] if row["state"] == "done" else not row["tumor_area_mm2"]
            lab.run([])
        assert lab.tables("out") == lab.tables(f"clean{step}"), (step, slides, options)
