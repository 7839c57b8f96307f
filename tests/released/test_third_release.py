"""What 0.3.0 was the first to store still opens: a cohort's record, compartments, a model's account and its zip."""

import numpy as np
import pytest
import tifffile
from nnunetv2.model_sharing.model_import import install_model_from_zip_file

import nnunet_ext
from nnunet_ext.models.model import load_model
from nnunet_ext.storage.files import flattened
from nnunet_ext.storage.tables import read_table
from tests.one_slide import write_features
from tests.released.archives import unpacked
from tests.released.make_samples import COUNTING, MEASURED, RECOMMENDED, STROKES, TRAINER, write_loop_slide
from tests.workspace import load


@pytest.fixture
def released(workspace, monkeypatch):
    monkeypatch.chdir(unpacked(workspace, "0.3.0-studies").root)
    return workspace


def test_its_results_open_and_are_tabulated_again_with_the_same_figures(released):
    files = [released.root / name for name in ("measured/study.csv", "counted/by_compartment.csv", "counted/study.csv")]
    before = list(map(read_table, files))
    assert len(nnunet_ext.open_results("counted").objects) == 9
    released.ext(*MEASURED, "--forget", "regions", "--forget", "annotations", "--forget", "patients")
    released.ext(*COUNTING)
    for file, rows in zip(files, before, strict=True):
        assert all(then.items() <= now.items() for then, now in zip(rows, read_table(file), strict=True)), file
    in_tumour = [row for row in before[1] if (row["slide"], row["compartment"]) == ("tumor_001", "tumor")]
    assert [row["objects"] for row in in_tumour] == ["2"]


def test_its_zip_brings_the_cleanup_the_features_and_the_account(released):
    with released.activated():
        install_model_from_zip_file("model.zip")
    (model,) = released.root.glob(f"results/Dataset006*/{RECOMMENDED}*")
    card = load_model(model).card
    assert card.cleanup and card.features and card.appearance
    released.ext("segment", "cohort/tumor_001.tif", "-m", 6, "-o", "new", "--exact", "--probabilities")
    now, then = (tifffile.imread(f"{folder}/tumor_001/probabilities.ome.tif") for folder in ("new", "by-zipped"))
    assert len(np.unique(then)) > 5 and np.abs(now.astype(int) - then).max() <= 1
    text = (released.root / "new" / "methods.md").read_text()
    assert "15 images of 5 patients" in text and "2 epochs with 4 steps" in text and "In cross-validation" in text


def test_its_student_predicts_and_tells_of_its_teacher(released):
    released.ext("segment", "slides/t0.tif", "-m", "student", "-o", "new", "--exact")
    now, then = (tifffile.imread(f"{folder}/t0/mask.ome.tif") for folder in ("new", "by-student"))
    assert then.any() and np.array_equal(now, then)
    text = (released.root / "new" / "methods.md").read_text()
    assert "The model is a student" in text and "fine-tuned from an earlier one" in text


def test_its_dataset_takes_another_round_and_its_model_with_borders_reports_as_it_did(released):
    write_loop_slide(released.root / "more", "s9", seed=40)
    write_features(released.root / "more" / "s9.geojson", *STROKES)
    (released.root / "more.csv").write_text("case,patient\ns9,Bo\n")
    released.ext("convert", "slides", "more", "-d", 5, "--extend", 2, "--groups", "more.csv", "--workers", 1)
    assert released.manifest(2).keys() < released.manifest(5).keys()

    file = released.model(TRAINER, "mine", 4).parent / "report" / "report.json"
    before = load(file)["sets"]
    released.ext("report", "-d", 4)
    assert flattened(before).items() <= flattened(load(file)["sets"]).items()
