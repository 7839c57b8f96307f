"""What a report shows first: each class with its interval, and each model's own worst cases."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from nnunet_ext.imaging.overlays import from_data_url
from nnunet_ext.storage.tables import read_table
from tests.comparison.squares import add_model, convert_squares, report
from tests.workspace import load


def predict(model, case, *boxes):
    """Replaces a held-out mask with these (top, left, height, width)."""
    mask = np.zeros((96, 96), np.uint8)
    for top, left, height, width in boxes:
        mask[top : top + height, left : left + width] = 1
    Image.fromarray(mask).save(next(model.glob(f"fold_*/validation/{case}.png")))


def headings(workspace):
    page = (workspace.root / "report" / "report.html").read_text()
    return re.findall(r'<(?:h2|h3|p class="case")>(.*?)</', page)


def row(workspace, title, model):
    table = (workspace.root / "report" / "tables.md").read_text().split(f": {title}\n")[1]
    return next(line for line in table.splitlines() if line.startswith(f"| {model} |")).strip("| ").split(" | ")[1:]


def test_a_winners_dice_of_zero_and_its_false_positives_are_shown(workspace):
    convert_squares(workspace, 1, mpp=0.5)
    Image.new("L", (96, 96)).save(workspace.raw() / "labelsTr" / "c9.png")
    winner = add_model(workspace, "nnUNetTrainerOther", "winner", shift=0)
    predict(winner, "c4")
    predict(winner, "c5", (20, 20, 40, 70))
    predict(winner, "c6", (20, 20, 40, 36))
    predict(winner, "c9", (20, 20, 20, 20))
    # By the mean over the models, c4 is far from the worst.
    for name in ("second", "third"):
        other = add_model(workspace, "nnUNetTrainerOther", name, shift=30)
        predict(other, "c4", (20, 20, 40, 40))
        predict(other, "c1", (20, 20, 40, 2))
    report(workspace)
    lowest = ["0.000 in c4", f"{80 / 110:.3f} in c5", f"{72 / 76:.3f} in c6"]
    assert row(workspace, "Worst images", "winner") == ["2 of 10", *lowest, "300 µm² of tumor in c5"]
    assert row(workspace, "Worst images", "second")[:2] == ["0 of 10", f"{4 / 42:.3f} in c1"]
    shown = headings(workspace)
    assert shown[shown.index("Worst images of winner") + 1 :][:4] == [
        "Lowest Dice: c4",
        "Second lowest Dice. Worst false positive, 300 µm² of tumor: c5",
        "Third lowest Dice: c6",
        "Worst false positive without any foreground, 100 µm² of tumor: c9",
    ]
    assert shown[:2] == ["Cross-validation", "Comparison"]

    predict(winner, "c5", (20, 20, 40, 40))
    predict(winner, "c9")
    report(workspace)
    assert row(workspace, "Worst images", "winner")[::4] == ["1 of 10", "none"]


def test_what_was_not_scored_does_not_pass_for_background_in_a_picture(workspace):
    convert_squares(workspace, 1, mpp=1)
    model = add_model(workspace, "nnUNetTrainerOther", "only", shift=1)
    predict(model, "c4", (50, 20, 10, 40))
    labels = np.array(Image.open(workspace.raw() / "labelsTr" / "c4.png"))
    labels[70:] = 2
    Image.fromarray(labels).save(workspace.raw() / "labelsTr" / "c4.png")
    for file in (workspace.raw() / "dataset.json", model / "dataset.json"):
        file.write_text(json.dumps(load(file) | {"labels": {"background": 0, "tumor": 1, "ignore": 2}}))
    report(workspace)
    page = (workspace.root / "report" / "report.html").read_text()
    (url,) = re.findall(r'src="([^"]+)" alt=""><figcaption>Reference \(hatched: not scored\)', page)
    ignored = from_data_url(url)[230:]
    assert np.ptp(ignored, axis=-1).max() < 8 and ignored[..., 0].std() > 20


def test_the_pictures_of_many_models_are_bounded(workspace):
    convert_squares(workspace, 1, mpp=1)
    for number in range(5):
        add_model(workspace, "nnUNetTrainerOther", f"m{number}", shift=number + 1, folds=[0, 1])
    report(workspace)
    page = (workspace.root / "report" / "report.html").read_text()
    assert all(f"Worst images of m{number}" in page for number in range(5))
    assert page.count("data:image/jpeg") == 5 * 2 * 4 + 2 + 5 * 2


def test_one_model_leads_with_its_classes_on_every_set(workspace):
    convert_squares(workspace, 1, mpp=1)
    for kind, suffix in (("images", "_0000"), ("labels", "")):
        source = workspace.raw() / f"{kind}Tr" / f"c0{suffix}.png"
        (workspace.raw() / f"{kind}Ts" / f"t{suffix}.png").write_bytes(source.read_bytes())
    model = add_model(workspace, "nnUNetTrainerOther", "only", shift=0)
    for case in ("c0", "c1"):
        predict(model, case, (20, 20, 40, 20))
    figures = report(workspace, "--predict-test")["sets"]["cross_validation"]["only"]["intervals"]["classes"]["tumor"]
    # Of five patients, the first is drawn never in 33% of the resamples, three times in 5%, and more often in 0.7%.
    assert figures["recall"] == pytest.approx({"value": 0.9, "low": 0.7, "high": 1})
    assert figures["dice"] == pytest.approx({"value": 1.8 / 1.9, "low": 1.4 / 1.7, "high": 1})
    assert row(workspace, "Each class", "only")[:2] == ["tumor", "5"]
    assert row(workspace, "Each class", "only")[-2:] == ["1.000 (1.000 to 1.000)", "-10.0% (-30.0% to +0.0%)"]
    stored = read_table(workspace.root / "report" / "comparison.csv")[0]
    assert float(stored["intervals.classes.tumor.recall.low"]) == pytest.approx(0.7)
    assert headings(workspace)[:8] == [
        *("Cross-validation of only", "Each class", "Worst images"),
        *("Test set of only", "Each class", "Worst images"),
        *("Cross-validation: averages and examples", "Comparison"),
    ]
    page = (workspace.root / "report" / "report.html").read_text()
    assert page.rindex('class="warning"') < page.index("<h2>")


def test_a_class_that_few_images_have_gets_no_interval(workspace):
    for folder, width in (("truth", 20), ("guess", 10)):
        (workspace.root / folder).mkdir()
        for number in range(12):
            mask = np.zeros((64, 64), np.uint8)
            mask[:20, :width], mask[40:60, :width] = 1, 2 * (number < 4)
            Image.fromarray(mask).save(workspace.root / folder / f"{number}.png")
    text = workspace.ext("evaluate", workspace.root / "guess", workspace.root / "truth", "--json", workspace.root / "j")
    common, rare = load(workspace.root / "j")["intervals"]["classes"].values()
    assert (common["groups"], common["recall"]) == (12, {"value": 0.5, "low": 0.5, "high": 0.5})
    assert (rare["groups"], rare["recall"]) == (4, {"value": 0.5, "low": None, "high": None})
    assert text.index("Each class") < text.index("Comparison")
