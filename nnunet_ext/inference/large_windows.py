"""Larger windows for networks that allow them, so that less of the work is overlap."""

import torch

from nnunet_ext.models.model import Model
from nnunet_ext.recipes.schema import PredictionSettings

_LARGEST_SIDE, _STEP = 1024, 64
# Of the training patch: how far neighbouring windows overlap.
_OVERLAP = 1 / 6
_PROBE_SIDE, _MAX_CHANGE = 1024, 1e-4


def with_large_windows(model: Model, case_side: int) -> Model:
    """The model with windows of up to `case_side`, the shorter side of its training images, if it allows them."""
    side, patch = min(case_side, _LARGEST_SIDE) // _STEP * _STEP, max(model.card.patch_size)
    if side <= patch or not _is_local(model):
        return model
    prediction = PredictionSettings(overlap=round(_OVERLAP * patch / side, 4), mirror=model.card.prediction.mirror)
    card = model.card.model_copy(update={"patch_size": (side, side), "prediction": prediction})
    return Model(model.folder, card, model.weights)


def _is_local(model: Model) -> bool:
    """Attention, pooling over a window and instance norm all let one end of a window change the other."""
    network = model.networks()[0]
    window = torch.rand(1, 3, 2 * _STEP, _PROBE_SIDE, generator=torch.Generator().manual_seed(0))
    before = network(window)
    window[..., -_PROBE_SIDE // 4 :] = 0
    return bool((network(window) - before)[..., :_STEP].abs().max() <= _MAX_CHANGE * before.abs().max())
