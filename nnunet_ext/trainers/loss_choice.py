"""The loss that a recipe names. Each takes a list of outputs, and one target of the first one's size."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.losses.htnet import HTNetLoss, main_loss
from nnunet_ext.losses.targets import IGNORED
from nnunet_ext.recipes.schema import Loss


class DeeplySupervised(nn.Module):
    """`term` under nnU-Net's deep-supervision weights, with targets sampled to the size of each output.

    Without `is_deep`, only the first output counts.
    """

    def __init__(self, term: Callable[[Tensor, Tensor], Tensor], is_deep: bool = True) -> None:
        super().__init__()
        self.term, self.is_deep = term, is_deep

    def forward(self, outputs: Sequence[Tensor], target: Tensor) -> Tensor:
        weights = [0.5**scale for scale in range(len(outputs))]
        if not self.is_deep:
            # The other heads get a gradient of 0, since DDP needs one.
            weights[1:] = [0] * (len(outputs) - 1)
        elif len(outputs) > 1:
            # nnU-Net leaves the coarsest output out, but DDP needs a gradient for its head.
            weights[-1] = 1e-6
        terms = [
            weight * self.term(output, _sampled(target, output))
            for weight, output in zip(weights, outputs, strict=True)
        ]
        return torch.stack(terms).sum() / sum(weights)


def _sampled(target: Tensor, output: Tensor) -> Tensor:
    if target.shape[2:] == output.shape[2:]:
        return target
    return functional.interpolate(target.float(), output.shape[2:], mode="nearest-exact")


class DiceAndEntropy(nn.Module):
    """nnU-Net's Dice plus cross-entropy, without its wait for a GPU to learn whether all pixels are ignored.

    On the [0, z] of a one-logit network, it is Dice plus binary cross-entropy of z. It takes soft labels too.
    """

    def __init__(self, batch_dice: bool, ddp: bool, dice_weight: float = 1.0) -> None:
        super().__init__()
        self.dice_weight = dice_weight
        self.dice = MemoryEfficientSoftDiceLoss(partial(torch.softmax, dim=1), batch_dice, False, 1e-5, ddp)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if target.shape[1] == 1:
            dice = self.dice(logits, target.clamp_min(0), loss_mask=target != IGNORED)
            return self.dice_weight * dice + main_loss(logits, target, foreground_weight=1)
        counted = target.sum(1, keepdim=True)
        dice = self.dice(logits, target / counted.clamp_min(1e-8), loss_mask=counted)
        entropy = -(logits.log_softmax(1) * target).sum() / counted.sum().clamp_min(1e-8)
        return self.dice_weight * dice + entropy


def build_loss(settings: Loss, batch_dice: bool, ddp: bool) -> nn.Module:
    """The loss of a configured recipe's `[loss]`."""
    assert settings.foreground_weight != "auto"
    if settings.name == "htnet":
        return HTNetLoss(settings.foreground_weight, settings.head_weight, settings.tail_weight)
    if settings.name == "weighted_ce":
        weighted = partial(main_loss, foreground_weight=settings.foreground_weight)
        return DeeplySupervised(weighted, settings.deep_supervision)
    return DeeplySupervised(DiceAndEntropy(batch_dice, ddp, settings.dice_weight), settings.deep_supervision)
