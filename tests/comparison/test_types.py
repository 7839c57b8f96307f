"""Detection, types and counts, in `report` and `evaluate`."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import r2_score

from nnunet_ext.datasets.raw import Reference
from nnunet_ext.evaluation import detection
from nnunet_ext.evaluation.detection_scores import detection_summary
from nnunet_ext.evaluation.rules import Prediction, Rules
from nnunet_ext.evaluation.scoring import score_models
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.storage.tables import read_table
from tests.comparison.squares import HOSTILE, add_model, report
from tests.workspace import load

# Squares of 10 pixels, as (left, type). Of the predicted, the first is right, the second has an IoU of 2/3, the third
# has the wrong type, the fourth pairs without overlapping, and the fifth is too far off.
TRUE = [(0, 1), (20, 1), (40, 1), (60, 2), (90, 2), (130, 2)]
GUESSED = [(0, 1), (22, 1), (40, 2), (72, 2), (103, 2), (130, 2), (160, 1)]


def painted(squares, side=10, shape=(32, 192)):
    mask = np.zeros(shape, np.uint8)
    for left, value in squares:
        mask[4 : 4 + side, left : left + side] = value
    return mask


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def values(figures):
    return {key: entry["value"] for key, entry in figures.items() if isinstance(entry, dict) and "value" in entry}


@pytest.fixture
def typed(workspace):
    """Ten images of five patients. The first patient's have only the first two objects."""
    source = workspace.root / "source"
    for number in range(10):
        save(source / "masks" / f"c{number}.png", painted(TRUE if number > 1 else TRUE[:2]))
        noise = np.random.default_rng(number).integers(0, 200, (32, 192, 3), np.uint8)
        save(source / "images" / f"c{number}.png", noise)
    (source / "groups.csv").write_text("case,patient\n" + "".join(f"c{n},p{n // 2}\n" for n in range(10)))
    labels = ("--labels", "round=1", "--labels", f"{HOSTILE[1:]}=2")
    options = ("--mpp", 0.25, "--groups", source / "groups.csv", "--borders")
    workspace.ext("convert", "patches", source, "-d", 1, *labels, *options)
    return workspace


def test_evaluate_on_a_worked_example(typed):
    for number in range(10):
        save(typed.root / "pred" / f"c{number}.png", painted(GUESSED if number > 1 else [(0, 1), (60, 2)]))
    text = typed.ext("evaluate", typed.root / "pred", typed.raw() / "labelsTr", "--json", typed.root / "out.json")
    found = load(typed.root / "out.json")["detection"]
    assert found["confusion"] == [[0, 8, 8 + 2], [2, 16 + 2, 8], [8, 0, 16]]
    first, second = found["types"].values()
    pooled = [2 * (8 * 5 / 3 + 2) / (28 + 26), 2 * 8 / (24 + 34)]
    r2 = [r2_score([3] * 8 + [2] * 2, [3] * 8 + [1] * 2), r2_score([3] * 8 + [0] * 2, [4] * 8 + [1] * 2)]
    assert values(first) == pytest.approx(
        {
            "f_score": 36 / (36 + 2 * 8 + 8 + 2),
            "pq_pooled": pooled[0],
            "pq_per_case": (8 * 5 / 9 + 2 * 2 / 3) / 10,
            "count_error": -2 / 28,
            "absolute_count_error": 2 / 28,
            "count_r2": r2[0],
        }
    )
    assert (second["f_score"]["value"], second["pq_per_case"]["value"]) == pytest.approx((32 / (32 + 16 + 18), 2 / 7))
    assert values(found) == pytest.approx(
        {
            "f1": 2 * 42 / (52 + 60),
            "precision": 42 / 60,
            "recall": 42 / 52,
            "aji": (8 * 380 / 920 + 2 / 3) / 10,
            "panoptic_quality": (8 * 2 * (3 + 2 / 3) / 13 + 2 / 2) / 10,
            "count_error": 8 / 52,
            "absolute_count_error": 8 / 52,
            "count_r2": r2_score([6] * 8 + [2] * 2, [7] * 8 + [2] * 2),
            "type_accuracy": 34 / 42,
            "mpq_pooled": np.mean(pooled),
            "mpq_per_case": (8 * (5 / 9 + 2 / 7) / 2 + 2 * 2 / 3) / 10,
            "mean_count_r2": np.mean(r2),
        }
    )
    # Of five patients, the first is drawn never in 33% of the resamples, three times in 5%, and more often in 0.7%.
    assert (found["recall"]["low"], found["recall"]["high"]) == pytest.approx(((2 * 5 + 3) / (2 * 6 + 3 * 2), 5 / 6))
    # Only four patients have the second type.
    assert first["f_score"]["low"] < first["f_score"]["high"] and second["f_score"]["low"] is None
    assert text.index("Each type") < text.index("Counts of objects") < text.index("Comparison")
    assert "Detection F1" in text and "+15.4%" in text


def test_another_tools_objects_with_types_may_touch(typed):
    folder, labels = typed.root / "tool", typed.raw() / "labelsTr"
    for number in range(10):
        save(folder / "masks" / f"c{number}.png", painted([(0, 9), (10, 4), (20, 7)]))
        save(folder / "types" / f"c{number}.png", painted([(0, 1), (10, 1), (20, 2)]))
    typed.ext("evaluate", folder, labels, "--json", typed.root / "out.json")
    assert load(typed.root / "out.json")["detection"]["confusion"] == [[0, 10, 0], [8, 10, 10], [24, 0, 0]]
    assert "holds objects with types" in typed.refusal("evaluate", folder, typed.root / "source" / "masks")
    for objects, problem in (
        (painted([(0, 9), (10, 4), (50, 7)]), "1 objects whose type is 0"),
        (painted([(0, 1), (20, 1), (60, 1)]), "binary"),
        (painted([(0, 1)], shape=(32, 32)), "not of the size"),
    ):
        save(folder / "masks" / "c3.png", objects)
        assert problem in typed.refusal("evaluate", folder, labels)
    save(folder / "types" / "c0.png", painted([(0, 1), (10, 1), (20, 3)]))
    assert "has the type 3" in typed.refusal("evaluate", folder, labels)
    (folder / "masks" / "c3.png").unlink()
    assert "has no prediction in" in typed.refusal("evaluate", folder, labels)


def test_neighbours_of_two_types_in_a_finished_mask_are_not_split_again(tmp_path):
    labels = {name: label for label, name in enumerate(["background", "a", "b", "a border", "b border"])}
    mask = painted([(0, 1), (10, 2), (14, 2)])
    case = Reference("c", save(tmp_path / "c.png", mask), "p", "s")
    rules = Rules.for_cases(labels, [case], None, has_borders=True)
    assert np.array_equal(rules.read_prediction(case, Prediction(str(case.labels))), mask)


def test_a_report_has_the_types_in_every_file(typed):
    add_model(typed, "nnUNetTrainer", "nnUNetPlans", shift=0)
    add_model(typed, "nnUNetTrainerOther", "moved", shift=2)
    moved = report(typed)["sets"]["cross_validation"]["moved"]["detection"]
    assert moved["difference"]["mpq_pooled"] == pytest.approx(dict.fromkeys(("value", "low", "high"), -1 / 3))
    folder = typed.root / "report"
    assert {row["detection.types.round.f_score.low"] for row in read_table(folder / "comparison.csv")} == {"1.0"}
    rows = [row for row in read_table(folder / "cases.csv") if (row["model"], row["case"]) == ("moved", "c0")]
    assert [(row["reference_objects"], row["predicted_objects"]) for row in rows] == [("2", "2"), ("0", "0")]
    assert "| moved | round | 28 | 0 | 0 |" in (folder / "tables.md").read_text()
    assert "R$^2$ of counts" in (folder / "tables.tex").read_text()
    assert ">no object<" in (folder / "figures" / "types_cross_validation.svg").read_text()
    page = (folder / "report.html").read_text()
    assert ">&lt;b&gt;a&amp;b_$x$</th>" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("side", "shift", "mpp", "f1"),
    [
        (10, 12, None, 1),
        (10, 13, None, 0),
        (10, 6, 0.5, 1),
        (10, 7, 0.5, 0),
        (10, 30, 0.1, 1),
        # As a disc, this gland is 45 micrometres wide.
        (20, 5, 2, 1),
        (20, 6, 2, 0),
    ],
)
def test_how_far_apart_the_centres_of_one_class_may_lie(workspace, side, shift, mpp, f1):
    save(workspace.root / "ref" / "a.png", painted([(10, 1), (100, 2)], side))
    save(workspace.root / "pred" / "a.png", painted([(10 + shift, 1), (100 + shift, 2)], side))
    options = ("--instances", "--json", workspace.root / "out.json", *(("--mpp", mpp) if mpp else ()))
    workspace.ext("evaluate", workspace.root / "pred", workspace.root / "ref", *options)
    found = load(workspace.root / "out.json")["detection"]
    assert (found["f1"]["value"], found["count_error"]["value"]) == (f1, 0) and "types" not in found


def scored(folder, truth, instances, guess, labels=("a", "b", "ignore"), **prediction):
    files = [save(folder / f"{number}.png", mask) for number, mask in enumerate((truth, instances, guess))]
    case = Reference("c", files[0], "p", "s", resolution=Resolution(1, 1), instances=files[1])
    rules = Rules.for_cases({name: label for label, name in enumerate(["background", *labels])}, [case], None)
    (scores,) = score_models([case], [{"c": Prediction(str(files[2]), **prediction)}], rules)
    return json.loads(json.dumps(detection_summary(scores, rules)["detection"], allow_nan=False))


def test_the_rim_around_an_ignored_object_is_no_object(tmp_path):
    truth = painted([(0, 1), (30, 3), (60, 2), (63, 3)])
    found = scored(tmp_path, truth, painted([(0, 1), (30, 2), (60, 3)]), painted([(0, 1), (32, 1), (60, 2)]))
    assert found["confusion"] == [[0, 0, 0], [0, 1, 0], [0, 0, 1]] and found["panoptic_quality"]["value"] == 1


def test_neighbours_stay_apart_where_their_types_are_scored_as_one(tmp_path):
    both = painted([(0, 1), (10, 2)])
    matched = {"cleanup": Cleanup.off(["x", "y"]), "relabel": (0, 1, 1)}
    found = scored(tmp_path, both.clip(max=1), both, both, ("a", "b"), **matched)
    assert found["predicted_objects"] == 2 and found["aji"]["value"] == found["mpq_pooled"]["value"] == 1


def test_instances_that_are_larger_than_their_labels(tmp_path):
    truth = painted([(0, 1), (30, 2)])
    instances = np.kron(truth, np.ones((2, 2), np.uint8))
    instances[0, 90] = 3
    found = scored(tmp_path, truth, instances, painted([(3, 1), (34, 2)]))
    assert found["confusion"] == [[0, 0, 1], [0, 1, 0], [2, 0, 0]]


@pytest.mark.parametrize(("has_truth", "has_guess", "f1"), [(0, 0, None), (0, 1, 0), (1, 0, 0)])
def test_empty_masks(tmp_path, has_truth, has_guess, f1):
    mask = painted([(0, 1)])
    found = scored(tmp_path, mask * has_truth, mask * has_truth, mask * has_guess)
    assert (found["f1"]["value"], found["count_error"]["value"]) == (f1, -1 if has_truth else None)
    assert found["types"]["b"]["f_score"]["value"] is None


def test_the_assignment_is_of_all_centres_before_far_pairs_are_dropped():
    # Pairing the two at (10, 0) and (10, 2) would leave a total of 2 + 20.6, where the other way has 10 + 10.4.
    reference, predicted = np.array([[0, 2.0], [10, 0]]), np.array([[10, 2.0], [20, -3]])
    assert len(detection.pair_centres(reference, predicted, np.full(2, 3))[0]) == 0


def test_a_large_image_is_paired_in_parts_and_across_the_cuts(monkeypatch):
    monkeypatch.setattr(detection, "_MAX_DISTANCES", 200**2)
    generator = np.random.default_rng(0)
    reference = np.mgrid[:210:10, :210:10].reshape(2, -1).T + generator.uniform(-1, 1, (441, 2))
    order = generator.permutation(441)
    predicted = (reference + generator.uniform(-1, 1, reference.shape))[order]
    own, others = detection.pair_centres(reference, predicted, np.full(441, 3))
    assert len(own) == len(set(own)) > 0.99 * 441 and (order[others] == own).all()
