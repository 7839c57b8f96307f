"""The GPU memory of one training step of each recipe, in bf16: the peak of all live tensors in an eager step.

With a GPU it is measured. Without one it is estimated, on tensors that have a size but no data. Both leave out CUDA's
own context and fragmentation.
"""

import sys
from collections.abc import Callable

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from nnunet_ext.classification.classifier import new_network
from nnunet_ext.losses.dcca import danet_loss
from nnunet_ext.recipes import loading
from nnunet_ext.runtime.tensor_memory import LiveBytes
from nnunet_ext.trainers.catalogue import TRAINERS
from nnunet_ext.trainers.loss_choice import build_loss
from nnunet_ext.trainers.plans import Task

# The largest that a recipe chooses by itself.
SCALE = 4
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Step = tuple[nn.Module, Callable[[], Tensor], str]


def images(batch: int, channels: int, side: int) -> Tensor:
    return torch.rand(batch, side, side, channels, device=DEVICE).permute(0, 3, 1, 2)


def segmenting(name: str) -> Step | None:
    """None for the recipes that leave their size to nnU-Net's planner."""
    recipe = loading.load_recipe(name)
    side = recipe.working_patch_size * SCALE if recipe.patch_size == "auto" else recipe.patch_size
    if not isinstance(side, int) or not hasattr(TRAINERS[recipe.trainer], "network_class"):
        return None
    recipe = recipe.model_copy(update={"network": {k: SCALE if v == "auto" else v for k, v in recipe.network.items()}})
    entry = TRAINERS[recipe.trainer].architecture(recipe, Task(3, 2, True, (side, side), {}))
    network, batch = get_network_from_plans(*entry.values(), 3, 2, deep_supervision=True), int(recipe.batch_size)
    loss = build_loss(recipe.loss.model_copy(update={"foreground_weight": 5.0}), batch_dice=True, ddp=False)

    def forward() -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            outputs = network(images(batch, 3, side))
        return loss([each.float() for each in outputs], images(batch, 1, side).round().short())

    return network, forward, f"{batch} of {side}"


def classifying(name: str) -> Step:
    recipe = loading.load_classifier_recipe(name)
    network, batch, side = new_network(recipe, 2), recipe.batch_size, recipe.input_size

    def forward() -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            output = network(images(batch, 3, side), images(batch, 1, side))
        return danet_loss(output, torch.randint(2, [batch], device=DEVICE), 0.5, recipe.loss.dcca_dimensions)

    return network, forward, f"{batch} of {side}"


def measured_gigabytes(network: nn.Module, forward: Callable[[], Tensor]) -> float:
    network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], fused=True)
    # The optimiser has its state from the second step on.
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated()
    network.cpu()
    return peak / 1e9


def estimated_gigabytes(network: nn.Module, forward: Callable[[], Tensor]) -> float:
    # The weights, and Adam's two moments.
    kept = sum(each.nbytes * (3 if each.requires_grad else 1) for each in network.parameters())
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for tensors in (each for module in network.modules() for each in (module._parameters, module._buffers)):
        tensors.update({name: mode.from_tensor(each) for name, each in tensors.items() if each is not None})  # type: ignore[misc]
    with mode, LiveBytes() as live:
        forward().backward()
    return (kept + live.peak) / 1e9


if __name__ == "__main__":
    gigabytes = measured_gigabytes if DEVICE.type == "cuda" else estimated_gigabytes
    classifiers = loading.shipped_classifier_recipes()
    for name in sys.argv[1:] or [each for each in loading.shipped_recipes() + classifiers if "-cpu" not in each]:
        if step := classifying(name) if name in classifiers else segmenting(name):
            print(f"| `{name}` | {step[2]} | {gigabytes(*step[:2]):.1f} |", flush=True)
