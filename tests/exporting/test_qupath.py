import hashlib
import json
import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import nnunet_ext
from nnunet_ext.exporting.qupath_package import write_qupath_package
from nnunet_ext.inference import export
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.engines.torch_engine import TorchEngine
from nnunet_ext.inference.windows import Blender, resized
from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.models.model import Model, load_model
from nnunet_ext.objects.cleanup import ClassCleanup, Cleanup
from tests.networks.contestants import build, every_network
from tests.pyramids import GLASS, TUMOUR
from tests.stand_ins import STROMA, write_gland_model, write_model
from tests.workspace import load

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
SIZES = [(64, 64), (128, 192), (75, 150), (40, 90)]


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(1, 256, (*size, 3), dtype=np.uint8)


def run(package, *images):
    tiles = torch.tensor(np.stack(images)).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        return torch.jit.load(package / "weights.pt")(tiles).numpy()


def packaged(model, folder, networks=None):
    write_qupath_package(model, networks or model.networks(), Provenance(data=""), folder / "qupath", "MIT")
    return folder / "qupath"


def blended(model, image, networks=None):
    """The logits of `segment --exact`."""

    cpu, card = torch.device("cpu"), model.card
    engines = [TorchEngine(network, cpu, True, 1) for network in networks or model.networks()]
    blender = Blender(card, Backend.for_engines(engines, card.patch_size, cpu), card.prediction.mirror)
    return blender.image_logits(image, card.prediction.overlap)


@pytest.fixture
def no_onnx(monkeypatch):
    """Those graphs take seconds, and have tests of their own."""
    monkeypatch.setattr(export, "write_graph", lambda *arguments: 0.0)


@pytest.mark.usefixtures("no_onnx")
def test_the_package_gives_the_labels_of_predict_at_any_size(workspace):
    model = write_model(workspace.root / "Dataset001_é" / "m", (0, 3), (0.62, 0.62), True, names=("tumor", "stroma"))
    exported = workspace.root / "exported"
    workspace.ext("export", model, "-o", exported)
    card = load(exported / "model.json")
    plain = {"min_size": 0, "max_hole": 0}
    classes = {"tumor": plain | {"threshold": 0.6}, "stroma": plain | {"threshold": 0.4}}
    (exported / "model.json").write_text(json.dumps(card | {"cleanup": {"unit": "px", "classes": classes}}))
    text = workspace.ext("export", exported, "-o", workspace.root / "shared", "--qupath")
    package = workspace.root / "shared" / "qupath"
    rdf = yaml.safe_load((package / "rdf.yaml").read_text())
    for said in (text, rdf["description"], (package / rdf["documentation"]).read_text()):
        assert "clean-up do not run there" in said and "has not been opened in QuPath" in said
    assert rdf["license"] in text and rdf["name"].isascii()

    # Without a resolution, `predict` looks for no glass.
    (exported / "model.json").write_text(json.dumps(load(exported / "model.json") | {"mpp": None}))
    predictor = nnunet_ext.load_model(exported, exact=True, device="cpu")
    for size in SIZES:
        images = noise(size), noise(size, 1)
        probabilities = run(package, *images)
        assert probabilities.shape == (2, 3, *size) and np.allclose(probabilities.sum(1), 1, atol=1e-5)
        for image, own in zip(images, probabilities, strict=True):
            expected = predictor.predict(image)
            assert (own.argmax(0) == expected).mean() > 0.999
            assert (predictor.predict(image, cleanup=False) == expected).mean() < 0.95

    (given,), (taken,) = rdf["outputs"], rdf["inputs"]
    assert given["axes"][1]["channel_names"] == ["background", "tumor", "stroma"]
    assert [axis["id"] for axis in taken["axes"]] == ["batch", "channel", "y", "x"]
    for axis in (*taken["axes"][2:], *given["axes"][2:]):
        assert axis["unit"] == "micrometer" and axis["scale"] == pytest.approx(0.62)
        # QuPath's own way to the output's size.
        assert all(int(side * axis["scale"] / axis["scale"]) == side for side in range(1, 4097))
    weights = rdf["weights"]["torchscript"]
    assert weights["sha256"] == hashlib.sha256((package / weights["source"]).read_bytes()).hexdigest()
    with zipfile.ZipFile(package / weights["source"]) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
        # Compiled from Python, torch's functions name operators that QuPath's older torch does not know.
        assert not [name for name in archive.namelist() if "nn/functional" in name]
    assert b"site-packages" not in content and str(Path(nnunet_ext.__file__).parent).encode() not in content


@pytest.mark.parametrize(
    "scheme",
    ["RGBTo01Normalization", "ZScoreNormalization", "RescaleTo01Normalization", "CTNormalization", "NoNormalization"],
)
def test_each_normalisation_and_mirroring_are_inside(tmp_path, scheme):
    model = load_model(write_model(tmp_path / "m", random=True, scheme=scheme))
    limits = {"percentile_00_5": 40.0, "percentile_99_5": 200.0, "std": 50.0}
    model.card.intensities = {str(channel): limits | {"mean": 100.0 + 20 * channel} for channel in range(3)}
    model.card.prediction = model.card.prediction.model_copy(update={"mirror": True})
    # The padding of a small image shows a wrong scale, which instance norm would hide.
    image = noise((40, 50)) // np.uint8([1, 2, 3]) + np.uint8([0, 30, 60])
    expected = blended(model, image).softmax(0).numpy()
    assert np.allclose(run(packaged(model, tmp_path), image)[0], expected, atol=1e-4)


def test_a_border_comes_out_as_its_class(tmp_path):
    image = np.full((64, 64, 3), GLASS, np.uint8)
    image[8:40, 8:40], image[12:36, 12:36] = STROMA, TUMOUR
    (probabilities,) = run(packaged(load_model(write_gland_model(tmp_path / "m")), tmp_path), image)
    expected = np.zeros((64, 64))
    expected[8:40, 8:40] = 1
    assert len(probabilities) == 2 and np.array_equal(probabilities.argmax(0), expected)


def test_folds_that_dispute_a_type_give_what_segment_gives(tmp_path):
    names = ("a", "b", "a border", "b border")
    description = {
        "labels": {name: label for label, name in enumerate(["background", *names])},
        "nnunet_ext": {"mpp_x": 1, "mpp_y": 1, "settings": {"borders": True}},
    }
    model = load_model(write_model(tmp_path / "m", (0, 1), random=True, names=names, description=description))
    networks = model.networks()
    for network in networks:
        network.decoder.seg_layers[0].bias[:] = torch.tensor([0.8, 0, 0, 0, 0])
    model.card.architecture["arch_kwargs"]["types"] = True
    model.card.cleanup = Cleanup(unit="px", classes={"a": ClassCleanup(threshold=0.3), "b": ClassCleanup()})
    image = noise((100, 128))
    logits = blended(model, image, networks).numpy()
    logits[[1, 3]] -= np.log(0.3 / 0.7)
    expected = np.array([0, 1, 2, 1, 2])[logits.argmax(0)]
    assert len(np.unique(expected)) == 3
    assert (run(packaged(model, tmp_path, networks), image)[0].argmax(0) == expected).mean() > 0.999


def test_a_later_region_paints_over_an_earlier_one(tmp_path):
    description = {"labels": {"background": 0, "whole": [1, 2], "core": [1]}, "regions_class_order": [2, 1]}
    model = load_model(write_model(tmp_path / "m", random=True, description=description))
    model.card.mpp, image = (1, 1), noise((64, 100))
    whole, core = blended(model, image).numpy() > 0
    expected = np.where(core, 1, 2 * whole)
    assert list(model.card.classes) == ["background", "core", "whole"] and len(np.unique(expected)) == 3
    assert (run(packaged(model, tmp_path), image)[0].argmax(0) == expected).mean() > 0.999


def test_oblong_pixels_are_made_inside_since_qupath_has_one_pixel_size(tmp_path):
    model = load_model(write_model(tmp_path / "m", mpp=(2, 1), random=True))
    package, image = packaged(model, tmp_path), noise((64, 64))
    (taken,) = yaml.safe_load((package / "rdf.yaml").read_text())["inputs"]
    assert [axis["scale"] for axis in taken["axes"][2:]] == [1, 1]
    wide = image.repeat(2, 1)
    shrunk = np.asarray(Image.fromarray(wide).resize((64, 64), Image.Resampling.BILINEAR))
    expected = resized(blended(model, shrunk), (64, 128)).softmax(0)
    assert expected[1].std() > 0.02 and np.allclose(run(package, wide)[0], expected, atol=0.01)


@pytest.mark.slow(warm=True)
@every_network
def test_every_network_of_ours_can_be_packaged(tmp_path, name):
    network, image = build(name, deep_supervision=False).eval().requires_grad_(False), noise((64, 100))
    model = load_model(write_model(tmp_path / "m"))
    expected = blended(model, image, [network]).softmax(0)
    assert np.allclose(run(packaged(model, tmp_path, [network]), image)[0], expected, atol=1e-3)


class Branching(torch.nn.Module):
    """A trace keeps only the branch that its example took."""

    def forward(self, window):
        return window[:, :2] if window.min() < 0.24 and window.mean() < 0.63 else window[:, 1:] * 5


class Untraceable(torch.nn.Module):
    def forward(self, window):
        return {"logits": [window], "name": "first"}


@pytest.mark.usefixtures("no_onnx")
@pytest.mark.parametrize("network", [Branching(), Untraceable()])
def test_a_network_that_cannot_be_traced_is_refused_and_leaves_nothing(workspace, monkeypatch, network):
    monkeypatch.setattr(Model, "networks", lambda model: [network])
    monkeypatch.setattr(export, "save_weights", lambda *arguments: None)
    text = workspace.refusal("export", write_model(workspace.root / "m"), "-o", workspace.root / "out", "--qupath")
    assert "cannot be traced" in text and "without --qupath" in text
    assert [path.name for path in workspace.root.iterdir()] == ["m"]


@pytest.mark.usefixtures("no_onnx")
def test_what_qupath_could_not_use_is_refused_and_a_package_is_never_left_beside_other_weights(workspace):
    model, output = write_model(workspace.root / "m", (0, 1), mpp=None), workspace.root / "out"
    assert "--model-mpp" in workspace.refusal("export", model, "-o", output, "--qupath")
    assert "Add --qupath" in workspace.refusal("export", model, "-o", output, "--licence", "MIT")
    assert "spdx.org" in workspace.refusal("export", model, "-o", output, "--qupath", "--licence", "ours")
    workspace.ext("export", model, "-o", output, "--qupath", "--model-mpp", 0.5, "--licence", "cc-by-4.0")
    assert yaml.safe_load((output / "qupath" / "rdf.yaml").read_text())["license"] == "CC-BY-4.0"
    before = {path: path.read_bytes() for path in output.rglob("*.*")}
    assert "exists already" in workspace.refusal("export", model, "-o", output, "--folds", 1)
    assert {path: path.read_bytes() for path in output.rglob("*.*")} == before


@pytest.mark.slow(warm=True)
@pytest.mark.usefixtures("no_onnx")
def test_bioimageio_validates_and_runs_the_package(workspace):
    # It needs an older pydantic than ours. Its environment borrows torch, which is too large to install again.
    environment = workspace.root / "bioimageio"
    venv.create(environment)
    own = next(environment.glob("lib/*/site-packages"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", own]
    installed = subprocess.run([*pip, "bioimageio.core>=0.11,<0.12", "pydantic<2.14"], capture_output=True, text=True)
    if installed.returncode:
        pytest.skip(f"bioimageio.core cannot be installed: {installed.stderr[-200:]}")
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    model = write_model(workspace.root / "m", (0, 1), (0.62, 0.62), random=True, names=("tumor", "loose stroma"))
    workspace.ext("export", model, "-o", workspace.root / "out", "--qupath")
    image, tiles, output = noise((128, 192)), workspace.root / "tiles.npy", workspace.root / "output.npy"
    np.save(tiles, image.transpose(2, 0, 1)[None].astype(np.float32))
    script = Path(__file__).with_name("run_bioimageio.py")
    subprocess.run(
        [environment / "bin" / "python", script, workspace.root / "out" / "qupath", tiles, output],
        env=os.environ | {"BIOIMAGEIO_CACHE_PATH": str(workspace.root / "cache")},
        check=True,
    )
    assert np.allclose(np.load(output)[0], blended(load_model(model), image).softmax(0), atol=1e-4)
