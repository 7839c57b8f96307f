"""The encoder that both Dino models share."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_ext.networks.dino.adapter import Adapter
from nnunet_ext.networks.dino.fapm import FAPM
from nnunet_ext.networks.encoders.vit import ViT


class DinoEncoder(nn.Module):
    """Maps of `widths` channels at 1, 1/2, 1/4 and 1/8 of an image whose sides are multiples of 32."""

    def __init__(
        self, vit: ViT, input_channels: int, widths: Sequence[int], prior_width: int, rank: int, drop_path: float
    ) -> None:
        super().__init__()
        self.vit = vit
        self.adapter = Adapter(input_channels, prior_width, vit.width, drop_path)
        self.projection = FAPM(vit.width, rank, widths)
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(width, width, 2, stride=2) for width in widths)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.projection(self.adapter(image, self.vit(image)))
        return [double(double(features)) for double, features in zip(self.upsample, maps, strict=True)]
