"""A quicker gradient for large depthwise kernels on a CPU, such as ConvNeXt's.

oneDNN has no fast kernel for the gradient of their weights, which then takes a third of a training step. That gradient
is itself a depthwise convolution, of the input with the output's gradient, and as such runs ten times as fast.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The output's gradient serves as a kernel, which pays only up to this many pixels.
_MAX_PIXELS = 64 * 64


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
        context.save_for_backward(maps, weight)
        context.padding = padding
        return functional.conv2d(maps, weight, bias, padding=padding, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        (maps, weight), padding = context.saved_tensors, context.padding
        batch, channels, height, width = maps.shape
        of_maps = of_bias = None
        if context.needs_input_grad[0]:
            of_maps = functional.conv_transpose2d(gradient, weight, padding=padding, groups=channels)
        if context.needs_input_grad[2]:
            of_bias = gradient.sum((0, 2, 3))
        # One image whose channels are those of all samples, with the channels last in memory.
        stacked = maps.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
        kernels = gradient.reshape(batch * channels, 1, *gradient.shape[2:])
        of_weight = functional.conv2d(stacked, kernels, padding=padding, groups=batch * channels)
        return of_maps, of_weight.reshape(batch, *weight.shape).sum(0), of_bias, None


class _DepthwiseConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        learns = self.training and torch.is_grad_enabled() and self.weight.requires_grad
        if not (learns and input.is_cpu and input.shape[2] * input.shape[3] <= _MAX_PIXELS):
            return super().forward(input)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Convolution.apply(input.to(dtype), self.weight.to(dtype), bias, self.padding)


def quicken_depthwise_gradients(network: nn.Module) -> None:
    """Makes the network's large depthwise convolutions learn faster on a CPU. Weights and outputs stay as they are."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.groups == layer.in_channels == layer.out_channels
            and min(layer.kernel_size) > 3
            and layer.stride == layer.dilation == (1, 1)
            and layer.padding_mode == "zeros"
            and not isinstance(layer.padding, str)
        ):
            layer.__class__ = _DepthwiseConv2d
