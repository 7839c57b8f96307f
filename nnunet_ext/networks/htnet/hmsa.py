"""Hybrid multi-scale attention (HT-Net, equations 4 to 8)."""

import torch
from torch import Tensor, nn

from nnunet_ext.networks.blocks import channel_bottleneck, channel_means, conv_norm_act, reduced_width


class HMSA(nn.Module):
    """Weighs a map by a learnt mix of channel and spatial attention. Its shape stays."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pathways = nn.ModuleList(channel_bottleneck(channels, max(channels // ratio, 8)) for ratio in (16, 32, 48))
        narrow = reduced_width(channels)
        self.reduce = conv_norm_act(channels, narrow, kernel=1)
        self.dilated = nn.ModuleList(
            nn.Conv2d(narrow, narrow, 3, padding=rate, dilation=rate, bias=False) for rate in (1, 2, 4)
        )
        self.to_map = nn.Sequential(nn.Conv2d(narrow, 1, 1, bias=False), nn.BatchNorm2d(1))
        self.balance = nn.Parameter(torch.tensor(0.5))

    def channel_attention(self, features: Tensor) -> Tensor:
        """A weight for each channel, from three bottlenecks of different widths."""
        pooled = channel_means(features)
        return torch.stack([pathway(pooled) for pathway in self.pathways]).mean(0).sigmoid()

    def spatial_attention(self, features: Tensor) -> Tensor:
        """A weight for each pixel, from three convolutions of different dilations."""
        reduced = self.reduce(features)
        near, middle, far = (convolution(reduced) for convolution in self.dilated)
        return self.to_map(near + middle + far).sigmoid()

    def forward(self, features: Tensor) -> Tensor:
        alpha = self.balance.sigmoid()
        channel = alpha * self.channel_attention(features)
        spatial = (1 - alpha) * self.spatial_attention(features)
        # Two products keep the memory layout of `features`; a broadcast sum of the weights would lose it.
        return features * channel + features * spatial
