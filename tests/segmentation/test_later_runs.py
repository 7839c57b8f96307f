"""What a later run does to the slides of earlier ones."""

import json
import os
import shutil

import pytest

from tests.pyramids import square
from tests.segmentation.study import Study
from tests.workspace import load

TUMOUR = ("tumor", square(100, 100, 100))
BY_PATIENT = ("--patient-pattern", r"P\d")


@pytest.fixture
def study(workspace):
    return Study(workspace, ("tumor",))


@pytest.fixture
def pair(study):
    """Two slides with annotations in `drawn`. The first has a Dice of 1, and the second of 0.4."""
    for name in ("P1_a", "P2_b"):
        study.draw("drawn", name, TUMOUR)
    return study.add("P1_a", (100, 100, 100)), study.add("P2_b", (100, 100, 50))


def refusal(study, *arguments):
    return study.workspace.refusal(*study.command(*arguments))


def table(study, name, *rows):
    (study.root / name).write_text("\n".join(["slide,patient", *rows]))
    return study.root / name


def test_a_slide_that_is_only_touched_keeps_its_resolution_and_files(study, pair):
    study.run(pair[0], "--override-mpp", 2, "--asap")
    os.utime(pair[0], (1, 1))
    assert study.run(pair[1]).slides["tumor_area_mm2"].tolist() == pytest.approx([0.04, 0.0025])
    assert (study.output / "P1_a" / "outlines.xml").is_file()
    assert "Name the slides" in refusal(study, "--override-mpp", 1)
    study.run("--asap")
    assert (study.output / "P2_b" / "outlines.xml").is_file()


def test_a_training_patient_stays_one_when_the_table_that_said_so_is_gone(study, pair):
    seen = {"format_version": 2, "patients": ["t"], "slides": ["t"], "pixels": ["ab"], "has_all_hashes": True}
    (study.model / "fold_0" / "seen.json").write_text(json.dumps(seen))
    study.run(pair[0], "--groups", table(study, "first.csv", "t,Ann", "P1_a,Ann"))
    (study.root / "first.csv").unlink()
    second = table(study, "second.csv", "P2_b,Bo")
    results = study.run(pair[1], "--groups", second, "--annotations", study.root / "drawn")
    assert study.column("left_out") == ["training patient", ""] and results.pooled_dice == pytest.approx(0.4)
    assert "Add --annotations" in refusal(study, "--distinct-patients")


def test_patients_follow_a_corrected_table_and_no_misspelt_one(study, pair):
    study.run(pair[0], "--groups", table(study, "first.csv", "P1_a,Ann"))
    study.run(pair[1], "--groups", table(study, "second.csv", "P2_b,Bo"))
    table(study, "first.csv", "P1_a,Bo")
    assert study.run().study[["patient", "slides"]].to_numpy().tolist() == [["Bo", 2]]
    assert "has no row for P2_b" in refusal(study, "--groups", table(study, "all.csv", "P1_a,1", "P2_x,2"))
    assert "finds no patient" in refusal(study, "--patient-pattern", r"Q\d")
    shutil.copy(pair[1], pair[1].with_name("P1_b.tif"))
    assert "but of another patient" in refusal(study, study.root / "slides", *BY_PATIENT)


def test_a_later_batch_does_not_make_an_annotated_slide_negative(study, pair):
    study.run(pair[0], "--annotations", study.root / "drawn")
    (study.root / "none").mkdir()
    study.run(pair[1], "--annotations", study.root / "none", "--negative", "*")
    assert study.column("dice") == ["1.0", "0.0"]


def test_a_slide_that_loses_its_annotation_stops_the_pooled_scores(study, pair):
    study.run(*pair, "--annotations", study.root / "drawn", *BY_PATIENT)
    assert "has no annotation" in refusal(study, pair[1].rename(pair[1].with_name("P2_c.tif")))
    assert study.column("lacks", "study.csv") == ["", "the scores of P2_c"]
    assert not (study.output / "scores.json").exists()
    assert study.run("--forget", "annotations", "--annotations", study.root / "drawn").pooled_dice == 1


def test_archived_slides_keep_their_scores_when_the_annotations_move(study, pair):
    study.run(*pair, "--annotations", study.root / "drawn")
    (study.root / "slides").rename(study.root / "archive")
    moved = (study.root / "drawn").rename(study.root / "moved")
    assert "cannot be scored as before" in refusal(study) and study.column("dice") == ["", ""]
    assert study.run("--annotations", moved).slides["dice"].tolist() == pytest.approx([1, 0.4])


def test_no_figure_is_read_from_a_file_that_the_user_changed(study, pair):
    study.run(*pair)
    objects = study.output / "P1_a" / "objects.csv"
    objects.write_text(edited := objects.read_text().splitlines()[0])
    (study.output / "P2_b" / "outlines.geojson").unlink()
    results = study.run(pair[1], "--annotations", study.root / "drawn")
    assert results.agreement["predicted_objects"].tolist() == [1, 1] and len(results.outlines("P2_b")) == 1
    assert [file.read_text() for file in study.output.glob("replaced/P1_a_*/objects.csv")] == [edited]


def test_no_slide_leaves_the_tables_unasked_and_unannounced(study, pair):
    study.run(pair[0])
    (study.root / "other").mkdir()
    namesake = pair[1].rename(study.root / "other" / "P1_a.tif")
    study.run(namesake)
    assert study.run("--remove", "P1_a").slides["tumor_area_mm2"].tolist() == pytest.approx([0.0025])
    pair[0].replace(namesake)
    assert "now holds another slide" in study.workspace.ext(*study.command())


def test_the_challenges_rules_stay_for_later_batches(study):
    first, second = study.add("tumor_001", (100, 100, 100)), study.add("tumor_002", (100, 100, 100))
    study.run(first, "--annotations", study.draw("first", "tumor_001", TUMOUR), "--camelyon16")
    study.run(second, "--annotations", study.draw("second", "tumor_002", TUMOUR), "--lymph-nodes")
    assert load(study.output / "scores.json")["camelyon16"]["excluded_from_froc"] == []
