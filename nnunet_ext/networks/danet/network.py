"""The assembly of section 3.2."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from nnunet_ext.networks.blocks import channel_means, conv_norm_act, recomputed
from nnunet_ext.networks.danet.backbone import Backbone
from nnunet_ext.networks.danet.selection import BranchSelection, Method

# The input values, of all backbones together, whose activations fit on a GPU of 11 GB.
_MAX_KEPT = 2**24
MAIN = "image"
AUXILIARY = ("nuclei", "non-nuclei")


class Output(NamedTuple):
    """DANet's logits, with the pooled maps by branch as `vectors`. `attention` is (batch, branches)."""

    logits: Tensor
    vectors: dict[str, Tensor]
    attention: Tensor | None


def decompose(image: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """The image, its nuclei alone and the rest alone, by the name of the branch that sees each."""
    return dict(zip((MAIN, *AUXILIARY), (image, image * mask, image * (1 - mask)), strict=True))


class DANet(nn.Module):
    """Classifies RGB in 0 to 1, (batch, 3, size, size), given its nuclei mask, (batch, 1, size, size)."""

    def __init__(
        self,
        num_classes: int,
        backbone: str = "legacy_xception",
        input_size: int = 299,
        width: int = 512,
        inputs: Literal["all", "image", "nuclei", "non-nuclei"] = "all",
        projection: bool = True,
        fusion: bool = True,
        selection: Method = "attention",
    ) -> None:
        super().__init__()
        parts = (MAIN, *AUXILIARY) if inputs == "all" else (inputs,)
        backbones = {part: Backbone(backbone, input_size) for part in parts}
        self.backbones = nn.ModuleDict(backbones)
        channels = backbones[parts[0]].channels
        width = width if projection else channels
        self.projections = nn.ModuleDict(
            {part: conv_norm_act(channels, width, 1) if projection else nn.Identity() for part in parts}
        )
        self.fusions = nn.ModuleDict()
        if fusion and inputs == "all":
            for part in AUXILIARY:
                self.fusions[part] = nn.Sequential(conv_norm_act(2 * width, width, 1), conv_norm_act(width, width, 3))
        self.selection = BranchSelection(selection, len(self.backbones) + len(self.fusions), width)
        self.classifier = nn.Linear(self.selection.output_width, num_classes)

    def load_pretrained(self, file: Path | None) -> None:
        """Gives every backbone the weights in `file`, or else the published ones."""
        for backbone in self.backbones.values():
            assert isinstance(backbone, Backbone)
            backbone.load_pretrained(file)

    def forward(self, image: Tensor, mask: Tensor) -> Output:
        parts = decompose(image, mask)
        maps = {
            part: self.projections[part](recomputed(backbone, parts[part], above=_MAX_KEPT // len(self.backbones)))
            for part, backbone in self.backbones.items()
        }
        for part, fuse in self.fusions.items():
            maps[f"{MAIN} + {part}"] = fuse(torch.cat([maps[MAIN], maps[part]], dim=1))
        vectors = {branch: channel_means(features).flatten(1) for branch, features in maps.items()}
        selected, attention = self.selection(torch.stack(list(vectors.values()), dim=1))
        return Output(self.classifier(selected), vectors, attention)
