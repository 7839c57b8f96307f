"""Training steps that never wait for a GPU, and that leave no trace if their loss is not finite."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from nnunet_ext.errors import UserError
from nnunet_ext.runtime.devices import precision


class Diverged(UserError):
    """Most of an epoch's losses were not finite."""


class Stepper:
    """Takes an optimiser's steps. Make it once the optimiser's state is loaded. Only fp16 uses `scaler`."""

    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, clip: float, scaler: torch.GradScaler | None = None
    ) -> None:
        self._optimizer, self._clip = optimizer, clip
        self._parameters = [each for group in optimizer.param_groups for each in group["params"]]
        device = self._parameters[0].device
        self._is_scaled = precision(device) == torch.float16
        if self._is_scaled:
            self._scaler = scaler or torch.GradScaler(device.type)
        else:
            # At a scale of 1, it only tells the optimiser which steps to skip.
            self._scaler = torch.GradScaler(device.type, init_scale=1.0, enabled=device.type != "mps")
        self._statistics = [each for name, each in network.named_buffers() if ".running_" in name]
        _prepare_state(optimizer)

    def step(self, forward: Callable[[], Tensor]) -> Tensor:
        """Takes one step on the loss that `forward` gives, and returns that loss. No gradients are left behind."""
        before = torch.cat(self._statistics) if self._statistics else None
        loss = forward()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        if self._clip:
            nn.utils.clip_grad_norm_(self._parameters, self._clip)
        if self._scaler.is_enabled() or loss.isfinite():
            self._scaler.step(self._optimizer)
        self._scaler.update(None if self._is_scaled else 1.0)
        self._optimizer.zero_grad(set_to_none=True)
        if before is not None:
            # BatchNorm would keep a NaN for ever.
            after = torch.cat(self._statistics)
            kept = torch.where(after.isfinite().all(), after, before)
            torch._foreach_copy_(self._statistics, kept.split([len(each) for each in self._statistics]))
        return loss.detach()


def _prepare_state(optimizer: torch.optim.Optimizer) -> None:
    """A fused step needs its state laid out as the parameters are, which a checkpoint's may not be."""
    for group in optimizer.param_groups:
        group["fused"] = optimizer.defaults["fused"]
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if "momentum" in group and "momentum_buffer" not in state:
                # A first step that is skipped would leave it unset.
                state["momentum_buffer"] = torch.zeros_like(parameter)
            for key, value in state.items():
                if key != "step":
                    state[key] = torch.empty_like(parameter).copy_(value)
                elif group["fused"]:
                    state[key] = value.to(parameter.device, torch.float32)


def finite_losses(losses: Sequence[Tensor], epoch: int) -> list[float]:
    """The losses of an epoch's steps that counted. It raises `Diverged` unless they are the most."""
    values = torch.stack(list(losses)).tolist()
    finite = list(filter(math.isfinite, values))
    if 2 * len(finite) <= len(values):
        raise Diverged(
            f"The loss was not finite in {len(values) - len(finite)} of the {len(values)} steps of epoch {epoch}, so "
            "training has stopped; earlier checkpoints are intact. Lower optimizer.learning_rate with --set, and check "
            "the data for NaN."
        )
    return finite
