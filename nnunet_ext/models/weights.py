"""A network's weights as a safetensors file, which holds a tensor once however many names the network has for it."""

from pathlib import Path

import safetensors.torch
from torch import nn


def _names_by_tensor(network: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def save_weights(network: nn.Module, path: Path) -> None:
    """Writes each of the network's tensors under its first name."""
    state = network.state_dict()
    tensors = {names[0]: state[names[0]].contiguous() for names in _names_by_tensor(network)}
    # safetensors' own writer leaves a file that only its owner can read.
    path.write_bytes(safetensors.torch.save(tensors))


def load_weights(network: nn.Module, path: Path) -> None:
    """Loads every tensor of the network, or raises. The file may hold each under any one of its names."""
    stored = safetensors.torch.load_file(path)
    for names in _names_by_tensor(network):
        if present := [name for name in names if name in stored]:
            stored |= dict.fromkeys(names, stored[present[0]])
    network.load_state_dict(stored)
