"""Targets are (batch, 1, height, width) class numbers. `IGNORED` marks pixels that count nowhere."""

from torch import Tensor

IGNORED = -1


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Zero, and still differentiable, where every weight is zero."""
    return (values * weights).sum() / weights.sum().clamp_min(1e-8)
