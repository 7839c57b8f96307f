"""DINOv3's and DINOv2's architectures, shrunk, with random weights standing in for pretrained ones."""

import timm
import torch

DINOV3 = "vit_small_patch16_dinov3.lvd1689m"
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
SHRUNK = {"embed_dim": 64, "depth": 4, "num_heads": 2}
_SHRINK = tuple(f"network.encoder_options.{key}={value}" for key, value in SHRUNK.items())
TINY_DINOV3 = (f"network.encoder={DINOV3}", *_SHRINK)
TINY_DINOV2 = (f"network.encoder={DINOV2}", *_SHRINK)


def stand_in_weights(name=DINOV3, **options):
    state = timm.create_model(name, num_classes=0, **SHRUNK | options).state_dict()
    return {key: value + 0.02 * torch.randn_like(value) for key, value in state.items()}


def tiny_convnext(folder):
    """The settings that name a small ConvNeXt and a file of its weights, and what the file holds."""
    state = timm.create_model("test_convnext").state_dict()
    torch.save(state, folder / "encoder.pth")
    return ("network.encoder=test_convnext.r160_in1k", f"network.encoder_weights={folder / 'encoder.pth'}"), state
