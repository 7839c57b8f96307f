"""A report calls things what they are, and each name stands for one number."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nnunet_ext.storage.tables import read_table
from tests.comparison.squares import add_model, convert_squares, report
from tests.marked_slides import CONVERTING, OUTLINES, write_cohort, write_slide
from tests.one_slide import feature
from tests.pyramids import NORMAL, TUMOUR, square
from tests.released.make_samples import CLASSIFIER, write_images
from tests.stand_ins import STROMA, stand_in, write_model
from tests.workspace import load

READ = (".html", ".md", ".tex", ".svg")


def said_of_patients(folder):
    """Each line of the pages, tables and plots that has the word, except the warning that none are named."""
    texts = [re.sub(r'"data:[^"]*"', "", file.read_text()) for file in folder.rglob("*") if file.suffix in READ]
    assert len(texts) > 4
    lines = "\n".join(texts).replace(str(folder.parent), "").lower().splitlines()
    return [line for line in lines if "patient" in line and "not by patient" not in line]


def test_slides_whose_owners_are_unnamed_are_called_slides(workspace):
    slides = write_cohort(workspace.root / "slides")
    workspace.ext("convert", "slides", slides, "-d", 1, *CONVERTING)
    stand_in(workspace)
    warnings, folder = report(workspace, "--slides", slides)["warnings"], workspace.root / "report"
    assert "Cross-validation: an interval needs at least 5 slides, and this has 4." in warnings
    assert "| Model | Tiles | Slides | Dice by tile |" in (folder / "tables.md").read_text()
    assert not said_of_patients(folder) and not (folder / "patients.csv").exists()
    assert {row["patient"] for name in ("cases", "whole_slides") for row in read_table(folder / f"{name}.csv")} == {""}
    text = workspace.ext("evaluate", *[workspace.raw() / "labelsTr"] * 2)
    assert "Dice by slide" in text and "patient" not in text.lower()


def test_images_whose_owners_are_unnamed_are_called_images(workspace):
    convert_squares(workspace, 1, mpp=1)
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=8)
    report(workspace)
    folder = workspace.root / "report"
    assert said_of_patients(folder) and (folder / "patients.csv").exists()

    workspace.ext("convert", "patches", workspace.root / "source1", "-d", 2, "--labels", "tumor=1")
    stand_in(workspace, 2, folds=range(5))
    workspace.ext("report", "-d", 2, "-o", folder)
    assert not said_of_patients(folder) and not (folder / "patients.csv").exists()
    tables = (folder / "tables.md").read_text()
    assert "a bootstrap over images" in tables and "Folds are by image" in tables and "by slide" not in tables
    assert not re.search("patient|slide", workspace.ext("evaluate", *[workspace.root / "source1/masks"] * 2).lower())


@pytest.fixture
def uneven(workspace):
    """Five patients of two images. The model finds all tumour, and none of the stroma, which only image 0 has."""
    source = workspace.root / "source"
    for kind in ("images", "masks"):
        (source / kind).mkdir(parents=True)
    for number in range(10):
        mask = np.zeros((64, 64), np.uint8)
        mask[8:28, 8 : 28 + number], mask[40:60, 40:60] = 1, 2 * (number == 0)
        Image.fromarray(mask).save(source / "masks" / f"p{number // 2}_{number}.png")
        image = np.array([NORMAL, TUMOUR, STROMA], np.uint8)[mask]
        Image.fromarray(image).save(source / "images" / f"p{number // 2}_{number}.png")
    options = ("--mpp", 1, "--labels", "tumor=1,stroma=2", "--patient-pattern", r"p\d")
    workspace.ext("convert", "patches", source, "-d", 1, *options)
    model = stand_in(workspace, folds=range(5))
    write_model(model, range(5), names=("tumor", "stroma"), description=workspace.description())
    return workspace


def test_the_mean_of_each_files_column_is_the_tables_figure(uneven):
    (figures,) = report(uneven)["sets"]["cross_validation"].values()
    folder = uneven.root / "report"
    cases, slides, patients = (
        pd.read_csv(folder / f"{name}.csv", na_values="absent") for name in ("cases", "slides", "patients")
    )
    # One image and one patient score (1 + 0) / 2, and all others 1. Class by class, both means would be 0.5.
    by_image = [cases["case_dice"].mean(), slides["dice"].mean(), figures["intervals"]["per_case_dice"]["value"]]
    by_image += [figures[key]["dice"]["mean"] for key in ("per_case", "per_slide")]
    assert by_image == pytest.approx([0.95] * 5)
    assert figures["per_patient"]["dice"] == pytest.approx({"mean": 0.9, "sd": patients["dice"].std(), "n": 5})
    assert patients["dice"].mean() == pytest.approx(0.9)
    for name, mean in cases.groupby("class")["dice"].mean().items():
        assert figures["classes"][name]["per_case"]["dice"]["mean"] == mean == (name == "tumor")

    tables = (folder / "tables.md").read_text()
    assert "| 10 | 5 | 0.950 (" in tables and "| nnUNetTrainer | 0.900 ± 0.224 |" in tables
    assert "| mDice, pooled |" in tables and "| mDice by fold |" in tables and "| mDice |" not in tables


def test_evaluate_gives_the_mean_of_the_scores_that_it_lists(uneven):
    predicted = uneven.root / "predicted"
    predicted.mkdir()
    for file in (uneven.root / "results").rglob("validation/*.png"):
        file.rename(predicted / file.name)
    uneven.ext("evaluate", predicted, uneven.raw() / "labelsTr", "--json", uneven.root / "out.json")
    figures = load(uneven.root / "out.json")
    for unit, expected in (("case", 0.95), ("slide", 0.95), ("patient", 0.9)):
        listed = np.mean(list(figures["dice_by"][unit].values()))
        assert [figures[f"per_{unit}"]["dice"]["mean"], listed] == pytest.approx([expected] * 2)


def test_whole_slides_give_the_mean_of_their_files_column(workspace):
    slides = workspace.root / "slides"
    for number in range(4):
        # The model finds both dark squares. The first slide also has a pale square of stroma, which it misses.
        write_slide(slides, f"s{number}", [*OUTLINES, *[feature("Stroma", square(220, 100, 40))] * (number == 0)])
    workspace.ext(
        "convert", "slides", slides, "-d", 1, *CONVERTING, "--label", "Stroma=2", "--unlabelled", "background"
    )
    write_model(stand_in(workspace), (0, 1), names=("Tumor", "Stroma"), description=workspace.description())
    (figures,) = report(workspace, "--slides", slides)["whole_slides"]["cross_validation"].values()
    listed = pd.read_csv(workspace.root / "report" / "whole_slides.csv")["dice"].mean()
    assert [figures["dice_by_slide"]["mean"], listed] == pytest.approx([3.5 / 4] * 2)


def test_a_study_of_images_whose_owners_are_unnamed_resamples_images(workspace):
    write_images(workspace.root / "images", ["{label}0", "{label}1"])
    settings = [f"--set={setting}" for setting in (*CLASSIFIER, "iterations_per_epoch=1")]
    options = ("-o", workspace.root / "study", "--recipe", "danet-single", "danet", "--mpp", 1, "--folds", 0)
    workspace.ext("classify", "compare", workspace.root / "images", *options, *settings)
    tables = (workspace.root / "study" / "tables.md").read_text()
    assert "a bootstrap over images." in tables and "an interval needs at least 5 images, and this has 2" in tables
    assert not said_of_patients(workspace.root / "study")
