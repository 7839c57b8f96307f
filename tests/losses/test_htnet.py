"""Expected values are worked out on paper. A logit of ln 3 is a probability of 3/4."""

from math import log

import pytest
import torch

from nnunet_ext.losses.htnet import HTNetLoss, head_loss, main_loss, pooled_foreground, tail_loss

RIGHT, WRONG = log(4 / 3), log(4)


def one_pixel_object():
    target = torch.zeros(1, 1, 16, 16, dtype=torch.int16)
    target[0, 0, 3, 13] = 1
    return target


def constant(side):
    return torch.full((1, 1, side, side), log(3))


def outputs():
    main = torch.cat([torch.zeros(1, 1, 16, 16), constant(16)], dim=1)
    return [main, constant(2), *map(constant, (16, 8, 4, 2))]


MAIN = (5 * RIGHT + 255 * WRONG) / (5 + 255)
HEAD = (3 * RIGHT + WRONG) / 4
TAIL = sum(
    weight * (5 * RIGHT + 0.5 * others * WRONG) / (5 + 0.5 * others)
    for weight, others in [(0.4, 255), (0.3, 63), (0.2, 15), (0.1, 3)]
)


def test_each_term_and_the_total():
    main, head, *tail = outputs()
    assert main_loss(main, one_pixel_object(), 5).item() == pytest.approx(MAIN)
    assert head_loss(head, one_pixel_object()).item() == pytest.approx(HEAD)
    assert tail_loss(tail, one_pixel_object()).item() == pytest.approx(TAIL)
    assert HTNetLoss()(outputs(), one_pixel_object()).item() == pytest.approx(MAIN + 0.3 * HEAD + 0.4 * TAIL)
    assert HTNetLoss()([main], one_pixel_object()).item() == pytest.approx(MAIN)


def test_a_one_pixel_object_survives_at_one_eighth():
    assert pooled_foreground(one_pixel_object(), 8)[0].flatten().tolist() == [0, 1, 0, 0]


def test_any_foreground_class_is_foreground_to_the_branches():
    _, head, *tail = outputs()
    assert head_loss(head, 3 * one_pixel_object()).item() == pytest.approx(HEAD)
    assert tail_loss(tail, 3 * one_pixel_object()).item() == pytest.approx(TAIL)


def test_ignored_pixels_count_at_no_scale():
    target = one_pixel_object()
    target[..., 7:, :] = -1
    maps = [output.requires_grad_() for output in outputs()]
    HTNetLoss()(maps, target).backward()
    for output in maps:
        assert not output.grad[..., output.shape[2] // 2 :, :].any()
    # Of the upper two cells at 1/8, only the one with the object is known.
    assert head_loss(maps[1], target).item() == pytest.approx(WRONG)
    assert main_loss(maps[0], target, 5).item() == pytest.approx((5 * RIGHT + 111 * WRONG) / 116)


def test_a_wholly_ignored_batch_costs_nothing():
    assert HTNetLoss()(outputs(), torch.full((1, 1, 16, 16), -1)).item() == 0
