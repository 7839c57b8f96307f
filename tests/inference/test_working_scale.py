import numpy as np
import pytest
import torch
from PIL import Image

from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.engines import choice
from nnunet_ext.inference.windows import Blender
from nnunet_ext.models.model import Model
from nnunet_ext.models.weights import save_weights
from nnunet_ext.networks import PretrainedNet
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.reader import Slide
from tests.inference.test_streaming import CPU, card_of, noise
from tests.pyramids import write_pyramid

ARGUMENTS = {"encoder": "test_resnet", "scale": 2, "width": 6, "unit_rgb_input": True}


def shrinking_model(folder, **others):
    torch.manual_seed(0)
    network = PretrainedNet(3, 3, **ARGUMENTS)
    # Without BatchNorm's statistics, the logits would vary by less than bf16 can tell.
    torch.optim.swa_utils.update_bn([torch.tensor(noise(96, 96)).permute(2, 0, 1)[None] / 255], network)
    save_weights(network, folder / "fold_0.safetensors")
    architecture = {
        "network_class_name": "nnunet_ext.networks.PretrainedNet",
        "arch_kwargs": ARGUMENTS,
        "_kw_requires_import": [],
    }
    return Model(folder, card_of(architecture=architecture, **others), [folder / "fold_0.safetensors"])


@pytest.mark.parametrize("engine", ["torch", pytest.param("OpenVINO", marks=pytest.mark.slow)])
def test_shrunk_windows_give_nearly_the_exact_logits(tmp_path, monkeypatch, engine):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(choice, "has_openvino", lambda: engine == "OpenVINO")
    model, image = shrinking_model(tmp_path), noise(168, 240)
    fast, exact = (Backend.for_model(model, CPU, exact=exact) for exact in (False, True))
    assert (fast.scale, exact.scale) == (2, 1) and fast.engines[0].name.startswith(engine)
    found, wanted = (Blender(model.card, backend, False).image_logits(image, 0.25) for backend in (fast, exact))
    assert (found - wanted).std() < 0.25 * wanted.std((1, 2)).mean()
    if engine == "OpenVINO":
        monkeypatch.setattr(Model, "networks", lambda _: pytest.fail("A cached graph needs no network."))
        assert torch.equal(Blender(model.card, Backend.for_model(model, CPU), False).image_logits(image, 0.25), found)


@pytest.mark.parametrize("others", [{"normalization": ["ZScoreNormalization"] * 3}, {"patch_size": (95, 96)}])
def test_some_models_shrink_their_windows_themselves(tmp_path, monkeypatch, others):
    monkeypatch.setattr(choice, "has_openvino", lambda: False)
    assert Backend.for_model(shrinking_model(tmp_path, **others), CPU).scale == 1


@pytest.mark.parametrize(("mpp", "tolerance"), [(0.5, 0.5), (0.62, 2.5)])
def test_a_shrunk_read_is_the_mean_of_the_models_pixels_in_any_box(tmp_path, mpp, tolerance):
    pixels = synthetic_tissue(300, 400, np.random.default_rng(0))[0]
    with Slide(write_pyramid(tmp_path / "s.tif", pixels, mpp=0.5, downsamples=[1])) as slide:
        frame = slide.frame_at(Resolution(mpp, mpp), Resolution(0.5, 0.5))
        wanted = np.asarray(Image.fromarray(slide.read(frame, Box(0, 0, 320, 240))).reduce(2))
        found, part = (slide.read_shrunk(frame, box, 2) for box in (Box(0, 0, 160, 120), Box(31, 17, 50, 60)))
    assert np.abs(found.astype(int) - wanted).mean() < tolerance
    assert np.abs(part.astype(int) - found[17:77, 31:81]).max() <= 1
