"""`nnunet-ext measure`: the size, work, latency and memory of each recipe's network, as in HT-Net's Table 8."""

import time
from dataclasses import asdict, dataclass, replace

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from pandas import DataFrame
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nnunet_ext.errors import UserError
from nnunet_ext.pages.published import Ours, changed_keys, published_table
from nnunet_ext.pages.tables import Table
from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.runtime.devices import pick_device, reuse_freed_memory
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.tensor_memory import LiveBytes
from nnunet_ext.trainers.catalogue import TRAINERS
from nnunet_ext.trainers.plans import Task
from nnunet_ext.training.options import MeasureOptions

_SIDE = 256
# The paper's, which would take a processor hours.
_ON_A_GPU, _ELSEWHERE = (32, 100), (2, 4)


@dataclass(frozen=True)
class Cost:
    """What a network costs to run.

    `multiply_adds` and `seconds` are of one image. `memory` is the bytes of the weights and of a batch's pass.
    """

    parameters: int
    trainable: int
    multiply_adds: int
    seconds: float
    memory: int


@dataclass(frozen=True)
class Measured:
    """The result of `measure`: the cost of each recipe, and a table of them beside the published figures."""

    costs: dict[str, Cost]
    table: Table

    @property
    def networks(self) -> DataFrame:
        """A row for each recipe, by name."""
        return DataFrame.from_dict({name: asdict(cost) for name, cost in self.costs.items()}, orient="index")


def measure(options: MeasureOptions) -> Measured:
    """The parameters, multiply-adds, latency and memory of each recipe's network.

    It needs no dataset. The weights are random, so nothing is downloaded.
    """
    published = published_table("HT-Net", 8)
    device = pick_device(options.device)
    usual_batch, usual_passes = _ON_A_GPU if device.type == "cuda" else _ELSEWHERE
    batch_size, passes = options.batch_size or usual_batch, options.passes or usual_passes
    recipes = {name: load_recipe(name, options.settings) for name in options.recipes or published.recipes}
    reuse_freed_memory(device)
    costs, ours = {}, []
    for name, recipe in track(recipes.items(), "Measuring"):
        images = torch.rand(batch_size, 3, _SIDE, _SIDE, device=device)
        costs[name] = _cost_of(_network_of(name, recipe).to(device), images, passes)
        figures = {key: {"mean": value, "sd": None} for key, value in asdict(costs[name]).items()}
        ours.append(Ours(name, "Measured", figures, changed_keys(load_recipe(name), recipe)))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"this machine's {device.type.upper()}"
    note = (
        f"For {_SIDE} x {_SIDE} RGB pixels and two classes, in fp32 with torch's defaults. Ours ran on {hardware} in "
        f"batches of {batch_size}, and latency is the mean for one image over {passes} passes. Multiply-adds are "
        "those of convolutions and matrix products, which leaves out VM-UNet's scan. On a GPU, memory includes "
        "cuDNN's workspace, which grows with the card. The paper used an RTX 4090 and batches of 32."
    )
    table = published.of_recipes(list(recipes)).beside(ours, note)
    return Measured(costs, table if set(recipes) & set(published.recipes) else replace(table, title="Size and speed"))


def _network_of(name: str, recipe: Recipe) -> nn.Module:
    trainer = TRAINERS.get(recipe.trainer)
    if trainer is None or not hasattr(trainer, "network_class"):
        raise UserError(f"{name} has no network of its own: nnU-Net plans one for each dataset. Leave it out.")
    network = {key: 1 if (key, value) == ("scale", "auto") else value for key, value in recipe.network.items()}
    entry = trainer.architecture(recipe.model_copy(update={"network": network}), Task(3, 2, True, (_SIDE, _SIDE), {}))
    try:
        return get_network_from_plans(*entry.values(), 3, 2, deep_supervision=False).eval()
    except ValueError as error:
        raise UserError(f"The [network] keys of {name} are wrong: {error}.") from error


def _cost_of(network: nn.Module, images: Tensor, passes: int) -> Cost:
    parameters = list(network.parameters())
    trainable = sum(each.numel() for each in parameters if each.requires_grad)
    network.requires_grad_(False)
    # The counter cannot see into fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(images[:1])
    with torch.no_grad():
        _seconds(network, images, passes // 2)
        seconds = _seconds(network, images, passes) / passes / len(images)
        memory = _peak_bytes(network, images)
    return Cost(sum(each.numel() for each in parameters), trainable, counter.get_total_flops() // 2, seconds, memory)


def _seconds(network: nn.Module, images: Tensor, passes: int) -> float:
    started = time.perf_counter()
    for _ in range(passes):
        network(images)
    torch.get_device_module(images.device).synchronize()
    return time.perf_counter() - started


def _peak_bytes(network: nn.Module, images: Tensor) -> int:
    if images.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        network(images)
        return torch.cuda.max_memory_allocated()
    with LiveBytes() as live:
        network(images)
    return sum(each.nbytes for each in (images, *network.parameters())) + live.peak
