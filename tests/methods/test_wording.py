"""Sentences that must hold for figures which the other tests' small studies do not give."""

from dataclasses import replace

from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.methods.scores import about_scores
from nnunet_ext.methods.training import Training
from nnunet_ext.models.fold_history import read_history
from tests.stand_ins import write_model

DICE = {"value": 0.8, "low": 0.7, "high": 0.9}
NO_DICE = dict.fromkeys(DICE)


def scores_of(classes, having_dice=40):
    intervals = {"per_case_dice": DICE, "pooled_dice": DICE, "classes": classes}
    summary = {"cases": 40, "patients": 10, "grouped_by": "patient", "intervals": intervals}
    return about_scores("In the test set", summary | {"per_case": {"dice": {"n": having_dice}}}, "tile")


def test_a_mean_says_how_many_cases_it_leaves_out():
    classes = {"tumour": {"groups": 10, "dice": DICE}}
    assert "leaves out" not in scores_of(classes)
    assert "The mean leaves out 28 tiles in which" in scores_of(classes, having_dice=12)


def test_the_interval_of_an_only_class_is_not_denied():
    text = scores_of({"tumour": {"groups": 3, "dice": DICE | {"low": None}}})
    assert "0.800 (0.700 to 0.900)" in text and "no interval" not in text


def test_a_class_without_a_dice_is_not_given_one():
    text = scores_of({"tumour": {"groups": 10, "dice": DICE}, "fat": {"groups": 0, "dice": NO_DICE}})
    assert "was 0.800 (0.700 to 0.900) for tumour. There was no Dice for fat." in text and "no interval" not in text


def test_the_terms_of_a_student_do_not_pass_over_a_teacher_that_records_none():
    student = Provenance(data="Its lessons.", terms=["The encoder: apache-2.0."])
    terms = student.after(Provenance(data="An early export."), "First.", "Then.").terms
    assert len(terms) == 2 and "not recorded" in terms[1]


def test_a_billion_parameters_are_written_out(tmp_path):
    history = read_history(write_model(tmp_path / "m") / "fold_0" / "checkpoint_final.pth")
    assert "with 1,140 million parameters" in Training([replace(history, parameters=1_136_000_000)]).text()
