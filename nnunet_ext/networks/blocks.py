"""Layers that several networks use."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def recomputed(block: Callable[..., Any], *inputs: Any, above: int = 2**25) -> Any:
    """Runs `block`, and again in the backward pass to save memory if the first input has more values than `above`.

    The gradients are the same. BatchNorm's running statistics see such a batch twice.
    """
    if torch.is_grad_enabled() and inputs[0].numel() > above:
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)


def conv_norm_act(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """A padded convolution, BatchNorm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    """U-Net's block: two 3 x 3 convolutions, each with BatchNorm and ReLU."""
    return nn.Sequential(conv_norm_act(inputs, outputs), conv_norm_act(outputs, outputs))


class PooledEncoder(nn.Module):
    """U-Net's encoder: a map for each of `widths`, from full size on, each half the size of the one before."""

    def __init__(self, input_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(double_conv(*pair) for pair in itertools.pairwise([input_channels, *widths]))

    def forward(self, image: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        for stage in self.stages:
            maps.append(stage(functional.max_pool2d(maps[-1], 2) if maps else image))
        return maps


def channel_means(features: Tensor) -> Tensor:
    """Global average pooling, to (batch, channels, 1, 1)."""
    # The gradient of `mean` comes in another memory layout than channels-last features, which is slow to add.
    return features.sum((2, 3), keepdim=True) / (features.shape[2] * features.shape[3])


def channel_bottleneck(channels: int, hidden: int) -> nn.Sequential:
    """The two layers of a channel attention, from `channels` to `hidden` and back."""
    return nn.Sequential(
        nn.Conv2d(channels, hidden, 1, bias=False),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden, channels, 1, bias=False),
    )


def reduced_width(channels: int) -> int:
    """A sixteenth of the channels. The floor keeps narrow networks alive and leaves 64 and more as they are."""
    return max(channels // 16, 4)


class SqueezeExcitation(nn.Module):
    """Weighs each channel by a function of all channel means (HT-Net, equations 1 to 3)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.excite = channel_bottleneck(channels, reduced_width(channels))

    def forward(self, features: Tensor) -> Tensor:
        return features * self.excite(channel_means(features)).sigmoid()


class ClassHeads(nn.Module):
    """A 1 x 1 convolution to class logits for each of `widths`.

    With `single_logit` a head computes one logit z and emits [0, z], whose softmax is the sigmoid of z.
    """

    def __init__(self, widths: Sequence[int], num_classes: int, single_logit: bool = False) -> None:
        super().__init__()
        if single_logit and num_classes != 2:
            raise ValueError(f"a single logit stands for 2 classes, not {num_classes}")
        self.single_logit = single_logit
        # nnU-Net's -pretrained_weights leaves out the layers of this name.
        self.seg_layers = nn.ModuleList(nn.Conv2d(width, 1 if single_logit else num_classes, 1) for width in widths)

    def forward(self, *maps: Tensor) -> list[Tensor]:
        outputs = [layer(features) for layer, features in zip(self.seg_layers, maps, strict=False)]
        return [torch.cat([torch.zeros_like(z), z], dim=1) for z in outputs] if self.single_logit else outputs
