"""The six quality criteria of HT-Net's section 2.6.3, step 2."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from nnunet_ext.slides.tissue import stained

# The paper does not say how dark black is.
_BLACK = 15


def quality_fault(image: NDArray[np.uint8]) -> str | None:
    """The first quality criterion that the patch fails, or None."""
    picture = Image.fromarray(image)
    grey = np.asarray(picture.convert("L"), dtype=np.float32)
    if grey.std() < 15:
        return "low contrast"
    if not 30 <= grey.mean() <= 245:
        return "under- or overexposed"
    if stained(image, glass=np.full(3, 255, np.int16)).mean() < 0.25:
        return "mostly background"
    if ndimage.laplace(grey, mode="mirror").var() < 80:
        return "blurred"
    if np.asarray(picture.convert("HSV").getchannel("S")).mean() < 10:
        return "faded"
    if (grey < _BLACK).mean() > 0.15:
        return "black regions"
    return None
