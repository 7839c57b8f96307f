import pytest
import torch

from nnunet_ext.networks import WNet
from nnunet_ext.recipes.loading import load_recipe


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 7_044_042),
        (load_recipe("wnet-large").network, 18_613_898),
        ({"widths": (32, 64, 128, 256, 512)}, 28_135_946),
    ],
)
def test_has_the_parameters_of_the_public_release(arguments, expected):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in WNet(3, 2, **arguments).parameters()) == expected


def test_has_five_outputs_for_deep_supervision():
    outputs = WNet(3, 4, deep_supervision=True)(torch.rand(1, 3, 64, 40))
    assert [tuple(output.shape[1:]) for output in outputs] == [
        (4, 64, 40),
        (4, 32, 20),
        (4, 16, 10),
        (4, 8, 5),
        (4, 4, 3),
    ]
