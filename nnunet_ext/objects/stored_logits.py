"""A case's logits in a small file, so that other thresholds can be tried without running the network again.

The file is a grey PNG with the outputs below one another. Each value is how far that logit lies below the
pixel's highest, in steps of 1/32, up to 2.
"""

from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import write_png

_STEPS_A_UNIT = 32
# No threshold that is tried makes up for more, and flat areas take no space.
_FARTHEST = 2


def write_logits(path: Path, logits: NDArray[np.float32]) -> None:
    """Writes a case's logits. `logits` are (outputs, height, width). Rounding up keeps the winner alone at 0."""
    shortfall = np.ceil(np.minimum(logits.max(0) - logits, _FARTHEST) * _STEPS_A_UNIT)
    write_png(path, shortfall.astype(np.uint8).reshape(-1, logits.shape[2]))


def read_logits(path: Path, outputs: int) -> NDArray[np.float32]:
    """Reads what `write_logits` wrote. Only the differences between outputs are kept."""
    try:
        shortfall = imagecodecs.png_decode(path.read_bytes())
        steps = shortfall.reshape(outputs, -1, shortfall.shape[1]).astype(np.float32)
    except (OSError, RuntimeError, ValueError) as error:
        raise FileError(path, f"cannot be read ({error}). Predict the case again.") from error
    # Each value stands for the middle of its step.
    return np.maximum(steps - 0.5, 0) / np.float32(-_STEPS_A_UNIT)
