"""Builds a network from its card, out of those classes alone that are safe to load."""

import importlib
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from nnunet_ext import networks
from nnunet_ext.errors import FileError
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.checkpoints import read_checkpoint
from nnunet_ext.models.weights import load_weights

_UNETS = "dynamic_network_architectures.architectures.unet"
# By name, so that only the one that is needed is imported.
_NETWORKS = {f"nnunet_ext.networks.{name}" for name in networks.__all__} | {
    f"{_UNETS}.{name}" for name in ("PlainConvUNet", "ResidualEncoderUNet", "ResidualUNet")
}
_LAYERS = {
    f"{module}.{layer.__name__}"
    for layer in (nn.Conv2d, nn.InstanceNorm2d, nn.BatchNorm2d, nn.Dropout2d, nn.LeakyReLU, nn.ReLU, nn.GELU, nn.SiLU)
    for module in ("torch.nn", layer.__module__)
}


def build_network(folder: Path, card: ModelCard, weights: Path) -> nn.Module:
    """One fold's network, of the model in `folder`, with its `weights`."""
    architecture = card.architecture
    try:
        arguments = dict(architecture["arch_kwargs"])
        for key in architecture["_kw_requires_import"]:
            arguments[key] = arguments[key] and _known(folder, arguments[key], _LAYERS)
        kind = _known(folder, architecture["network_class_name"], _NETWORKS)
        network: nn.Module = kind(
            input_channels=3, num_classes=len(card.output_labels), deep_supervision=False, **arguments
        )
        if weights.suffix == ".safetensors":
            load_weights(network, weights)
        else:
            network.load_state_dict(read_checkpoint(weights)["network_weights"])
    except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise FileError(
            weights,
            f"does not fit the network that its plans describe ({str(error)[:300]}). The file may be damaged, or "
            "its trainer may build a network of its own, which only nnUNetv2_predict can run.",
        ) from error
    return network


def _known(folder: Path, name: str, classes: set[str]) -> Any:
    if name not in classes:
        raise FileError(folder, f"names the class {name}, which is not one that is safe to load. It was not run.")
    module, _, kind = name.rpartition(".")
    return getattr(importlib.import_module(module), kind)
