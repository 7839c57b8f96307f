"""The U-Net decoder (HT-Net, equation 13 and table 3)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_ext.networks.blocks import double_conv


class Decoder(nn.Module):
    """From the bottleneck and the branches' maps to logits. The lists of widths run from coarse to fine."""

    def __init__(
        self,
        bottom: int,
        upsampled: Sequence[int],
        skips: Sequence[int],
        outputs: Sequence[int],
        num_classes: int,
    ) -> None:
        super().__init__()
        self.upsample = nn.ModuleList(
            nn.ConvTranspose2d(inputs, width, 2, stride=2)
            for inputs, width in zip([bottom, *outputs], upsampled, strict=False)
        )
        self.blocks = nn.ModuleList(
            double_conv(width + skip, output) for width, skip, output in zip(upsampled, skips, outputs, strict=True)
        )
        # nnU-Net's -pretrained_weights leaves out the layers of this name.
        self.seg_layers = nn.Sequential(nn.Conv2d(outputs[-1], num_classes, 1))

    def forward(self, features: Tensor, branches: Sequence[Sequence[Tensor]]) -> Tensor:
        for scale, upsample, block in zip((3, 2, 1, 0), self.upsample, self.blocks, strict=True):
            features = block(torch.cat([upsample(features), *(maps[scale] for maps in branches)], dim=1))
        return self.seg_layers(features)
