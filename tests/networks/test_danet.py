import pytest
import timm
import torch

from nnunet_ext.errors import FileError
from nnunet_ext.losses.dcca import danet_loss
from nnunet_ext.networks.danet.backbone import Backbone
from nnunet_ext.networks.danet.network import DANet
from nnunet_ext.networks.danet.selection import BranchSelection


def inputs(side, batch=2):
    torch.manual_seed(0)
    return torch.rand(batch, 3, side, side), (torch.rand(batch, 1, side, side) > 0.5).float()


@pytest.mark.slow(warm=True)
def test_xception_runs_forward_and_backward_at_299():
    network, shapes = DANet(4), []
    for block in [*network.projections.values(), *network.fusions.values()]:
        block.register_forward_hook(lambda _, __, maps: shapes.append(maps.shape))
    output = network(*inputs(299))
    danet_loss(output, torch.tensor([0, 3]), 0.5, 4).backward()
    assert shapes == [(2, 512, 10, 10)] * 5
    assert output.logits.shape == (2, 4)
    assert output.attention.sum(1).tolist() == pytest.approx([1, 1])
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in network.parameters())


def test_each_branch_sees_only_its_part():
    network, (image, mask) = DANet(2, "test_resnet", 32, width=8).eval(), inputs(32)
    before, after = (network(each, mask).vectors for each in (image, torch.where(mask > 0, image, 1 - image)))
    unchanged = [branch for branch in before if torch.equal(before[branch], after[branch])]
    assert list(before) == ["image", "nuclei", "non-nuclei", "image + nuclei", "image + non-nuclei"]
    assert unchanged == ["nuclei"]


@pytest.mark.parametrize(
    ("settings", "branches"),
    [
        ({"fusion": False}, 3),
        ({"inputs": "nuclei"}, 1),
        *[({"selection": s}, 5) for s in ("mean", "max", "concatenation")],
    ],
)
def test_every_parameter_of_an_ablation_learns(settings, branches):
    network = DANet(3, "test_resnet", 32, width=8, **settings)
    output = network(*inputs(32, batch=4))
    danet_loss(output, torch.tensor([0, 1, 2, 0]), 0.5, 4).backward()
    assert len(output.vectors) == branches
    assert (output.attention is not None) == (branches == 3)
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_selection_follows_the_formulas():
    vectors, attention = torch.tensor([[[1.0, 0], [0, 3]]]), BranchSelection("attention", 2, 2).requires_grad_(False)
    inner, outer = attention.score[0].weight, attention.score[2].weight[0]
    weights = torch.stack([outer @ (inner @ vector).tanh() for vector in vectors[0]]).softmax(0).tolist()
    assert attention(vectors)[0][0].tolist() == pytest.approx([weights[0], 3 * weights[1]])
    for method, expected in {"mean": [0.5, 1.5], "max": [1, 3], "concatenation": [1, 0, 0, 3]}.items():
        assert BranchSelection(method, 2, 2)(vectors)[0][0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "side", "cells"),
    [("test_vit", 160, 10), ("swin_tiny_patch4_window7_224", 224, 7), ("mobilenetv3_small_050", 64, 2)],
)
def test_any_kind_of_backbone_gives_maps(name, side, cells):
    backbone = Backbone(name, side)
    assert backbone(inputs(side)[0]).shape == (2, backbone.channels, cells, cells)


def test_weights_load_whole_or_not_at_all(tmp_path):
    state, backbone = timm.create_model("test_resnet").state_dict(), Backbone("test_resnet", 32)
    torch.save(state, tmp_path / "whole.pth")
    backbone.load_pretrained(tmp_path / "whole.pth")
    assert all(torch.equal(value, state[key]) for key, value in backbone.model.state_dict().items())
    del state["bn1.weight"]
    torch.save(state, tmp_path / "part.pth")
    with pytest.raises(FileError, match=r"it lacks bn1\.weight"):
        backbone.load_pretrained(tmp_path / "part.pth")
