"""`nnunet_ext.load_model`: predicts images that are in memory."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_ext.errors import UserError
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.options import ImageOptions, LoadOptions
from nnunet_ext.inference.windows import Blender, labels_of
from nnunet_ext.models import model as stored
from nnunet_ext.models.card import ModelCard
from nnunet_ext.options.values import GivenPairs
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.options import GivenMpp
from nnunet_ext.slides.tissue import glass_in_image

_MAX_PIXELS = 2**26


class Predictor:
    """A model that is ready to run. `labels` names each value of its masks, and `mpp` is the resolution it works at."""

    def __init__(self, card: ModelCard, backend: Backend) -> None:
        self._card, self._backend = card, backend
        self.labels = card.classes
        self.mpp = card.resolution

    def predict(
        self,
        image: ArrayLike,
        mpp: GivenMpp | None = None,
        *,
        mirror: bool | None = None,
        cleanup: bool = True,
        keep_ink: bool | None = None,
        min_size: float | GivenPairs | None = None,
        max_hole: float | GivenPairs | None = None,
        threshold: float | GivenPairs | None = None,
    ) -> NDArray[np.uint8]:
        """The label of each pixel of an 8-bit RGB `image` of (height, width, 3), at the image's own size.

        `mpp` is the image's resolution in micrometres per pixel. Windows, glass, ink and clean-up are as in `segment`.
        Areas are in square micrometres, or in pixels for a model without a resolution.
        """
        options = ImageOptions(mpp=mpp, min_size=min_size, max_hole=max_hole, threshold=threshold)
        card, pixels, resolution = self._card, np.asarray(image), options.mpp
        self._refuse_unfit(pixels, resolution)
        asked = card.cleanup_as_asked(cleanup, options, card.resolution)
        chosen = card.cleanup_in_pixels(asked, resolution)
        blender = Blender(card, self._backend, card.prediction.mirror if mirror is None else mirror)
        logits = blender.image_logits(pixels, card.prediction.overlap, resolution)
        labels = labels_of(logits, card, chosen)[0].cpu().numpy()
        glass = glass_in_image(pixels, resolution, card.keeps_ink(keep_ink)) if resolution else None
        return card.segmenter(chosen).mask(labels, glass)

    def _refuse_unfit(self, pixels: NDArray[np.uint8], resolution: Resolution | None) -> None:
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise UserError(
                f"The image is {pixels.dtype} of shape {pixels.shape}. Give uint8 RGB of (height, width, 3)."
            )
        if self.mpp and not resolution:
            raise UserError(f"The model works at {self.mpp}. Give the image's resolution with mpp=.")
        if resolution and not self.mpp:
            raise UserError("The model records no resolution. Give it to load_model with mpp=, or leave it out here.")
        enlargement = resolution.pixel_mm2 / self.mpp.pixel_mm2 if resolution and self.mpp else 1
        if pixels.size // 3 * max(enlargement, 1) > _MAX_PIXELS:
            raise UserError(f"The image comes to over {_MAX_PIXELS:,} pixels. Use `segment`, which works in blocks.")


def load_model(options: LoadOptions) -> Predictor:
    """Loads a model to predict images that are in memory. Its folds predict as an ensemble."""
    model = stored.load_model(options.path, options.folds)
    stored.warn_of_lacking_cleanup(model.card)
    model.card.mpp = options.mpp or model.card.mpp
    return Predictor(model.card, Backend.for_model(model, pick_device(options.device), exact=options.exact))
