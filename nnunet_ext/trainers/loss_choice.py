"""The loss that a recipe names. Each takes a list of outputs and one full-size target."""

from collections.abc import Sequence

import torch
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.losses.htnet import HTNetLoss
from nnunet_ext.losses.targets import IGNORED
from nnunet_ext.recipes.schema import Loss


class DiceAndEntropy(nn.Module):
    """nnU-Net's loss and deep-supervision weights, with targets sampled to the size of each output.

    On the `[0, z]` of a one-logit network, this is Dice plus binary cross-entropy of `z`.
    """

    def __init__(self, batch_dice: bool, ddp: bool) -> None:
        super().__init__()
        dice = {"batch_dice": batch_dice, "smooth": 1e-5, "do_bg": False, "ddp": ddp}
        self.term = DC_and_CE_loss(dice, {}, ignore_label=IGNORED, dice_class=MemoryEfficientSoftDiceLoss)

    def forward(self, outputs: Sequence[Tensor], target: Tensor) -> Tensor:
        weights = [0.5**scale for scale in range(len(outputs))]
        if len(outputs) > 1:
            # nnU-Net leaves the coarsest output out, but DDP needs a gradient for its head.
            weights[-1] = 1e-6
        terms = [
            weight * self.term(output, functional.interpolate(target.float(), output.shape[2:], mode="nearest-exact"))
            for weight, output in zip(weights, outputs, strict=True)
        ]
        return torch.stack(terms).sum() / sum(weights)


def build_loss(settings: Loss, batch_dice: bool, ddp: bool) -> nn.Module:
    if settings.name == "htnet":
        return HTNetLoss(settings.foreground_weight, settings.head_weight, settings.tail_weight)
    return DiceAndEntropy(batch_dice, ddp)
