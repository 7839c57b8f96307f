"""The spatial prior and its interactions with the ViT (Dino-NestedUNet, section 2.2)."""

import itertools
from collections.abc import Sequence

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.blocks import conv_norm_act, recomputed
from nnunet_ext.networks.dino.deformable import DeformableAttention, cell_centres

Grid = tuple[int, int]


def _to_tokens(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.permute(0, 2, 3, 1).flatten(1, 2) for each in maps], dim=1)


def _to_maps(tokens: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
    parts = tokens.split([rows * columns for rows, columns in grids], dim=1)
    return [part.unflatten(1, grid).permute(0, 3, 1, 2) for part, grid in zip(parts, grids, strict=True)]


class SpatialPrior(nn.Module):
    """Convolutional maps at 1/4, 1/8, 1/16 and 1/32, each lifted to the ViT's width."""

    def __init__(self, input_channels: int, base: int, width: int) -> None:
        super().__init__()
        stem = nn.Sequential(
            conv_norm_act(input_channels, base, stride=2),
            conv_norm_act(base, base),
            conv_norm_act(base, base),
            nn.MaxPool2d(3, stride=2, padding=1),
        )
        widths = [base, 2 * base, 4 * base, 4 * base]
        self.stages = nn.ModuleList([stem, *(conv_norm_act(*pair, stride=2) for pair in itertools.pairwise(widths))])
        self.lift = nn.ModuleList(nn.Conv2d(each, width, 1) for each in widths)

    def forward(self, features: Tensor) -> list[Tensor]:
        maps = []
        for stage, lift in zip(self.stages, self.lift, strict=True):
            features = stage(features)
            maps.append(lift(features))
        return maps


class Interaction(nn.Module):
    """Cross-attention from the prior's tokens into one ViT layer, then a convolutional feed-forward part."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        hidden = width // 4
        self.query_norm, self.source_norm, self.forward_norm = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.attention = DeformableAttention(width)
        self.narrow = nn.Linear(width, hidden)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.widen = nn.Linear(hidden, width)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, grids: Sequence[Grid], positions: Tensor, layer: Tensor) -> Tensor:
        source = self.source_norm(layer.permute(0, 2, 3, 1))
        tokens = tokens + self.attention(self.query_norm(tokens), positions, source)
        hidden = _to_maps(self.narrow(self.forward_norm(tokens)), grids)
        mixed = _to_tokens([self.depthwise(each) for each in hidden])
        return tokens + self.drop_path(self.widen(functional.gelu(mixed)))


class Adapter(nn.Module):
    """Joins the image's spatial prior with four ViT layers into maps at 1/4, 1/8, 1/16 and 1/32."""

    _LAYER_OF_INTERACTION = (0, 1, 2, 3, 3, 3)

    def __init__(self, input_channels: int, prior_width: int, width: int, drop_path: float) -> None:
        super().__init__()
        self.prior = SpatialPrior(input_channels, prior_width, width)
        self.level_embedding = nn.Parameter(torch.randn(3, width))
        self.interactions = nn.ModuleList(Interaction(width, drop_path) for _ in self._LAYER_OF_INTERACTION)
        self.upsample = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(4))

    def forward(self, image: Tensor, layers: Sequence[Tensor]) -> list[Tensor]:
        finest, *coarse = self.prior(image)
        grids = [(prior.shape[2], prior.shape[3]) for prior in coarse]
        positions = torch.cat([cell_centres(*grid, image.device) for grid in grids])
        embedding = self.level_embedding.to(finest.dtype)[:, :, None, None]
        tokens = _to_tokens([prior + embedding[level] for level, prior in enumerate(coarse)])
        for interaction, layer in zip(self.interactions, self._LAYER_OF_INTERACTION, strict=True):
            tokens = recomputed(interaction, tokens, grids, positions, layers[layer])
        refined = _to_maps(tokens, grids)
        maps = [finest + self.upsample(refined[0]), *refined]
        return [
            norm(prior + functional.interpolate(layer, prior.shape[2:], mode="bilinear").to(prior.dtype))
            for norm, prior, layer in zip(self.norms, maps, layers, strict=True)
        ]
