import os
import shlex
import shutil
import subprocess

import blosc2
import pytest
import tifffile
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from PIL import Image

import nnunet_ext
from nnunet_ext.runtime import programs
from nnunet_ext.runtime.slurm import Slurm
from nnunet_ext.trainers.model_folder import is_being_trained
from tests.encoders import TINY_DINOV3
from tests.marked_slides import CONVERTING, write_cohort
from tests.pyramids import painted_slide, write_pyramid
from tests.stand_ins import stand_in
from tests.workspace import TINY, checkpoint, load, same_weights, wait_for

BUDGET = [f"--set={setting}" for setting in TINY]


@pytest.mark.slow
def test_a_failed_fold_stops_no_other_and_finished_ones_are_passed_over(prepared):
    lost = prepared.root / "broken.toml"
    settings = "\n".join(
        setting.replace("encoder=", 'encoder="') + '"' * ("encoder=" in setting) for setting in TINY_DINOV3
    )
    lost.write_text(f'extends = "dino-unet-cpu"\n{settings}\nnetwork.encoder_weights = "lost.pth"')
    text = prepared.refusal("run", "-d", 1, "--recipe", lost, "stock-cpu", "--folds", 1, *BUDGET)
    assert "broken fold 1: nnU-Net failed" in text and "lost.pth: there is no such weights file" in text

    fold = prepared.model("nnUNetTrainerStock", "stock-cpu") / "fold_1"
    result = load(fold.parents[1] / "report" / "report.json")
    expected = load(fold / "validation" / "summary.json")["foreground_mean"]["Dice"]
    assert result["sets"]["cross_validation"]["stock-cpu"]["without_cleanup"]["per_case"]["dice"][
        "mean"
    ] == pytest.approx(expected, abs=1e-12)
    assert checkpoint(fold / "checkpoint_final.pth")["optimizer_state"]["param_groups"][0]["momentum"] == 0.99

    # The report's own command names the same settings, so nothing is left to train.
    assert "0 folds to train, 1 finished" in prepared.ext(*shlex.split(result["commands"][0])[1:])
    assert "no fold 5" in prepared.refusal("run", "-d", 1, "--recipe", "stock-cpu", "--folds", "0,5", *BUDGET)
    assert "takes only numbers" in prepared.refusal("run", "-d", 1, "--recipe", "stock", "--set", "optimizer.name=adam")


def test_folds_share_a_process_until_one_fails_and_learn_as_they_would_alone(prepared, monkeypatch):
    started, run_program = [], programs.run_program

    def watched(name, arguments, *others):
        started.append(arguments[arguments.index("cpu") + 2 :])
        return run_program(name, arguments, *others)

    monkeypatch.setattr(programs, "run_program", watched)
    monkeypatch.setattr("nnunet_ext.training.run.report", lambda request: None)
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    model = prepared.model("nnUNetTrainerHistology", "histology-cpu")
    (model / "fold_2").mkdir(parents=True)
    (model / "fold_2" / "debug.json").mkdir()
    with prepared.activated():
        outcome = nnunet_ext.run(1, "histology-cpu", folds=[0, 1, 2], settings=[*TINY, "network.width=2"], device="cpu")
    assert started == [["0", "1", "2"], ["2"]]
    (failure,) = outcome.failures
    assert failure.startswith("histology-cpu fold 2: nnU-Net failed") and "debug.json" in failure
    assert [(model / f"fold_{fold}" / "run.log").read_text().count("Training done") for fold in (0, 1)] == [1, 1]

    prepared.plan("histology-cpu", "network.width=2")
    alone = prepared.trainer("nnUNetTrainerHistology", fold=1)
    alone.run_training()
    shared = checkpoint(model / "fold_1" / "checkpoint_final.pth")["network_weights"]
    assert same_weights(shared, alone.network.state_dict())

    validation, stock = model / "fold_1" / "validation", prepared.root / "stock.json"
    references = prepared.preprocessed() / "gt_segmentations"
    compute_metrics_on_folder(str(references), str(validation), str(stock), NaturalImage2DIO(), ".png", [1], None, 1)
    assert (validation / "summary.json").read_text() == stock.read_text()


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("2:30", 3), ("4:30:00", 270), ("2-12", 3600), ("1-0:05", 1445)]
)
def test_time_limits_read_as_in_sbatch(text, minutes):
    assert Slurm(time=text).minutes == minutes


@pytest.mark.slow
def test_a_killed_run_takes_its_trainer_with_it(prepared):
    # Without data workers too, which nnU-Net's planner cannot take.
    shutil.rmtree(prepared.preprocessed())
    endless = ("--set=network.width=2", "--set=epochs=100000")
    process = prepared.start(
        "nnunet-ext", "run", "-d", 1, "--recipe", "histology-cpu", "--folds", 0, *BUDGET, *endless, nnUNet_n_proc_DA="0"
    )
    fold = prepared.model("nnUNetTrainerHistology", "histology-cpu") / "fold_0"
    wait_for((fold / "checkpoint_latest.pth").exists, process)
    assert is_being_trained(fold)
    process.kill()
    process.communicate()
    wait_for(lambda: not is_being_trained(fold))


def test_an_image_edited_in_place_is_preprocessed_again_and_old_folds_are_refused(prepared):
    prepared.plan("histology-cpu", "network.width=2")
    prepared.trainer("nnUNetTrainerHistology").run_training()
    image = prepared.raw() / "imagesTr" / "synthetic_p0_0_0000.png"
    before = image.stat()
    Image.new("RGB", (80, 80), (51, 102, 153)).save(image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SystemExit, match=r"synthetic_p0_0_0000\.png has changed"):
        prepared.trainer("nnUNetTrainerHistology", fold=1)
    prepared.plan("histology-cpu", "network.width=2", name="new")
    pixels = blosc2.open(prepared.preprocessed() / "nnUNetPlans_2d" / "synthetic_p0_0.b2nd", mode="r")[:]
    assert pixels.mean(axis=(1, 2, 3)) == pytest.approx([0.2, 0.4, 0.6], abs=1e-4)
    with pytest.raises(SystemExit, match="the image data has changed"):
        prepared.trainer("nnUNetTrainerHistology", fold=1)


@pytest.mark.slow
def test_slurm_resumes_a_pre_empted_fold_then_reports_and_segments(prepared, slurm):
    on_slurm = ("--slurm", "--partition", "test", "--gpus", 0, "--time", 30, "--constraint", "fast", "--account", "lab")
    small = ("--set=network.width=4", "--set=epochs=6")
    process = prepared.start(
        "nnunet-ext", "run", "-d", 1, "--recipe", "htnet-cpu", "--folds", 0, *BUDGET, *small, *on_slurm
    )
    fold = prepared.model("nnUNetTrainerHTNet", "htnet-cpu") / "fold_0"
    wait_for((fold / "checkpoint_latest.pth").exists, process)
    # What Slurm sends before a time limit or a pre-emption.
    subprocess.run(["scancel", "--signal=USR2", "--state=RUNNING"], check=True)
    text, _ = process.communicate(timeout=400)
    assert process.returncode == 0, text
    log = (fold / "run.log").read_text()
    assert (log.count("Using device"), log.count(": Epoch 0"), log.count("Training done")) == (2, 1, 1)
    assert (fold.parents[1] / "report" / "report.html").exists()

    # More slides than an array may hold.
    slides, output = prepared.root / "slides", prepared.root / "out"
    for number in range(3):
        write_pyramid(slides / f"s{number}.tif", painted_slide(size=(200, 200), seed=number), mpp=1)
    segmenting = ("segment", slides, "-m", fold.parent, "-o", output, "--exact")
    assert "Slurm refused" in prepared.refusal(*segmenting, *on_slurm, "--constraint", "none")
    assert "Submitted" in prepared.ext(*segmenting, *on_slurm, "--cpus", 1)
    assert [tifffile.imread(path).shape for path in output.glob("*/mask.ome.tif")] == [(200, 200)] * 3
    assert "Submitted" not in prepared.ext(*segmenting, *on_slurm)


@pytest.mark.slow
def test_whole_slides_are_scored_on_slurm(workspace, slurm):
    slides = write_cohort(workspace.root / "slides", count=2)
    workspace.ext("convert", "slides", slides, "-d", 1, *CONVERTING)
    report = stand_in(workspace).parent / "report"
    assert "Submitted" in workspace.ext("report", "-d", 1, "--slides", slides, "--slurm", "--gpus", 0, "--cpus", 1)
    (figures,) = load(report / "report.json")["whole_slides"]["cross_validation"].values()
    assert (figures["slides"], figures["pooled_dice"]) == (2, 1)
