"""Lets a process's threads share a network. Slides take turns with it, and small images share batches."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nnunet_ext.inference.backend import Backend, Outputs

# Held by whoever runs a network. Engines are not made for several threads.
network_turn = threading.Lock()
# Few, since a batch that is not full costs as much as a full one.
_PIXELS_A_BATCH = 2**20


@dataclass(frozen=True, eq=False)
class _Request:
    """One image's windows. Requests of the same `kind` can share a batch."""

    windows: Tensor
    kind: tuple[object, ...]
    outputs: Future[Outputs] = field(default_factory=Future)


_waiting: list[_Request] = []


class SharedBackend(Backend):
    """A back end for one small image, whose windows run together with those that other threads are waiting with.

    A GPU chooses its kernels, and so its rounding, by the size of a batch. Every batch is therefore filled to one size,
    and an image gets the same logits in any company. A CPU gains nothing from batches, so there images take turns.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.engines, backend.device, backend.batch_size)
        self._backend, self.joins_images = backend, backend.device.type != "cpu"

    @torch.inference_mode()
    def run(self, windows: Tensor, mirror_axes: Sequence[int], cores: slice | None = None) -> Outputs:
        if not self.joins_images:
            with network_turn:
                return self._backend.run(windows, mirror_axes, cores)
        request = _Request(windows, (self._backend, tuple(mirror_axes), windows.shape[1:], windows.dtype))
        _waiting.append(request)
        with network_turn:
            if not request.outputs.done():
                self._serve([other for other in _waiting.copy() if other.kind == request.kind], mirror_axes, cores)
        return request.outputs.result()

    def _serve(self, requests: list[_Request], mirror_axes: Sequence[int], cores: slice | None) -> None:
        for request in requests:
            _waiting.remove(request)
        try:
            counts = [len(request.windows) for request in requests]
            windows = torch.cat([request.windows.to(self.device) for request in requests])
            size = max(1, min(self._backend.batch_size, _PIXELS_A_BATCH // windows[0, 0].numel()))
            filled = torch.cat([windows, windows[-1:].expand(-len(windows) % size, -1, -1, -1)])
            outputs = Outputs.joined([self._backend.run(batch, mirror_axes, cores) for batch in filled.split(size)])
            logits, figures = (tensor[: len(windows)].split(counts) for tensor in outputs)
            for request, *own in zip(requests, logits, figures, strict=True):
                request.outputs.set_result(Outputs(*own))
        except BaseException as error:
            for request in requests:
                request.outputs.set_exception(error)
