"""Segmentation networks as plain torch modules, each built as `Net(input_channels=, num_classes=, ...)`."""

from nnunet_ext.networks.htnet.network import HTNet

__all__ = ["HTNet"]
