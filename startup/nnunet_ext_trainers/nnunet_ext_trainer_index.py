"""nnU-Net imports this file as a top-level module and then forgets it, so it only re-exports."""

from nnunet_ext.trainers.catalogue import *  # noqa: F403
