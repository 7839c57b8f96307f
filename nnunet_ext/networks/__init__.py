"""Segmentation networks as plain torch modules, each built as `Net(input_channels=, num_classes=, ...)`."""

from nnunet_ext.networks.deeplabv3plus import DeepLabV3Plus
from nnunet_ext.networks.dino.network import DinoNestedUNet, DinoUNet
from nnunet_ext.networks.htnet.network import HTNet
from nnunet_ext.networks.pretrained_net import PretrainedNet
from nnunet_ext.networks.unetplusplus import UNetPlusPlus
from nnunet_ext.networks.wnet import WNet

__all__ = ["DeepLabV3Plus", "DinoNestedUNet", "DinoUNet", "HTNet", "PretrainedNet", "UNetPlusPlus", "WNet"]
