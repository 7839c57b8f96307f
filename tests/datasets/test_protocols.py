"""What a paper's protocol lets a user change."""

from dataclasses import replace

import pytest

from nnunet_ext.datasets.protocols import DINO, HTNET
from nnunet_ext.errors import UserError


@pytest.mark.parametrize(
    ("protocol", "given", "mpp", "mines", "cause"),
    [
        (HTNET, {"side": 256}, None, False, "htnet fixes"),
        (HTNET, {}, 0.5, False, "htnet fixes"),
        (DINO, {"side": 512}, None, False, "dino has tiles of 1024"),
        (DINO, {"grid_limit": 0}, None, False, "dino has no grid"),
        (DINO, {"sampled_limit": 0}, None, False, "dino has no grid"),
        (DINO, {}, None, True, "dino has no grid"),
    ],
)
def test_options_that_contradict_the_paper_are_refused(protocol, given, mpp, mines, cause):
    with pytest.raises(UserError, match=cause):
        protocol.tile_rules(given, mpp, mines)


def test_dino_leaves_the_resolution_and_the_number_of_tiles_open():
    assert DINO.tile_rules({"side": 1024, "sampled_limit": 7}, 0.5, False) == replace(DINO.tiles, sampled_limit=7)


def test_images_take_the_papers_size():
    assert HTNET.image_side() == HTNET.image_side(256) == 256
    with pytest.raises(UserError, match="resizes to 256"):
        HTNET.image_side(128)
