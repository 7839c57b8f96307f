"""What every pretrained encoder shares."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from nnunet_ext.errors import FileError
from nnunet_ext.networks.base import Standardize
from nnunet_ext.networks.encoders.catalogue import EncoderSpec
from nnunet_ext.networks.encoders.weights import fetch_weights, read_weights

_RECIPE_KEY = "network.encoder_weights"


class Encoder(nn.Module):
    """A pretrained model that gives maps of `widths` channels at 1 / `strides` of the image.

    It is built with random weights and never downloads. `is_pretrained` travels in the state dict, so a trainer can
    tell whether any checkpoint has supplied the weights. A `frozen` one stays in eval mode.
    """

    is_pretrained: Tensor
    widths: list[int]
    strides: list[int]

    def __init__(self, spec: EncoderSpec, model: Any, unit_rgb_input: bool, frozen: bool) -> None:
        super().__init__()
        self.spec = spec
        self.frozen = frozen
        self.model = model.requires_grad_(not frozen).train(not frozen)
        scaling = Standardize(spec.mean or model.pretrained_cfg["mean"], spec.deviation or model.pretrained_cfg["std"])
        self.scale_input = scaling if unit_rgb_input else nn.Identity()
        self.register_buffer("is_pretrained", torch.tensor(False))

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def maps(self, image: Tensor) -> list[Tensor]:
        """The maps of an RGB image that is scaled as the model expects, from fine to coarse."""
        raise NotImplementedError

    def load(self, state: dict[str, Tensor]) -> None:
        """Loads published weights whole, or raises an error that says what does not fit."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> list[Tensor]:
        if image.shape[1] != 3:
            image = image.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        return self.maps(self.scale_input(image.detach()))

    def load_pretrained(self, weights: str | None) -> None:
        """Loads the file `weights`, or else the published ones, unless a checkpoint has supplied them."""
        if self.is_pretrained:
            return
        spec = self.spec
        published = {"hf_hub_id": spec.repository, "hf_hub_filename": spec.file} if spec.repository else None
        name = spec.repository or spec.architecture
        file = Path(weights) if weights else fetch_weights(name, published or self.model.pretrained_cfg, _RECIPE_KEY)
        state = read_weights(file, _RECIPE_KEY)
        try:
            self.load(state)
        except (ValueError, KeyError, RuntimeError, AttributeError) as error:
            raise FileError(
                file, f"does not fit {name}: {error}. Download it again, or set network.encoder to its architecture."
            ) from error
        self.is_pretrained.fill_(True)
