"""nnWNet (Zhou et al., CVPR 2025): a local path shaped like a W, with global bridges between its passes."""

import torch
from torch import Tensor, nn

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.blocks import ClassHeads


def _conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, bias: bool = True) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=bias), nn.BatchNorm2d(outputs)]


def _plain(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_conv_norm(inputs, outputs), nn.GELU())


def _down(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_conv_norm(inputs, outputs, stride=2, bias=False), nn.GELU())


def _up(inputs: int, outputs: int) -> nn.Sequential:
    upsample = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    return nn.Sequential(upsample, *_conv_norm(inputs, outputs, bias=False), nn.GELU())


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_plain(inputs, outputs), *_conv_norm(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Sequential(*_conv_norm(inputs, outputs, kernel=1))
        self.activation = nn.GELU()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.body(features) + self.shortcut(features))


class _Bridge(nn.Module):
    """A transformer block that mixes tokens by pooling."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(inputs, width, 3, padding=1)
        self.mixer_norm = nn.GroupNorm(1, width)
        self.pool = nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False)
        self.mlp = nn.Sequential(
            nn.GroupNorm(1, width), nn.Conv2d(width, 4 * width, 1), nn.GELU(), nn.Conv2d(4 * width, width, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        features = self.embed(features)
        normed = self.mixer_norm(features)
        features = features + (self.pool(normed) - normed)
        return features + self.mlp(features)


class _Step(nn.Module):
    """Joins the local map with its scale's last bridge, leaves a new bridge, and moves on to the next scale."""

    def __init__(self, scale: int, bridge: nn.Module | None, *local: nn.Module) -> None:
        super().__init__()
        self.scale = scale
        self.bridge = bridge
        self.local = nn.Sequential(*local)

    def forward(self, features: Tensor, bridges: dict[int, Tensor]) -> Tensor:
        if self.scale in bridges:
            features = torch.cat([features, bridges[self.scale]], dim=1)
        if self.bridge is not None:
            bridges[self.scale] = self.bridge(features)
        return self.local(features)


class WNet(SegmentationNetwork):
    """nnWNet. Under deep supervision it returns logits at 1, 1/2, 1/4, 1/8 and 1/16."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        widths: tuple[int, int, int, int, int] = (16, 32, 64, 128, 256),
    ) -> None:
        super().__init__(stride=16, deep_supervision=deep_supervision)
        if min(widths) < 2:
            raise ValueError("each of widths must be 2 or more")
        local = widths
        half = [width // 2 for width in widths]
        joined = [width + width // 2 for width in widths]
        # The coarsest scale has no bridge yet when the second pass starts.
        second = [*joined[:4], local[4]]
        falling, rising = range(4), range(4, 0, -1)

        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.stem = nn.Sequential(_plain(input_channels, local[0]), _plain(local[0], local[0]))
        self.bridging_passes = nn.ModuleList(
            [
                _Step(s, _Bridge(local[s], half[s]), _plain(local[s], local[s]), _down(local[s], local[s + 1]))
                for s in falling
            ]
            + [
                _Step(s, _Bridge(second[s], half[s]), _Residual(second[s], local[s]), _up(local[s], local[s - 1]))
                for s in rising
            ]
            + [
                _Step(s, _Bridge(joined[s], half[s]), _Residual(joined[s], local[s]), _down(local[s], local[s + 1]))
                for s in falling
            ]
        )
        self.last_pass = nn.ModuleList(
            _Step(s, None, _Residual(joined[s], local[s]), _up(local[s], local[s - 1])) for s in rising
        )
        self.last_step = _Step(0, None, _Residual(joined[0], local[0]))
        self.heads = ClassHeads(local, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, a=1e-2)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def logits(self, image: Tensor) -> list[Tensor]:
        features = self.stem(self.scale_input(image))
        bridges: dict[int, Tensor] = {}
        for step in self.bridging_passes:
            features = step(features, bridges)
        coarse: list[Tensor] = []
        for step in self.last_pass:
            coarse.insert(0, features)
            features = step(features, bridges)
        return self.heads(self.last_step(features, bridges), *(coarse if self.deep_supervision else []))
