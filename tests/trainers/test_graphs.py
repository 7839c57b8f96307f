"""Steps as a graph, with a tape of operations in place of CUDA's. `tests/networks/test_cuda.py` has the real one."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nnunet_ext.networks.blocks import conv_norm_act
from nnunet_ext.recipes.schema import Optimizer
from nnunet_ext.trainers import graphs
from nnunet_ext.trainers.optimization import build_optimizer
from nnunet_ext.trainers.stepping import Stepper
from tests.workspace import checkpoint, same_weights

IMAGES = torch.rand(4, 2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
IS_A_GRAPH = ["The training step is a CUDA graph."]


class Tape(TorchDispatchMode):
    """Like a graph, it repeats operations on the same tensors and with the same numbers, and runs none of the code."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "profiler" not in str(func):
            self.operations.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                    old.data.copy_(new)


def taped(step, optimizer, device):
    step()
    with Tape() as tape:
        output = step()
    return lambda: tape.replay() or output


def broken(step, optimizer, device):
    step()
    raise RuntimeError("operation not permitted\nwhen stream is capturing")


def deaf_to_rates(step, optimizer, device):
    for group in optimizer.param_groups:
        group["lr"] = float(group["lr"])
    return taped(step, optimizer, device)


def use(record, monkeypatch):
    monkeypatch.setattr(graphs, "has_graphs", lambda device: record is not None)
    monkeypatch.setattr(graphs, "record", record)


def learned(record, monkeypatch, name="adamw", batches=IMAGES, weight=lambda images: 1):
    """All that some steps with a falling rate leave behind, and their log."""
    use(record, monkeypatch)
    torch.manual_seed(0)
    network, log, losses = nn.Sequential(conv_norm_act(3, 4), nn.Dropout()), [], []
    optimizer = build_optimizer(network.parameters(), Optimizer(name=name), network[0][1].parameters())

    def loss_of(batch):
        return network(batch["data"]).square().mean() * weight(batch["data"])

    step = graphs.GraphedSteps(Stepper(network, optimizer, clip=12), loss_of, log.append)
    for number, images in enumerate(batches):
        for group, share in zip(optimizer.param_groups, (1, 0.25), strict=True):
            # Powers of two are the same in a float32 tensor.
            group["lr"] = share * 2.0 ** -(4 + number)
        losses.append(step({"data": images}))
    assert all(type(group["lr"]) is float and not group.get("capturable") for group in optimizer.param_groups)
    state = {
        f"{key} {name}": value for key, own in optimizer.state_dict()["state"].items() for name, value in own.items()
    }
    return network.state_dict() | state | {"losses": torch.stack(losses).nan_to_num(), "next": torch.rand(3)}, log


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("not_finite", [None, 0, 2])
def test_a_graph_learns_exactly_what_eager_steps_do(name, not_finite, monkeypatch):
    batches = [images * torch.nan if number == not_finite else images for number, images in enumerate(IMAGES)]
    (wanted, silence), (found, log) = (learned(record, monkeypatch, name, batches) for record in (None, taped))
    assert (silence, log) == ([], IS_A_GRAPH) and same_weights(wanted, found)
    assert all(value.isfinite().all() for value in found.values())


@pytest.mark.parametrize(
    ("record", "weight", "reason"),
    [
        (broken, lambda images: 1, "operation not permitted"),
        (deaf_to_rates, lambda images: 1, "a replay and the eager step disagree on the weights"),
        (taped, lambda images: images[0, 0, 0, 0].item(), "a replay and the eager step disagree on the loss"),
    ],
)
def test_a_graph_that_fails_or_has_frozen_a_value_gives_way_without_a_trace(record, weight, reason, monkeypatch):
    (wanted, _), (found, log) = (learned(each, monkeypatch, weight=weight) for each in (None, record))
    assert log == [f"The training step runs eagerly, since its capture failed ({reason})."]
    assert same_weights(wanted, found)


def test_fp16_runs_eagerly(monkeypatch):
    monkeypatch.setattr("nnunet_ext.trainers.stepping.precision", lambda device: torch.float16)
    state, (line,) = learned(broken, monkeypatch, batches=[IMAGES[0] * torch.nan, *IMAGES])
    assert "eagerly" in line and "fp16" in line and all(value.isfinite().all() for value in state.values())


def test_a_trainer_resumes_exactly_with_graphs_and_saves_plain_rates(prepared, monkeypatch):
    use(taped, monkeypatch)
    prepared.plan("htnet", "network.width=4", "schedule.warm_up=0.5")
    unbroken = prepared.trainer()
    unbroken.run_training()
    wanted = checkpoint(unbroken.fold_folder / "checkpoint_final.pth")
    first = prepared.trainer()
    first.stop_rules.append(lambda log: 1 / (1 - first.current_epoch) and None)
    with pytest.raises(ZeroDivisionError):
        first.run_training()
    second = prepared.trainer(resume=True)
    assert second.current_epoch == 1
    second.run_training()
    assert IS_A_GRAPH[0] in Path(second.log_file).read_text()
    assert same_weights(wanted["network_weights"], second.network.state_dict())
    assert not isinstance(wanted["optimizer_state"]["param_groups"][0]["lr"], torch.Tensor)
