"""How far a model's folds agree, from a sample of each window's pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnunet_ext.inference.windows import labels_of
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.cleanup import Cleanup

_STEP = 8
_MIN_MARKED_SHARE = 0.05


def class_of(logits: Tensor, card: ModelCard, cleanup: Cleanup | None) -> Tensor:
    """Each pixel's class, with border labels merged into their class."""
    labels, outputs = labels_of(logits, card, cleanup)
    return outputs if card.has_borders else labels


def sample_of(logits: Tensor) -> Tensor:
    """Some of each window's pixels, as (windows, folds, outputs, pixels)."""
    return logits[..., ::_STEP, ::_STEP].flatten(3).clone()


def marked_and_dissenting(samples: Sequence[Tensor], card: ModelCard, cleanup: Cleanup | None) -> list[float]:
    """The share of pixels that any fold marks, and the share on which one dissents, summed over the windows."""
    by_fold = torch.cat(list(samples)).movedim(0, 2)
    agreed = class_of(by_fold.mean(0), card, cleanup)
    own = torch.stack([class_of(fold, card, cleanup) for fold in by_fold])
    return torch.stack([(own > 0) | (agreed > 0), own != agreed]).float().mean((1, 3)).sum(1).tolist()


def disagreement(marked: float, dissenting: float, windows: int) -> float:
    """The share of marked pixels on which a fold dissents. A few specks do not count as all that is marked."""
    return round(dissenting / max(marked, _MIN_MARKED_SHARE * windows, 1e-9), 4)
