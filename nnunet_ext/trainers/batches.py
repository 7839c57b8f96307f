"""Training and validation batches from nnU-Net's preprocessed cases.

nnU-Net's own loader lets crops run over a case's edge and teaches the padding as background. It also
cannot make one pass over the data, or cover a validation fold exactly once.
"""

import itertools
import math
import sys
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from nnunet_ext.losses.targets import IGNORED
from nnunet_ext.recipes.schema import SegmentationAugmentation
from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.slides.geometry import Box
from nnunet_ext.trainers.augmentation import transformed
from nnunet_ext.trainers.warping import Warp

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Window:
    """A patch of one case. Its first `seen_rows` and `seen_columns` belong to a neighbouring window."""

    case: str
    plane: int
    top: int
    left: int
    seen_rows: int = 0
    seen_columns: int = 0


@dataclass(frozen=True)
class Shard:
    """One process's part of each batch under DDP."""

    batch_size: int
    rank: int = 0
    world_size: int = 1

    def of(self, step: int) -> range:
        """The positions in the epoch of this process's samples of batch `step`."""
        return range(step * self.batch_size + self.rank, (step + 1) * self.batch_size, self.world_size)


@dataclass(frozen=True)
class Patches:
    """Cuts patches of one size from preprocessed cases, and stacks them into batches."""

    cases: nnUNetBaseDataset
    size: tuple[int, int]
    ignore_label: int | None

    def cut(self, data: Any, labels: Any, window: Window, warp: Warp | None = None) -> tuple[Tensor, Tensor]:
        """The image and the target in `window`. Pixels that do not count are `IGNORED`."""
        case = Box(0, 0, data.shape[3], data.shape[2])
        patch = Box(window.left, window.top, self.size[1], self.size[0]).overlap(case)
        rows, columns = (warp.source(patch, case) if warp else patch).within(case)
        image = torch.as_tensor(data[:, window.plane, rows, columns], dtype=torch.float32)
        # nnU-Net marks black background as -1, but scores it as background.
        target = torch.tensor(labels[:, window.plane, rows, columns], dtype=torch.int16).clamp_min_(0)
        if self.ignore_label is not None:
            target[target == self.ignore_label] = IGNORED
        target[:, : window.seen_rows] = IGNORED
        target[:, :, : window.seen_columns] = IGNORED
        return warp.applied(image, target, patch) if warp else (image, target)

    def collate(self, samples: Iterable[tuple[Tensor, Tensor]]) -> Batch:
        """Stacks a batch. Small cases are padded as nnU-Net does when it predicts: with zeros, on both sides."""
        images, targets = [], []
        for image, target in samples:
            rows, columns = self.size[0] - image.shape[1], self.size[1] - image.shape[2]
            margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
            images.append(functional.pad(image, margins) if any(margins) else image)
            targets.append(functional.pad(target, margins, value=IGNORED) if any(margins) else target)
        return {"data": torch.stack(images), "target": torch.stack(targets)}


@dataclass(frozen=True)
class TrainingBatches(Dataset[Batch]):
    """Random, augmented batches. Each depends only on `seed` and its step, so a resumed run sees the same data.

    Cases come in shuffled passes, and each epoch starts a new pass.
    """

    patches: Patches
    shard: Shard
    steps_per_epoch: int
    foreground_share: float
    transform: BasicTransform
    seed: int
    warps: SegmentationAugmentation | None = None

    def __getitem__(self, step: int) -> Batch:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        names = self.patches.cases.identifiers
        orders: dict[int, Any] = {}
        samples = []
        for position in self.shard.of(step_in_epoch):
            lap, index = divmod(position, len(names))
            if lap not in orders:
                orders[lap] = np.random.default_rng([self.seed, 0, epoch, lap]).permutation(len(names))
            samples.append(
                self._sample(names[orders[lap][index]], np.random.default_rng([self.seed, 1, epoch, position]))
            )
        return self.patches.collate(samples)

    def _sample(self, case: str, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        data, labels, _, properties = self.patches.cases.load_case(case)
        window = self._window(case, data.shape[1:], properties["class_locations"], generator)
        warp = Warp.drawn(self.warps, generator) if self.warps else None
        return transformed(self.transform, *self.patches.cut(data, labels, window, warp), generator)

    def _window(
        self, case: str, shape: tuple[int, ...], locations: dict[Any, Any], generator: np.random.Generator
    ) -> Window:
        # With an ignore label, nnU-Net lists all annotated pixels under a tuple of labels.
        classes = [points for key, points in locations.items() if len(points) and not isinstance(key, tuple)]
        annotated = [points for key, points in locations.items() if len(points) and isinstance(key, tuple)]
        wanted = classes if classes and generator.random() < self.foreground_share else annotated
        size = np.array(self.patches.size)
        last = np.maximum(np.array(shape[1:]) - size, 0)
        if not wanted:
            top, left = generator.integers(last + 1)
            return Window(case, int(generator.integers(shape[0])), int(top), int(left))
        points = wanted[generator.integers(len(wanted))]
        _, plane, *point = points[generator.integers(len(points))]
        top, left = np.clip(point - size // 2, 0, last)
        return Window(case, int(plane), int(top), int(left))


class ValidationBatches(Dataset[Batch]):
    """Batches of the same windows every epoch: each pixel of the fold once, or a fixed sample of `limit` batches."""

    def __init__(self, patches: Patches, shard: Shard, limit: int | None) -> None:
        self.patches = patches
        self.shard = shard
        self.windows = [window for case in patches.cases.identifiers for window in self._windows_of(case)]
        if limit is not None and limit * shard.batch_size < len(self.windows):
            kept = np.random.default_rng(0).choice(len(self.windows), limit * shard.batch_size, replace=False)
            self.windows = [self.windows[index] for index in sorted(kept)]

    def _windows_of(self, case: str) -> list[Window]:
        _, planes, height, width = self.patches.cases.load_case(case)[0].shape
        rows, columns = _starts(height, self.patches.size[0]), _starts(width, self.patches.size[1])
        return [
            Window(case, plane, top, left, seen_rows, seen_columns)
            for plane, (top, seen_rows), (left, seen_columns) in itertools.product(range(planes), rows, columns)
        ]

    def __len__(self) -> int:
        return math.ceil(len(self.windows) / self.shard.batch_size)

    def __getitem__(self, step: int) -> Batch:
        # DDP needs batches of one size in every process, so the last is filled with windows that count nowhere.
        filler = Window(self.windows[0].case, 0, 0, 0, seen_rows=self.patches.size[0])
        windows = [
            self.windows[position] if position < len(self.windows) else filler for position in self.shard.of(step)
        ]
        loaded = [self.patches.cases.load_case(window.case) for window in windows]
        return self.patches.collate(
            self.patches.cut(case[0], case[1], window) for case, window in zip(loaded, windows, strict=True)
        )


def _starts(length: int, size: int) -> list[tuple[int, int]]:
    """Where windows start, and by how much each was pushed back to stay inside."""
    last = max(length - size, 0)
    return [(min(start, last), start - min(start, last)) for start in range(0, length, size)]


def loader_workers(device: torch.device) -> int:
    """How many processes make batches. On a CPU, the network needs the cores far more than they do."""
    allowed: int = get_allowed_n_proc_DA()
    return min(allowed, usable_cores() // 8) if device.type == "cpu" else allowed


def stream(batches: Dataset[Batch], steps: Iterable[int], workers: int, pin: bool) -> Generator[Batch, None, None]:
    """Yields the batches of `steps`, made by `workers` processes. Closing the generator ends them."""
    yield from DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        # Other ways of starting would run the caller's script again.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=pin,
        generator=torch.Generator(),
    )
