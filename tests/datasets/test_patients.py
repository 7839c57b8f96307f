import pandas as pd
import pytest

import nnunet_ext
from dataset_conversion.synthetic import write_synthetic_patches
from nnunet_ext.datasets.patients import find_patients
from nnunet_ext.errors import UserError

FILES = {"a": ["a"], "b": ["b"]}


def patients_in(folder, text):
    (folder / "patients.csv").write_text(text)
    return find_patients(FILES, folder / "patients.csv", None)


@pytest.mark.parametrize(
    "cell", ["NA", "n/a", "N.A.", "#N/A", "#REF!", "NaN", "NULL", "None", "Unknown", "not available", "-", "?", "--"]
)
def test_a_placeholder_is_no_patient(tmp_path, cell):
    with pytest.raises(UserError, match=r"patients\.csv: names no patient for b "):
        patients_in(tmp_path, f"slide,patient\na,P1\nb,{cell}\n")


@pytest.mark.parametrize(
    "cell", ["2.0231E+11", "2,02E+11", "1e+05", "2-Mar", "Mar-02", "02. Okt", "1/2/2023", "2023-01-02 00:00:00"]
)
def test_what_a_spreadsheet_made_of_an_id_is_no_patient(tmp_path, cell):
    with pytest.raises(UserError, match="a rounded number or a date as the patient of b "):
        patients_in(tmp_path, f"slide;patient\na;P1\nb;{cell}\n")


@pytest.mark.parametrize("cell", ["NA12878", "MAR-01", "12E45", "202310000001", "23-1234", "2023-15-01", "#12", "0"])
def test_real_ids_pass_and_rows_of_other_slides_are_not_judged(tmp_path, cell):
    assert patients_in(tmp_path, f"slide,patient\na,P1\nb,{cell}\nc,NA\n") == {"a": "P1", "b": cell}


@pytest.mark.parametrize(
    "text",
    [
        "case_id,slide_id,label\nP1,a,x\nP2,b,x\n",
        "slide,case\na,P1\nb,P2\n",
        "Slide ID,Case ID,Patient ID\na,C1,P1\nb,C2,P2\n",
        "case,slide,patient\na,S1,P1\nb,S2,P2\n",
    ],
)
def test_a_case_is_the_patient_only_beside_slides_and_without_patients(tmp_path, text):
    assert patients_in(tmp_path, text) == {"a": "P1", "b": "P2"}


def test_a_case_does_not_stand_in_for_patients_under_an_unknown_header(tmp_path):
    with pytest.raises(UserError, match="no header row"):
        patients_in(tmp_path, "case_id,slide_id,patient_pseudonym\nC1,a,P1\nC2,b,P1\n")


@pytest.mark.parametrize("invisible", ["\u200b", "\0", "\u200e"])
def test_an_invisible_character_makes_no_second_patient(tmp_path, invisible):
    assert patients_in(tmp_path, f"slide,patient\na,P1\nb,P1{invisible}\n") == {"a": "P1", "b": "P1"}


def test_a_pattern_finds_no_patient_in_a_placeholder():
    with pytest.raises(UserError, match="finds no patient in unknown_1 "):
        find_patients({"P1_1": [], "unknown_1": []}, None, "^[^_]+")


@pytest.mark.parametrize("missing", [None, float("nan"), pd.NA, " "])
def test_a_mapping_with_a_gap_is_refused(workspace, missing):
    write_synthetic_patches(workspace.root / "source", patients=5, images_each=1, size=40)
    groups = {f"synthetic_p{number}_0": number or missing for number in range(5)}
    with workspace.activated(), pytest.raises(UserError, match="names no patient for synthetic_p0_0 "):
        nnunet_ext.convert("patches", workspace.root / "source", 1, groups=groups)


@pytest.mark.parametrize(("row", "cause"), [("benign,NA", "names no patient"), ("NA,P2", "has no label")])
def test_a_table_of_labelled_images_with_a_gap_is_refused(workspace, row, cause):
    write_synthetic_patches(workspace.root, patients=2, images_each=1, size=40)
    table = workspace.root / "labels.csv"
    table.write_text(f"image,label,case_id\nimages/synthetic_p0_0.png,tumour,P1\nimages/synthetic_p1_0.png,{row}\n")
    assert cause in workspace.refusal("classify", "train", table, "-o", workspace.root / "out")
