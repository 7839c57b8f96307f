"""Where a slide's glass is, in a form that a dataset can keep. A tile alone cannot tell glass from a lumen."""

import base64
import zlib
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.tissue import Tissue

_BLOCK = 1024


class GlassMap(BaseModel, frozen=True):
    """A slide's glass: a bit for each pixel of the thumbnail's `frame`, row by row, compressed and in Base64."""

    frame: Frame
    bits: str

    @classmethod
    def of(cls, tissue: Tissue) -> Self:
        """Packs the glass around `tissue`."""
        whole = tissue.frame.box
        glass = np.empty_like(tissue.mask)
        for block in whole.tiles(_BLOCK):
            glass[block.within(whole)] = tissue.glass(tissue.frame, block)
        packed = np.packbits(glass, axis=1).tobytes()
        return cls(frame=tissue.frame, bits=base64.b64encode(zlib.compress(packed)).decode())

    def glass(self, frame: Frame, box: Box) -> NDArray[np.bool_]:
        """Which pixels of `box` are surely glass, as `Tissue.glass` gives them."""
        rows = np.unpackbits(_packed_rows(self)[self.frame.rows_under(frame, box)], axis=1)
        return rows.take(self.frame.columns_under(frame, box), axis=1).astype(bool)


@lru_cache(maxsize=8)
def _packed_rows(stored: GlassMap) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.decompress(base64.b64decode(stored.bits)), np.uint8).reshape(stored.frame.height, -1)
