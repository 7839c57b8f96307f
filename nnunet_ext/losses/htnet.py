"""HT-Net's division-based supervision (equations 14 to 18)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.losses.targets import IGNORED

HEAD_STEP = 8
TAIL_STAGE_WEIGHTS = (0.4, 0.3, 0.2, 0.1)
TAIL_FOREGROUND_WEIGHT = 5.0
TAIL_BACKGROUND_WEIGHT = 0.5


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Zero, and still differentiable, where every weight is zero."""
    return (values * weights).sum() / weights.sum().clamp_min(1e-8)


def pooled_foreground(target: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Which `step` x `step` cells hold any foreground, and for which cells that is known.

    A cell of background and ignored pixels is unknown, since the ignored ones may hide an object.
    """
    foreground = functional.max_pool2d((target > 0).float(), step, ceil_mode=True)
    has_ignored = functional.max_pool2d((target == IGNORED).float(), step, ceil_mode=True)
    return foreground, torch.maximum(foreground, 1 - has_ignored)


def main_loss(logits: Tensor, target: Tensor, foreground_weight: float) -> Tensor:
    """The main output's cross-entropy, as a mean in which foreground weighs more (equation 14)."""
    labels = target[:, 0].long()
    entropy = functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="none")
    return _weighted_mean(entropy, (labels == 0) + foreground_weight * (labels > 0))


def head_loss(logits: Tensor, target: Tensor) -> Tensor:
    """The head branch's loss for finding background, at 1/8 (equation 15)."""
    foreground, known = pooled_foreground(target, HEAD_STEP)
    entropy = functional.binary_cross_entropy_with_logits(logits.float(), 1 - foreground, reduction="none")
    return _weighted_mean(entropy, known)


def tail_loss(stages: Sequence[Tensor], target: Tensor) -> Tensor:
    """The tail branch's loss for finding foreground, summed from full size to 1/8 (equations 16 and 17)."""
    terms = []
    for stage, (logits, stage_weight) in enumerate(zip(stages, TAIL_STAGE_WEIGHTS, strict=True)):
        foreground, known = pooled_foreground(target, 2**stage)
        entropy = functional.binary_cross_entropy_with_logits(logits.float(), foreground, reduction="none")
        weights = torch.where(foreground > 0, TAIL_FOREGROUND_WEIGHT, TAIL_BACKGROUND_WEIGHT)
        terms.append(stage_weight * _weighted_mean(entropy, weights * known))
    return torch.stack(terms).sum()


class HTNetLoss(nn.Module):
    """The weighted sum of the three losses (equation 18). A network with one output gets the main loss alone."""

    def __init__(self, foreground_weight: float = 5.0, head_weight: float = 0.3, tail_weight: float = 0.4) -> None:
        super().__init__()
        self.foreground_weight = foreground_weight
        self.head_weight = head_weight
        self.tail_weight = tail_weight

    def forward(self, outputs: Sequence[Tensor], target: Tensor) -> Tensor:
        loss = main_loss(outputs[0], target, self.foreground_weight)
        if len(outputs) == 1:
            return loss
        head, *tail = outputs[1:]
        return loss + self.head_weight * head_loss(head, target) + self.tail_weight * tail_loss(tail, target)
