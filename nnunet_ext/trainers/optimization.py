"""Optimisers and learning-rate schedules from a recipe."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from nnunet_ext.recipes.schema import Optimizer, Recipe

_POLYNOMIAL_EXPONENT = 0.9


def build_optimizer(parameters: Iterable[nn.Parameter], settings: Optimizer) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    rate, decay = settings.learning_rate, settings.weight_decay
    if settings.name == "sgd":
        return torch.optim.SGD(trainable, rate, momentum=settings.momentum, nesterov=True, weight_decay=decay)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(trainable, rate, weight_decay=decay)


@dataclass(frozen=True)
class EpochSchedule:
    """A function of the epoch alone, because nnU-Net does not save a scheduler's state."""

    optimizer: torch.optim.Optimizer
    recipe: Recipe

    def step(self, epoch: int) -> None:
        elapsed = epoch / self.recipe.epochs
        if self.recipe.schedule.name == "cosine":
            left = (1 + math.cos(math.pi * elapsed)) / 2
        else:
            left = (1 - elapsed) ** _POLYNOMIAL_EXPONENT
        floor = self.recipe.schedule.minimum_learning_rate
        for group in self.optimizer.param_groups:
            group["lr"] = floor + (self.recipe.optimizer.learning_rate - floor) * left
