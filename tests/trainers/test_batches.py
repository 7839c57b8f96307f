from collections import Counter

import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

from nnunet_ext.recipes.schema import Augmentation
from nnunet_ext.trainers.augmentation import histology_transforms
from nnunet_ext.trainers.batches import Patches, Shard, TrainingBatches, ValidationBatches, Window, stream
from nnunet_ext.trainers.warping import Warp


class Cases:
    """Each pixel's value says which case and position it is from. The far corner is the only foreground."""

    def __init__(self, shapes, ignore_label=None):
        self.identifiers = [str(number) for number in range(len(shapes))]
        self.shapes, self.ignore_label = shapes, ignore_label

    def load_case(self, case):
        height, width = self.shapes[int(case)]
        data = (1 + 10000 * int(case) + np.arange(height * width, dtype=np.float32)).reshape(1, 1, height, width)
        labels = np.zeros(data.shape, np.int8)
        labels[..., -1, -1], labels[..., 0, 0] = 1, -1
        if self.ignore_label:
            labels[..., 1, :] = self.ignore_label
        wanted = [1, [-1, 0, 1]] if self.ignore_label else [1]
        return (
            data,
            labels,
            None,
            {"class_locations": DefaultPreprocessor._sample_foreground_locations(labels, wanted)},
        )


def training(cases, shard, steps=10, foreground_share=0.33):
    transform = histology_transforms(Augmentation(), 1, unit_rgb=False, square=True)
    return TrainingBatches(Patches(cases, (32, 32), cases.ignore_label), shard, steps, foreground_share, transform, 0)


@pytest.mark.parametrize("ignore_label", [None, 2])
@pytest.mark.parametrize("foreground_share", [0, 1])
def test_crops_stay_inside_cases_that_are_large_enough(ignore_label, foreground_share):
    batches = training(Cases([(32, 32), (50, 41)], ignore_label), Shard(4), foreground_share=foreground_share)
    for step in range(10):
        batch = batches[step]
        assert batch["data"].min() > 0
        assert set(batch["target"].unique().tolist()) <= ({-1, 0, 1} if ignore_label else {0, 1})
        if foreground_share:
            assert (batch["target"] == 1).sum() == 4


def test_padding_is_ignored_and_black_background_is_not():
    batch = training(Cases([(20, 27)]), Shard(4))[0]
    assert torch.equal(batch["target"] == -1, batch["data"] == 0)
    assert (batch["target"] >= 0).sum() == 4 * 20 * 27


def test_an_epoch_of_one_pass_sees_each_case_once_across_processes():
    cases, orders = Cases([(32, 32)] * 12), []
    for steps in (range(4), range(4, 8)):
        parts = [training(cases, Shard(3, rank, 2), steps=4)[step]["data"] for step in steps for rank in (0, 1)]
        orders.append((torch.cat(parts)[:, 0, 0, 0] // 10000).tolist())
        assert sorted(orders[-1]) == list(range(12))
    assert orders[0] != orders[1]


def test_workers_do_not_change_the_batches():
    batches = training(Cases([(50, 41)] * 3), Shard(2))
    alone, with_workers = ([batch["data"] for batch in stream(batches, range(2, 6), count, False)] for count in (0, 2))
    assert torch.equal(torch.cat(alone), torch.cat(with_workers))


@pytest.mark.parametrize("seed", range(5))
def test_validation_counts_each_pixel_once(seed):
    shapes = np.random.default_rng(seed).integers(10, 99, (3, 2)).tolist()
    counted = Counter()
    for rank in range(3):
        batches = ValidationBatches(Patches(Cases(shapes), (32, 48), None), Shard(4, rank, 3), limit=None)
        for batch in (batches[step] for step in range(len(batches))):
            assert len(batch["data"]) == (2 if rank == 0 else 1)
            counted.update(batch["data"][batch["target"] >= 0].tolist())
    assert set(counted.values()) == {1}
    assert len(counted) == sum(height * width for height, width in shapes)


@pytest.mark.parametrize("seed", range(6))
def test_a_warped_patch_keeps_image_and_labels_together_and_shows_no_padding(seed):
    generator = np.random.default_rng(seed)
    warp = Warp(1.3 ** generator.uniform(-1, 1), generator.uniform(-3, 3))
    rows, columns = np.indices((70, 90), np.float32)
    data, labels = 1 + np.stack([rows, columns])[:, None], (columns // 10).astype(np.int8)[None, None]
    window = Window("0", 0, *generator.integers(0, 38, 2).tolist())
    image, target = Patches(None, (32, 32), None).cut(data, labels, window, warp)
    assert image.shape == (2, 32, 32) and image.min() >= 1
    assert torch.equal(target[0], ((image[1] - 0.5) // 10).short())
    step = (image[:, 16, 17] - image[:, 16, 16]).tolist()
    assert step == pytest.approx([warp.step * np.sin(warp.angle), warp.step * np.cos(warp.angle)], abs=1e-3)
