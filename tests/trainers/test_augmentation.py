import itertools

import numpy as np
import pytest
import torch
from skimage.color import hed_from_rgb, rgb_from_hed
from torchvision.transforms.v2.functional import adjust_hue

from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.recipes.schema import Augmentation, SegmentationAugmentation
from nnunet_ext.trainers.augmentation import StainJitter, histology_transforms, turn_hue

ALWAYS = Augmentation(rotate=False, flip=False, colour_probability=1, stain_probability=1)


@pytest.fixture
def image():
    torch.manual_seed(0)
    np.random.seed(0)
    return torch.tensor(synthetic_tissue(40, 40, np.random.default_rng(0))[0]).permute(2, 0, 1) / 255


def z_scored(image):
    return (image - image.mean((1, 2), keepdim=True)) / image.std((1, 2), keepdim=True, correction=0)


def test_stain_jitter_scales_the_stains_of_scikit_image(image):
    scale, shift = torch.tensor([1.3, 0.8, 1.0]), torch.tensor([0.02, 0.0, 0.01])
    changed = StainJitter(0.3).apply({"image": image}, scale=scale, shift=shift)["image"]
    amounts = -np.log(image.permute(1, 2, 0).numpy()) @ hed_from_rgb
    expected = np.exp(-(amounts * scale.numpy() + shift.numpy()) @ rgb_from_hed).clip(max=1)
    assert np.allclose(changed.permute(1, 2, 0), expected, atol=1e-5)


def test_rgb_stays_in_range_and_changes(image):
    transform = histology_transforms(ALWAYS, 3, unit_rgb=True, square=True)
    for _ in range(10):
        changed = transform(image=image)["image"]
        assert changed.min() >= 0 and changed.max() <= 1
        assert (changed - image).abs().mean() > 0.005


def test_z_scored_images_change_but_stay_z_scored(image):
    scores = z_scored(image)
    changed = histology_transforms(ALWAYS, 3, unit_rgb=False, square=True)(image=scores)["image"]
    assert torch.allclose(changed, z_scored(changed), atol=1e-4)
    assert 0.001 < (changed - scores).abs().mean() < 0.3
    never = ALWAYS.model_copy(update={"colour_probability": 0, "stain_probability": 0})
    assert torch.allclose(histology_transforms(never, 3, False, True)(image=scores)["image"], scores, atol=1e-4)


@pytest.mark.parametrize(("square", "orientations"), [(True, 8), (False, 4)])
def test_labels_turn_with_the_image(image, square, orientations):
    transform = histology_transforms(Augmentation(), 1, unit_rgb=False, square=square)
    numbers = torch.arange(6).view(1, 2, 3)
    results = [transform(image=numbers.float(), segmentation=numbers) for _ in range(100)]
    assert all(torch.equal(result["image"].long(), result["segmentation"]) for result in results)
    assert len({str(result["segmentation"].tolist()) for result in results}) == orientations


@pytest.mark.parametrize("turns", [-0.5, -0.03, 0, 0.2, 0.5])
def test_hue_turns_as_in_torchvision(turns):
    # Few levels, so that grey and equal channels occur.
    colours = torch.cartesian_prod(*[torch.linspace(0, 1, 8)] * 3).T.reshape(3, 16, 32)
    assert torch.allclose(turn_hue(colours, turns), adjust_hue(colours, turns), atol=1e-5)


@pytest.mark.parametrize(("rotate", "flip", "square"), list(itertools.product([False, True], repeat=3)))
def test_only_the_allowed_orientations_occur(rotate, flip, square):
    numbers, transform = (
        np.arange(6).reshape(2, 3),
        histology_transforms(Augmentation(rotate=rotate, flip=flip), 1, False, square),
    )
    turned = [np.rot90(numbers, turns) for turns in (range(0, 4, 1 if square else 2) if rotate else [0])]
    allowed = [np.flip(each, axes) for each in turned for axes in ([(), 0, 1, (0, 1)] if flip else [()])]
    found = {str(transform(image=torch.tensor(numbers)[None])["image"][0].tolist()) for _ in range(200)}
    assert found == {str(each.tolist()) for each in allowed}


@pytest.mark.parametrize("unit_rgb", [True, False])
@pytest.mark.parametrize(("kind", "is_rougher"), [("blur", False), ("noise", True), ("jpeg", False)])
def test_blur_noise_and_jpeg_change_the_detail_and_keep_the_colours(image, kind, is_rougher, unit_rgb):
    plain = {"rotate": False, "flip": False, "colour_probability": 0, "stain_probability": 0}
    transform = histology_transforms(SegmentationAugmentation(**plain, **{f"{kind}_probability": 1}), 3, unit_rgb, True)
    image = image if unit_rgb else z_scored(image)
    changed = transform(image=image.clone(), segmentation=torch.zeros(1, 40, 40))["image"]
    assert (changed.diff().abs().mean() > image.diff().abs().mean()) == is_rougher and not torch.equal(changed, image)
    assert torch.allclose(changed.mean((1, 2)), image.mean((1, 2)), atol=0.02)
