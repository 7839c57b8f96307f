import itertools

import numpy as np
import pytest
import torch

from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.large_windows import with_large_windows
from nnunet_ext.inference.windows import Blender
from nnunet_ext.models.model import load_model
from nnunet_ext.networks.pretrained_net import _with_types
from tests.stand_ins import write_model


def test_small_images_share_batches_and_keep_their_own_logits(tmp_path):
    model, batches = load_model(write_model(tmp_path, random=True)), []
    backend = Backend.for_model(model, torch.device("cpu"), batch_size=8, exact=True)
    (engine,) = backend.engines
    backend.engines = [lambda windows: batches.append(len(windows)) or engine(windows)]
    blender, generator = Blender(model.card, backend, mirror=False), np.random.default_rng(0)
    shapes = [(64, 64)] * 6 + [(40, 100), (200, 200), (64, 30)]
    images = [generator.integers(1, 256, (*shape, 3), dtype=np.uint8) for shape in shapes]
    together = dict(blender.each_logits((n, blender.image_canvas(each, None, 0.25)) for n, each in enumerate(images)))
    assert batches == [8, 8, 8, 1] and list(together) == list(range(9))
    for number, image in enumerate(images):
        assert torch.allclose(together[number], blender.image_logits(image, 0.25), atol=1e-4)


@pytest.mark.parametrize("keeps_folds", [False, True])
def test_folds_that_dispute_a_type_keep_the_object(tmp_path, keeps_folds):
    labels = {"background": 0, "a": 1, "b": 2, "a border": 3, "b border": 4}
    typed = {"labels": labels, "has_borders": True, "architecture": {"arch_kwargs": {"types": True}}}
    card = load_model(write_model(tmp_path, folds=(0, 1))).card.model_copy(update=typed)
    # Background, core and border, and then two types.
    folds = [torch.tensor(heads).view(1, 5, 1, 1) for heads in ([0.0, 1, -1, 6, 0], [3.0, 5, 2, 0, 4])]
    engines = [lambda windows, own=own: _with_types(own).expand(len(windows), -1, 64, 64) for own in folds]
    blender = Blender(card, Backend(engines, torch.device("cpu"), 4), mirror=False, keeps_folds=keeps_folds)
    logits = blender.image_logits(np.full((64, 100, 3), 100, np.uint8), 0.25)
    # The mean heads are 1.5, 3 and 0.5, and 3 and 2. Averaging the sums would give background the lead by 0.5.
    assert torch.allclose(logits - logits[0], torch.tensor([0, 1.5, 0.5, -1, -2]).view(5, 1, 1), atol=1e-4)


def test_mirror_images_that_dispute_a_type_keep_the_object(tmp_path):
    labels = {"background": 0, "a": 1, "b": 2, "a border": 3, "b border": 4}
    typed = {"labels": labels, "has_borders": True, "architecture": {"arch_kwargs": {"types": True}}}
    card = load_model(write_model(tmp_path)).card.model_copy(update=typed | {"mirror_axes": [0]})
    passes = itertools.cycle(torch.tensor(heads).view(1, 5, 1, 1) for heads in ([0.0, 1, -1, 6, 0], [3.0, 5, 2, 0, 4]))
    engines = [lambda windows: _with_types(next(passes)).expand(len(windows), -1, 64, 64)]
    blender = Blender(card, Backend(engines, torch.device("cpu"), 4), mirror=True)
    logits = blender.image_logits(np.full((64, 64, 3), 100, np.uint8), 0.25)
    assert torch.allclose(logits - logits[0], torch.tensor([0, 1.5, 0.5, -1, -2]).view(5, 1, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("has_instance_norm", "case_side", "side"),
    [(False, 522, 512), (False, 5000, 1024), (False, 100, 64), (True, 522, 64)],
)
def test_only_local_networks_get_large_windows(tmp_path, has_instance_norm, case_side, side):
    card = with_large_windows(load_model(write_model(tmp_path, random=has_instance_norm)), case_side).card
    assert card.patch_size == (side, side)
    assert card.prediction.overlap * side == pytest.approx(16 if side == 64 else 64 / 6, abs=0.1)
