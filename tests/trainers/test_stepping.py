from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_ext.networks.blocks import conv_norm_act, recomputed
from nnunet_ext.recipes.schema import Optimizer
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
    del clean["0.1.num_batches_tracked"], skipping["0.1.num_batches_tracked"]
    assert same_weights(clean, skipping)
    assert not torch.equal(clean["0.0.weight"], small_network().state_dict()["0.0.weight"])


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
