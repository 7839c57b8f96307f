"""The two decoders. Each takes maps from fine to coarse and returns features at the finest scale."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.blocks import double_conv, recomputed


def plain_decoder(widths: Sequence[int]) -> nn.Module:
    """nnU-Net's own decoder, with its usual norm and activation and without its heads."""
    # Imported here, so that the other networks need only torch and timm.
    from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder

    skips = SimpleNamespace(
        output_channels=list(widths),
        strides=[2] * len(widths),
        kernel_sizes=[3] * len(widths),
        conv_op=nn.Conv2d,
        conv_bias=True,
        norm_op=nn.InstanceNorm2d,
        norm_op_kwargs={"eps": 1e-5, "affine": True},
        dropout_op=None,
        dropout_op_kwargs=None,
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    decoder = UNetDecoder(skips, num_classes=1, n_conv_per_stage=2, deep_supervision=False)
    decoder.seg_layers = nn.ModuleList([nn.Identity()])
    return decoder


class NestedDecoder(nn.Module):
    """Equation 5 of Dino-NestedUNet. `nodes[j - 1][i]` computes x(i, j)."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(
            nn.ModuleList(double_conv(widths[i + 1] + j * widths[i], widths[i]) for i in range(len(widths) - j))
            for j in range(1, len(widths))
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = [[each] for each in maps]
        for j, column in enumerate(self.nodes, start=1):
            for i, node in enumerate(column.children()):
                x[i].append(recomputed(partial(_joined, node), *x[i], x[i + 1][j - 1]))
        return x[0][-1]


def _joined(node: nn.Module, *maps: Tensor) -> Tensor:
    """The last of the maps is the one from below."""
    below = functional.interpolate(maps[-1], scale_factor=2, mode="bilinear", align_corners=True)
    return node(torch.cat([below.to(maps[0].dtype), *maps[:-1]], dim=1))
