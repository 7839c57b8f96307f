"""Runs one network in torch."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from nnunet_ext.inference.features import WithFeatures
from nnunet_ext.runtime.devices import PRECISION_NAMES, memory_layout, mixed_precision, precision


def at_scale(network: Any, scale: int) -> nn.Module:
    """The network for windows that are shrunk by `scale` already, which must be 1 or its own."""
    assert scale == 1 or scale == network.scale
    shrunk: nn.Module = network.at_working_scale() if scale > 1 else network
    return shrunk


class TorchEngine:
    """Runs a network on any device.

    Half precision on CUDA, unless `exact`, and fp32 elsewhere. It never compiles: that takes longer than most slides
    do, and would make results depend on the size of the job. With a `scale`, the network is a `PretrainedNet` of that
    scale, and windows and logits are in its working pixels.
    """

    def __init__(self, network: nn.Module, device: torch.device, exact: bool = False, scale: int = 1) -> None:
        self.scale = scale
        self._device, self._is_half = device, device.type == "cuda" and not exact
        network = network.to(device, memory_format=memory_layout(device))  # type: ignore[call-overload]
        self._network = at_scale(network, scale)
        self.name = f"torch {PRECISION_NAMES[precision(device) if self._is_half else torch.float32]}"

    def __call__(self, windows: Tensor) -> Tensor:
        logits: Tensor = self._run(self._network, windows)
        return logits.float()

    def with_features(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the cells of the network's encoder."""
        logits, cells = self._run(WithFeatures(self._network), windows)
        return logits.float(), cells

    def _run(self, network: nn.Module, windows: Tensor) -> Any:
        autocast = mixed_precision(self._device) if self._is_half else nullcontext()
        # By default, cuDNN rounds fp32 factors to ten bits. After a training, it also times its kernels for each shape.
        with autocast, cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            return network(windows.contiguous(memory_format=memory_layout(self._device)))
