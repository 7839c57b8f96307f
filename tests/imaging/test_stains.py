"""Stain densities against scikit-image's."""

import numpy as np
from skimage.color import hed_from_rgb, separate_stains

from nnunet_ext.objects.runs import Runs
from nnunet_ext.objects.staining import mean_stains


def test_densities_are_those_of_scikit_image():
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3000, 3), np.uint8)
    pixels[0, :2] = [[0, 0, 0], [255, 255, 255]]
    # Each pixel of the one row is an object.
    columns = np.arange(3000)
    runs = Runs(columns, columns + 1, np.ones(3000, np.uint8))
    found = mean_stains(runs, columns, lambda box: pixels[:, box.left : box.left + box.width])
    assert np.allclose(found, separate_stains(pixels, hed_from_rgb)[0, :, :2], rtol=0, atol=1e-12)
