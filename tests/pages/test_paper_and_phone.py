"""Each kind of page, with ten classes of long names, on A4 and at 390 pixels. The classifier's are tested with it."""

import numpy as np
import pytest
from PIL import Image

from tests.comparison.squares import add_model, report
from tests.paper_and_phone import assert_holds
from tests.pyramids import square
from tests.segmentation.study import Study

pytestmark = pytest.mark.slow(warm=True)
NAMES = ["tumor", "stroma", *(f"tumour_associated_lymphocytes_{number}" for number in range(8))]


@pytest.fixture
def ten_classes(workspace):
    source = workspace.root / "source"
    for kind in ("images", "masks"):
        (source / kind).mkdir(parents=True)
    for number in range(10):
        mask, name = np.zeros((64, 200), np.uint8), f"p{number}_a_name_as_long_as_a_scanner_gives_it.png"
        for label in range(1, 11):
            mask[8:40, 18 * label - 8 : 18 * label + number % 5] = label
        Image.fromarray(mask).save(source / "masks" / name)
        Image.fromarray(np.random.default_rng(number).integers(0, 200, (64, 200, 3), np.uint8)).save(
            source / "images" / name
        )
    labels = ",".join(f"{name}={label}" for label, name in enumerate(NAMES, start=1))
    workspace.ext("convert", "patches", source, "-d", 1, "--mpp", 1, "--labels", labels, "--borders")
    return workspace


def test_the_overview(ten_classes):
    assert_holds(ten_classes.raw() / "overview.html", ten_classes.root)


@pytest.mark.parametrize("plans", [["one"], ["one", "htnet-ablation-dual-se-hmsa-camelyon16-with-more-epochs"]])
def test_the_report(ten_classes, plans):
    for shift, name in enumerate(plans, start=1):
        add_model(ten_classes, "nnUNetTrainerOther", name, shift)
    report(ten_classes, "--case", "p3*")
    assert_holds(ten_classes.root / "report" / "report.html", ten_classes.root)


def test_the_index(workspace):
    study = Study(workspace)
    for number in range(3):
        name = f"p{number}_a_name_as_long_as_a_scanner_gives_it"
        study.add(name, (60, 60, 80 + 20 * number), stroma=100)
        drawn = study.draw("drawn", name, ("tumor", square(60, 60, 90)), ("stroma", square(250, 40, 50)))
    study.run(study.root / "slides", "--annotations", drawn, "--patient-pattern", r"p\d")
    assert "Predicted against annotated area" in (study.output / "index.html").read_text()
    assert_holds(study.output / "index.html", workspace.root)
