"""Runs one network in torch."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from nnunet_ext.runtime.devices import memory_layout, mixed_precision, precision

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class TorchEngine:
    """Runs a network on any device.

    Half precision on CUDA, unless `exact`, and fp32 elsewhere. It never compiles: that takes longer than most slides
    do, and would make results depend on the size of the job.
    """

    def __init__(self, network: nn.Module, device: torch.device, exact: bool = False) -> None:
        self._device, self._is_half = device, device.type == "cuda" and not exact
        self._network = network.to(device, memory_format=memory_layout(device))  # type: ignore[call-overload]
        self.name = f"torch {_NAMES[precision(device) if self._is_half else torch.float32]}"

    def __call__(self, windows: Tensor) -> Tensor:
        autocast = mixed_precision(self._device) if self._is_half else nullcontext()
        # By default, cuDNN rounds fp32 factors to ten bits. After a training, it also times its kernels for each shape.
        with autocast, cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            logits: Tensor = self._network(windows.contiguous(memory_format=memory_layout(self._device)))
        return logits.float()
