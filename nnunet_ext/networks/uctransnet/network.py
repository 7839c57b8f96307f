"""The U-Net around the transformer, with channel-wise cross attention (CCA) in its decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.blocks import ClassHeads, PooledEncoder, channel_means, double_conv
from nnunet_ext.networks.uctransnet.cross_fusion import CrossFusion


class _DecoderStage(nn.Module):
    """Weighs the skip's channels by the channel means of both the skip and the map from below."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.from_skip = nn.Conv2d(width, width, 1)
        self.from_below = nn.Conv2d(width, width, 1)
        self.convolutions = double_conv(2 * width, outputs)

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        weights = ((self.from_skip(channel_means(skip)) + self.from_below(channel_means(below))) / 2).sigmoid()
        enlarged = functional.interpolate(below, scale_factor=2)
        return self.convolutions(torch.cat([(skip * weights).relu(), enlarged], dim=1))


class UCTransNet(SegmentationNetwork):
    """A U-Net with one output whose skips pass a transformer. `layers`, `heads` and `dropout` are the latter's."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        single_logit: bool = False,
        width: int = 64,
        layers: int = 4,
        heads: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(stride=16, deep_supervision=deep_supervision)
        if min(width, layers, heads) < 1 or not 0 <= dropout < 1:
            raise ValueError("width, layers and heads must be 1 or more, and dropout from 0 to below 1")
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.encoder = PooledEncoder(input_channels, [*widths, widths[-1]])
        self.fusion = CrossFusion(widths, layers, heads, dropout)
        self.decoder = nn.ModuleList(_DecoderStage(skip, max(skip // 2, width)) for skip in reversed(widths))
        self.heads = ClassHeads([width], num_classes, single_logit)

    def logits(self, image: Tensor) -> list[Tensor]:
        *skips, features = self.encoder(self.scale_input(image))
        for stage, skip in zip(self.decoder, reversed(self.fusion(skips)), strict=True):
            features = stage(features, skip)
        return self.heads(features)
