"""The fidelity-aware projection module (Dino-NestedUNet, equations 2 to 4)."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_ext.networks.blocks import SqueezeExcitation, conv_norm_act


class _ScaleProjection(nn.Module):
    def __init__(self, width: int, rank: int, outputs: int) -> None:
        super().__init__()
        self.specific = nn.Conv2d(width, rank, 1)
        self.generator = nn.Conv2d(rank, 2 * rank, 1)
        self.refine = nn.Sequential(
            nn.Conv2d(rank, rank, 3, padding=1, groups=rank, bias=False),
            conv_norm_act(rank, outputs, kernel=1),
            SqueezeExcitation(outputs),
        )
        self.shortcut = nn.Conv2d(rank, outputs, 1)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        gamma, beta = self.generator(context).chunk(2, dim=1)
        modulated = gamma * self.specific(features) + beta
        return self.refine(modulated) + self.shortcut(modulated)


class FAPM(nn.Module):
    """Projects each map from `width` to its entry of `outputs`. The context projection is shared by all scales."""

    def __init__(self, width: int, rank: int, outputs: Sequence[int]) -> None:
        super().__init__()
        self.context = nn.Conv2d(width, rank, 1)
        self.scales = nn.ModuleList(_ScaleProjection(width, rank, each) for each in outputs)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [scale(features, self.context(features)) for scale, features in zip(self.scales, maps, strict=True)]
