"""One encoder branch (HT-Net, tables 1 and 2)."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.blocks import conv_norm_act, double_conv


class Stage(nn.Module):
    """Two convolutions and an `attention`, with the projected input added if it is `residual`."""

    def __init__(self, inputs: int, outputs: int, attention: nn.Module, residual: bool) -> None:
        super().__init__()
        self.convolutions = double_conv(inputs, outputs)
        self.attention = attention
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if residual else None

    def forward(self, features: Tensor) -> Tensor:
        attended = self.attention(self.convolutions(features))
        return attended if self.shortcut is None else attended + self.shortcut(features)


class Branch(nn.Module):
    """An encoder of four stages. It gives their maps before pooling (1 to 1/8), then the pooled last one (1/16)."""

    def __init__(
        self,
        input_channels: int,
        widths: Sequence[int],
        attention: Callable[[int], nn.Module],
        residual: bool,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            Stage(inputs, outputs, attention(outputs), residual)
            for inputs, outputs in zip([input_channels, *widths], widths, strict=False)
        )

    def forward(self, features: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            maps.append(stage(features))
            features = functional.max_pool2d(maps[-1], 2)
        return [*maps, features]


def auxiliary_head(channels: int) -> nn.Sequential:
    """The layers that supervise a branch: one logit a pixel, whatever the number of classes."""
    return nn.Sequential(conv_norm_act(channels, channels // 4), nn.Conv2d(channels // 4, 1, 1))
