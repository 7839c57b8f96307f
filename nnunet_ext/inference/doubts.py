"""How sure a model is in each window, and how far its folds agree, from a sample of the window's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnunet_ext.inference.windows import labels_of, probabilities_of
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.slides.geometry import Box

_STEP = 8
_LEAST_MARKED_SHARE = 0.05


def class_of(logits: Tensor, card: ModelCard, cleanup: Cleanup | None) -> Tensor:
    """Folds that differ only on where a border lies agree."""
    labels, outputs = labels_of(logits, card, cleanup)
    return outputs if card.has_borders else labels


def sample_of(logits: Tensor) -> Tensor:
    """(folds, outputs, pixels), from one window's (folds, outputs, height, width)."""
    return logits[..., ::_STEP, ::_STEP].flatten(2).clone()


def doubts_of(samples: Sequence[Tensor], card: ModelCard, cleanup: Cleanup | None) -> Tensor:
    """A row for each window's sample, as `Doubts` has them after the box."""
    by_fold = torch.stack(list(samples), dim=2)
    # Folds that are each sure of something else give a mean that is sure of nothing.
    likelihoods = torch.stack([probabilities_of(fold, card) for fold in by_fold]).mean(0)
    sureness = torch.maximum(likelihoods, 1 - likelihoods).amin(0) if card.region_labels else likelihoods.amax(0)
    agreed = class_of(by_fold.mean(0), card, cleanup)
    own = torch.stack([class_of(fold, card, cleanup) for fold in by_fold])
    marked, dissenting = ((own > 0) | (agreed > 0)).float().mean(0), (own != agreed).float().mean(0)
    return torch.stack([1 - sureness, marked, dissenting, *likelihoods]).mean(2).T


def save_doubts(work: Path, block: Box, windows: Sequence[Box], rows: Tensor) -> None:
    boxes = [(window.left, window.top, window.width, window.height) for window in windows]
    np.save(work / f"doubts_{block.left}_{block.top}.npy", np.column_stack([boxes, rows.cpu().numpy()]))


@dataclass(frozen=True)
class Doubts:
    """`rows` has a window's box and its doubt; the shares of it that any fold marks and that folds dissent on; and the
    share of each class. They are in an order that does not depend on the blocks.
    """

    rows: NDArray[np.float64]

    @classmethod
    def saved_in(cls, work: Path) -> "Doubts":
        saved = [np.load(file) for file in work.glob("doubts_*.npy")]
        rows = np.concatenate(saved) if saved else np.empty((0, 7))
        return cls(rows[np.lexsort(rows[:, :2].T)])

    def box(self, number: int) -> Box:
        return Box(*map(int, self.rows[number, :4]))

    @property
    def doubt(self) -> NDArray[np.float64]:
        """One minus the probability of the likeliest class."""
        return self.rows[:, 4]

    @property
    def class_shares(self) -> NDArray[np.float64]:
        return self.rows[:, 7:]

    @property
    def disagreement(self) -> float:
        """Over all windows. Dissent over a few specks is not taken for dissent over all."""
        marked, dissenting = self.rows[:, 5:7].sum(axis=0).tolist()
        return round(dissenting / max(marked, _LEAST_MARKED_SHARE * len(self.rows), 1e-9), 4)
