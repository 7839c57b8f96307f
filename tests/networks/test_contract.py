"""What every network must do. A new network needs one line in `CONTESTANTS`."""

import sys
from copy import deepcopy

import pytest
import timm
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.networks.batch_norm import separate_activations
from nnunet_ext.trainers.loss_choice import build_loss
from tests.networks.contestants import CONTESTANTS, build, every_network, recipe_of


def loss_of(name, outputs, classes=2, ddp=False):
    batch, _, height, width = outputs[0].shape
    target = torch.randint(-1, classes, (batch, 1, height, width), dtype=torch.int16)
    return build_loss(recipe_of(name).loss, batch_dice=True, ddp=ddp)([output.float() for output in outputs], target)


@every_network
@pytest.mark.parametrize(("channels", "classes", "size"), [(3, 2, (37, 70)), (1, 5, (65, 15))])
def test_any_shape_trains_at_batch_one_and_predicts(name, channels, classes, size):
    network, image = build(name, channels, classes), torch.rand(1, channels, *size)
    loss_of(name, network(image), classes).backward()
    for key, parameter in network.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad is not None and parameter.grad.isfinite().all(), key
    assert build(name, channels, classes, deep_supervision=False).eval()(image).shape == (1, classes, *size)


@every_network
def test_the_state_dict_carries_the_whole_network(name):
    trained, fresh, image = build(name), build(name, deep_supervision=False), torch.rand(2, 3, 64, 64)
    trained(image)
    fresh.load_state_dict(deepcopy(trained.state_dict()))
    assert torch.equal(trained.eval()(image)[0], fresh.eval()(image))


@every_network
def test_only_the_layers_that_nnunet_skips_depend_on_the_classes(name):
    two, five = build(name, classes=2).state_dict(), build(name, classes=5).state_dict()
    assert two.keys() == five.keys()
    differing = [key for key in two if two[key].shape != five[key].shape]
    assert differing and all(".seg_layers." in key for key in differing)


@every_network
def test_is_the_same_network_with_sync_batchnorm(name):
    network, image = build(name, deep_supervision=False).eval(), torch.rand(2, 3, 64, 64)
    on_several_gpus = torch.nn.SyncBatchNorm.convert_sync_batchnorm(deepcopy(network))
    assert torch.equal(on_several_gpus(image), network(image))
    assert list(on_several_gpus.state_dict()) == list(network.state_dict())


def test_separating_activations_keeps_timms_network_and_its_weights_names():
    fused = timm.create_model("xception41", features_only=True, out_indices=[0]).eval()
    separated, image = separate_activations(deepcopy(fused)).eval(), torch.rand(1, 3, 32, 32)
    assert list(separated.state_dict()) == list(fused.state_dict())
    fused.stem_0.bn.bias.data += 1
    separated.load_state_dict(fused.state_dict())
    assert torch.equal(separated(image)[0], fused(image)[0])


@pytest.mark.slow
@every_network
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    compiled = torch.compile(build(name), backend="eager", fullgraph=True)
    assert compiled(torch.rand(2, 3, 50, 64))[0].shape == (2, 2, 50, 64)


@every_network
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_is_finite_under_autocast(name, precision):
    with torch.autocast("cpu", precision):
        outputs = build(name)(torch.rand(2, 3, 32, 32))
    assert loss_of(name, outputs).isfinite()


def take_two_ddp_steps(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    for name in CONTESTANTS:
        network = DistributedDataParallel(build(name))
        # DDP reports a parameter that got no gradient at the start of the next step.
        for _ in range(2):
            loss_of(name, network(torch.rand(2, 3, 32, 32)), ddp=True).backward()
        total = sum(parameter.grad.sum() for parameter in network.parameters() if parameter.requires_grad)
        totals = [torch.zeros(()), torch.zeros(())]
        dist.all_gather(totals, total)
        assert totals[0] == totals[1], name
    dist.destroy_process_group()


@pytest.mark.slow(warm=True)
def test_no_parameter_is_unused_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(take_two_ddp_steps, args=(tmp_path / "rendezvous",), nprocs=2)
