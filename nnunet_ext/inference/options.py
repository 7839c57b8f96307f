"""The options of `load_model`."""

from typing import Annotated

from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import MODEL_HELP, CleanupOverrides, Device, Exact, FoldsToUse
from nnunet_ext.options.values import ModelName
from nnunet_ext.slides.options import Mpp

# The side of the part of a slide that is in memory, in the model's pixels.
BLOCK_SIZE = 2048


class LoadOptions(Options):
    """The options of `load_model`."""

    positional = ("path",)
    path: Annotated[ModelName, Option(MODEL_HELP)]
    folds: FoldsToUse = ()
    mpp: Annotated[Mpp, Option("The resolution of the model's training images, where it records none.")] = None
    device: Device = None
    exact: Exact = False


class ImageOptions(CleanupOverrides):
    """The options of one image that a loaded model predicts."""

    mpp: Annotated[Mpp, Option("The image's resolution.")] = None
