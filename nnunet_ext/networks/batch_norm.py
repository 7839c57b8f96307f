"""Makes timm's fused BatchNorm and activation safe on several GPUs.

nnU-Net swaps every BatchNorm for torch's SyncBatchNorm, which would drop the activation inside a `BatchNormAct2d`.
"""

from typing import Any

from timm.layers import BatchNormAct2d
from torch import Tensor, nn


class _NormThenActivation(nn.Module):
    """A `BatchNormAct2d` as two layers. Its weights keep their names, so checkpoints fit both."""

    def __init__(self, fused: BatchNormAct2d) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(
            fused.num_features, fused.eps, fused.momentum, fused.affine, fused.track_running_stats
        )
        self.drop, self.act = fused.drop, fused.act
        self.register_state_dict_post_hook(_save_as_fused)
        self.register_load_state_dict_pre_hook(_load_from_fused)
        self.load_state_dict(fused.state_dict())

    def forward(self, maps: Tensor) -> Tensor:
        return self.act(self.drop(self.norm(maps)))


def _save_as_fused(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name in module.norm.state_dict():
        state[prefix + name] = state.pop(f"{prefix}norm.{name}")


def _load_from_fused(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name in module.norm.state_dict():
        if prefix + name in state:
            state[f"{prefix}norm.{name}"] = state.pop(prefix + name)


def separate_activations(network: nn.Module) -> nn.Module:
    """Splits every fused BatchNorm and activation of `network` in place, and returns the network."""
    for name, child in list(network.named_children()):
        if isinstance(child, BatchNormAct2d):
            network.add_module(name, _NormThenActivation(child))
        else:
            separate_activations(child)
    return network
