import shutil

import pytest

import nnunet_ext
from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.storage.tables import read_table
from nnunet_ext.training.tuning.search import LEARNING_RATE, Range, Search, Trial, ranges_of
from tests.workspace import TINY, load, wait_for

SETTINGS = (*TINY, "network.width=4", "iterations_per_epoch=8", "patch_size=64")
BUDGET = [f"--set={setting}" for setting in SETTINGS]


def tuning(root, *more):
    return ["tune", "-d", 1, "--recipe", "htnet-cpu", "--fold", 1, "-o", root / "best.toml", *BUDGET, *more]


@pytest.mark.slow(warm=True)
def test_the_search_stays_inside_the_fold_and_its_recipe_trains(prepared):
    root = prepared.root
    prepared.ext(*tuning(root, "--trials", 2))
    first = read_table(root / "best.trials" / "trials.csv")
    text = prepared.ext(*tuning(root, "--trials", 3))
    rows = read_table(root / "best.trials" / "trials.csv")
    assert "1 trials to run" in text and rows[:2] == first and len({row[LEARNING_RATE] for row in rows}) == 3
    assert float(rows[0][LEARNING_RATE]) == load_recipe("htnet-cpu").optimizer.learning_rate

    cases, patient = load(root / "best.trials" / "search.json")["cases"], prepared.manifest()
    assert sorted(cases["train"] + cases["val"]) == sorted(prepared.folds()[1]["train"])
    assert not {patient[case]["patient"] for case in cases["train"]} & {patient[c]["patient"] for c in cases["val"]}
    assert not (root / "results").exists() and not list(root.glob("best.trials/**/*.pth"))

    best, recipe = max(rows, key=lambda row: float(row["dice"] or 0)), load_recipe(str(root / "best.toml"))
    assert (recipe.optimizer.learning_rate, recipe.loss.tail_weight, recipe.network["width"]) == (
        float(best[LEARNING_RATE]),
        float(best["loss.tail_weight"]),
        4,
    )
    assert "was tuned" not in prepared.ext("run", "-d", 1, "--recipe", root / "best.toml", "--folds", 1)
    assert "tuned on the training patients of fold 1" in prepared.ext(
        "run", "-d", 1, "--recipe", root / "best.toml", "--folds", 0
    )

    assert "another epochs" in prepared.refusal(*tuning(root, "--set=epochs=3"))
    (root / "best.toml").write_text("# My own notes.\n" + (root / "best.toml").read_text())
    assert "edited since" in prepared.refusal(*tuning(root))


@pytest.mark.slow(warm=True)
def test_no_trial_reads_the_folds_own_validation_cases(prepared):
    root = prepared.root
    prepared.ext(*tuning(root, "--trials", 2))
    for case in prepared.folds()[1]["val"]:
        for file in prepared.preprocessed().glob(f"nnUNetPlans_2d/{case}_seg.*"):
            file.write_bytes(b"unreadable")
    with prepared.activated():
        tuned = nnunet_ext.tune(1, "htnet-cpu", root / "again.toml", fold=1, trials=2, settings=SETTINGS)
    assert list(tuned.trials["dice"]) == [float(row["dice"]) for row in read_table(root / "best.trials/trials.csv")]


@pytest.mark.slow(warm=True)
def test_a_trial_that_diverges_ends_only_itself(prepared):
    root = prepared.root
    prepared.ext(*tuning(root, "--trials", 2))
    shutil.rmtree(root / "best.trials" / "trial_0")
    Search(root / "best.trials", {}, 2, 0).folder_of(0).mkdir()
    Search(root / "best.trials", {}, 2, 0).write(Trial(number=0, values={LEARNING_RATE: 1e30}))
    assert "The best: Trial 1" in prepared.ext(*tuning(root, "--trials", 2))
    assert [row["state"] for row in read_table(root / "best.trials" / "trials.csv")] == ["diverged", "finished"]


@pytest.mark.slow(warm=True)
def test_a_pruned_trial_stops_training_and_gets_no_dice(prepared):
    root = prepared.root
    search = Search(root / "best.trials", {}, 2, 0)
    prepared.ext(*tuning(root, "--trials", 2))
    for number in (0, 1):
        search.write(search.read(number).model_copy(update={"state": "finished", "curve": [1.0, 1.0], "dice": 1.0}))
    assert "pruned after 1 epochs" in prepared.ext(*tuning(root, "--trials", 3))
    assert ": Epoch 1" not in (search.folder_of(2) / "training.log").read_text() and search.read(2).dice is None


@pytest.mark.parametrize(
    ("curve", "is_pruned"), [([0.1], False), ([0.1, 0.1, 0.1], True), ([0.1, 0.1, 0.7], False), ([0.1] * 8, False)]
)
def test_a_trial_under_the_median_is_pruned_after_a_quarter_of_its_epochs(tmp_path, curve, is_pruned):
    search = Search(tmp_path, {"x": Range(1, 0.1, 10)}, epochs=8, seed=0)
    for number, dice in enumerate((0.5, 0.6, 0.9)):
        search.folder_of(number).mkdir()
        search.write(Trial(number=number, values={"x": 1}, state="finished", curve=[dice] * 8, dice=dice))
    assert search.should_prune(Trial(number=3, values={"x": 2}, curve=curve)) == is_pruned


def test_proposals_close_in_on_a_known_best(tmp_path):
    search, misses = Search(tmp_path, {"x": Range(0.9, 0, 1, is_logarithmic=False)}, epochs=1, seed=0), []
    for number in range(25):
        trial = search.propose(number)
        misses.append(abs(trial.values["x"] - 0.2))
        search.folder_of(number).mkdir()
        search.write(trial.model_copy(update={"state": "finished", "dice": 1 - misses[-1]}))
    # Random draws would miss by 0.34 on average.
    assert sum(misses[10:]) / 15 < 0.17


@pytest.mark.parametrize(
    ("recipe", "weights"),
    [
        ("htnet-glas", ["foreground_weight", "head_weight", "tail_weight"]),
        ("htnet-ablation-unet", ["foreground_weight"]),
        ("pretrained", ["dice_weight"]),
    ],
)
def test_only_weights_with_an_effect_are_searched(recipe, weights):
    assert list(ranges_of(load_recipe(recipe))) == [LEARNING_RATE, *(f"loss.{each}" for each in weights)]


@pytest.mark.slow
def test_a_killed_search_resumes_its_trial_on_slurm(prepared, slurm):
    root = prepared.root
    command = tuning(root, "--trials", 3, "--set=epochs=8")
    process = prepared.start("nnunet-ext", *command)
    wait_for(lambda: list(root.glob("best.trials/trial_0/**/checkpoint_latest.pth")), process)
    process.kill()
    process.communicate()
    prepared.ext(*command, "--slurm", "--gpus", 0, "--cpus", 1, "--workers", 2)
    assert (root / "best.trials" / "trial_0" / "training.log").read_text().count(": Epoch 0") == 1
    assert [row["trial"] for row in read_table(root / "best.trials" / "trials.csv")] == ["0", "1", "2"]
    assert len(list((root / "best.trials" / "slurm_logs").glob("*.out"))) == 2
