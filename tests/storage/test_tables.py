import numpy as np
import pytest

from nnunet_ext.errors import FileError
from nnunet_ext.storage.tables import read_frame, read_table, read_user_table, write_table


@pytest.mark.parametrize(
    "content",
    [
        b"case,patient\na 1,P\xc3\xa9\n",
        b"\xef\xbb\xbfCase;PATIENT;\r\n;;\r\n a 1 ; P\xc3\xa9 ;\r\n\r\n",
        b'My cohort\r\rpatient\tcase\r"P\xc3\xa9"\ta 1',
        b'sep=,\ncase, patient\n"a 1", "P\xc3\xa9"\n',
        b"case;patient\r\na 1;P\xe9\r\n",
        "case\tpatient\r\na 1\tPé\r\n".encode("utf-16"),
        "Slide ID,Stain,Patient ID\na 1,H&E,Pé".encode(),
        "file_name,PatientID\na 1,Pé".encode(),
    ],
)
def test_tables_read_alike_however_they_were_saved(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    rows = read_user_table(tmp_path / "t.csv", ("case", "patient"))
    assert [(row["case"], row["patient"]) for row in rows] == [("a 1", "Pé")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,1\n", "no header row"),
        (b"case,patient\na,\n", "has no 'patient'"),
        (b"case,patient\na,Doe, Jane\n", "more cells"),
        (b'case,patient\na,"P1\nb,P2\n', "Close its quotes"),
        (b"case,patient\na,P\x81\n", "not text in an encoding"),
        (b"Block;Donor\na;1\n", "its headers are 'Block', 'Donor'"),
        (b"Slide ID,Image ID,Patient ID\na,b,c\n", "'Slide ID' and 'Image ID'"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(FileError, match=message):
        read_user_table(tmp_path / "t.csv", ("case", "patient"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Müller", "€5", "ÄÖÜ", "µm²", "Šimon"])
def test_short_texts_are_not_taken_for_another_encoding(tmp_path, encoding, name):
    (tmp_path / "t.csv").write_bytes(f"case,patient\nPé,{name}".encode(encoding))
    assert read_user_table(tmp_path / "t.csv", ("case", "patient")) == [{"case": "Pé", "patient": name}]


def test_formulas_stay_text_and_come_back(tmp_path):
    names = ["=1+1", "'quoted", "@a,b", "plain"]
    write_table(tmp_path / "t.csv", ["name", "x"], [{"name": name, "x": -1} for name in names])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-1"
    assert [row["name"] for row in read_table(tmp_path / "t.csv")] == names


@pytest.mark.filterwarnings("error")
def test_numbers_come_back_exactly_and_names_as_text(tmp_path):
    values = np.random.default_rng(0).random(100).tolist()
    rows = [{"patient": "007", "id": 1, "area": value, "dice": value} for value in values]
    rows[0]["dice"], rows[1]["dice"] = "absent", None
    write_table(tmp_path / "t.csv", list(rows[0]), rows)
    frame = read_frame(tmp_path / "t.csv", numbers="id|area|dice")
    assert frame["area"].tolist() == values
    np.testing.assert_array_equal(frame["dice"], [np.nan, np.nan, *values[2:]])
    assert set(frame["patient"]) == {"007"} and frame["id"].dtype.kind == "i"
