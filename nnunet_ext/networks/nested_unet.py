"""UNet++ as first published (Zhou et al., 2018), and its nested decoder, which Dino-NestedUNet shares."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.blocks import ClassHeads, PooledEncoder, double_conv, recomputed


class NestedDecoder(nn.Module):
    """UNet++'s decoder, from maps at all scales to the finest. `nodes[j - 1][i]` computes the papers' x(i, j)."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(
            nn.ModuleList(double_conv(widths[i + 1] + j * widths[i], widths[i]) for i in range(len(widths) - j))
            for j in range(1, len(widths))
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = [[features] for features in maps]
        for j, column in enumerate(self.nodes, start=1):
            for i, node in enumerate(column.children()):
                x[i].append(recomputed(partial(_joined, node), *x[i], x[i + 1][j - 1]))
        return x[0][-1]


def _joined(node: nn.Module, *maps: Tensor) -> Tensor:
    """Runs a node on the maps of its row and the one from below, which comes last."""
    below = functional.interpolate(maps[-1], scale_factor=2, mode="bilinear", align_corners=True)
    return node(torch.cat([below.to(maps[0].dtype), *maps[:-1]], dim=1))


class NestedUNet(SegmentationNetwork):
    """Five scales of plain convolutions, the first at full size, under the nested decoder. It has one output."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        single_logit: bool = False,
        width: int = 64,
    ) -> None:
        super().__init__(stride=16, deep_supervision=deep_supervision)
        if width < 1:
            raise ValueError("width must be 1 or more")
        widths = [width * factor for factor in (1, 2, 4, 8, 16)]
        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.encoder = PooledEncoder(input_channels, widths)
        self.decoder = NestedDecoder(widths)
        self.heads = ClassHeads([width], num_classes, single_logit)

    def logits(self, image: Tensor) -> list[Tensor]:
        return self.heads(self.decoder(self.encoder(self.scale_input(image))))
