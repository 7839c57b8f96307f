"""Runs a model's networks on batches of windows."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from nnunet_ext.devices import mixed_precision
from nnunet_ext.errors import UserError

_PIXELS_A_BATCH = {"cuda": 2**21, "mps": 2**19, "cpu": 2**17}


class Backend:
    """Half precision on CUDA, as in nnU-Net, and fp32 elsewhere."""

    def __init__(
        self,
        networks: Sequence[nn.Module],
        device: torch.device,
        patch_size: tuple[int, int],
        batch_size: int | None = None,
    ) -> None:
        self.device = device
        self.batch_size = batch_size or max(1, _PIXELS_A_BATCH[device.type] // (patch_size[0] * patch_size[1]))
        self._layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
        self._networks = [network.to(device, memory_format=self._layout) for network in networks]  # type: ignore[call-overload]

    @torch.inference_mode()
    def logits(self, windows: Tensor, mirror_axes: Sequence[int]) -> Tensor:
        """(windows, folds, outputs, height, width), as the mean over every combination of `mirror_axes`."""
        while True:
            try:
                return torch.cat([self._mirrored(batch, mirror_axes) for batch in windows.split(self.batch_size)])
            except torch.OutOfMemoryError as error:
                if self.batch_size == 1:
                    raise UserError("The GPU has no room for even one window. Free it, or use --device cpu.") from error
                self.batch_size = max(1, min(self.batch_size, len(windows)) // 2)
            torch.cuda.empty_cache()

    def _mirrored(self, batch: Tensor, mirror_axes: Sequence[int]) -> Tensor:
        batch = batch.to(self.device, memory_format=self._layout)
        axes = [axis - 2 for axis in mirror_axes]
        flips = [flip for count in range(1, len(axes) + 1) for flip in itertools.combinations(axes, count)]
        total = self._each_fold(batch)
        for flip in flips:
            total += self._each_fold(batch.flip(flip)).flip(flip)
        return total / (1 + len(flips))

    def _each_fold(self, batch: Tensor) -> Tensor:
        with mixed_precision(self.device) if self.device.type == "cuda" else nullcontext():
            return torch.stack([network(batch).float() for network in self._networks], dim=1)
