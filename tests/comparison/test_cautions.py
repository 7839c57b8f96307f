"""Warnings of external reports, and of borders."""

import json
import shutil

import numpy as np
from PIL import Image

from tests.comparison.squares import add_model, convert_squares, report
from tests.released.archives import unpacked
from tests.stand_ins import write_model


def warnings_of(workspace, *options):
    return "\n".join(report(workspace, *options)["warnings"])


def test_an_external_report_warns_of_all_that_bears_on_it(workspace):
    convert_squares(workspace, 1, mpp=1)
    convert_squares(workspace, 2, mpp=1, prefix="e")
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=8)
    rough = "External test: with 5 patients, the intervals are rough and tend to be too narrow."
    assert warnings_of(workspace, "--external", 2) == rough

    workspace.ext("convert", "patches", workspace.root / "source2", "-d", 3, "--mpp", 1, "--labels", "tumor=1")
    shutil.copy(*(workspace.raw(3) / "imagesTr" / f"e{number}_0000.png" for number in (1, 2)))
    add_model(workspace, "nnUNetTrainerOther", "partial", 0, folds=[0, 2])
    for case in workspace.folds()[0]["train"]:
        Image.new("L", (96, 96)).save(workspace.raw() / "labelsTr" / f"{case}.png")
    text = warnings_of(workspace, "--external", 3)
    for expected in (
        f"A leak cannot be ruled out: {workspace.raw(3).name} is not grouped by patient",
        "Intervals take the images as independent",
        "Missing folds for partial: 1, 3, 4",
        "The models are ensembles of different folds",
        "Fold 0 cannot learn tumor",
        "it counts more than once: e1 and e2",
    ):
        assert expected in text
    assert "cannot score" not in text
    assert "A leak cannot" not in warnings_of(workspace, "--external", 3, "--distinct-patients")


def test_an_external_report_leaves_out_what_was_trained_on_before_fine_tuning(workspace):
    root = unpacked(workspace, "0.2.0-studies").root
    convert_squares(workspace, 5, mpp=1, prefix="e", patients="Gil")
    seen = next(root.glob("results/Dataset003*/*/fold_0/seen.json"))
    record = json.loads(seen.read_text())
    seen.write_text(json.dumps(record | {"patients": [*record["patients"], "gil0"]}))
    text = workspace.ext("report", "-d", 3, "--external", 5, "-o", root / "report")
    assert "2 were trained on before fine-tuning (e0, e1)" in " ".join(text.split())
    assert json.loads((root / "report/report.json").read_text())["sets"]["external"]["mine-tuned"]["cases"] == 8


def test_a_border_that_was_never_learnt_is_a_warning_though_the_dice_is_perfect(workspace):
    convert_squares(workspace, 1, mpp=1)
    bordered = ("--mpp", 1, "--labels", "tumor=1", "--borders", "--overwrite")
    workspace.ext("convert", "patches", workspace.root / "source1", "-d", 1, *bordered)
    for name in ("blind", "exact"):
        model = add_model(workspace, "nnUNetTrainerOther", name, shift=0)
        write_model(model, range(5), names=("tumor", "border"), description=workspace.description())
    for file in workspace.model("nnUNetTrainerOther", "blind").glob("*/validation/*.png"):
        Image.fromarray(np.minimum(np.asarray(Image.open(file)), 1)).save(file)
    assert report(workspace)["sets"]["cross_validation"]["blind"]["pooled"]["dice"] == 1

    convert_squares(workspace, 2, mpp=1, prefix="e")
    for options in ((), ("--external", 2)):
        text = warnings_of(workspace, *options)
        assert text.startswith("blind never learnt border: it finds 0.0% of it") and "exact never" not in text


def test_an_external_set_must_keep_ink_if_the_training_data_did(workspace):
    convert_squares(workspace, 1, 1, options=["--keep-ink"])
    add_model(workspace, "nnUNetTrainer", "nnUNetPlans", shift=0, folds=[0])
    convert_squares(workspace, 2, 1, prefix="e")
    assert "was converted without --keep-ink" in workspace.refusal("report", "-d", 1, "--external", 2)
