"""Lets one piece of code work on pixels with numpy on a CPU, and with torch on a GPU.

On a CPU numpy compares faster, and it starts no threads of its own, which would spin beside the network's.
"""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Of numpy or of torch.
Array = Any


def array_of(tensor: Tensor) -> Array:
    """The same memory, in the library that suits its device."""
    return tensor.numpy() if tensor.is_cpu else tensor


def library_of(array: Array) -> ModuleType:
    """numpy or torch."""
    return torch if isinstance(array, Tensor) else np


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """A tensor that is ready to travel. For CUDA it is pinned, so that sending it does not wait for the card."""
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.pin_memory() if device.type == "cuda" and tensor.numel() else tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A `staged` tensor on the device."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def beside(values: NDArray[Any], other: Array) -> Array:
    """The values in the library and on the device of `other`."""
    return sent(staged(values, other.device), other.device) if isinstance(other, Tensor) else values


def on_host(array: Array) -> NDArray[Any]:
    """The values in numpy. This waits for a GPU."""
    return np.asarray(array.cpu() if isinstance(array, Tensor) else array)


def in_bytes(values: Array) -> Array:
    """The nearest values from 0 to 255. It overwrites `values`."""
    library = library_of(values)
    library.round(library.clip(values, 0, 255, out=values), out=values)
    return library.asarray(values, dtype=library.uint8, device=values.device)
