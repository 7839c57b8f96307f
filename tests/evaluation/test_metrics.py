import math

import numpy as np
import pytest
import SimpleITK
import torch
from monai import metrics as monai
from PIL import Image
from scipy import ndimage
from skimage.metrics import hausdorff_distance
from sklearn import metrics

from nnunet_ext.datasets.raw import Reference
from nnunet_ext.evaluation.bootstrap import intervals, paired_differences
from nnunet_ext.evaluation.objects import compare_objects, predicted_instances
from nnunet_ext.evaluation.ranking import area_under_curve
from nnunet_ext.evaluation.scoring import Scores
from nnunet_ext.evaluation.surfaces import Outline, surface_scores
from nnunet_ext.slides.geometry import Resolution
from tests.workspace import load


def evaluated(workspace, pairs, *options):
    for folder, masks in zip(("ref", "pred"), zip(*pairs, strict=True), strict=True):
        (workspace.root / folder).mkdir(exist_ok=True)
        for number, mask in enumerate(masks):
            Image.fromarray(np.array(mask, np.uint8)).save(workspace.root / folder / f"case{number}.png")
    workspace.ext(
        "evaluate", workspace.root / "pred", workspace.root / "ref", "--json", workspace.root / "out.json", *options
    )
    assert "NaN" not in (workspace.root / "out.json").read_text()
    return load(workspace.root / "out.json")


def test_a_worked_example_with_absent_and_tumour_free_cases(workspace):
    empty = [[0, 0, 0, 0]]
    result = evaluated(workspace, [([[255, 255, 255, 0]], [[1, 1, 0, 0]]), (empty, empty), (empty, [[0, 1, 0, 0]])])
    # Foreground: 2 hits, 1 false, 1 missed. Background: 8 hits, 1 false, 1 missed.
    assert result["pooled"]["mdice"] == pytest.approx((4 / 6 + 16 / 18) / 2)
    assert result["pooled"]["miou"] == pytest.approx((2 / 4 + 8 / 10) / 2)
    assert result["per_case"]["dice"] == pytest.approx({"mean": 0.4, "sd": 0.8 / math.sqrt(2), "n": 2})
    assert (result["per_case"]["recall"]["mean"], result["per_case"]["precision"]["mean"]) == pytest.approx(
        (2 / 3, 0.5)
    )
    assert result["dice_by"]["case"] == {"case0": 0.8, "case1": None, "case2": 0}
    assert result["foreground_free"] == {"cases": 2, "cases_with_false_positives": 1, "false_positive_share": 1 / 8}


@pytest.mark.parametrize("seed", range(4))
def test_pooled_metrics_equal_scikit_learns_without_ignored_pixels(workspace, seed):
    generator = np.random.default_rng(seed)
    truth, guess = generator.choice([0, 1, 2, 9], (4, 20, 30)), generator.integers(3 if seed else 2, size=(4, 20, 30))
    result = evaluated(workspace, list(zip(truth, guess, strict=True)), "--labels", "a=1,b=2,never=3,ignore=9")
    counted = truth[truth != 9], guess[truth != 9]
    expected = {
        "mdice": metrics.f1_score,
        "miou": metrics.jaccard_score,
        "mrecall": metrics.recall_score,
        "mprecision": metrics.precision_score,
    }
    for name, metric in expected.items():
        assert result["pooled"][name] == pytest.approx(metric(*counted, average="macro", zero_division=0))
    assert result["pooled"]["accuracy"] == pytest.approx(metrics.accuracy_score(*counted))
    assert result["classes"]["never"]["absent"] and result["classes"]["never"]["pooled"]["dice"] is None


def test_a_missing_or_misshapen_prediction_is_an_error(workspace):
    evaluated(workspace, [([[0, 1]], [[0, 1]])] * 2)
    folders = (workspace.root / "pred", workspace.root / "ref")
    Image.new("L", (3, 1)).save(folders[0] / "case1.png")
    assert "is 3 x 1" in workspace.refusal("evaluate", *folders)
    (folders[0] / "case1.png").unlink()
    assert "case1.png: has no prediction" in workspace.refusal("evaluate", *folders)


def test_distances_are_in_micrometres_and_the_images_edge_is_no_outline(workspace):
    truth, guess = np.zeros((2, 20, 30))
    truth[:, :10], guess[:, :14] = 1, 1
    for tolerance, expected in ((2, 1), (1.9, 0)):
        result = evaluated(workspace, [(truth, guess)], "--mpp", 0.5, "--tolerance", tolerance)
        assert (result["per_case"]["hd95"]["mean"], result["per_case"]["surface_dice"]["mean"]) == (2, expected)


def blobs(generator):
    return np.pad(ndimage.gaussian_filter(generator.standard_normal((50, 60)), 3) > 0.03, 2).astype(np.uint8)


@pytest.mark.parametrize("seed", range(6))
def test_surface_metrics_equal_simpleitks(seed):
    generator = np.random.default_rng(seed)
    masks, resolution = (blobs(generator), blobs(generator)), Resolution(*generator.uniform(0.3, 2, 2))
    contours = [SimpleITK.BinaryContour(SimpleITK.GetImageFromArray(mask), fullyConnected=False) for mask in masks]
    distances = []
    for start, goal in (contours, contours[::-1]):
        goal.SetSpacing(resolution)
        field = SimpleITK.SignedMaurerDistanceMap(goal, squaredDistance=False, useImageSpacing=True)
        distances.append(SimpleITK.GetArrayFromImage(field)[SimpleITK.GetArrayFromImage(start) > 0].clip(0))
    expected = max(np.percentile(each, 95) for each in distances), (np.concatenate(distances) <= 3).mean()
    assert surface_scores(*(Outline(mask, 1, 2, resolution) for mask in masks), 3) == pytest.approx(expected, rel=1e-4)


def test_object_metrics_on_a_worked_example():
    truth = np.array([[7] * 4 + [9] * 4 + [0] * 4 + [3] * 4 + [0] * 4])
    guess = np.array([[1] * 7 + [0] * 8 + [2] + [0] * 3 + [3]])
    scores = compare_objects(truth, guess).scores()
    # Prediction 1 hits the first gland and swallows most of the second, 2 covers a quarter of the third, 3 is stray.
    assert scores["f1"] == pytest.approx(2 * 1 / (3 + 3))
    assert scores["dice"] == pytest.approx(((8 / 11 + 6 / 11 + 2 / 5) / 3 + (7 * 8 / 11 + 2 / 5) / 9) / 2)
    assert scores["hausdorff"] == pytest.approx(((3 + 4 + 3) / 3 + (7 * 3 + 3 + 7) / 9) / 2)
    assert compare_objects(np.array([[1, 1, 1, 1]]), np.array([[0, 0, 1, 1]])).scores()["f1"] == 1
    assert compare_objects(truth, 0 * truth).scores()["dice"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_object_hausdorff_equals_a_plain_loop_over_scikit_images(seed):
    generator = np.random.default_rng(seed)
    truth, guess = (ndimage.label(blobs(generator))[0] for _ in range(2))
    sides = []
    for own, others in ((truth, guess), (guess, truth)):
        total = 0
        for mask in (own == label for label in range(1, own.max() + 1)):
            shared = np.bincount(others[mask], minlength=2)[1:]
            candidates = [shared.argmax() + 1] if shared.any() else range(1, others.max() + 1)
            total += mask.sum() * min(hausdorff_distance(mask, others == label) for label in candidates)
        sides.append(total / (own > 0).sum())
    assert compare_objects(truth, guess).scores()["hausdorff"] == pytest.approx(np.mean(sides))


@pytest.mark.parametrize("seed", range(5))
def test_aji_and_panoptic_quality_equal_their_definitions_on_sets_of_pixels(seed):
    generator = np.random.default_rng(seed)
    truth = ndimage.label(ndimage.gaussian_filter(generator.standard_normal((60, 60)), 2) > 0.08)[0]
    guess = ndimage.label(ndimage.gaussian_filter((truth > 0) + generator.normal(0, 1, truth.shape), 1) > 0.55)[0]
    own, others = ([set(np.flatnonzero(each == n)) for n in range(1, each.max() + 1)] for each in (truth, guess))
    shared, united, unused, matched = 0, 0, list(others), []
    for annotated in own:
        best = max(others, key=lambda other: len(annotated & other) / len(annotated | other))
        best = best if annotated & best else set()
        shared, united = shared + len(annotated & best), united + len(annotated | best)
        unused = [other for other in unused if other != best]
        if (iou := len(annotated & best) / len(annotated | best)) > 0.5:
            matched.append(iou)
    errors = len(own) + len(others) - 2 * len(matched)
    scores = compare_objects(truth, guess).scores()
    assert matched and errors
    assert scores["aji"] == pytest.approx(shared / (united + sum(map(len, unused))))
    assert scores["panoptic_quality"] == pytest.approx(sum(matched) / (len(matched) + errors / 2))


def test_the_farthest_pixel_may_lie_inside_an_object():
    disc = np.hypot(*np.mgrid[-40:41, -40:41]) <= 40
    ring = disc & ~ndimage.binary_erosion(disc, iterations=3)
    assert compare_objects(disc * 7, ring * 2**40).scores()["hausdorff"] == hausdorff_distance(disc, ring)


def test_neighbours_of_different_classes_are_different_objects():
    assert predicted_instances(np.array([[1, 2, 0, 2]], np.uint8), (1, 8)).tolist() == [[1, 1, 2, 2, 0, 0, 3, 3]]


def scores_with(dice, patients):
    counts = np.array([[[1000, 0, 0], [100 * each, 100 - 100 * each, 100 - 100 * each]] for each in dice])
    return Scores(
        [Reference(str(number), None, str(patient), "") for number, patient in enumerate(patients)],
        counts,
        None,
        None,
        np.zeros((2, 2)),
    )


def test_intervals_come_from_patients_and_differences_are_paired():
    dice = np.random.default_rng(0).uniform(0.5, 0.9, 200)
    once = intervals(scores_with(dice, range(200)))["per_case_dice"]
    assert (once["high"] - once["low"]) / 2 == pytest.approx(1.96 * dice.std() / math.sqrt(200), rel=0.1)
    assert intervals(scores_with(np.tile(dice, 5), list(range(200)) * 5))["per_case_dice"] == pytest.approx(once)
    difference = paired_differences(scores_with(dice + 0.01, range(200)), scores_with(dice[:150], range(150)))
    assert difference["per_case_dice"] == pytest.approx({"value": 0.01, "low": 0.01, "high": 0.01})
    assert intervals(scores_with(dice, [0, 1, 2, 3] * 50))["mdice"]["low"] is None


def test_auc_counts_ties_as_a_half():
    # Of the six pairs, the positive case wins four and ties one.
    assert area_under_curve([0.1, 0.4, 0.4, 0.8, 0.3], [False, False, True, True, True]) == pytest.approx(4.5 / 6)
    assert area_under_curve([0.1, 0.4], [True, True]) is None


@pytest.mark.parametrize("seed", range(8))
def test_outline_metrics_are_monais_except_at_the_images_edge(seed):
    generator, spacing = np.random.default_rng(seed), Resolution(0.6, 1.7)
    masks = (ndimage.gaussian_filter(generator.standard_normal((2, 60, 80)), (0, 4, 4)) > 0).astype(np.uint8)

    def both(pair):
        ours = surface_scores(*(Outline(mask, 1, 2, spacing) for mask in pair), tolerance=3)
        tensors, options = torch.tensor(pair)[:, None, None], {"include_background": True, "spacing": (1.7, 0.6)}
        hd95 = monai.compute_hausdorff_distance(*tensors, percentile=95, **options)
        return ours, (hd95.item(), monai.compute_surface_dice(*tensors, [3.000001], **options).item())

    ours, theirs = both(np.pad(masks, [(0, 0), (1, 1), (1, 1)]))
    assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = both(masks)
    assert ours != pytest.approx(theirs, rel=1e-3)
