"""What only a real GPU can show. Without one, `test_fake_cuda.py` checks devices and precision."""

from copy import deepcopy

import pytest
import torch

from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.engines.torch_engine import TorchEngine
from nnunet_ext.runtime.devices import mixed_precision
from nnunet_ext.trainers.loss_choice import build_loss
from nnunet_ext.trainers.optimization import build_optimizer
from nnunet_ext.trainers.stepping import Stepper
from tests.networks.contestants import build, every_network, recipe_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU")
CUDA = torch.device("cuda")


@every_network
def test_exact_logits_are_the_processors(name):
    torch.manual_seed(0)
    network, windows = build(name, deep_supervision=False).eval(), torch.rand(2, 3, 64, 96)
    with torch.inference_mode():
        wanted = deepcopy(network)(windows)
        found = TorchEngine(network, CUDA, exact=True)(windows.to(CUDA)).cpu()
    assert (found - wanted).norm() < 5e-5 * wanted.norm()


@every_network
@pytest.mark.parametrize("has_bf16", [True, False], ids=["bf16", "fp16"])
def test_steps_lower_the_loss_and_skip_a_batch_that_is_not_finite(name, has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: has_bf16)
    torch.manual_seed(0)
    recipe, network = recipe_of(name), build(name).to(CUDA, memory_format=torch.channels_last)
    loss = build_loss(recipe.loss, batch_dice=True, ddp=False)
    optimizer = build_optimizer(network.parameters(), recipe.optimizer.model_copy(update={"learning_rate": 1e-3}))
    stepper = Stepper(network, optimizer, recipe.optimizer.gradient_clip)
    target = torch.zeros(2, 1, 64, 64, dtype=torch.int16, device=CUDA)
    target[..., 32:] = 1
    images = (torch.rand(2, 3, 64, 64, device=CUDA) + target) / 2

    def loss_on(batch):
        with mixed_precision(CUDA):
            outputs = network(batch)
        return loss([each.float() for each in outputs], target)

    losses = [stepper.step(lambda: loss_on(images)).item() for _ in range(20)]
    assert losses[-1] < losses[0]
    before = deepcopy(network.state_dict())
    assert stepper.step(lambda: loss_on(images * torch.nan)).isnan()
    after = network.state_dict()
    assert all(torch.equal(after[key], value) for key, value in before.items() if value.is_floating_point())


def test_a_batch_that_does_not_fit_is_halved():
    whole_card = torch.cuda.get_device_properties(CUDA).total_memory

    def greedy(windows):
        torch.empty(2 * whole_card if len(windows) > 2 else 1, dtype=torch.uint8, device=CUDA)
        return windows * 2

    backend, windows = Backend([greedy], CUDA, batch_size=8), torch.rand(8, 3, 4, 4)
    assert torch.equal(backend.logits(windows, ())[:, 0].cpu(), windows * 2)
    assert backend.batch_size == 2
