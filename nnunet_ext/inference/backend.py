"""Runs a model's folds on batches of windows, for whole slides, test sets and nuclei alike."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.errors import UserError
from nnunet_ext.inference.engines.choice import Engine, engines_for
from nnunet_ext.inference.engines.openvino_engine import OpenVinoEngine
from nnunet_ext.inference.features import Comparer, has_features, stained_cells
from nnunet_ext.models.model import Model
from nnunet_ext.models.training_features import read_training_features

# In working pixels. On CUDA that is 64 windows of the recommended model, which run four times as fast as 8.
_PIXELS_A_BATCH = {"cuda": 2**22, "mps": 2**19, "cpu": 2**17}
# Of a card's memory. A card with under 16 GiB gets smaller batches, which leave room for the blocks.
_BYTES_A_PIXEL = 2**12
# Streams wait for each other at the end of a batch, so each gets several windows.
_WINDOWS_A_STREAM = 8


class Outputs(NamedTuple):
    """What the folds make of some windows. `logits` are (windows, folds, outputs, height, width).

    `figures` are the folds' mean of what a `Comparer` gives, as (windows, 2), or (windows, 0) if no fold has one.
    """

    logits: Tensor
    figures: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Outputs"]) -> "Outputs":
        """The windows of all `parts`, in their order."""
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True))) if len(parts) > 1 else parts[0]


class Backend:
    """A model's folds, each in its engine on one device, and the number of windows that they take at a time.

    `comparers` are by the number of the engine, for those folds that have the features of their training images.
    """

    def __init__(self, engines: Sequence[Engine], device: torch.device, batch_size: int) -> None:
        self.engines, self.device, self.batch_size = engines, device, batch_size
        self.comparers: dict[int, Comparer] = {}

    @property
    def scale(self) -> int:
        """How many of the model's pixels lie along one working pixel, in which windows and logits are given."""
        return _scale_of(self.engines)

    @classmethod
    def for_model(
        cls, model: Model, device: torch.device, batch_size: int | None = None, exact: bool = False
    ) -> "Backend":
        """With the fastest engines for this device."""
        backend = cls.for_engines(engines_for(model, device, exact), model.card.patch_size, device, batch_size)
        if model.card.features and has_features(model.card):
            by_fold = enumerate(map(read_training_features, model.weights))
            backend.comparers = {number: Comparer(features, device) for number, features in by_fold if features}
        return backend

    @classmethod
    def for_engines(
        cls, engines: Sequence[Engine], patch_size: tuple[int, int], device: torch.device, batch_size: int | None = None
    ) -> "Backend":
        """With a batch size that suits the engines, unless one is given."""
        pixels = _PIXELS_A_BATCH[device.type]
        if device.type == "cuda":
            pixels = min(pixels, torch.cuda.get_device_properties(device).total_memory // _BYTES_A_PIXEL)
        suitable = max(1, pixels * _scale_of(engines) ** 2 // math.prod(patch_size))
        if isinstance(engines[0], OpenVinoEngine):
            suitable = engines[0].streams * min(_WINDOWS_A_STREAM, 4 * suitable)
        return cls(engines, device, batch_size or suitable)

    @torch.inference_mode()
    def run(self, windows: Tensor, mirror_axes: Sequence[int], cores: slice | None = None) -> Outputs:
        """Runs every fold on the windows, which are in working pixels.

        The logits are the mean over every combination of `mirror_axes`. 8-bit windows are taken to 0 to 1 on the
        device, to which they travel at a quarter of the size. With typed `cores`, each pass is first shifted so that
        its highest core is 0. That changes no probability, and lets an ensemble see what a dispute has cost the cores.
        """
        while True:
            try:
                batches = windows.split(self.batch_size)
                return Outputs.joined([self._mirrored(batch, mirror_axes, cores) for batch in batches])
            except torch.OutOfMemoryError as error:
                if self.batch_size == 1:
                    raise UserError("The GPU has no room for even one window. Free it, or use --device cpu.") from error
                self.batch_size = max(1, min(self.batch_size, len(windows)) // 2)
            torch.cuda.empty_cache()

    def _mirrored(self, batch: Tensor, mirror_axes: Sequence[int], cores: slice | None) -> Outputs:
        batch = _as_floats(batch.to(self.device))
        axes = [axis - 2 for axis in mirror_axes]
        flips = [flip for count in range(1, len(axes) + 1) for flip in itertools.combinations(axes, count)]
        total, figures = self._each_fold(batch, self.comparers, cores)
        for flip in flips:
            total = total + self._each_fold(batch.flip(flip), {}, cores).logits.flip(flip)
        return Outputs(total.div_(1 + len(flips)) if flips else total, figures)

    def _each_fold(self, batch: Tensor, comparers: dict[int, Comparer], cores: slice | None) -> Outputs:
        folds, figures, weights = [], [], None
        engine: Any
        for number, engine in enumerate(self.engines):
            logits, cells = engine.with_features(batch) if number in comparers else (engine(batch), None)
            folds.append(logits - logits[:, cores].amax(1, keepdim=True) if cores else logits)
            if cells is not None:
                weights = stained_cells(batch, cells.shape[2:]) if weights is None else weights
                figures.append(comparers[number](cells, weights))
        return Outputs(
            torch.stack(folds, dim=1) if len(folds) > 1 else folds[0].unsqueeze(1),
            torch.stack(figures).mean(0) if figures else batch.new_empty((len(batch), 0)),
        )


def _scale_of(engines: Sequence[Engine]) -> int:
    return int(getattr(engines[0], "scale", 1))


def _as_floats(batch: Tensor) -> Tensor:
    if batch.dtype != torch.uint8:
        return batch
    return torch.from_numpy(batch.numpy() / np.float32(255)) if batch.is_cpu else batch / 255
