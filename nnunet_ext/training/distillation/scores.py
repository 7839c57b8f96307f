"""A model's Dice and speed, to set beside those of a smaller or coarser one."""

import functools
import operator
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.evaluation.scoring import pooled_counts
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.cases import CasePredictions
from nnunet_ext.inference.windows import Blender
from nnunet_ext.models.model import Model
from nnunet_ext.models.seen import Seen, identities, read_seen

_TIMED_SIDE, _ROUNDS = 1536, 3


def seen_by(model: Model) -> Seen:
    """Whose tissue any of a model's folds was trained on."""
    return functools.reduce(operator.or_, (read_seen(model.folder, fold) for fold in model.card.folds))


def unseen_cases(dataset: RawDataset, seen: Seen, split: str) -> list[Reference]:
    """The cases of `split` that are not of the patients, slides or pixels in `seen`."""
    return [case for case in dataset.in_split(split) if not seen.includes(*identities(dataset, case.name))]


def training_images(dataset: RawDataset, seen: Seen) -> list[Path]:
    """The dataset's training images that are in `seen`."""
    return [path for case, path in dataset.training_images.items() if seen.includes(*identities(dataset, case))]


def counts_of(
    model: Model, dataset: RawDataset, cases: Sequence[Reference], device: torch.device, exact: bool = False
) -> overlap.Counts:
    """A model's counts of pixels, pooled over the cases with their weights, after its clean-up."""
    with tempfile.TemporaryDirectory() as scratch:
        predicted = CasePredictions(model, "trial", cases, parent=Path(scratch))
        predicted.complete(device, exact)
        return pooled_counts(cases, predicted.predictions, Rules.for_dataset(dataset, cases))


def speeds_of(models: Sequence[Model], device: torch.device) -> list[float]:
    """Each model's megapixels a second, with its own windows. They take turns, and the best round counts."""
    pixels = np.random.default_rng(0).integers(1, 256, (_TIMED_SIDE, _TIMED_SIDE, 3), dtype=np.uint8)
    blenders = [Blender(each.card, Backend.for_model(each, device), each.card.prediction.mirror) for each in models]

    def seconds(blender: Blender) -> float:
        started = time.perf_counter()
        blender.image_logits(pixels, blender.card.prediction.overlap).cpu()
        return time.perf_counter() - started

    rounds = [list(map(seconds, blenders)) for _ in range(_ROUNDS)]
    return [_TIMED_SIDE**2 / 1e6 / min(own) for own in zip(*rounds, strict=True)]
