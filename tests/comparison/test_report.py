import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from nnunet_ext.storage.tables import read_table
from tests.browser import browser_page
from tests.comparison.squares import HOSTILE, add_model, convert_squares, report
from tests.stand_ins import STROMA, write_model


@pytest.fixture
def trained(workspace):
    convert_squares(workspace, 1, mpp=1)
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=8)
    add_model(workspace, "nnUNetTrainerOther", HOSTILE, shift=4)
    return workspace


def test_figures_differences_and_side_files(trained):
    result = report(trained)
    stock, other = (result["sets"]["cross_validation"][name] for name in ("nnUNetTrainer", HOSTILE))
    assert (stock["per_case"]["dice"]["mean"], stock["per_case"]["hd95"]["mean"]) == pytest.approx((0.8, 8))
    assert other["per_fold"]["miou"]["mean"] == pytest.approx((36 / 44 + 7456 / 7776) / 2)
    assert other["difference"]["pooled_dice"] == pytest.approx({"value": 0.1, "low": 0.1, "high": 0.1})
    # Two 3 x 3 convolutions in the encoder, then a transposed one, another 3 x 3 and the head.
    assert (result["models"][HOSTILE]["parameters"], result["models"][HOSTILE]["seconds"]) == (
        112 + 148 + 68 + 292 + 10,
        120,
    )
    assert [warning for warning in result["warnings"] if "intervals are rough" not in warning] == []

    folder = trained.root / "report"
    for name, rows in (("comparison.csv", 2), ("cases.csv", 20), ("patients.csv", 10), ("slides.csv", 20)):
        table = list(csv.reader((folder / name).read_text().splitlines()))
        assert len(table) == 1 + rows and not any(cell.startswith("=") for row in table for cell in row)
    assert (
        r"=\textless{}b\textgreater{}a\&b\_\$x\$ & 10 & 5 & 0.900 (0.900 to 0.900)"
        in (folder / "tables.tex").read_text()
    )
    assert r"| =\<b\>a\&b\_\$x\$ | 10 |" in (folder / "tables.md").read_text()
    assert (
        report(trained, "--baseline", HOSTILE)["sets"]["cross_validation"]["nnUNetTrainer"]["difference"]["mdice"][
            "value"
        ]
        < 0
    )


def test_confusion_named_cases_and_a_dice_for_each_class(trained):
    assert "--case c77 is no scored case" in trained.refusal("report", "-d", 1, "--case", "c77")
    stock = report(trained, "--case", "C[12]")["sets"]["cross_validation"]["nnUNetTrainer"]
    # In each of ten images, a square of 40 pixels has moved by 8.
    assert stock["confusion"] == [[10 * (96**2 - 48 * 40), 3200], [3200, 12_800]]
    figures = {path.stem: path.read_text() for path in (trained.root / "report" / "figures").iterdir()}
    assert set(figures) == {
        "dice_cross_validation",
        "confusion_cross_validation",
        "learning_curves",
        "case_c1",
        "case_c2",
    }
    assert ">80.0%<" in figures["confusion_cross_validation"] and ">Errors: Dice 0.900<" in figures["case_c1"]
    assert "=&lt;b&gt;a&amp;b_$x$" in figures["dice_cross_validation"]
    assert {row["dice_tumor"] for row in read_table(trained.root / "report" / "patients.csv")} == {"0.8", "0.9"}


@pytest.mark.slow
def test_the_page_opens_offline_in_a_browser(trained):
    report(trained)
    shot = trained.root / "shot.png"
    with browser_page() as browser:
        browser.goto((trained.root / "report" / "report.html").as_uri())
        browser.screenshot(path=shot, full_page=True)
        page = browser.content()
    assert "<td>=&lt;b&gt;a&amp;b_$x$</td>" in page and "<b>" not in page
    assert re.findall(r'href="(?!data:)([^"]+)', page) == ["methods.md"]
    sources = re.findall(r'src="([^"]{5})', page)
    # The charts' panels, each model's three worst cases, and the median and best with both models.
    assert sources == ["data:"] * ((1 + 2 + 3) + 2 * 3 * 4 + 2 * 6)
    red, _, blue = np.moveaxis(np.asarray(Image.open(shot).convert("RGB"), dtype=int), 2, 0)
    # The pictures of false positives and negatives were drawn.
    assert (red - blue > 120).sum() > 10_000 and (blue - red > 100).sum() > 10_000


def test_warnings(trained):
    leaky = [{"val": [f"c{fold}", f"c{fold + 5}"]} for fold in range(5)]
    folder = add_model(trained, "nnUNetTrainerOther", "leaky", 0, folds=[0, 2], split=leaky)
    (folder / "fold_0" / "training.json").write_text('{"chosen_on_validation": true}')
    old = add_model(trained, "nnUNetTrainerOther", "old", 0)
    (old / "dataset.json").write_text(json.dumps(trained.description() | {"nnunet_ext": {"hash": "another"}}))
    result = report(trained)
    text = "\n".join(result["warnings"])
    for expected in (
        "Missing folds for leaky: 1, 3, 4",
        "leaky used a different split",
        "leaky: the epoch was chosen on the scored fold",
        "The models used different folds",
        "4 patients are on both sides",
        "old is left out: it was trained on different data",
    ):
        assert expected in text
    assert result["sets"]["cross_validation"]["leaky"]["difference"]["cases"] == 4


def test_a_missing_prediction_is_an_error(trained):
    next(trained.model("nnUNetTrainer", "nnUNetPlans").glob("fold_3/validation/*.png")).unlink()
    assert "is missing" in trained.refusal("report", "-d", 1)


def test_an_external_set_is_resampled_and_matched_by_name(trained):
    convert_squares(trained, 2, mpp=0.5, name="TUMOUR", scale=2, prefix="e")
    scores = report(trained, "--external", 2)["sets"]["external"]["nnUNetTrainer"]
    assert (scores["cases"], scores["pooled"]["dice"]) == (10, 1)
    scores = report(trained, "--external", 2, "--same-resolution")["sets"]["external"]["nnUNetTrainer"]
    assert scores["pooled"]["dice"] == pytest.approx(2 * 6400 / (2 * 6400 + 80))
    convert_squares(trained, 3, mpp=1, name="lesion", prefix="e")
    assert "--match" in trained.refusal("report", "-d", 1, "--external", 3)
    assert (
        report(trained, "--external", 3, "--match", "tumor=Lesion")["sets"]["external"]["nnUNetTrainer"]["pooled"][
            "dice"
        ]
        == 1
    )


def test_an_external_set_is_scored_only_where_it_is_new(trained):
    convert_squares(trained, 2, mpp=1, prefix="e", seed=1)
    assert "10 are images or slides of the training set" in trained.refusal("report", "-d", 1, "--external", 2)
    convert_squares(trained, 3, mpp=1, prefix="e", patients=HOSTILE)
    assert "10 are of its patients" in trained.refusal("report", "-d", 1, "--external", 3)
    shutil.copy(trained.raw() / "imagesTr" / "c4_0000.png", trained.raw(3) / "imagesTr" / "e7_0000.png")
    result = report(trained, "--external", 3, "--distinct-patients")
    assert result["sets"]["external"]["nnUNetTrainer"]["cases"] == 9 and "(e7)" in result["warnings"][0]


def test_unlearnt_classes_lacking_folds_and_copies_head_the_warnings(trained):
    first, second = (fold["val"] for fold in trained.folds()[:2])
    for case in first:
        Image.new("L", (96, 96)).save(trained.raw() / "labelsTr" / f"{case}.png")
    shutil.copy(*(trained.raw() / "imagesTr" / f"{cases[0]}_0000.png" for cases in (first, second)))
    add_model(trained, "nnUNetTrainerOther", "blind", shift=48, folds=[1])
    unlearnt, lacking, copies, *_ = report(trained)["warnings"]
    assert "blind never learnt tumor" in unlearnt and "Fold 0 cannot score tumor" in lacking
    assert "both learnt and scored" in copies and first[0] in copies and second[0] in copies


def test_a_report_spares_the_users_table_of_patients(trained):
    (trained.root / "patients.csv").write_text("case,patient\n")
    assert "patients.csv" in trained.refusal("report", "-d", 1, "-o", trained.root)
    assert (trained.root / "patients.csv").read_text() == "case,patient\n" and not list(trained.root.glob("report.*"))


def test_test_predictions_of_other_weights_are_not_scored(trained):
    for kind, suffix in (("images", "_0000"), ("labels", "")):
        shutil.copy(trained.raw() / f"{kind}Tr" / f"c0{suffix}.png", trained.raw() / f"{kind}Ts" / f"t{suffix}.png")
    assert "test" not in report(trained)["sets"]
    assert report(trained, "--predict-test")["sets"]["test"]["nnUNetTrainer"]["pooled"]["dice"] == 1
    write_model(trained.model("nnUNetTrainer", "nnUNetPlans"), range(5), random=True, description=trained.description())
    assert list(report(trained)["sets"]["test"]) == [HOSTILE]


def test_borders_count_as_their_class_on_a_dataset_that_has_none(workspace):
    convert_squares(workspace, 1, mpp=1)
    workspace.ext(
        "convert",
        "patches",
        workspace.root / "source1",
        "-d",
        1,
        "--mpp",
        1,
        "--labels",
        "tumor=1",
        "--borders",
        "--overwrite",
    )
    model = add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=8)
    write_model(model, range(5), names=("tumor", "border"), description=workspace.description())
    (own,) = report(workspace)["sets"]["cross_validation"].values()
    assert own["pooled"]["dice"] == pytest.approx(0.8) and list(own["classes"]) == ["background", "tumor"]
    assert own["objects"][0]["aji"] == pytest.approx(32 / 48)

    convert_squares(workspace, 2, mpp=1, prefix="d")
    for file in (workspace.raw(2) / "imagesTr").iterdir():
        image = np.array(Image.open(file))
        image[20:22, 20:60] = STROMA
        Image.fromarray(image).save(file)
    (external,) = report(workspace, "--external", 2)["sets"]["external"].values()
    assert external["pooled"]["dice"] == 1
