"""Encoders by name. Those that cannot be fetched here are small copies with random weights."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

from nnunet_ext.errors import UserError
from nnunet_ext.networks import DinoUNet, PretrainedNet
from nnunet_ext.networks.encoders import hub
from nnunet_ext.networks.encoders.catalogue import encoder_spec
from tests.encoders import DINOV2, SHRUNK, stand_in_weights

SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 1e-5}
# As each model's card builds it, with the red channel's mean.
CARDS = {
    "uni": ("vit_large_patch16_224", {"init_values": 1e-5}, 0.485),
    "uni2": (
        "vit_giant_patch14_224",
        SWIGLU | {"mlp_ratio": 2.66667 * 2, "reg_tokens": 8, "no_embed_class": True},
        0.485,
    ),
    "virchow2": ("vit_huge_patch14_224", SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4}, 0.485),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, 0.707223),
    "phikon": ("vit_base_patch16_224", {}, 0.485),
    "midnight": ("vit_giant_patch14_dinov2", {}, 0.5),
    "lunit": ("vit_small_patch16_224", {}, 0.70322989),
}
SMALL = SHRUNK | {"embed_dim": 96}


def as_transformers(state):
    """The names that the transformers library gives a ViT's weights or, with layer scales, a DINOv2's."""
    is_dino = "blocks.0.ls1.gamma" in state
    names = {
        "attn.proj": "attention.output.dense",
        "ls1.gamma": "layer_scale1.lambda1",
        "ls2.gamma": "layer_scale2.lambda1",
    }
    if is_dino:
        names |= {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"}
    else:
        names |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
        names |= {"norm1": "layernorm_before", "norm2": "layernorm_after"}
    names |= {"blocks.": "encoder.layer.", "patch_embed.proj": "embeddings.patch_embeddings.projection"}
    names |= {"cls_token": "embeddings.cls_token", "pos_embed": "embeddings.position_embeddings"}
    renamed = {"embeddings.mask_token": torch.zeros(1), "pooler.dense.bias": torch.zeros(1)}
    for key, value in state.items():
        key = "layer" + key if key.startswith("norm.") else key
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        parts = zip(("query", "key", "value"), value.chunk(3), strict=True) if "qkv" in key else [("", value)]
        renamed |= {key.replace("attn.qkv", f"attention.attention.{part}"): each.clone() for part, each in parts}
    return renamed


@pytest.mark.parametrize("name", CARDS)
@torch.no_grad()
def test_a_pathology_encoder_gives_the_features_of_its_card(tmp_path, name):
    architecture, arguments, red_mean = CARDS[name]
    state = stand_in_weights(architecture, **SMALL, **arguments)
    reference = timm.create_model(architecture, num_classes=0, **SMALL, **arguments).eval()
    reference.load_state_dict(state)
    save_file(as_transformers(state) if name in ("phikon", "midnight") else state, tmp_path / "own.safetensors")
    settings = {"encoder": name, "encoder_options": SMALL, "encoder_weights": str(tmp_path / "own.safetensors")}
    networks = PretrainedNet(3, 2, unit_rgb_input=True, **settings), DinoUNet(3, 2, unit_rgb_input=True, **settings)
    image = torch.rand(1, 3, *reference.patch_embed.img_size)
    for network, vit in zip(networks, (networks[0].encoder, networks[1].encoder.vit), strict=True):
        network.load_pretrained()
        assert torch.allclose(vit.model.eval().forward_features(image), reference.forward_features(image), atol=1e-5)
        assert vit.scale_input.mean.flatten()[0].item() == pytest.approx(red_mean)


@pytest.mark.parametrize(("name", "millions"), [("uni", 303), ("hf-hub:MahmoodLab/UNI2-h", 681), ("Virchow2", 631)])
def test_the_full_encoders_have_their_published_sizes(name, millions):
    with torch.device("meta"):
        model = encoder_spec(name).build(num_classes=0)
    assert sum(each.numel() for each in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)


def test_a_position_embedding_of_another_size_is_refused(tmp_path):
    torch.save(stand_in_weights(DINOV2, img_size=224), tmp_path / "other.pth")
    network = DinoUNet(3, 2, encoder=DINOV2, encoder_options=SHRUNK, encoder_weights=str(tmp_path / "other.pth"))
    with pytest.raises(UserError, match=r"other\.pth.*224 pixels, not 518.*img_size=224"):
        network.load_pretrained()


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet", "test_efficientnet", "swin_tiny_patch4_window7_224"])
@torch.no_grad()
def test_any_family_loads_whole_and_gives_timms_maps(tmp_path, name):
    whole = timm.create_model(name).eval()
    torch.save(whole.state_dict(), tmp_path / "own.pth")
    network = PretrainedNet(3, 2, encoder=name, encoder_weights=str(tmp_path / "own.pth")).eval()
    network.load_pretrained()
    image = torch.rand(1, 3, 224, 224)
    maps, expected = network.encoder(image), whole.forward_intermediates(image, intermediates_only=True)
    assert maps[-1].shape[2:] == (14, 14) and network(image[..., :50]).shape == (1, 2, 224, 50)
    assert any(each.shape == maps[-1].shape and torch.allclose(each, maps[-1], atol=1e-5) for each in expected)

    torch.save(dict(list(whole.state_dict().items())[1:]), tmp_path / "own.pth")
    with pytest.raises(UserError, match="lacks"):
        PretrainedNet(3, 2, encoder=name, encoder_weights=str(tmp_path / "own.pth")).load_pretrained()


def test_a_hub_name_is_spelt_out_in_the_plans_so_that_training_needs_no_network(prepared, monkeypatch):
    published = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    configuration = {"architecture": "vit_small_patch16_224", "model_args": SHRUNK, "pretrained_cfg": published}
    (prepared.root / "config.json").write_text(json.dumps(configuration))
    monkeypatch.setattr(hub, "from_hub", lambda repository, name: prepared.root / name)
    prepared.plan("pretrained-cpu", "network.encoder=hf-hub:someone/model")
    (prepared.root / "config.json").unlink()
    trainer = prepared.trainer("nnUNetTrainerPretrained")
    trainer.initialize()
    encoder = trainer.network.encoder
    assert (encoder.width, encoder.spec.repository) == (64, "someone/model")
    assert encoder.scale_input.mean.flatten().tolist() == pytest.approx(published["mean"])


def test_a_file_for_a_bare_architecture_is_refused_since_its_statistics_are_unknown(prepared):
    settings = ("--set=network.encoder=vit_large_patch16_224", "--set=network.encoder_weights=uni.bin")
    assert "own name (uni, " in prepared.refusal("plan", "-d", 1, "--recipe", "dino-unet", *settings)


@pytest.mark.slow
@torch.no_grad()
def test_real_weights_in_the_transformers_layout_equal_timms_copy_of_them():
    try:
        network = PretrainedNet(3, 2, **hub.arguments_of("facebook/dinov2-small")).eval()
        reference = PretrainedNet(3, 2, encoder=DINOV2).eval()
        for each in (network, reference):
            each.load_pretrained()
    except UserError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(str(error))
    image = torch.rand(1, 3, 96, 64)
    assert torch.allclose(network.encoder(image)[-1], reference.encoder(image)[-1], atol=1e-4)


class RecordingHub(http.server.BaseHTTPRequestHandler):
    """Serves `{}` under every name."""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": '"1"', "Content-Length": "2"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_the_hub_is_asked_only_for_the_file_even_if_it_was_imported_first(tmp_path):
    script = """
import os
import huggingface_hub.file_download
import nnunet_ext.trainers.catalogue
from nnunet_ext.storage.hub import from_hub
assert not {"HF_HUB_DISABLE_TELEMETRY", "HF_XET_TELEMETRY_ENABLED"} & set(os.environ)
assert from_hub("lab/model", "config.json").read_text() == "{}"
assert os.environ["HF_XET_TELEMETRY_ENABLED"] == "0"
"""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "DO_NOT_TRACK"))}
    with http.server.HTTPServer(("127.0.0.1", 0), RecordingHub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        fetched = subprocess.run([sys.executable, "-c", script], env=inherited | variables)
        server.shutdown()
    assert fetched.returncode == 0
    assert {path for path, _ in server.requests} == {"/lab/model/resolve/main/config.json"}
    assert not [agent for _, agent in server.requests if "torch" in agent or "agent/" in agent]
