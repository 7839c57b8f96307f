"""Segmentation networks as plain torch modules, each built as `Net(input_channels=, num_classes=, ...)`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnunet_ext.networks.deeplabv3plus import DeepLabV3Plus
    from nnunet_ext.networks.dino.network import DinoNestedUNet, DinoUNet
    from nnunet_ext.networks.htnet.network import HTNet
    from nnunet_ext.networks.nested_unet import NestedUNet
    from nnunet_ext.networks.pretrained_net import PretrainedNet
    from nnunet_ext.networks.uctransnet.network import UCTransNet
    from nnunet_ext.networks.unetplusplus import UNetPlusPlus
    from nnunet_ext.networks.vmunet.network import VMUNet
    from nnunet_ext.networks.wnet import WNet

__all__ = [
    "DeepLabV3Plus",
    "DinoNestedUNet",
    "DinoUNet",
    "HTNet",
    "NestedUNet",
    "PretrainedNet",
    "UCTransNet",
    "UNetPlusPlus",
    "VMUNet",
    "WNet",
]
_MODULES = {
    "DeepLabV3Plus": "deeplabv3plus",
    "DinoNestedUNet": "dino.network",
    "DinoUNet": "dino.network",
    "HTNet": "htnet.network",
    "NestedUNet": "nested_unet",
    "PretrainedNet": "pretrained_net",
    "UCTransNet": "uctransnet.network",
    "UNetPlusPlus": "unetplusplus",
    "VMUNet": "vmunet.network",
    "WNet": "wnet",
}


def __getattr__(name: str) -> Any:
    """Imports a network when it is first asked for, since timm takes seconds."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
