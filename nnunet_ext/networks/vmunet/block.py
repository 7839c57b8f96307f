"""The visual state-space (VSS) block, which scans a map in four directions."""

import math

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.blocks import recomputed
from nnunet_ext.networks.vmunet.scan import selective_scan

_MIN_STEP, _MAX_STEP = 1e-3, 1e-1
_WAYS = 4
# A scan holds a few values for each value of its states. Larger ones run in parts, and again in the backward pass.
_MAX_KEPT_STATES, _MAX_STATES_AT_ONCE = 2**24, 2**26


def _weights(inputs: int, outputs: int) -> nn.Parameter:
    """A linear layer's weights for each way."""
    return nn.Parameter(torch.empty(_WAYS, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))


class FourWayScan(nn.Module):
    """SS2D: the sum of scans along the rows and along the columns, each forwards and backwards.

    Each way is an S6 layer, in which the input decides each step's length, write and read. All four run as one batch.
    """

    def __init__(self, channels: int, rank: int, states: int) -> None:
        super().__init__()
        self.sizes = [rank, states, states]
        self.selection = _weights(channels, sum(self.sizes))
        self.step_weights = _weights(rank, channels)
        first_steps = torch.empty(_WAYS, 1, channels).uniform_(math.log(_MIN_STEP), math.log(_MAX_STEP)).exp()
        # The inverse of softplus.
        self.step_bias = nn.Parameter(first_steps.expm1().log())
        self.log_rates = nn.Parameter(torch.arange(1.0, states + 1).log()[:, None].repeat(_WAYS, 1, 1, channels))
        self.direct = nn.Parameter(torch.ones(_WAYS, 1, channels))

    def forward(self, cells: Tensor) -> Tensor:
        """`cells` is (batch, rows, columns, channels)."""
        rows, columns = cells.shape[1:3]
        forwards = torch.stack([cells.flatten(1, 2), cells.transpose(1, 2).flatten(1, 2)], dim=1)
        there, back = self._scanned(torch.cat([forwards, forwards.flip(2)], dim=1)).chunk(2, dim=1)
        along_rows, along_columns = (there + back.flip(2)).unbind(1)
        return along_rows.unflatten(1, (rows, columns)) + along_columns.unflatten(1, (columns, rows)).transpose(1, 2)

    def _scanned(self, sequences: Tensor) -> Tensor:
        """Scans (batch, ways, length, channels) along its length."""
        low_rank, writes, reads = (sequences @ self.selection).split(self.sizes, dim=3)
        steps = functional.softplus((low_rank @ self.step_weights).float() + self.step_bias)
        rates = -self.log_rates.exp()
        batch, states = sequences.shape[0], self.sizes[1]
        inputs = [sequences, steps, writes, reads]
        # An exported graph has a symbol for its batch, and so is not cut.
        size = max(1, _MAX_STATES_AT_ONCE // (states * sequences.shape[1:].numel()))
        parts = zip(*(tensor.split(size) for tensor in inputs), strict=True) if isinstance(batch, int) else [inputs]
        scanned = [
            recomputed(
                selective_scan, values, own_steps, rates, own_writes, own_reads, above=_MAX_KEPT_STATES // states
            )
            for values, own_steps, own_writes, own_reads in parts
        ]
        return torch.cat(scanned) + self.direct * sequences


class VSSBlock(nn.Module):
    """On (batch, rows, columns, width): a scanned branch times a gate, added to the input."""

    def __init__(self, width: int, states: int, drop_path: float) -> None:
        super().__init__()
        inner = 2 * width
        self.norm = nn.LayerNorm(width)
        self.branches = nn.Linear(width, 2 * inner, bias=False)
        self.depthwise = nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        self.scan = FourWayScan(inner, math.ceil(width / 16), states)
        self.scan_norm = nn.LayerNorm(inner)
        self.output = nn.Linear(inner, width, bias=False)
        self.drop_path = DropPath(drop_path)

    def forward(self, cells: Tensor) -> Tensor:
        values, gate = self.branches(self.norm(cells)).chunk(2, dim=3)
        values = functional.silu(self.depthwise(values.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        gated = self.scan_norm(self.scan(values)) * functional.silu(gate)
        return cells + self.drop_path(self.output(gated))
