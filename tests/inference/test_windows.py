import numpy as np
import pytest
import torch

from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.large_windows import with_large_windows
from nnunet_ext.inference.windows import Blender
from nnunet_ext.models.model import load_model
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


@pytest.mark.parametrize(
    ("has_instance_norm", "case_side", "side"),
    [(False, 522, 512), (False, 5000, 1024), (False, 100, 64), (True, 522, 64)],
)
def test_only_local_networks_get_large_windows(tmp_path, has_instance_norm, case_side, side):
    card = with_large_windows(load_model(write_model(tmp_path, random=has_instance_norm)), case_side).card
    assert card.patch_size == (side, side)
    assert card.prediction.overlap * side == pytest.approx(16 if side == 64 else 64 / 6, abs=0.1)
