from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_ext.networks.blocks import conv_norm_act, recomputed
from nnunet_ext.recipes.schema import Optimizer
from nnunet_ext.trainers.depthwise import quicken_depthwise_gradients
from nnunet_ext.trainers.optimization import build_optimizer
from nnunet_ext.trainers.stepping import Stepper
from tests.workspace import same_weights

IMAGES = torch.rand(3, 2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
both_optimisers = pytest.mark.parametrize("name", ["sgd", "adamw"])


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(conv_norm_act(3, 4))


def learn(network, optimizer, batches):
    stepper = Stepper(network, optimizer, clip=12)
    for batch in batches:
        stepper.step(lambda batch=batch: network(batch).square().mean())
    return network.state_dict()


@both_optimisers
def test_steps_that_are_not_finite_leave_no_trace(name):
    first, second, broken = small_network(), small_network(), IMAGES[0] * torch.nan
    clean = learn(first, build_optimizer(first.parameters(), Optimizer(name=name)), IMAGES)
    batches = [broken, IMAGES[0], broken, *IMAGES[1:]]
    skipping = learn(second, build_optimizer(second.parameters(), Optimizer(name=name)), batches)
    assert same_weights(clean, skipping)
    assert not torch.equal(clean["0.0.weight"], small_network().state_dict()["0.0.weight"])


def test_an_infinite_loss_with_finite_gradients_leaves_no_trace():
    network = small_network()
    stepper = Stepper(network, build_optimizer(network.parameters(), Optimizer()), clip=0)
    stepper.step(lambda: network(IMAGES[0]).mean() + torch.inf)
    assert same_weights(network.state_dict(), small_network().state_dict())


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(("kernel", "padding", "bias"), [(7, 3, True), ((5, 7), (0, 2), False)])
def test_quick_depthwise_gradients_are_torchs(kernel, padding, bias, is_mixed):
    torch.manual_seed(0)
    usual = nn.Conv2d(4, 4, kernel, padding=padding, groups=4, bias=bias)
    quick, maps, results = deepcopy(usual), torch.randn(3, 4, 9, 12, requires_grad=True), []
    quicken_depthwise_gradients(quick)
    if type(quick) is nn.Conv2d:
        pytest.skip("This processor keeps torch's gradients")
    for layer in (usual, quick):
        with torch.autocast("cpu", enabled=is_mixed):
            output = layer(maps)
        results.append([output, *torch.autograd.grad(output.float().sin().sum(), [maps, *layer.parameters()])])
    assert type(results[0][0].grad_fn) is not type(results[1][0].grad_fn)
    for wanted, found in zip(*results, strict=True):
        assert found.dtype == wanted.dtype and (found - wanted).norm() < (0.02 if is_mixed else 1e-5) * wanted.norm()


@both_optimisers
def test_a_checkpoint_of_another_layout_and_an_unfused_optimiser_goes_on_alike(name):
    old, settings = small_network(), {"lr": 0.01, "weight_decay": 3e-5}
    if name == "sgd":
        plain = torch.optim.SGD(old.parameters(), momentum=0.99, nesterov=True, **settings)
    else:
        plain = torch.optim.AdamW(old.parameters(), **settings)
    for step, batch in enumerate(IMAGES):
        if step == 1:
            new, state = deepcopy(old).to(memory_format=torch.channels_last), deepcopy(plain.state_dict())
        old(batch).square().mean().backward()
        plain.step()
        plain.zero_grad()
    resumed = build_optimizer(new.parameters(), Optimizer(name=name))
    resumed.load_state_dict(state)
    assert torch.allclose(learn(new, resumed, IMAGES[1:])["0.0.weight"], old[0][0].weight, atol=1e-5)


def test_a_recomputed_block_keeps_less_and_has_the_same_gradient():
    gradients, kept = [], []
    for above in (0, 10**9):
        network, sizes = small_network(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            output = recomputed(network, IMAGES[0], above=above)
        output.square().mean().backward()
        gradients.append(network[0][0].weight.grad)
        kept.append(sum(sizes))
    assert torch.equal(*gradients) and kept[0] < kept[1] / 2
