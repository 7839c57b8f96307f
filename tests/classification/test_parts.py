import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from nnunet_ext.classification.classifier import ImagePrediction
from nnunet_ext.classification.metrics import Decisions
from nnunet_ext.classification.patches import BalancedBatches, patch_grid
from nnunet_ext.classification.sources import Collection, LabelledImage, assign_folds, read_collection
from nnunet_ext.errors import UserError
from nnunet_ext.recipes.schema import Augmentation, ClassifierRecipe


def test_the_vote_beats_the_mean_and_the_mean_breaks_ties():
    outvoted = ImagePrediction(np.array([[0.45, 0.55], [0.45, 0.55], [1, 0]]), {})
    assert outvoted.probabilities.argmax() == 0 and outvoted.winner == 1
    tied = np.array([[0.5, 0.05, 0.45], [0.0, 0.51, 0.49]])
    assert ImagePrediction(tied, {}).winner == 1
    assert ImagePrediction(tied[:, [1, 0, 2]], {}).winner == 0


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_counting_by_hand(seed):
    generator = np.random.default_rng(seed)
    truth, scores = generator.integers(3, size=60), generator.integers(1, 6, (60, 3)) / 10
    called = scores.argmax(1)
    summary = Decisions(truth, called, scores).summary("abc")
    for label, name in enumerate("abc"):
        n = Counter(zip(truth == label, called == label, strict=True))
        pairs = itertools.product(scores[truth == label, label], scores[truth != label, label])
        assert summary["classes"][name] == pytest.approx(
            {
                "count": n[True, True] + n[True, False],
                "sensitivity": n[True, True] / (n[True, True] + n[True, False]),
                "specificity": n[False, False] / (n[False, False] + n[False, True]),
                "f_score": 2 * n[True, True] / (2 * n[True, True] + n[True, False] + n[False, True]),
                "auc": np.mean([(a > b) + (a == b) / 2 for a, b in pairs]),
            }
        )
    assert summary["accuracy"] == np.mean(truth == called)
    assert summary["confusion"][0][1] == np.sum((truth == 0) & (called == 1))


def test_a_class_that_was_not_held_out_has_no_score():
    summary = Decisions(np.array([0, 0]), np.array([0, 1]), np.array([[0.9, 0.1], [0.2, 0.8]])).summary("ab")
    assert summary["auc"] is None and summary["sensitivity"] is None and summary["classes"]["a"]["sensitivity"] == 0.5


def test_intervals_resample_patients_not_images():
    truth, patients = np.repeat([0, 1] * 3, 50), np.repeat(list("abcdef"), 50)
    called = np.where(np.isin(patients, ["a", "b"]), 1 - truth, truth)
    low, high = Decisions(truth, called, np.eye(2)[called]).intervals(patients)["accuracy"]
    assert low <= 1 / 3 + 1e-9 and high == 1


@pytest.mark.parametrize("seed", range(10))
def test_folds_keep_patients_whole_and_hold_every_class(seed):
    generator = np.random.default_rng(seed)
    patients = [(f"{label}{n}", label) for label in "abc" for n in range(generator.integers(2, 20))]
    images = [
        LabelledImage(f"{patient}-{n}", Path(), label, patient)
        for patient, label in patients
        for n in range(generator.integers(1, 9))
    ]
    folds = assign_folds(Collection(images), seed)
    assert len(set(zip((image.patient for image in images), folds, strict=True))) == len(patients)
    count = min(5, *Counter(label for _, label in patients).values())
    assert set(zip((image.label for image in images), folds, strict=True)) == set(
        itertools.product("abc", range(count))
    )


@pytest.mark.parametrize("seed", range(10))
def test_patches_lie_inside_and_cover_all_but_a_rim(seed):
    height, width = np.random.default_rng(seed).integers(40, 300, 2)
    covered = np.zeros((height, width), bool)
    for box in patch_grid((height, width), 40):
        assert box.left >= 0 and box.top >= 0 and box.right <= width and box.bottom <= height
        covered[box.top : box.bottom, box.left : box.right] = True
    assert covered.any(0).sum() >= width - 4 and covered.any(1).sum() >= height - 4


def test_batches_are_balanced_and_masks_turn_with_their_images(tmp_path, monkeypatch):
    layers = np.random.default_rng(0).integers(2, size=(50, 70, 1), dtype=np.uint8).repeat(4, axis=2) * 255
    np.save(tmp_path / "a.npy", layers)
    plain, cpu = Augmentation(stain_probability=0.0, colour_probability=0.0), torch.device("cpu")
    arguments = (
        [[tmp_path / "a.npy"] * 30, [tmp_path / "a.npy"]],
        ClassifierRecipe(epochs=1, batch_size=8, input_size=32, augmentation=plain),
        0,
        cpu,
    )
    kept = BalancedBatches(*arguments)
    monkeypatch.setattr("nnunet_ext.classification.patches.MAX_RESIDENT_BYTES", 0)
    read = BalancedBatches(*arguments)
    batch, from_disk = (next(each.stream([3], cpu, 0)) for each in (kept, read))
    assert batch["label"].sum() == 4
    assert (batch["image"] == batch["mask"]).all()
    assert kept.are_resident and not read.are_resident and torch.equal(batch["image"], from_disk["image"])


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abcd":
        (tmp_path / "in" / f"{name}.png").write_text(name)
    return tmp_path


def test_a_table_as_a_spreadsheet_saves_it(files):
    (files / "t.csv").write_bytes(
        b"\xef\xbb\xbfImage;Label ;Patient ID\r\nin\\a.png;Benign;007\r\n;;\r\nin/b.png; benign;7\r\nin/c.png;G2;P1\r\n"
    )
    images = read_collection(files / "t.csv").images
    assert [(each.label, each.patient) for each in images] == [("Benign", "007"), ("Benign", "007"), ("G2", "P1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label,patient\nin/a.png,x,1\nin/b.png,y,\n", "has no 'patient'"),
        ("image,label\nin/a.png,x\nin/../in/a.png,y\n", "twice"),
        ("image,label\nin/a.png,x\nin/z.png,y\n", "z.png"),
        ("image,label\nin/a.png,x\nin/b.png,X\n", "fewer than two classes"),
        ("image,label,patient age\nin/a.png,x,50\nin/b.png,y,60\n", "Name it 'patient'"),
        ("image,label\n", "fewer than two classes"),
    ],
)
def test_a_doubtful_table_is_refused(files, text, message):
    (files / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_collection(files / "t.csv")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"train/x/a.png": "a", "test/x/b.png": "b"}, "no classes"),
        ({"x/a.png": "a", "y/b.png": "b", "c.png": "c"}, "outside any class"),
        ({"x/a.png": "a", "x/a_mask.png": "m", "y/b.png": "b"}, "holds masks"),
        ({"x/a.png": "a", "y/b.png": "a"}, "copies of one file"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, contents, message):
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_collection(tmp_path)


def test_glas_is_read_with_its_grades_and_patients(real_data):
    collection = read_collection(real_data / "glas")
    assert Counter(image.label for image in collection.images) == {"benign": 41, "malignant": 64}
    assert len({image.patient for image in collection.images}) == 15 and collection.mpp == 0.62
