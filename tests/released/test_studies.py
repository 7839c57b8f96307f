"""The loop, borders, cohorts' tables, a student and a classifier study of 0.2.0 still open, and can be carried on."""

import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from nnunet_ext.storage.files import flattened
from nnunet_ext.storage.tables import read_table
from tests.marked_slides import held_out
from tests.one_slide import feature, write_features
from tests.pyramids import square
from tests.released.archives import unpacked
from tests.released.make_samples import (
    CHALLENGE,
    COMPARING,
    MEASURED,
    SETTINGS,
    STROKES,
    TRAINER,
    write_loop_slide,
)
from tests.workspace import load

BRIEFLY = ("--folds", 0, "--set=epochs=1", "--set=iterations_per_epoch=2")


@pytest.fixture
def released(workspace, monkeypatch):
    monkeypatch.chdir(unpacked(workspace, "0.2.0-studies").root)
    # A fine-tuned model's plans hold the full path of the model that it started from.
    tuned = workspace.model(TRAINER, "mine-tuned", 3)
    then = load(tuned / "plans.json")["nnunet_ext"]["recipes"][TRAINER]["start_from"]
    for plans in (tuned / "plans.json", workspace.preprocessed(3) / "mine-tuned.json"):
        plans.write_text(plans.read_text().replace(then, workspace.model(TRAINER, "mine").as_posix()))
    return workspace


def labels_of(workspace, dataset_id):
    files = workspace.raw(dataset_id).glob("labelsT?/*.png")
    return {file.stem: np.asarray(Image.open(file)).tolist() for file in files}


def add_slide(workspace, name, patient, old, new):
    write_loop_slide(workspace.root / name, name, seed=40)
    write_features(workspace.root / name / f"{name}.geojson", *STROKES)
    (workspace.root / f"{name}.csv").write_text(f"case,patient\n{name},{patient}\n")
    workspace.ext("convert", "slides", name, "-d", new, "--extend", old, "--groups", f"{name}.csv", "--workers", 1)


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.rglob(pattern)}


def test_the_extended_dataset_takes_a_new_slide_and_keeps_its_labels_and_folds(released):
    add_slide(released, "s9", "Bo", old=2, new=5)
    before, after = labels_of(released, 2), labels_of(released, 5)
    assert before.items() < after.items() and all(case.startswith("s9") for case in after.keys() - before.keys())
    assert held_out(released, 5) == [{"s0", "s1"}, {"s2", "s3", "s9"}]
    picture = load(released.raw(2) / "slides.json")["slides"]["s0"]["picture"]
    assert picture in (released.raw(5) / "overview.html").read_text()
    # The tile with the reviewed draft still trains, and is not scored.
    first, second = released.folds(5)
    assert "s2_x64_y64_draft" in first["train"] and "s2_x64_y64_draft" not in first["val"] + second["val"]


def test_the_extended_dataset_knows_its_slides_and_annotation_files(released):
    extending = ("-d", 5, "--extend", 2, "--workers", 1)
    assert "No slide has an annotation" in released.refusal(
        "convert", "slides", "slides", *extending, "--annotations", "corrected"
    )
    (released.root / "renamed").mkdir()
    shutil.copy("slides/s0.tif", "renamed/s7.tif")
    shutil.copy("marks/s0.geojson", "renamed/s7.geojson")
    (released.root / "renamed.csv").write_text("case,patient\ns7,Gil\n")
    text = released.refusal("convert", "slides", "renamed", *extending, "--groups", "renamed.csv")
    assert "s7 is the dataset's s0" in text


@pytest.mark.slow(warm=True)
def test_the_fine_tuned_model_is_fine_tuned_again(released):
    add_slide(released, "s9", "Bo", old=3, new=5)
    released.ext("run", "-d", 5, "--from", released.model(TRAINER, "mine-tuned", 3), *BRIEFLY)
    model = released.model(TRAINER, "mine-tuned", 5)
    assert {"s2", "s3", "s9"} == set(load(model / "fold_0" / "seen.json")["slides"])
    then, now = (
        load(released.model(TRAINER, "mine-tuned", number).parent / "report" / "report.json")["sets"]
        for number in (3, 5)
    )
    for key in ("cross_validation", "test"):
        earlier = then[key]["mine-tuned"]["pooled"]["dice"]
        assert earlier > 0.8 and now[key]["before mine-tuned"]["pooled"]["dice"] == pytest.approx(earlier, abs=0.02)


def test_the_fine_tuned_model_knows_its_slides_under_other_names(released):
    (released.root / "renamed").mkdir()
    for number in range(4):
        shutil.copy(f"slides/s{number}.tif", f"renamed/r{number}.tif")
        shutil.copy(f"marks/s{number}.geojson", f"renamed/r{number}.geojson")
    marks = ("--label", "Tumor=1", "--label", "Other=0", "--unlabelled", "ignore", "--line-width", 6)
    released.ext(
        "convert", "slides", "renamed", "-d", 5, "--mpp", 1, "--tile", 64, "--folds", 2, "--workers", 1, *marks
    )
    assert held_out(released, 5)[0] & {"r2", "r3"}
    text = released.refusal("run", "-d", 5, "--from", released.model(TRAINER, "mine-tuned", 3), *BRIEFLY)
    assert "Fold 0 holds out r" in text


def test_the_fine_tuned_models_report_is_made_again_from_what_it_had_predicted(released):
    model = released.model(TRAINER, "mine-tuned", 3)
    file = model.parent / "report" / "report.json"
    before, predicted = load(file), stamps(model / "before", "*.png") | stamps(model / "predictions", "*.png")
    released.ext("report", "-d", 3, "--slides", "slides", "--annotations", "latest")
    after = load(file)
    assert list(after["sets"]["test"]) == ["mine-tuned", "before mine-tuned"]
    assert predicted and predicted == {path: path.stat().st_mtime_ns for path in predicted}
    assert flattened(before["sets"]).items() <= flattened(after["sets"]).items()
    # The slides may be segmented again, on a processor that rounds otherwise.
    for key, by_model in before["whole_slides"].items():
        then, now = by_model["mine-tuned"], after["whole_slides"][key]["mine-tuned"]
        assert (now["slides"], now["lesions"]) == (then["slides"], then["lesions"])
        assert now["pooled_dice"] == pytest.approx(then["pooled_dice"], abs=0.02)


def test_a_model_with_borders_scores_its_objects_and_is_finished(released):
    file = released.model(TRAINER, "mine", 4).parent / "report" / "report.json"
    before = load(file)["sets"]
    assert before["cross_validation"]["mine"]["objects"][0]["method"] == "split at borders"
    assert "0 folds to train, 1 finished" in released.ext("run", "-d", 4, "--recipe", "mine.toml", "-f", 0, *SETTINGS)
    assert flattened(before).items() <= flattened(load(file)["sets"]).items()


@pytest.mark.parametrize(("slide", "results"), [("touching/b0", "split"), ("slides/t0", "by-student")])
def test_a_model_with_borders_and_a_student_predict_as_they_did(released, slide, results):
    model = released.model(TRAINER, "mine", 4) if results == "split" else "student"
    released.ext("segment", f"{slide}.tif", "-m", model, "-o", "new", "--exact")
    now, then = (tifffile.imread(f"{folder}/{slide[-2:]}/mask.ome.tif") for folder in ("new", results))
    assert then.any() and np.array_equal(now, then)


def test_results_with_regions_patients_and_probabilities_are_written_again_in_their_folder(released):
    def tumour_rows():
        tables = (read_table(released.root / "measured" / f"by_{unit}.csv") for unit in ("patient", "region"))
        return [row for table in tables for row in table if row["class"] == "tumor"]

    before, probabilities = tumour_rows(), tifffile.imread("measured/tumor_001/probabilities.ome.tif")
    assert "Give --regions once more" in released.refusal("segment", "cohort", "-m", "two-classes", "-o", "measured")
    released.ext(*MEASURED)
    after = tumour_rows()
    assert len(before) == 2 + 3 and all(then.items() <= now.items() for then, now in zip(before, after, strict=True))
    # Stroma covers 16 x 16 of the tumour's 40 x 40 pixels.
    assert (after[0]["patient"], float(after[0]["bed_tumour_to_stroma"])) == ("Ed", pytest.approx(1344 / 256))
    assert np.allclose(tifffile.imread("measured/tumor_001/probabilities.ome.tif"), probabilities, atol=1)


def test_results_of_the_challenge_are_written_again_in_their_folder(released):
    scores, detections = (released.root / "challenge" / name for name in ("scores.json", "camelyon16/tumor_001.csv"))
    before = load(scores)["camelyon16"], np.loadtxt(detections, delimiter=",")
    released.ext(*CHALLENGE)
    assert before[0].items() <= load(scores)["camelyon16"].items()
    # The slides are predicted again, and any point of the even lesion can be its surest.
    probability, *point = np.loadtxt(detections, delimiter=",")
    assert probability == pytest.approx(before[1][0], abs=0.01) and all(40 <= each < 80 for each in point)


def test_a_study_trains_nothing_again_and_its_classifiers_test_as_they_did(released):
    study = released.root / "study"
    before, weights = load(study / "study.json")["sets"], stamps(study, "*.safetensors")
    released.ext(*COMPARING, "--test", "other-images")
    assert len(weights) == 2 and weights == stamps(study, "*.safetensors")
    assert flattened(before).items() <= flattened(load(study / "study.json")["sets"]).items()

    table = released.root / "classifier-test" / "test.csv"
    then = [float(row["probability_dense"]) for row in read_table(table)]
    released.ext("classify", "test", "other-images", "-m", "study/fast/repeat_0", "-o", table.parent)
    assert len(set(then)) > 2
    assert [float(row["probability_dense"]) for row in read_table(table)] == pytest.approx(then, abs=1e-4)


def test_a_later_round_keeps_the_marks_and_the_box_that_only_its_tiles_record(released):
    def taught(dataset_id):
        labels = np.full((256, 256), 2, np.uint8)
        for case, tile in labels_of(released, dataset_id).items():
            if case.startswith("s2_"):
                left, top = (int(released.manifest(dataset_id)[case][axis]) for axis in "xy")
                place = labels[top : top + len(tile), left : left + len(tile[0])]
                place[:] = np.minimum(place, tile)
        return labels

    features = load(released.root / "corrected" / "s2.geojson")["features"]
    (old_box,) = [each for each in features if each["properties"]["classification"]["name"] == "Reviewed"]
    x, y = np.array(old_box["geometry"]["coordinates"][0]).min(axis=0).tolist()
    unchecked = feature("Tumor", square(x + 1, y + 1, 6), name="9 (draft 0a1b)")
    (released.root / "again").mkdir()
    write_features(released.root / "again" / "s2.geojson", old_box, unchecked, feature("Reviewed", square(100, 20, 10)))
    released.ext("convert", "slides", "slides", "-d", 5, "--extend", 2, "--annotations", "again", "--workers", 1)
    before, after = taught(2), taught(5)
    assert before[int(y) + 3, int(x) + 3] == 0 and (before[20:30, 100:110] == 2).any()
    before[20:30, 100:110] = 0
    assert np.array_equal(before[16:112, 16:112], after[16:112, 16:112])
