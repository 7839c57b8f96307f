"""The frozen vision transformer."""

from collections.abc import Mapping
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.base import Standardize

TOKEN_STRIDE = 16
Triple = tuple[float, float, float]


class FrozenViT(nn.Module):
    """Four layers of a timm ViT, each (batch, width, height / 16, width / 16), with no gradient.

    It is built with random weights and never downloads. `is_pretrained` travels in the state dict, so a
    trainer can tell whether any checkpoint has supplied the weights.
    """

    is_pretrained: Tensor

    def __init__(
        self,
        name: str,
        options: Mapping[str, bool | int | float],
        unit_rgb_input: bool,
        mean: Triple | None = None,
        deviation: Triple | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.model = _create(name, options).requires_grad_(False).eval()
        self.width: int = self.model.embed_dim
        self.patch: int = self.model.patch_embed.patch_size[0]
        depth = len(self.model.blocks)
        self.layers = [4, 11, 17, 23] if depth == 24 else [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
        published = self.model.pretrained_cfg
        scaling = Standardize(mean or published["mean"], deviation or published["std"])
        self.scale_input = scaling if unit_rgb_input else nn.Identity()
        self.register_buffer("is_pretrained", torch.tensor(False))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        with torch.no_grad():
            if image.shape[1] != 3:
                image = image.mean(1, keepdim=True).expand(-1, 3, -1, -1)
            image = self.scale_input(image)
            if self.patch != TOKEN_STRIDE:
                size = [side // TOKEN_STRIDE * self.patch for side in image.shape[2:]]
                image = functional.interpolate(image, size, mode="bilinear")
            return self.model.forward_intermediates(image, indices=self.layers, norm=True, intermediates_only=True)


def _create(name: str, options: Mapping[str, Any]) -> Any:
    # timm downloads a configuration for names such as "hf-hub:...".
    if ":" in name or not timm.is_model(name):
        raise ValueError(
            f"timm has no model '{name}'. Set encoder to a name such as vit_small_patch16_dinov3.lvd1689m, "
            "and encoder_weights to your file if you have one"
        )
    # Plans can come from strangers, and timm would unpickle a file that an option names.
    if not all(isinstance(value, int | float) for value in options.values()):
        raise ValueError("encoder_options can hold only numbers, true and false")
    try:
        model: Any = timm.create_model(name, pretrained=False, num_classes=0, dynamic_img_size=True, **options)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"'{name}' cannot be built as a ViT with these encoder_options ({error})") from error
    if not hasattr(model, "patch_embed") or len(getattr(model, "blocks", ())) < 4:
        raise ValueError(f"'{name}' is not a plain ViT of four blocks or more")
    return model
