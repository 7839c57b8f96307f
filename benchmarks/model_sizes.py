"""Parameters and multiply-adds of every network, for 256 x 256 RGB pixels and two classes, as a Markdown table."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nnunet_ext import networks


def planned_unet(channels: int, classes: int) -> nn.Module:
    """What nnU-Net plans for GlaS at 256 x 256."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    widths = [32, 64, 128, 256, 512, 512, 512]
    return PlainConvUNet(
        channels,
        7,
        widths,
        nn.Conv2d,
        3,
        [1, *[2] * 6],
        2,
        classes,
        2,
        True,
        nn.BatchNorm2d,
        {},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={},
    )


NETWORKS: dict[str, Callable[[int, int], nn.Module]] = {
    "Pretrained, at scale 1": networks.PretrainedNet,
    **{
        f"HT-Net, {variant}": partial(networks.HTNet, variant=variant)
        for variant in ("full", "dual-se-hmsa", "dual-se", "unet")
    },
    "Dino-UNet": networks.DinoUNet,
    "Dino-NestedUNet": networks.DinoNestedUNet,
    "nnWNet": networks.WNet,
    "nnWNet, large": partial(networks.WNet, widths=(32, 64, 128, 256, 320)),
    "nnWNet, up to 512": partial(networks.WNet, widths=(32, 64, 128, 256, 512)),
    "UNet++": networks.UNetPlusPlus,
    "DeepLabV3+": networks.DeepLabV3Plus,
    "Planned U-Net": planned_unet,
}

if __name__ == "__main__":
    print("| Network | Parameters (M) | Trainable (M) | Multiply-adds (G) |\n| --- | ---: | ---: | ---: |")
    for name, build in NETWORKS.items():
        network = build(3, 2).eval()
        # The counter cannot see into the CPU's fused attention.
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            network(torch.zeros(1, 3, 256, 256))
        total = sum(parameter.numel() for parameter in network.parameters())
        trainable = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        print(f"| {name} | {total / 1e6:.1f} | {trainable / 1e6:.1f} | {counter.get_total_flops() / 2e9:.1f} |")
