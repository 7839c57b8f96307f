import pytest
import torch
from torch.nn import functional

from nnunet_ext.networks.blocks import ClassHeads
from nnunet_ext.recipes.schema import Loss
from nnunet_ext.trainers.loss_choice import build_loss


def test_on_one_logit_it_is_dice_plus_bce_over_the_counted_pixels():
    torch.manual_seed(0)
    (logits,) = ClassHeads([4], 2, single_logit=True)(torch.randn(2, 4, 8, 8))
    target = torch.randint(-1, 2, (2, 1, 8, 8), dtype=torch.int16)
    z, truth = logits[:, 1:][target >= 0], target[target >= 0].float()
    dice = 2 * (z.sigmoid() * truth).sum() / (z.sigmoid().sum() + truth.sum())
    expected = functional.binary_cross_entropy_with_logits(z, truth) - dice
    assert torch.allclose(logits.softmax(1)[:, 1], logits[:, 1].sigmoid())
    assert build_loss(Loss(), True, False)([logits], target).item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["dice_ce", "weighted_ce"])
def test_ignored_pixels_get_no_gradient_at_any_scale(name):
    outputs = [torch.randn(1, 3, side, side, requires_grad=True) for side in (16, 8, 4)]
    target = torch.randint(3, (1, 1, 16, 16))
    target[..., 8:] = -1
    build_loss(Loss(name=name), True, False)(outputs, target).backward()
    for output in outputs:
        counted, ignored = output.grad.chunk(2, dim=3)
        assert counted.any() and not ignored.any()


def test_weighted_ce_is_cross_entropy_with_class_weights():
    logits, target = torch.randn(2, 2, 8, 8), torch.randint(2, (2, 1, 8, 8))
    expected = functional.cross_entropy(logits, target[:, 0], weight=torch.tensor([1.0, 3]))
    loss = build_loss(Loss(name="weighted_ce", foreground_weight=3.0), True, False)
    assert loss([logits], target).item() == pytest.approx(expected.item(), abs=1e-5)


def test_without_deep_supervision_only_the_first_output_counts_and_dice_takes_its_weight():
    torch.manual_seed(0)
    outputs, target = [torch.randn(2, 2, side, side) for side in (8, 4, 2)], torch.randint(2, (2, 1, 8, 8))
    losses = [
        build_loss(Loss(deep_supervision=False, dice_weight=weight), True, False)(outputs, target) for weight in (0, 3)
    ]
    entropy, chance = torch.nn.functional.cross_entropy(outputs[0], target[:, 0]), outputs[0].softmax(1)[:, 1:]
    dice = 2 * (chance * target).sum() / (chance.sum() + target.sum())
    assert torch.allclose(torch.stack(losses), torch.stack([entropy, entropy - 3 * dice]), atol=1e-4)


def test_soft_labels_give_the_loss_of_the_pixels_that_they_sum_up():
    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 4, 4), torch.randint(-1, 3, (2, 1, 8, 8))
    target[0, :, :2] = -1
    shares = functional.avg_pool2d((target == torch.arange(3).view(3, 1, 1)).float(), 2)
    loss = build_loss(Loss(), True, False)
    assert torch.allclose(
        loss([logits], shares), loss([functional.interpolate(logits, scale_factor=2)], target), atol=1e-5
    )
