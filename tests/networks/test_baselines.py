"""The networks that the HT-Net paper compares itself with."""

import pytest
import torch

from nnunet_ext import networks
from nnunet_ext.networks.vmunet import block
from nnunet_ext.networks.vmunet.block import FourWayScan
from nnunet_ext.networks.vmunet.scan import selective_scan


@pytest.mark.parametrize(
    ("kind", "published"), [(networks.UCTransNet, 66.5e6), (networks.VMUNet, 27.4e6), (networks.NestedUNet, 35.8e6)]
)
def test_has_the_published_parameters(kind, published):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in kind(3, 2).parameters()) == pytest.approx(published, rel=0.03)


def scanned_step_by_step(values, steps, rates, writes, reads):
    state, outputs = 0, []
    for t in range(values.shape[1]):
        step = steps[:, t, None]
        state = (step * rates).exp() * state + step * writes[:, t, :, None] * values[:, t, None]
        outputs.append((state * reads[:, t, :, None]).sum(1))
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("length", [1, 2, 7, 64, 301])
@pytest.mark.parametrize("longest_step", [0.001, 30])
def test_the_scan_and_its_gradients_are_those_of_a_naive_loop(length, longest_step):
    torch.manual_seed(length)
    values, steps = torch.randn(2, length, 5), longest_step * torch.rand(2, length, 5)
    given = [values, steps, -4 * torch.rand(3, 5), *torch.randn(2, 2, length, 3)]
    upstream, found = torch.randn_like(values), []
    for scan, dtype in ((selective_scan, torch.float32), (scanned_step_by_step, torch.float64)):
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in given]
        output = scan(*inputs)
        found.append([output, *torch.autograd.grad((output * upstream).sum(), inputs, materialize_grads=True)])
    for ours, naive in zip(*found, strict=True):
        assert (ours - naive).abs().max() <= 1e-4 * naive.abs().max()


@pytest.mark.parametrize(
    ("way", "sources"),
    [
        (0, [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]),
        (2, [[0, 0, 0, 0], [0, 1, 1, 1], [1, 1, 1, 1]]),
        (1, [[1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]]),
        (3, [[0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 1, 1]]),
    ],
)
def test_each_way_brings_a_cell_those_before_it(way, sources):
    torch.manual_seed(0)
    scan, cells = FourWayScan(4, 1, 2), torch.randn(1, 3, 4, 4, requires_grad=True)
    for other in {0, 1, 2, 3} - {way}:
        scan.selection.data[other] = 0
    scan(cells)[0, 1, 1].sum().backward()
    assert (cells.grad[0].abs().sum(2) > 0).int().tolist() == sources


def test_a_scan_in_parts_gives_the_same_values_and_gradients(monkeypatch):
    torch.manual_seed(0)
    scan, cells, found = FourWayScan(4, 1, 2), torch.randn(3, 3, 4, 4), []
    for limit in (2**26, 1):
        monkeypatch.setattr(block, "_MAX_STATES_AT_ONCE", limit)
        monkeypatch.setattr(block, "_MAX_KEPT_STATES", limit)
        output = scan(cells)
        found.append([output, *torch.autograd.grad(output.square().sum(), list(scan.parameters()))])
    assert all(torch.allclose(whole, parted, atol=1e-4) for whole, parted in zip(*found, strict=True))
