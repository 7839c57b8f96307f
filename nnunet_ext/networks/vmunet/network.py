"""The encoder and decoder, whose maps are (batch, rows, columns, channels)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.blocks import ClassHeads
from nnunet_ext.networks.vmunet.block import VSSBlock


class _Merging(nn.Module):
    """Halves the size, and doubles the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.linear = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, cells: Tensor) -> Tensor:
        squares = cells.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
        return self.linear(self.norm(squares.flatten(3)))


class _Expanding(nn.Module):
    """Multiplies the size by `factor`, and divides the width by it."""

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.linear = nn.Linear(width, factor * width, bias=False)
        self.norm = nn.LayerNorm(width // factor)

    def forward(self, cells: Tensor) -> Tensor:
        squares = self.linear(cells).unflatten(3, (self.factor, self.factor, -1))
        return self.norm(squares.transpose(2, 3).flatten(3, 4).flatten(1, 2))


def _stages(widths: Sequence[int], depths: Sequence[int], states: int, first: float, last: float) -> nn.ModuleList:
    """A stage of blocks for each width. The chance of dropping a block goes evenly from `first` to `last`."""
    chances = iter(torch.linspace(first, last, sum(depths), device="cpu").tolist())
    return nn.ModuleList(
        nn.Sequential(*(VSSBlock(width, states, next(chances)) for _ in range(depth)))
        for width, depth in zip(widths, depths, strict=True)
    )


class VMUNet(SegmentationNetwork):
    """A U-Net of state-space blocks from 1/4 to 1/32, with added skips, one output and no pretrained weights."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        single_logit: bool = False,
        width: int = 96,
        depths: tuple[int, int, int, int] = (2, 2, 2, 2),
        decoder_depths: tuple[int, int, int, int] = (2, 2, 2, 1),
        states: int = 16,
        drop_path: float = 0.2,
    ) -> None:
        super().__init__(stride=32, deep_supervision=deep_supervision)
        # The last LayerNorm is over a quarter of the width, and would leave only a sign of two channels.
        if width < 16 or width % 4:
            raise ValueError(f"width must be a multiple of 4 from 16 on, such as {max(16, width + -width % 4)}")
        if states < 1 or min(*depths, *decoder_depths) < 0 or not 0 <= drop_path < 1:
            raise ValueError("states must be 1 or more, depths 0 or more, and drop_path from 0 to below 1")
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.embedding = nn.Conv2d(input_channels, width, 4, stride=4)
        self.embedding_norm = nn.LayerNorm(width)
        self.encoder = _stages(widths, depths, states, 0, drop_path)
        self.mergings = nn.ModuleList(map(_Merging, widths[:-1]))
        self.decoder = _stages(widths[::-1], decoder_depths, states, drop_path, 0)
        self.expandings = nn.ModuleList(_Expanding(each, 2) for each in widths[:0:-1])
        self.last_expanding = _Expanding(width, 4)
        self.heads = ClassHeads([width // 4], num_classes, single_logit)

    def logits(self, image: Tensor) -> list[Tensor]:
        cells = self.embedding_norm(self.embedding(self.scale_input(image)).permute(0, 2, 3, 1))
        cells = self.encoder[0](cells)
        skips = []
        for scale, merging in enumerate(self.mergings, start=1):
            skips.append(merging(cells))
            cells = self.encoder[scale](skips[-1])
        cells = self.decoder[0](cells)
        for scale, expanding in enumerate(self.expandings, start=1):
            cells = self.decoder[scale](expanding(cells + skips.pop()))
        return self.heads(self.last_expanding(cells).permute(0, 3, 1, 2))
