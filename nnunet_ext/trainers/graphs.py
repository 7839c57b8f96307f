"""Runs the training step as one CUDA graph, which spares the host its thousands of launches.

A graph repeats the kernels that it has recorded, on the same memory. So each batch is copied into the tensors that were
recorded, and the learning rates are tensors too. A graph is used only after a replay has matched the eager step.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.trainers.batches import Batch
from nnunet_ext.trainers.stepping import Stepper

Step = Callable[[Batch], Tensor]
_WARM_UP_STEPS = 3
# Of each tensor, this many values are compared.
_SAMPLED_VALUES = 4096
# A replay may differ from the eager step by this share of what the step changes. It may differ by more where two eager
# steps do, since a GPU adds in any order, but never by as much as a wrong batch or rate would make it.
_TOLERANCE, _TIMES_THE_NOISE, _MAX_TOLERANCE = 0.02, 3, 0.5


class GraphedSteps:
    """Takes a training step on each batch that it is called with, as a graph where it can, and gives the loss.

    All batches must have one shape. On a GPU, `log` is told once how the steps run.
    """

    def __init__(self, stepper: Stepper, loss_of: Step, log: Callable[[str], object]) -> None:
        self._stepper, self._loss_of, self._log = stepper, loss_of, log
        self._replay: Step | None = None
        self._is_decided = not has_graphs(stepper.device)

    def __call__(self, batch: Batch) -> Tensor:
        if not self._is_decided:
            self._decide(batch)
        return (self._replay or self._eager)(batch)

    def _eager(self, batch: Batch) -> Tensor:
        return self._stepper.step(partial(self._loss_of, batch))

    def _decide(self, batch: Batch) -> None:
        if isinstance(self._stepper.network, DistributedDataParallel):
            return self._stay_eager("it spans several GPUs")
        if self._stepper.scaler:
            return self._stay_eager("this GPU has no bf16, and fp16 needs its loss scaled")
        start = _Start(self._stepper)
        try:
            self._replay = self._checked_replay(batch, start)
        except Exception as error:
            # If the step itself is at fault, the eager one raises this again.
            first_line = str(error).strip().partition("\n")[0]
            self._stay_eager(f"its capture failed ({first_line or type(error).__name__})")
        finally:
            start.restore()
        if self._replay:
            self._is_decided = True
            self._log("The training step is a CUDA graph.")
        return None

    def _stay_eager(self, reason: str) -> None:
        self._is_decided = True
        self._log(f"The training step runs eagerly, since {reason}.")

    def _checked_replay(self, batch: Batch, start: "_Start") -> Step | None:
        """None if the batch's loss is not finite. Such a step changes nothing, so it could prove nothing."""
        optimizer = self._stepper.optimizer
        # The check has another batch and other rates than the capture, so it shows if the graph has frozen either.
        other = {key: value.flip(-1) for key, value in batch.items()}
        rates = [optimizer.defaults["lr"]] * len(optimizer.param_groups)
        with _groups_with(optimizer, "lr", rates):
            expected, repeated = (start.changes_by(partial(self._eager, other)) for _ in range(2))
        if not expected["loss"].isfinite().all():
            return None
        replay = self._captured(batch)
        with _groups_with(optimizer, "lr", rates):
            found = start.changes_by(partial(replay, other))
        for name, change in expected.items():
            size, noise, difference = (
                float(each.norm()) for each in (change, repeated[name] - change, found[name] - change)
            )
            if not difference <= min(_TOLERANCE * size + _TIMES_THE_NOISE * noise, _MAX_TOLERANCE * size):
                raise RuntimeError(f"a replay and the eager step disagree on the {name}")
        return replay

    def _captured(self, example: Batch) -> Step:
        optimizer, device = self._stepper.optimizer, self._stepper.device
        inputs = {key: value.clone() for key, value in example.items()}
        rates = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        with _groups_with(optimizer, "lr", rates):
            run = record(partial(self._eager, inputs), optimizer, device)

        def replay(batch: Batch) -> Tensor:
            for key, value in inputs.items():
                if batch[key].shape != value.shape:
                    raise ValueError(f"The graph takes {key} of {value.shape}, and not of {batch[key].shape}.")
                value.copy_(batch[key])
            for rate, group in zip(rates, optimizer.param_groups, strict=True):
                rate.fill_(group["lr"])
            # The next replay overwrites the loss.
            return run().clone()

        return replay


class _Start:
    """Everything that a step changes, as it is now. It is kept on the host, and restored in place."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._buffers = stepper, list(stepper.network.buffers())
        self._values = {each: each.detach().to("cpu", copy=True) for kind in self._tensors().values() for each in kind}
        self._on_host = torch.get_rng_state()
        self._on_device = torch.cuda.get_rng_state(stepper.device) if stepper.device.type == "cuda" else None

    def _tensors(self) -> dict[str, list[Tensor]]:
        optimizer = self._stepper.optimizer
        tensors = {"weights": [each for group in optimizer.param_groups for each in group["params"]]}
        for buffer in self._buffers:
            tensors.setdefault("buffers" if buffer.is_floating_point() else "counters", []).append(buffer)
        for state in optimizer.state.values():
            for key, value in state.items():
                tensors.setdefault(f"optimiser's {key}", []).append(value)
        return tensors

    @torch.no_grad()
    def restore(self) -> None:
        for kind in self._tensors().values():
            for each in kind:
                if each in self._values:
                    each.copy_(self._values[each])
                else:
                    # Adam makes its state in its first step, from zeros.
                    each.zero_()
        self._stepper.optimizer.zero_grad(set_to_none=True)
        torch.set_rng_state(self._on_host)
        if self._on_device is not None:
            torch.cuda.set_rng_state(self._on_device, self._stepper.device)

    def changes_by(self, step: Callable[[], Tensor]) -> dict[str, Tensor]:
        """The loss of one step from this start, and a sample of how it changes each kind of tensor."""
        self.restore()
        changes = {"loss": step().cpu().view(1)}
        for name, kind in self._tensors().items():
            changes[name] = torch.cat([self._sampled_change(each) for each in kind])
        return changes

    def _sampled_change(self, tensor: Tensor) -> Tensor:
        every = math.ceil(tensor.numel() / _SAMPLED_VALUES) | 1
        now = tensor.detach().flatten()[::every].float().cpu()
        if tensor not in self._values:
            return now
        before = self._values[tensor].flatten()[::every].float()
        # A mask may hold infinities.
        return torch.where(now == before, 0, now - before)


@contextmanager
def _groups_with(optimizer: torch.optim.Optimizer, key: str, values: Sequence[object]) -> Iterator[None]:
    """Sets a key of each parameter group for a while. The log and checkpoints only ever see the usual values."""
    groups = optimizer.param_groups
    usual = [dict(group) for group in groups]
    for group, value in zip(groups, values, strict=True):
        group[key] = value
    try:
        yield
    finally:
        for group, settings in zip(groups, usual, strict=True):
            group.clear()
            group.update(settings)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def record(step: Callable[[], Tensor], optimizer: torch.optim.Optimizer, device: torch.device) -> Callable[[], Tensor]:
    """Warms `step` up, which does run it, and captures it. The result replays it and gives its output."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    generator = torch.cuda.default_generators[device.index]
    unharmed = generator.clone_state()
    side.wait_stream(torch.cuda.current_stream(device))
    try:
        # This puts the current stream back, which `torch.cuda.graph` does not after a failure.
        with torch.cuda.stream(side), _without_autocast_cache():
            for _ in range(_WARM_UP_STEPS - 1):
                step()
            # A wait inside a capture spoils more than the capture, so it is looked for beforehand.
            with _waiting_refused():
                step()
            with (
                _groups_with(optimizer, "capturable", [True] * len(optimizer.param_groups)),
                # A loader's thread may pin memory meanwhile.
                torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
            ):
                output = step()
    except Exception:
        # A capture that breaks off leaves the generator refusing to draw outside of one.
        generator.graphsafe_set_state(unharmed)
        raise
    finally:
        torch.cuda.current_stream(device).wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    usual = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(usual)


@contextmanager
def _waiting_refused() -> Iterator[None]:
    """Makes an operation raise if it would wait for the GPU."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)
