"""What every network shares: any input size, and one or several outputs."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class SegmentationNetwork(nn.Module):
    """A network for any size: pads the input to a multiple of `stride`, runs `logits` and crops each output back.

    With `deep_supervision` the result is a list that starts with the full-size logits
    (batch, classes, height, width); without, it is those logits alone.
    """

    def __init__(self, stride: int, deep_supervision: bool) -> None:
        super().__init__()
        self.stride = stride
        self.deep_supervision = deep_supervision

    def logits(self, image: Tensor) -> list[Tensor]:
        """Outputs for a padded image. Further outputs are computed only under `deep_supervision`."""
        raise NotImplementedError

    def load_pretrained(self) -> None:
        """Loads the pretrained parts that no checkpoint has supplied. Most networks have none."""

    def encoder_parameters(self) -> list[nn.Parameter]:
        """The parameters that are fine-tuned at a lower rate than the rest."""
        return []

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        height, width = image.shape[-2:]
        # Two cells a side at the coarsest scale, since BatchNorm cannot train on a single value.
        padded_height, padded_width = (max(2, math.ceil(side / self.stride)) * self.stride for side in (height, width))
        if (padded_height, padded_width) != (height, width):
            image = functional.pad(image, (0, padded_width - width, 0, padded_height - height), mode="replicate")
        outputs = []
        for output in self.logits(image):
            step = padded_height // output.shape[-2]
            outputs.append(output[..., : (height + step - 1) // step, : (width + step - 1) // step])
        return outputs if self.deep_supervision else outputs[0]


class Standardize(nn.Module):
    """Takes RGB in 0 to 1 to the scale that a network expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, mean: tuple[float, ...] = IMAGENET_MEAN, deviation: tuple[float, ...] = IMAGENET_DEVIATION
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation).view(1, -1, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return (image - self.mean) / self.deviation


def input_scaling(input_channels: int, unit_rgb_input: bool) -> nn.Module:
    """ImageNet's scaling for RGB in 0 to 1. Anything else has been normalised by nnU-Net already."""
    return Standardize() if unit_rgb_input and input_channels == 3 else nn.Identity()
