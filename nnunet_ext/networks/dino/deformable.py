"""Deformable cross-attention into one feature map (Dino-NestedUNet, equation 1), on `grid_sample`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class DeformableAttention(nn.Module):
    """Each head of each query reads a few learned positions around the query's own."""

    def __init__(self, width: int, heads: int = 16, points: int = 4) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"the encoder's width, {width}, must be a multiple of {2 * heads}")
        self.heads, self.points = heads, points
        self.offsets = nn.Linear(width, heads * points * 2)
        self.weights = nn.Linear(width, heads * points)
        self.values = nn.Linear(width, width // 2)
        self.output = nn.Linear(width // 2, width)

        # Each head starts looking in a direction of its own, at 1 to `points` cells, with equal weights.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        directions /= directions.abs().amax(1, keepdim=True)
        with torch.no_grad():
            self.offsets.bias.copy_((directions[:, None] * torch.arange(1, points + 1)[:, None]).flatten())
        for zero in (self.offsets.weight, self.weights.weight, self.weights.bias, self.values.bias, self.output.bias):
            nn.init.zeros_(zero)
        nn.init.xavier_uniform_(self.values.weight)
        nn.init.xavier_uniform_(self.output.weight)

    def forward(self, queries: Tensor, positions: Tensor, source: Tensor) -> Tensor:
        """`queries` is (batch, n, width) and `source` (batch, rows, columns, width).

        `positions` is (n, 2): x and y as fractions of the image. Offsets are in cells of `source`.
        """
        batch, count, _ = queries.shape
        _, rows, columns, _ = source.shape
        by_head = (batch, count, self.heads, self.points)
        values = self.values(source).permute(0, 3, 1, 2).reshape(batch * self.heads, -1, rows, columns)
        # Half precision cannot place a point within a cell of a large map.
        across, down = self.offsets(queries).float().view(*by_head, 2).unbind(-1)
        offsets = torch.stack([across / columns, down / rows], dim=-1)
        grid = (2 * (positions[:, None, None] + offsets) - 1).transpose(1, 2).flatten(0, 1)
        sampled = functional.grid_sample(values.float(), grid.transpose(1, 2), align_corners=False)
        weights = self.weights(queries).float().view(by_head).permute(0, 2, 3, 1).softmax(2).flatten(0, 1)
        attended = (sampled * weights[:, None]).sum(2)
        # A product with the channels first keeps the gradient in the layout of `sampled`, which is far faster.
        projected = torch.baddbmm(
            self.output.bias[:, None], self.output.weight.expand(batch, -1, -1), attended.reshape(batch, -1, count)
        )
        return projected.transpose(1, 2)


def cell_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """The centres of a grid's cells, row by row, as (rows * columns, 2): x and y as fractions of the image."""
    ys, xs = ((torch.arange(side, device=device) + 0.5) / side for side in (rows, columns))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1)
