"""Every network, built small, for the tests that all of them must pass."""

import pytest
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.trainers.catalogue import TRAINERS
from nnunet_ext.trainers.plans import Task
from tests.encoders import TINY_DINOV2, TINY_DINOV3

CONTESTANTS = {
    "pretrained": ("pretrained-cpu", "network.encoder=test_convnext", "network.scale=2"),
    "pretrained-efficientnet": ("pretrained", "network.encoder=test_efficientnet", "network.scale=1"),
    "pretrained-vit": ("pretrained", *TINY_DINOV2, "network.scale=1"),
    "htnet": ("htnet", "network.width=8", "loss.foreground_weight=5"),
    "htnet-unet": ("htnet-ablation-unet", "network.width=4"),
    "htnet-dual-se": ("htnet-ablation-dual-se", "network.width=4"),
    "htnet-dual-se-hmsa": ("htnet-ablation-dual-se-hmsa", "network.width=4"),
    "dino-unet": ("dino-unet-cpu", *TINY_DINOV3, "network.frozen=false"),
    "dino-nestedunet": ("dino-nestedunet-cpu", *TINY_DINOV2),
    "wnet": ("wnet", "network.widths=[4, 4, 8, 8, 8]"),
    "wnet-one-output": ("wnet-glas", "network.widths=[4, 4, 8, 8, 8]"),
    "unetplusplus": ("unetplusplus-cpu",),
    "nestedunet": ("nestedunet", "network.width=2"),
    "uctransnet": ("uctransnet-cpu", "network.width=4"),
    "vmunet": ("vmunet-cpu", "network.width=16", "network.states=2", "network.drop_path=0.1"),
    "deeplabv3plus": ("deeplabv3plus-cpu", "network.width=8"),
}
every_network = pytest.mark.parametrize("name", CONTESTANTS)


def recipe_of(name):
    return load_recipe(CONTESTANTS[name][0], CONTESTANTS[name][1:])


def build(name, channels=3, classes=2, deep_supervision=True):
    """Builds the network as nnU-Net does, from the plans' entry."""
    recipe = recipe_of(name)
    entry = TRAINERS[recipe.trainer].architecture(recipe, Task(channels, classes, channels == 3, (64, 64), {}))
    return get_network_from_plans(*entry.values(), channels, classes, deep_supervision=deep_supervision)
