"""The channel-wise cross fusion transformer (CCT), in which each scale's channels attend to those of all scales."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.blocks import conv_norm_act

# Of a 256-pixel input. Other inputs get the position embedding resized.
_TOKENS_A_SIDE = 16


def _layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


class _ScaleAttention(nn.Module):
    """One scale's part of a layer. Tokens are (batch, tokens, width)."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = _layer_norm(width)
        self.queries = nn.Linear(width, heads * width, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            _layer_norm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`keys` and `values` are (batch, heads, tokens, channels of all scales)."""
        heads, channels = keys.shape[1], keys.shape[3]
        queries = self.queries(self.norm(tokens)).unflatten(2, (heads, -1)).permute(0, 2, 3, 1)
        similarity = (queries / channels**0.5) @ keys
        # The paper's instance normalisation, over each head's whole matrix.
        weights = functional.layer_norm(similarity.float(), similarity.shape[2:]).softmax(3)
        attended = values @ self.dropout(weights).transpose(2, 3).to(values.dtype)
        tokens = tokens + self.output(attended.mean(1))
        return tokens + self.mlp(tokens)


class _Layer(nn.Module):
    def __init__(self, widths: Sequence[int], heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        total = sum(widths)
        self.norm = _layer_norm(total)
        self.keys_and_values = nn.Linear(total, 2 * heads * total, bias=False)
        self.scales = nn.ModuleList(_ScaleAttention(width, heads, dropout) for width in widths)

    def forward(self, tokens: Sequence[Tensor]) -> list[Tensor]:
        joined = self.keys_and_values(self.norm(torch.cat(list(tokens), dim=2)))
        keys, values = joined.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return [scale(own, keys, values) for scale, own in zip(self.scales, tokens, strict=True)]


class _Patches(nn.Module):
    """Between one scale's map and its tokens, each of which stands for a square of `side` cells."""

    def __init__(self, width: int, side: int, dropout: float) -> None:
        super().__init__()
        self.side = side
        self.embedding = nn.Conv2d(width, width, side, stride=side)
        self.positions = nn.Parameter(torch.zeros(1, width, _TOKENS_A_SIDE, _TOKENS_A_SIDE))
        self.dropout = nn.Dropout(dropout)
        self.norm = _layer_norm(width)
        self.reconstruction = conv_norm_act(width, width, kernel=1)

    def tokens_of(self, features: Tensor) -> Tensor:
        patches = self.embedding(features)
        positions = functional.interpolate(self.positions, patches.shape[2:], mode="bilinear")
        return self.dropout(patches + positions).flatten(2).transpose(1, 2)

    def added_to(self, features: Tensor, tokens: Tensor) -> Tensor:
        patches = self.norm(tokens).transpose(1, 2).unflatten(2, (features.shape[2] // self.side, -1))
        # A 1 x 1 convolution gives the same before repeating the cells as after it.
        return features + functional.interpolate(self.reconstruction(patches), scale_factor=self.side)


class CrossFusion(nn.Module):
    """Refines four maps at 1, 1/2, 1/4 and 1/8. Their tokens all cover the same squares of 16 pixels."""

    def __init__(self, widths: Sequence[int], layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.patches = nn.ModuleList(_Patches(width, 16 >> scale, dropout) for scale, width in enumerate(widths))
        self.layers = nn.Sequential(*(_Layer(widths, heads, dropout) for _ in range(layers)))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        scales = [scale for scale in self.patches if isinstance(scale, _Patches)]
        tokens = self.layers([scale.tokens_of(features) for scale, features in zip(scales, maps, strict=True)])
        return [scale.added_to(features, own) for scale, features, own in zip(scales, maps, tokens, strict=True)]
