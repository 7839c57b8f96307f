"""The trainers that `-tr` can name."""

from nnunet_ext.networks import HTNet
from nnunet_ext.trainers.base import RecipeTrainer
from nnunet_ext.trainers.guarded import GuardedTrainer


class nnUNetTrainerHTNet(RecipeTrainer):
    network_class = HTNet
    default_recipe = "htnet"
    losses = ("htnet",)


TRAINERS: dict[str, type[GuardedTrainer]] = {trainer.__name__: trainer for trainer in (nnUNetTrainerHTNet,)}
