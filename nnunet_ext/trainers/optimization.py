"""Optimisers and learning-rate schedules from a recipe."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nnunet_ext.recipes.schema import Optimizer, Training

_POLYNOMIAL_EXPONENT = 0.9
_SHARE = "share_of_rate"


def build_optimizer(
    parameters: Iterable[nn.Parameter],
    settings: Optimizer,
    encoder: Iterable[nn.Parameter] = (),
    encoder_rate: float = 1,
) -> torch.optim.Optimizer:
    """The optimiser of a recipe. Parameters that are in `encoder` learn at `encoder_rate` of the learning rate."""
    trainable = [each for each in parameters if each.requires_grad]
    slower = set(map(id, encoder))
    groups: list[dict[str, Any]] = [{"params": [each for each in trainable if id(each) not in slower]}]
    if fine_tuned := [each for each in trainable if id(each) in slower]:
        groups.append({"params": fine_tuned, _SHARE: encoder_rate})
    rate, decay = settings.learning_rate, settings.weight_decay
    # A fused step goes over each tensor once, and skips gradients that are not finite without asking the host.
    fused = trainable[0].device.type != "mps" or None
    if settings.name == "sgd":
        return torch.optim.SGD(groups, rate, settings.momentum, nesterov=True, weight_decay=decay, fused=fused)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(groups, rate, weight_decay=decay, fused=fused)


@dataclass(frozen=True)
class EpochSchedule:
    """Sets the learning rate from the epoch alone, because nnU-Net does not save a scheduler's state.

    The rate rises from 0 over the first `warm_up` share of the training.
    """

    optimizer: torch.optim.Optimizer
    recipe: Training
    warm_up: float = 0

    def step(self, epoch: float) -> None:
        """Sets the rate for `epoch`, which may have a fraction."""
        elapsed = epoch / self.recipe.epochs
        if self.recipe.schedule.name == "cosine":
            left = (1 + math.cos(math.pi * elapsed)) / 2
        elif self.recipe.schedule.name == "polynomial":
            left = (1 - elapsed) ** _POLYNOMIAL_EXPONENT
        else:
            left = 1
        floor = self.recipe.schedule.minimum_learning_rate
        rate = floor + (self.recipe.optimizer.learning_rate - floor) * left
        if elapsed < self.warm_up:
            rate *= elapsed / self.warm_up
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get(_SHARE, 1)
