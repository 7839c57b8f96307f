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
        self.network, self.optimizer, self._clip = network, optimizer, clip or torch.finfo(torch.float32).max
        self._parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.device = self._parameters[0].device
        is_scaled = precision(self.device) == torch.float16
        self.scaler = (scaler or torch.GradScaler(self.device.type)) if is_scaled else None
        self._statistics = [each for name, each in network.named_buffers() if ".running_" in name]
        self._counters = [each for name, each in network.named_buffers() if name.endswith(".num_batches_tracked")]
        _prepare_state(optimizer)

    def step(self, forward: Callable[[], Tensor]) -> Tensor:
        """Takes one step on the loss that `forward` gives, and returns that loss. No gradients are left behind."""
        buffers = [each for each in (self._statistics, [each.view(1) for each in self._counters]) if each]
        before = [torch.cat(each) for each in buffers]
        loss = forward()
        # Through the gradients, the optimisers of all processes learn that one's loss is not finite.
        marked = loss * torch.where(loss.isfinite(), 1.0, math.nan)
        if self.scaler:
            self._scaled_update(marked, self.scaler)
        else:
            self._update(marked)
        self.optimizer.zero_grad(set_to_none=True)
        if buffers:
            # BatchNorm would keep a NaN for ever.
            after = [torch.cat(each) for each in buffers]
            counts = loss.isfinite() & after[0].isfinite().all()
            for tensors, new, old in zip(buffers, after, before, strict=True):
                torch._foreach_copy_(tensors, torch.where(counts, new, old).split([len(each) for each in tensors]))
        return loss.detach()

    def _update(self, loss: Tensor) -> None:
        loss.backward()
        is_finite = nn.utils.clip_grad_norm_(self._parameters, self._clip).isfinite()
        if self.optimizer.defaults["fused"]:
            # This is how torch's scaler tells a fused optimiser to skip a step, without asking the host.
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            self.optimizer.step()
            del self.optimizer.found_inf  # type: ignore[attr-defined]
        elif is_finite:
            self.optimizer.step()

    def _scaled_update(self, loss: Tensor, scaler: torch.GradScaler) -> None:
        scaler.scale(loss).backward()
        scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._parameters, self._clip)
        scaler.step(self.optimizer)
        scaler.update()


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
