"""`nnunet-ext classify compare`: trains several recipes on the same folds, several times, for one report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.classification.checking import resolutions_of
from nnunet_ext.classification.classifier import new_network
from nnunet_ext.classification.external import as_test_set, score_test_set
from nnunet_ext.classification.sources import Collection
from nnunet_ext.classification.study_report import STUDY_FILES, Contestant, StudyReport, write_study
from nnunet_ext.classification.training import nuclei_masks, train
from nnunet_ext.errors import UserError, refuse_all
from nnunet_ext.pages.published import PublishedTable
from nnunet_ext.recipes.loading import load_classifier_recipe, recipe_path
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.storage.outputs import OutputFolder


@dataclass(frozen=True)
class ExternalSet:
    """`distinct_patients` says that its patients are others than the training set's, even where names agree."""

    collection: Collection
    mpp: Resolution | None
    distinct_patients: bool


def compare(
    collection: Collection,
    output: Path,
    names: Sequence[str],
    *,
    nuclei_model: Path | None = None,
    settings: Sequence[str] = (),
    repeats: int = 1,
    table: PublishedTable | None = None,
    external: ExternalSet | None = None,
    mpp: Resolution | None = None,
    folds: Sequence[int] = (),
    device: str | None = None,
    announce: Announce = silently,
) -> StudyReport:
    """The first recipe is the baseline. Its seed plus the repeat's number gives every recipe its folds and weights."""
    recipes = _recipes([*(table.recipes if table else ()), *names], settings)
    if repeats < 1:
        raise UserError("--repeats must be 1 or more.")
    # What would stop a later recipe or the test shows now, and not after hours.
    folder = OutputFolder(output, dict.fromkeys(STUDY_FILES))
    for recipe in recipes.values():
        nuclei_masks(recipe, nuclei_model, pick_device(device))
        new_network(recipe, len(collection.classes))
    if external:
        as_test_set(external.collection, collection.classes, collection.as_seen(), external.distinct_patients)
        resolutions_of(external.collection, external.mpp, assumed=Resolution(1, 1))

    contestants = [Contestant(name, recipe) for name, recipe in recipes.items()]
    for repeat in range(repeats):
        for each in contestants:
            announce(f"{each.name}, repeat {repeat} of 0 to {repeats - 1}.")
            model = output / each.name / f"repeat_{repeat}"
            seeded = each.recipe.model_copy(update={"seed": contestants[0].recipe.seed + repeat})
            each.held_out.append(
                train(collection, nuclei_model, model, seeded, mpp=mpp, folds=folds, device=device, announce=announce)
            )
            if external:
                tested = score_test_set(
                    external.collection,
                    model,
                    model / "test",
                    mpp=external.mpp,
                    distinct_patients=external.distinct_patients,
                    device=device,
                )
                each.tested.append(tested)
    return write_study(folder, contestants, table, collection.credit)


def _recipes(names: Sequence[str], settings: Sequence[str]) -> dict[str, ClassifierRecipe]:
    if not names:
        raise UserError("Name the recipes to compare with --recipe, or a table of the DANet paper with --table.")
    stems = [recipe_path(name).stem for name in names]
    refuse_all("Give each recipe once, and no two files of one name:", {s for s in stems if stems.count(s) > 1})
    return {stem: load_classifier_recipe(name, settings) for stem, name in zip(stems, names, strict=True)}
