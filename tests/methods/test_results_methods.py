"""`methods.md` in a folder of results says what was done to its slides, whatever runs made it."""

import json
import shlex

import pytest
import shapely
import torch

from tests.pyramids import painted_slide, write_pyramid
from tests.released.archives import unpacked
from tests.segmentation.study import Study
from tests.workspace import checkpoint, load


@pytest.fixture
def study(workspace):
    study = Study(workspace)
    for number in range(5):
        study.add(f"secret{number}", (60, 60, 80), stroma=40 + number)
        study.draw(
            "marks", f"secret{number}", ("tumor", shapely.box(60, 60, 140, 100 + 10 * number).exterior.coords[:4])
        )
    (study.root / "patients.csv").write_text("slide,patient\n" + "".join(f"secret{n},who{n}\n" for n in range(5)))
    return study


def methods(folder):
    return (folder / "methods.md").read_text()


def test_it_follows_the_final_state_and_its_command_gives_the_same_tables(study):
    slides, root = study.root / "slides", study.root
    study.run(slides / "secret0.tif", slides / "secret1.tif")
    first = methods(study.output)
    assert "covered 2 slides, scanned at 1 µm per pixel" in first and "Agreement" not in first
    assert "For tumor and stroma, a pixel needed a probability of 0.5" in first and "under 10 µm² were" in first

    changed = ("--min-size", "stroma=2050", "--threshold", 0.6, "--overlap", 0.1, "--keep-ink")
    study.run(slides, *changed, "--groups", root / "patients.csv", "--annotations", root / "marks")
    text = methods(study.output)
    assert "covered 5 slides of 5 patients" in text and "overlapped by 10%" in text and "Ink was not left out" in text
    assert "For stroma, a pixel needed a probability of 0.6 against background, objects under 2,050 µm²" in text
    assert "took tumor as tumour and stroma as stroma" in text and "with torch fp32" in text
    assert not any(word in text for word in ("secret", "who0", str(root)))

    # The marks hold 40 to 80 of a square's 80 rows.
    by_slide = [2 * rows / (80 + rows) for rows in range(40, 81, 10)]
    interval = load(study.output / "scores.json")["intervals"]["dice_by_slide"]
    assert min(by_slide) < interval["low"] < sum(by_slide) / 5 < interval["high"] < max(by_slide)
    assert f"Dice by slide was {sum(by_slide) / 5:.3f} ({interval['low']:.3f} to {interval['high']:.3f})" in text
    assert f"pooled Dice was {2 * 300 / 700:.3f} (" in text and "No annotation held stroma" in text

    paths = {"SLIDES": slides, "MODEL": study.model, "RESULTS": root / "again"}
    paths |= {"PATIENTS": root / "patients.csv", "ANNOTATIONS": root / "marks"}
    command = next(line for line in text.splitlines() if line.startswith("    nnunet-ext"))
    study.workspace.ext(*(paths.get(word, word) for word in shlex.split(command)[1:]))
    for name in ("methods.md", "summary.csv", "study.csv", "agreement.csv"):
        assert (root / "again" / name).read_text() == (study.output / name).read_text(), name


def test_a_failed_slide_is_counted_apart_and_an_edited_text_is_kept(study):
    (study.root / "slides" / "secret4.tif").write_bytes(b"II*\0 broken")
    study.workspace.attempt(*study.command(study.root / "slides", "--no-cleanup"))
    text = methods(study.output)
    assert "covered 4 slides" in text and "It lacks 1 further slide" in text
    assert "no object was dropped and no hole was filled" in text and "--no-cleanup" in text

    (study.output / "methods.md").write_text("My own words.")
    assert "methods.md" in study.workspace.refusal(*study.command("--remove", "secret4"))
    assert methods(study.output) == "My own words."


def test_outlines_of_another_tool_claim_no_model(study):
    study.workspace.ext("segment", study.root / "slides", "--outlines", study.root / "marks", "-o", study.output)
    text = methods(study.output)
    assert "No model was run. The outlines of tumor came from another tool" in text and "--outlines OUTLINES" in text
    assert "network" not in text and "Isensee" not in text


def command_in(text, **paths):
    line = next(line for line in text.splitlines() if line.startswith("    nnunet-ext"))
    return [paths.get(word, word) for word in shlex.split(line)[1:]]


def predicting_with(model, **settings):
    plans = load(model / "plans.json")
    plans["nnunet_ext"] = {"format_version": 2, "recipes": {"nnUNetTrainer": {"prediction": settings}}}
    (model / "plans.json").write_text(json.dumps(plans))


def test_its_command_does_not_spell_out_the_options_that_turn_the_cleanup_off(study):
    slide = study.root / "slides" / "secret0.tif"
    predicting_with(study.model, overlap=0.5)
    study.run(slide, "--mirror")
    text = methods(study.output)
    study.workspace.ext(*command_in(text, SLIDES=slide, MODEL=study.model, RESULTS=study.root / "again"))
    assert "were dropped" in text and methods(study.root / "again") == text


def test_a_model_that_allows_no_mirroring_is_not_said_to_be_mirrored(study):
    file = study.model / "fold_0" / "checkpoint_final.pth"
    torch.save(checkpoint(file) | {"inference_allowed_mirroring_axes": None}, file)
    study.run(study.root / "slides" / "secret0.tif", "--mirror")
    assert "were not mirrored" in methods(study.output)


def test_batches_that_were_read_differently_are_not_promised_from_one_command(study):
    slides, marks = study.root / "slides", study.root / "marks"
    study.run(slides / "secret0.tif", "--annotations", marks, "--unlabelled", "ignore")
    assert "gives the same results" in methods(study.output)
    other = study.draw("other", "secret1", ("tumor", shapely.box(60, 60, 140, 140).exterior.coords[:4]))
    study.run(slides / "secret1.tif", "--annotations", other)
    text = methods(study.output)
    assert "gives the same results" not in text and "differed in their annotations" in text


def test_results_of_the_first_release_are_not_said_to_be_cleaned_up(workspace):
    root, model = unpacked(workspace, "0.1.0").root, workspace.model("nnUNetTrainerHistology", "mine")
    slide = write_pyramid(root / "new.tif", painted_slide([(40, 40, 40)], (128, 128), 16), mpp=1)
    workspace.ext("segment", slide, "-m", model, "-o", root / "segmented", "--exact")
    text = methods(root / "segmented")
    assert "The thresholds and sizes below were not applied to 3 of the 4 slides" in text
    assert "differed in their releases" in text and "were left out on 1 of the 4 slides" in text


def test_a_mean_says_which_slides_it_is_of(study):
    study.add("healthy", stroma=30)
    marks, groups = study.root / "marks", study.root / "patients.csv"
    groups.write_text(groups.read_text() + "healthy,who0\n")
    study.run(study.root / "slides", "--annotations", marks, "--negative", "healthy", "--groups", groups)
    text = methods(study.output)
    assert "annotations of 6 slides" in text and "The mean leaves out 1 slide in which" in text


@pytest.mark.parametrize(
    ("name", "content"), [("debug.json", {"num_iterations_per_epoch": "many"}), ("training.json", ["a"])]
)
def test_a_record_that_was_edited_is_refused_by_its_folder(study, name, content):
    (study.model / "fold_0" / name).write_text(json.dumps(content))
    assert "fold_0" in study.workspace.refusal(*study.command(study.root / "slides"))
