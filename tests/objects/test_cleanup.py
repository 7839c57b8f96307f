"""The clean-up against plain loops over scipy's components, and in blocks against the same in memory."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from nnunet_ext.objects.borders import with_borders, without_borders
from nnunet_ext.objects.cleanup import ClassCleanup, Cleanup, clean_mask, clean_plane
from nnunet_ext.objects.segmenter import Segmenter
from nnunet_ext.objects.stored_logits import read_logits, write_logits
from nnunet_ext.runtime.workers import in_processes
from nnunet_ext.slides.geometry import Box, Resolution
from nnunet_ext.slides.tile_store import TileStore

EIGHT = np.ones((3, 3))


def cleanup_of(*classes):
    return Cleanup(
        classes={str(n): ClassCleanup(min_size=size, max_hole=hole) for n, (size, hole) in enumerate(classes)}
    )


def patchwork(seed, shape, labels, grain=2.0):
    fields = np.random.default_rng(seed).standard_normal((labels, *shape), np.float32)
    return ndimage.gaussian_filter(fields, (0, grain, grain)).argmax(0).astype(np.uint8)


def discs(centres, radius, shape):
    """Where two overlap, a pixel goes to the nearer centre."""
    rows, columns = np.indices(shape)
    distances = np.array([np.hypot(rows - row, columns - column) for row, column in centres])
    return (distances.argmin(0) + 1) * (distances.min(0) <= radius)


@pytest.mark.parametrize("seed", range(4))
def test_specks_and_holes_are_those_of_a_plain_loop(seed):
    mask = np.array([0, 1, 1, 1, 2], np.uint8)[patchwork(seed, (90, 70), 5, 1.5)]
    expected, limits = mask.copy(), {1: (12, 30), 2: (25, 4)}
    for label, (least, _) in limits.items():
        parts, count = ndimage.label(mask == label)
        for part in (parts == number for number in range(1, count + 1)):
            expected[part] *= bool(part.sum() >= least)
    for label, (_, largest) in limits.items():
        parts, count = ndimage.label(expected != label)
        for part in (parts == number for number in range(1, count + 1)):
            if part.sum() <= largest and part[1:-1, 1:-1].sum() == part.sum():
                expected[part & (expected == 0)] = label
    assert (expected > mask).any() and (expected < mask).any()
    assert np.array_equal(clean_mask(mask, cleanup_of(*limits.values()), False), expected)


@pytest.mark.parametrize("has_borders", [False, True])
def test_blocks_give_the_same_as_the_whole(tmp_path, has_borders):
    mask = np.zeros((1100, 2200), np.uint8)
    mask[940:, 900:1150] = patchwork(1, (160, 250), 5 if has_borders else 3)
    # A hairline and a hole that are large only when their blocks are taken together, and a ring open to glass.
    mask[100, 1004:1044], mask[200:240, 1000:1050], mask[210:220, 1018:1030] = 1, 1, 0
    mask[300:320, 2030:2048], mask[305:310, 2040:2048] = 1, 0
    store, cleanup = TileStore(tmp_path / "labels", Box(0, 0, 2200, 1100)), cleanup_of((30, 100), (50, 20))
    store.write(store.box, mask)
    cleaned = clean_plane(store, cleanup, has_borders).pixels(store.box)
    assert np.array_equal(cleaned, clean_mask(mask, cleanup, has_borders))
    with in_processes([]) as each:
        assert np.array_equal(cleaned, clean_plane(store, cleanup, has_borders, each).pixels(store.box))
    assert cleaned[100].sum() == 40 and not cleaned[210:220, 1018:1030].any() and not cleaned[305:310, 2040:].any()
    assert np.array_equal(store.pixels(store.box), mask)


@pytest.mark.parametrize("seed", range(3))
def test_cores_grow_through_long_borders_in_blocks_as_in_the_whole(tmp_path, seed):
    """A maze of border lies where four blocks meet, so the few cores compete over hundreds of pixels."""
    mask = np.zeros((1200, 1300), np.uint8)
    mask[800:, 800:] = np.array([0, 3, 3, 4], np.uint8)[patchwork(seed, (400, 500), 4)]
    for number, (top, left) in enumerate(np.random.default_rng(seed).integers(800, 1190, (5, 2))):
        mask[top : top + 8, left : left + 8] = 1 + number % 2
    store, cleanup = TileStore(tmp_path / "labels", Box(0, 0, 1300, 1200)), cleanup_of((0, 0), (0, 0))
    store.write(store.box, mask)
    assert np.array_equal(clean_plane(store, cleanup, True).pixels(store.box), clean_mask(mask, cleanup, True))


@pytest.mark.parametrize("library", [np, torch])
def test_thresholds_are_the_same_in_numpy_and_in_torch(library):
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], (40, 30)).transpose(2, 0, 1)
    logits = library.asarray(np.log(probabilities / probabilities[0]).astype(np.float32))
    cleanup = Cleanup(classes={"a": ClassCleanup(threshold=0.75), "b": ClassCleanup(threshold=0.2)})
    # The two thresholds are odds of 3 and of a quarter.
    weighted = probabilities / np.array([1, 3, 0.25])[:, None, None]
    labels = Segmenter(cleanup, False).labels(logits, library)[0]
    assert labels.dtype == library.uint8 and np.array_equal(labels, weighted.argmax(0))
    painted = Segmenter(cleanup, False, region_labels=[1, 2]).labels(logits[1:], library)[0]
    expected = np.where(weighted[2] > weighted[0], 2, weighted[1] > weighted[0])
    assert painted.dtype == library.uint8 and np.array_equal(painted, expected)


@pytest.mark.parametrize("seed", range(5))
def test_marked_borders_give_the_objects_back(seed):
    jitter = np.random.default_rng(seed).uniform(-2, 2, (16, 2))
    objects = discs(
        np.array([(row, column) for row in range(4) for column in range(4)]) * 20 + 14 + jitter, 12, (90, 90)
    )
    classes = np.r_[0, np.random.default_rng(seed).integers(1, 3, 16)].astype(np.uint8)[objects]
    marked = with_borders(classes, objects, 2, width=2)
    assert np.array_equal(without_borders(marked, 2), classes) and ndimage.label(classes)[1] < 4

    cleaned = clean_mask(marked, cleanup_of((10, 200), (10, 200)), True)
    assert sum(ndimage.label(cleaned == label, EIGHT)[1] for label in (1, 2)) == 16
    cleaned = clean_mask(marked, cleanup_of((10, 0), (10, 0)), True)
    parts = ndimage.label(cleaned == 1)[0] + 100 * ndimage.label(cleaned == 2)[0]
    for own in (objects == number for number in range(1, 17)):
        found = parts == np.bincount(parts[own]).argmax()
        assert (own & found).sum() / (own | found).sum() > 0.85


def test_a_wide_lumen_is_filled_as_part_of_its_gland():
    ring = discs([(100, 100)], 95, (200, 200)) - discs([(100, 100)], 75, (200, 200))
    cleaned = clean_mask(with_borders(ring.astype(np.uint8), ring, 1, 3), cleanup_of((10, 20_000)), True)
    assert np.array_equal(cleaned, discs([(100, 100)], 95, (200, 200)))


def test_there_is_no_border_at_the_edge_or_towards_ignored_pixels_and_thin_objects_keep_a_core():
    mask = np.array([[1] * 9 + [0] + [1] * 3 + [0] + [1] * 9 + [2]], np.uint8)
    objects = ndimage.label(mask == 1)[0]
    assert with_borders(mask, objects, 1, 3)[0].tolist() == [1] * 6 + [2] * 3 + [0, 2, 1, 2, 0] + [2] * 3 + [1] * 6 + [
        3
    ]


def test_whole_pixels_survive_the_way_through_micrometres():
    resolution, mask = Resolution(0.243, 0.62), np.zeros((3, 25), np.uint8)
    mask[1, :10], mask[1, 12:21] = 1, 1
    cleanup = Cleanup.of_specks(["tumor"], resolution)
    assert cleanup.classes["tumor"].min_size == pytest.approx(10 * 0.243 * 0.62)
    assert clean_mask(mask, cleanup.in_pixels(resolution), False).sum() == 10


def test_stored_logits_keep_the_winner_and_nearly_every_threshold(tmp_path):
    logits = np.random.default_rng(0).normal(0, 2, (3, 200, 150)).astype(np.float32)
    write_logits(tmp_path / "case.png", logits)
    stored, offsets = read_logits(tmp_path / "case.png", 3), np.array([0, 0.85, -0.85])[:, None, None]
    assert np.array_equal(stored.argmax(0), logits.argmax(0))
    assert ((stored - offsets).argmax(0) == (logits - offsets).argmax(0)).mean() > 0.995
