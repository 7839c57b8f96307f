"""Several slides in one worker at a time."""

import os
import signal
import sys
import time

import numpy as np
import pytest
import tifffile
from PIL import Image

from nnunet_ext.segmentation import jobs, segment
from nnunet_ext.storage.files import digest_of
from tests.pyramids import painted_slide
from tests.segmentation.study import Study
from tests.stand_ins import write_model
from tests.workspace import load


def crashing_beside_others(job):
    """The slide `b` kills its process, at first while `a` and `c` are under way in it."""
    name, root = job.task.folder.name, job.task.folder.parents[1]
    if not (root / "crashed").exists():
        (root / f"began {name}").touch()
        deadline = time.monotonic() + 60
        while name != "b" or len(list(root.glob("began *"))) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        (root / "crashed").touch()
    if name == "b":
        os.kill(os.getpid(), signal.SIGKILL)
    return jobs.segment_one(job)


def test_a_slide_that_crashes_its_process_fails_alone(workspace, monkeypatch):
    study = Study(workspace)
    slides = [study.add(name, (100, 100, 50)) for name in "abcd"]
    monkeypatch.setattr(segment, "segment_one", crashing_beside_others)
    assert "b.tif: its process crashed" in workspace.refusal(*study.command(*slides))
    assert study.column("state") == ["done", "failed", "done", "done"]
    assert study.column("tumor_area_mm2") == ["0.0025", "", "0.0025", "0.0025"]


def test_a_model_that_cannot_be_built_stops_a_cohort_before_anything_is_written(workspace):
    study = Study(workspace)
    plans = study.model / "plans.json"
    plans.write_text(plans.read_text().replace("[4, 4]", "[4, 8]"))
    said = workspace.refusal(*study.command(study.add("a"), study.add("b")))
    assert said.count("does not fit the network") == 1 and not study.output.exists()


def test_a_small_image_has_the_same_result_alone_and_among_others(workspace):
    root, model = workspace.root, write_model(workspace.root / "model", random=True)
    (root / "images").mkdir()
    for number in range(6):
        pixels = painted_slide([(20, 20, 10 + 5 * number)], (90 + number, 100), 0, seed=number)
        Image.fromarray(pixels).save(root / "images" / f"{number}.png")
    image, options = root / "images" / "3.png", ("-m", model, "--slide-mpp", 1, "--probabilities", "--exact")
    workspace.ext("segment", image, "-o", root / "alone", *options)
    workspace.ext("segment", image.parent, "-o", root / "together", "--workers", 2, *options)
    alone, together = (tifffile.imread(root / name / "3" / "probabilities.ome.tif") for name in ("alone", "together"))
    assert np.ptp(alone) and np.array_equal(alone, together)
    assert load(root / "together" / "3" / "summary.json")["slide"]["sha256"] == digest_of([image])


@pytest.mark.slow
def test_the_command_starts_without_what_only_networks_charts_and_scores_need(workspace):
    code = "import sys, nnunet_ext.cli.main, nnunet_ext.segmentation.segment; print(*sys.modules)"
    process = workspace.start(sys.executable, "-c", code)
    imported = set(process.communicate()[0].split())
    assert "nnunet_ext.segmentation.jobs" in imported
    assert not imported & {"torch", "nnunetv2", "timm", "matplotlib", "sklearn", "scipy.stats"}
