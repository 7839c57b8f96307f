import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch

from nnunet_ext.errors import FileError
from nnunet_ext.inference.export import export_model
from nnunet_ext.models.model import load_model
from tests.encoders import TINY_DINOV2, stand_in_weights
from tests.pyramids import painted_slide, write_pyramid
from tests.stand_ins import write_model
from tests.workspace import load, same_weights


@pytest.fixture
def slide(workspace):
    return write_pyramid(workspace.root / "s.tif", painted_slide([(80, 80, 40)], size=(200, 200)), mpp=1)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_python_callers_may_number_the_folds(tmp_path):
    model = load_model(write_model(tmp_path / "m", folds=(0, 2, 4)), [4, "0"])
    assert [weights.parent.name for weights in model.weights] == ["fold_0", "fold_4"]


def test_a_checkpoint_cannot_run_code(workspace, slide):
    model = write_model(workspace.root / "m")
    torch.save({"network_weights": Trap(workspace.root / "sprung")}, model / "fold_0" / "checkpoint_final.pth")
    assert "could run code" in workspace.refusal("segment", slide, "-m", model, "-o", workspace.root / "out")
    assert not (workspace.root / "sprung").exists()


@pytest.mark.parametrize(
    "name", ["torch.nn.LeakyReLU", "dynamic_network_architectures.architectures.unet.PlainConvUNet"]
)
def test_plans_can_name_only_known_classes(workspace, slide, name):
    plans = write_model(workspace.root / "m") / "plans.json"
    plans.write_text(plans.read_text().replace(name, "builtins.print"))
    assert "builtins.print, which is not one" in workspace.refusal(
        "segment", slide, "-m", plans.parent, "-o", workspace.root / "out"
    )


def test_an_exported_model_stands_alone(workspace, slide):
    model, exported = write_model(workspace.root / "m", (0, 3), random=True), workspace.root / "exported"
    workspace.ext("segment", slide, "-m", model, "-o", workspace.root / "a")
    workspace.ext("export", model, "-o", exported)
    assert "exists already" in workspace.refusal("export", model, "-o", exported)
    shutil.rmtree(model)
    assert sorted(path.name for path in exported.iterdir()) == [
        "README.md",
        "fold_0.onnx",
        "fold_0.safetensors",
        "fold_3.onnx",
        "fold_3.safetensors",
        "model.json",
        "provenance.json",
    ]
    workspace.ext("segment", slide, "-m", exported, "-o", workspace.root / "b")
    first, second = (tifffile.imread(workspace.root / name / "s" / "mask.ome.tif") for name in "ab")
    assert first.any() and np.array_equal(first, second)
    (exported / "model.json").write_text(json.dumps(load(exported / "model.json") | {"format_version": 4}))
    assert "newer nnunet-ext" in workspace.refusal("segment", slide, "-m", exported, "-o", workspace.root / "c")


def test_a_card_of_version_1_with_int8_opens_as_the_same_model(tmp_path):
    exported = tmp_path / "exported"
    export_model(load_model(write_model(tmp_path / "m")), exported, onnx=False)
    current, card = load_model(exported), load(exported / "model.json") | {"format_version": 1}
    for stored in (card, card | {"int8": True}):
        (exported / "model.json").write_text(json.dumps(stored))
        model = load_model(exported)
        assert model.card == current.card
        assert model.digest() == current.digest()
        assert same_weights(model.networks()[0].state_dict(), current.networks()[0].state_dict())


def write_first_card(folder, **changes):
    """An export with only the keys that every card has. Its weights can be hashed, and not loaded."""
    card = {
        "format_version": 1,
        "name": "m",
        "dataset": "Dataset001_Glands",
        "labels": {"background": 0, "gland": 1, "border": 2},
        "mpp": [0.5, 0.5],
        "patch_size": [64, 64],
        "normalization": ["RGBTo01Normalization"] * 3,
        "normalize_without_black": [False] * 3,
        "intensities": {},
        "mirror_axes": [0, 1],
        "architecture": {"network_class_name": "nnunet_ext.networks.HTNet"},
        "folds": ["0"],
    }
    (folder / "model.json").write_text(json.dumps(card | changes))
    (folder / "fold_0.safetensors").write_bytes(b"weights")
    return folder


@pytest.mark.parametrize("version", [1, 2])
def test_the_digest_is_the_one_that_earlier_results_stored(tmp_path, version):
    digest = load_model(write_first_card(tmp_path, format_version=version)).digest()
    assert digest == "d1e830a27e74db072fbfe34cf681f46f9f6acc18f663de58d1606d6fb4ac7af5"


@pytest.mark.parametrize(
    ("changes", "classes"),
    [({}, ["gland"]), ({"has_borders": False}, ["gland", "border"]), ({"format_version": 2}, ["gland", "border"])],
)
def test_only_a_card_of_version_1_that_does_not_say_gets_the_borders_of_glas(tmp_path, changes, classes):
    assert load_model(write_first_card(tmp_path, **changes)).card.class_names == classes


def test_a_card_of_version_1_with_damaged_labels_is_refused(tmp_path):
    with pytest.raises(FileError, match="is damaged"):
        load_model(write_first_card(tmp_path, labels=None))


@pytest.mark.slow
def test_a_dino_model_exports_and_segments_with_no_connection(prepared, slide):
    torch.save(stand_in_weights("vit_small_patch14_dinov2"), prepared.root / "encoder.pth")
    prepared.plan(
        "dino-nestedunet-cpu", *TINY_DINOV2, f"network.encoder_weights={prepared.root / 'encoder.pth'}", "patch_size=64"
    )
    trainer = prepared.trainer("nnUNetTrainerDinoNestedUNet")
    trainer.run_training()
    (prepared.root / "encoder.pth").unlink()
    exported, output = prepared.root / "exported", prepared.root / "out"
    script = f"""
import os, sys
from pathlib import Path
sys.addaudithook(lambda event, _: os._exit(9) if event in ("socket.connect", "socket.getaddrinfo", "os.fork") else None)
from nnunet_ext import segment
from nnunet_ext.inference.export import export_model
from nnunet_ext.models.model import load_model
export_model(load_model(Path({trainer.output_folder!r})), Path({str(exported)!r}))
assert not segment([Path({str(slide)!r})], Path({str(exported)!r}), Path({str(output)!r})).failures
assert not any(module for name, module in sys.modules.items() if name.startswith("openvino_telemetry"))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"HF_HOME": str(prepared.root / "empty")}
    )
    assert load(output / "s" / "summary.json")["timings"]["engine"].startswith("OpenVINO")
    assert not any(
        str(prepared.root).encode() in path.read_bytes() or b"site-packages" in path.read_bytes()
        for path in exported.iterdir()
    )


def test_an_exported_histology_model_loads_and_others_can_read_it(prepared):
    prepared.plan("histology-cpu", "network.width=2")
    trainer = prepared.trainer("nnUNetTrainerHistology")
    trainer.run_training()
    exported = prepared.root / "exported"
    prepared.ext("export", trainer.output_folder, "-o", exported)
    (network,) = load_model(exported).networks()
    assert same_weights(network.state_dict(), trainer.network.state_dict())
    assert (exported / "fold_0.safetensors").stat().st_mode == (exported / "model.json").stat().st_mode
