"""Any timm model as a source of feature maps."""

import math
from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn

from nnunet_ext.errors import FileError
from nnunet_ext.networks.base import Standardize
from nnunet_ext.networks.encoders.weights import fetch_weights, read_weights, refuse_misfit, without_classifier

_RECIPE_KEY = "network.backbone_weights"


class Backbone(nn.Module):
    """Takes RGB in 0 to 1 to the model's last maps, (batch, channels, height, width). It never downloads when built."""

    def __init__(self, name: str, input_size: int) -> None:
        super().__init__()
        # timm downloads a configuration for names such as "hf-hub:...".
        if ":" in name or not timm.is_model(name):
            raise ValueError(f"timm has no model '{name}'. Choose one such as legacy_xception or resnet50.a1_in1k")
        try:
            self.model: Any = timm.create_model(name, pretrained=False, num_classes=0)
        except RuntimeError as error:
            raise ValueError(f"timm cannot build '{name}' ({error})") from error
        published: Any = self.model.pretrained_cfg
        if published.get("fixed_input_size") and input_size != published["input_size"][-1]:
            raise ValueError(f"{name} takes one size only. Set input_size to {published['input_size'][-1]}")
        self.name = name
        self.channels: Any = self.model.num_features
        self.scale_input = Standardize(published["mean"], published["std"])

    def forward(self, image: Tensor) -> Tensor:
        maps: Tensor = self.model.forward_features(self.scale_input(image))
        if maps.ndim == 3:
            side = math.isqrt(maps.shape[1] - getattr(self.model, "num_prefix_tokens", 0))
            return maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return maps.permute(0, 3, 1, 2) if getattr(self.model, "output_fmt", "") == "NHWC" else maps

    def load_pretrained(self, file: Path | None) -> None:
        """Loads the weights in `file`, or else the published ones, whole or not at all."""
        published = self.model.pretrained_cfg
        file = file or fetch_weights(self.name, published, _RECIPE_KEY)
        state = without_classifier(read_weights(file, _RECIPE_KEY), published)
        try:
            refuse_misfit(state, self.model.state_dict())
        except ValueError as error:
            raise FileError(
                file, f"does not fit {self.name}: {error}. Download it again, or set network.backbone to its model."
            ) from error
        self.model.load_state_dict(state)
