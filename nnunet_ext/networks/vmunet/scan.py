"""Mamba's selective scan (Gu and Dao, 2023) in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def selective_scan(values: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor) -> Tensor:
    """y[t] = C[t] h[t], where h[t] = exp(d[t] A) h[t - 1] + d[t] B[t] x[t] and h starts at 0.

    The `values` x and the `steps` d are (..., length, channels), as the result is. The `writes` B and the `reads` C
    are (..., length, states). The `rates` A are negative, and broadcast to (..., length, states, channels).
    """
    # Half precision would round a slow decay to 1.
    values, steps, writes, reads = values.float(), steps.float(), writes.float(), reads.float()
    decays = (steps[..., None, :] * rates).exp()
    inputs = (steps * values)[..., None, :] * writes[..., None]
    # TorchScript cannot hold a function with a gradient of its own.
    states = _states(decays, inputs) if torch.jit.is_tracing() else _Recurrence.apply(decays, inputs)
    return (states * reads[..., None]).sum(-2)


class _Recurrence(torch.autograd.Function):
    """`_states` with its gradient, which is the same recurrence run backwards, so no halved sequence is kept."""

    @staticmethod
    def forward(context: Any, decays: Tensor, inputs: Tensor) -> Tensor:
        states = _states(decays, inputs)
        context.save_for_backward(decays, states)
        return states

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        decays, states = context.saved_tensors
        of_inputs = _states(_delayed(decays.flip(-3)), gradient.flip(-3)).flip(-3)
        return of_inputs * _delayed(states), of_inputs


def _states(decays: Tensor, inputs: Tensor) -> Tensor:
    """h[t] = decays[t] h[t - 1] + inputs[t], along the third axis from the end.

    Two steps in a row are one step of the same kind, so each call halves the length. Nothing is divided.
    """
    length = inputs.shape[-3]
    if length == 1:
        return inputs.clone()
    if length % 2:
        longer = (functional.pad(each, (0, 0, 0, 0, 0, 1)) for each in (decays, inputs))
        return _states(*longer)[..., :length, :, :]
    first_decays, second_decays = decays.unflatten(-3, (-1, 2)).unbind(-3)
    first_inputs, second_inputs = inputs.unflatten(-3, (-1, 2)).unbind(-3)
    seconds = _states(first_decays * second_decays, torch.addcmul(second_inputs, second_decays, first_inputs))
    firsts = torch.addcmul(first_inputs, first_decays, _delayed(seconds))
    return torch.stack([firsts, seconds], dim=-3).flatten(-4, -3)


def _delayed(sequence: Tensor) -> Tensor:
    """The sequence one step later, with 0 at the start."""
    return functional.pad(sequence, (0, 0, 0, 0, 1, 0))[..., :-1, :, :]
