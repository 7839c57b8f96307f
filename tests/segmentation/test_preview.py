"""The key under a slide's picture."""

import numpy as np
import pytest

from nnunet_ext.segmentation.preview import _caption


@pytest.mark.parametrize("width", [300, 720, 1400])
def test_long_names_are_neither_cut_nor_written_over(width):
    def letters(names):
        pixels = np.asarray(_caption(width, 1.0, tuple((name, (255, 255, 0)) for name in names)))
        return (255 - pixels[..., 0]).sum()

    name = "tumour-infiltrating lymphocytes"
    assert letters([name] * 4) - letters([""] * 4) == 4 * (letters([name]) - letters([""]))
