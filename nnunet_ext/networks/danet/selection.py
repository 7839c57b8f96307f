"""Joins the branches' vectors into one: the branch-selection attention of section 3.3, and its ablations."""

from typing import Literal

from torch import Tensor, nn

Method = Literal["attention", "mean", "max", "concatenation"]
_ATTENTION_WIDTH = 128


class BranchSelection(nn.Module):
    """Joins (batch, branches, width) into one vector an image. With attention, it also gives each branch's weight."""

    def __init__(self, method: Method, branches: int, width: int) -> None:
        super().__init__()
        self.method = "mean" if branches == 1 else method
        self.output_width = width * branches if method == "concatenation" else width
        if self.method == "attention":
            self.score = nn.Sequential(
                nn.Linear(width, _ATTENTION_WIDTH, bias=False), nn.Tanh(), nn.Linear(_ATTENTION_WIDTH, 1, bias=False)
            )

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.method == "attention":
            weights = self.score(vectors).float().softmax(1)
            return (weights * vectors).sum(1), weights[..., 0]
        if self.method == "concatenation":
            return vectors.flatten(1), None
        if self.method == "max":
            return vectors.amax(1), None
        return vectors.mean(1), None
