"""Spatially adaptive fusion of the two branches (HT-Net, equations 9 to 12)."""

import torch
from torch import Tensor, nn

from nnunet_ext.networks.blocks import double_conv


class AdaptiveFusion(nn.Module):
    """Mixes the head's and the tail's maps with weights that sum to 1 at each pixel."""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.project_head = nn.Conv2d(channels, channels, 1)
        self.project_tail = nn.Conv2d(channels, channels, 1)
        self.gate = nn.Sequential(
            nn.Conv2d(2 * channels, channels // 4, 1), nn.ReLU(inplace=True), nn.Conv2d(channels // 4, 2, 1)
        )
        self.refine = nn.Sequential(double_conv(channels, channels), nn.Dropout2d(dropout))

    def forward(self, head: Tensor, tail: Tensor) -> Tensor:
        head, tail = self.project_head(head), self.project_tail(tail)
        weights = self.gate(torch.cat([head, tail], dim=1)).softmax(dim=1)
        return self.refine(head * weights[:, :1] + tail * weights[:, 1:])
