"""The haematoxylin and eosin in a pixel, by the colour deconvolution of Ruifrok and Johnston (2001).

Densities are on the scale of scikit-image's `separate_stains`, which is a sixth of the optical density to base 10.
"""

import numpy as np

# Also the names of their columns in `objects.csv`.
STAINS = ("haematoxylin", "eosin")
STAIN_DECIMALS = 5
# How much red, green and blue is absorbed by haematoxylin, eosin and DAB.
ABSORPTION = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_DARKEST = 1e-6
_ABSORBED = np.log(np.maximum(np.arange(256) / 255, _DARKEST)) / np.log(_DARKEST)
# What each level of each channel adds to each stain, as (channels, levels, stains).
DENSITY_OF_LEVEL = _ABSORBED[None, :, None] * np.linalg.inv(ABSORPTION)[:, None, : len(STAINS)]
