"""`nnunet-ext classify compare`: trains several recipes on the same folds, several times, for one report."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_ext.classification.classifier import new_network
from nnunet_ext.classification.external import as_test_set, score_test_set
from nnunet_ext.classification.options import CompareClassifiersOptions, ScoreClassifierOptions
from nnunet_ext.classification.sources import Collection, names_patients, read_collection, resolutions_of
from nnunet_ext.classification.study_report import STUDY_FILES, Contestant, StudyReport, write_study
from nnunet_ext.classification.training import nuclei_masks, train
from nnunet_ext.errors import UserError, refuse_all
from nnunet_ext.pages.published import published_table
from nnunet_ext.pages.rendering import ReportFolder
from nnunet_ext.recipes.loading import load_classifier_recipe, recipe_path
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.slides.geometry import Resolution


def compare_classifiers(options: CompareClassifiersOptions, announce: Announce = silently) -> StudyReport:
    """Trains each recipe `repeats` times on the same folds, and compares them with the first in one report.

    The first recipe's seed plus the repeat's number gives every recipe its folds and weights. `groups` and
    `patient_pattern` serve each source that names no patients itself.
    """
    collection, *test_sets = _collections(options)
    table = None if options.table is None else published_table("DANet", options.table)
    recipes = _recipes([*(table.recipes if table else ()), *options.recipes], options.settings)
    # What would stop a later recipe or the test shows now, and not after hours.
    folder = ReportFolder(options.output, STUDY_FILES)
    for recipe in recipes.values():
        nuclei_masks(recipe, options.nuclei, pick_device(options.device))
        new_network(recipe, len(collection.classes))
    for test_set in test_sets:
        as_test_set(test_set, collection.classes, collection.as_seen(), options.distinct_patients)
        resolutions_of(test_set, options.test_mpp, assumed=Resolution(1, 1))

    contestants = [Contestant(name, recipe) for name, recipe in recipes.items()]
    for repeat in range(options.repeats):
        for contestant in contestants:
            announce(f"{contestant.name}, repeat {repeat} of 0 to {options.repeats - 1}.")
            model = options.output / contestant.name / f"repeat_{repeat}"
            seeded = contestant.recipe.model_copy(update={"seed": contestants[0].recipe.seed + repeat})
            contestant.held_out.append(train(collection, seeded, options.but(output=model), announce))
            for test_set in test_sets:
                contestant.tested.append(score_test_set(test_set, _scoring(model, options)))
    return write_study(folder, contestants, table, collection.credit)


def _collections(options: CompareClassifiersOptions) -> list[Collection]:
    """The training images and, if there are any, the test images."""
    sources = [path for path in (options.source, options.test) if path]
    unnamed = [path for path in sources if not names_patients(path)] or sources
    return [
        read_collection(path, options.groups, options.patient_pattern) if path in unnamed else read_collection(path)
        for path in sources
    ]


def _scoring(model: Path, options: CompareClassifiersOptions) -> ScoreClassifierOptions:
    return ScoreClassifierOptions(
        source=options.test,
        model=model,
        output=model / "test",
        mpp=options.test_mpp,
        distinct_patients=options.distinct_patients,
        device=options.device,
    )


def _recipes(names: Sequence[str], settings: Sequence[str]) -> dict[str, ClassifierRecipe]:
    if not names:
        raise UserError("Name the recipes to compare with --recipe, or a table of the DANet paper with --table.")
    stems = [recipe_path(name).stem for name in names]
    refuse_all("Give each recipe once, and no two files of one name:", {s for s in stems if stems.count(s) > 1})
    return {stem: load_classifier_recipe(name, settings) for stem, name in zip(stems, names, strict=True)}
