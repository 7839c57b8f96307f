import shutil

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import nnunet_ext
from nnunet_ext.classification.classifier import new_network
from nnunet_ext.classification.sources import read_collection
from nnunet_ext.evaluation.ranking import areas_under_curve
from nnunet_ext.recipes.loading import load_classifier_recipe
from nnunet_ext.storage.tables import read_table
from tests.classification.graded_images import TINY, write_image
from tests.paper_and_phone import assert_holds
from tests.stand_ins import write_model
from tests.workspace import Workspace, load

PATIENTS = ("--patient-pattern", r"p\d\d")
BRIEFLY = (*TINY, "--set=epochs=1", "--set=iterations_per_epoch=12", "--mpp", 1, *PATIENTS)


def write_patients(folder, first, count, names=("dense", "sparse")):
    """The classes overlap, so that classifiers differ."""
    for patient in range(first, first + count):
        for kind, name in enumerate(names):
            density = 0.55 - 0.1 * kind + 0.02 * (patient % 5)
            write_image(folder / name / f"p{patient:02}_{kind}.png", density, [patient, kind], (8, 8))


def comparing(root, *more):
    recipes = ("--recipe", "danet-single", "danet", "--nuclei", root / "nuclei", "--repeats", 2, "--folds", "0,1,2")
    return ["classify", "compare", root / "source", "-o", root / "study", *recipes, *BRIEFLY, *more]


@pytest.fixture(scope="module")
def _compared_once(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("compared"))
    write_patients(workspace.root / "source", 0, 10)
    # Patient 9 is in both.
    write_patients(workspace.root / "other", 9, 7, names=("Dense", "SPARSE"))
    write_image(workspace.root / "other" / "Dense" / "p09_0.png", 0.5, 999, (8, 8))
    write_model(workspace.root / "nuclei")
    workspace.ext(*comparing(workspace.root, "--test", workspace.root / "other"))
    return workspace


@pytest.fixture
def compared(_compared_once, tmp_path):
    return _compared_once.copied_to(tmp_path)


def scores_in(file):
    rows = read_table(file)
    area = metrics.roc_auc_score(
        [r["reference"] == "dense" for r in rows], [float(r["probability_dense"]) for r in rows]
    )
    return np.mean([row["label"] == row["reference"] for row in rows]), area


@pytest.mark.parametrize(("key", "file"), [("held_out", "held_out.csv"), ("test", "test/test.csv")])
def test_means_and_differences_are_those_of_the_classifiers_own_tables(compared, key, file):
    study = compared.root / "study"
    figures = load(study / "study.json")["sets"][key]
    scores = {name: np.array([scores_in(study / name / f"repeat_{n}" / file) for n in (0, 1)]) for name in figures}
    for column, name in enumerate(("accuracy", "auc")):
        danet, single = scores["danet"][:, column], scores["danet-single"][:, column]
        assert figures["danet"][name] == pytest.approx({"mean": danet.mean(), "sd": danet.std(ddof=1), "n": 2})
        difference = figures["danet"]["difference"][name]
        assert difference["value"] == pytest.approx((danet - single).mean())
        assert difference["low"] <= difference["value"] <= difference["high"]


def test_recipes_share_the_folds_of_a_repeat_and_nothing_trains_twice(compared):
    study = compared.root / "study"

    def folds(name, repeat):
        return [(row["image"], row["fold"]) for row in read_table(study / name / f"repeat_{repeat}" / "held_out.csv")]

    assert folds("danet", 0) == folds("danet-single", 0) != folds("danet", 1) == folds("danet-single", 1)
    assert "Training fold" not in compared.ext(*comparing(compared.root))


def test_a_recipe_against_its_own_copy_differs_in_no_draw(compared):
    root = compared.root
    (root / "copy.toml").write_text('extends = "danet-single"')
    settings = [each.removeprefix("--set=") for each in BRIEFLY if str(each).startswith("--set")]
    study = nnunet_ext.compare_classifiers(
        root / "source",
        root / "study",
        ["danet-single", root / "copy.toml"],
        settings=settings,
        mpp=1,
        folds="0,1,2",
        patient_pattern=PATIENTS[1],
    )
    figures = study.summary["sets"]["held_out"]["copy"]
    assert figures["difference"]["auc"] == {"value": 0, "low": 0, "high": 0}
    assert figures["intervals"]["auc"]["low"] < figures["intervals"]["auc"]["high"]
    assert list(study.repeats["count"]) == [12, 12]


def test_a_test_set_leaves_out_training_patients_and_copies(compared):
    root = compared.root
    model = root / "study" / "danet-single" / "repeat_0"
    assert not (model / "nuclei").exists()
    shutil.copy(root / "source" / "dense" / "p01_0.png", root / "other" / "Dense" / "p77_0.png")
    testing = ("classify", "test", root / "other", "-m", model, "-o", root / "tested", *PATIENTS)
    assert "3 test images are not scored" in compared.ext(*testing)
    assert {row["patient"] for row in read_table(root / "tested" / "test.csv")} == {f"p{n}" for n in range(10, 16)}
    assert "On 13 test images" in compared.ext(*testing, "--distinct-patients")
    assert "Every test image is a training image" in compared.refusal(*testing[:2], root / "source", *testing[3:])
    (model / "seen.json").unlink()
    assert "go unnoticed" in compared.ext(*testing)


def test_mistakes_are_named_before_anything_trains(workspace):
    root = workspace.root
    write_patients(root / "source", 0, 5)
    write_patients(root / "other", 10, 2, names=("dense", "medium"))
    base = ("classify", "compare", root / "source", "-o", root / "study", *BRIEFLY)
    assert "needs a model of nuclei" in workspace.refusal(*base, "--recipe", "danet-single", "danet")
    assert "classes medium" in workspace.refusal(*base, "--recipe", "danet-single", "--test", root / "other")
    assert "each recipe once" in workspace.refusal(*base, "--table", 1, "--recipe", "danet-paper")
    assert "Choose from: 1, 2, 3, 4, 5, 6" in workspace.refusal(*base, "--table", 7)
    assert not (root / "study").exists()


def test_a_single_backbone_has_nothing_but_its_classifier():
    network = new_network(load_classifier_recipe("danet-ablation-image"), 3)
    extra = [each.shape for name, each in network.named_parameters() if not name.startswith("backbones.")]
    assert extra == [(3, 2048), (3,)]


@pytest.mark.parametrize("seed", range(10))
def test_weighted_areas_are_scikit_learns(seed):
    generator = np.random.default_rng(seed)
    scores, is_positive = generator.integers(6, size=30) / 5, np.arange(30) % 3 == 0
    copies = generator.integers(4, size=(3, 30)).astype(float)
    expected = [metrics.roc_auc_score(is_positive, scores, sample_weight=each) for each in copies]
    assert areas_under_curve(scores, is_positive, copies) == pytest.approx(expected)


def test_real_ebhi_has_six_diagnoses_by_case(real_data):
    collection = read_collection(real_data / "ebhi-seg")
    assert len(collection.classes) == 6 and all("/image/" in image.name for image in collection.images)
    assert {image.patient for image in collection.images if "GT2012221-" in image.name} == {"2012221"}


def test_a_classifiers_report_leads_with_each_class_and_its_interval(compared):
    folder = compared.root / "study" / "danet" / "repeat_0"
    rows, figures = read_table(folder / "held_out.csv"), load(folder / "metrics.json")["class_intervals"]["dense"]
    # Each patient has one image of each class, so a resample's sensitivity is the mean of the drawn patients' hits.
    hits = np.array([row["label"] == "dense" for row in rows if row["reference"] == "dense"])
    low, high = stats.binom.ppf([0.025, 0.975], len(hits), hits.mean()) / len(hits)
    assert figures["groups"] == len(hits) >= 5
    assert figures["sensitivity"] == pytest.approx({"value": hits.mean(), "low": low, "high": high})
    assert figures["auc"]["value"] == pytest.approx(scores_in(folder / "held_out.csv")[1])
    page = (folder / "report.html").read_text()
    assert page.index("Each class against the rest") < page.index("All classes")


@pytest.mark.slow(warm=True)
@pytest.mark.parametrize("page", ["study.html", "danet/repeat_0/report.html", "danet/repeat_0/test/test.html"])
def test_the_pages_hold_on_paper_and_on_a_phone(_compared_once, tmp_path, page):
    assert_holds(_compared_once.root / "study" / page, tmp_path)
