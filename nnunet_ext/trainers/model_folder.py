"""Keeps the folds in one results folder consistent, since they share one `plans.json`."""

from contextlib import AbstractContextManager
from pathlib import Path

from nnunet_ext.datasets import folders
from nnunet_ext.errors import UserError
from nnunet_ext.models.checkpoints import (
    APPEARANCE_FILE,
    FINAL_CHECKPOINT,
    LOGITS_FOLDER,
    RECORD_FILE,
    SEEN_FILE,
    VALIDATION_FOLDER,
)
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.storage.files import read_json
from nnunet_ext.storage.work import changed_settings, dated_folder, is_locked, locked
from nnunet_ext.trainers.plans import Json, plans_section, stored_recipe

LOG_FILE = "run.log"
_LOCK_FILE = ".training.lock"


def path_of(dataset_name: str, trainer: str, plans_name: str, configuration: str) -> Path:
    """The results folder in which nnU-Net keeps a model's folds."""
    return folders.root(folders.RESULTS) / dataset_name / f"{trainer}__{plans_name}__{configuration}"


def fold_lock(fold: Path) -> AbstractContextManager[None]:
    """Holds a fold for this process, and refuses if another has it."""
    return locked(fold / _LOCK_FILE, UserError(f"{fold} is being trained by another process. Wait for it, or stop it."))


def is_being_trained(fold: Path) -> bool:
    """Whether any process holds the fold's lock."""
    return is_locked(fold / _LOCK_FILE)


def is_finished(fold: Path) -> bool:
    """Whether a fold has been trained and validated."""
    return all((fold / name).exists() for name in (FINAL_CHECKPOINT, RECORD_FILE, f"{VALIDATION_FOLDER}/summary.json"))


def _begun_folds(model: Path) -> list[str]:
    if not (model / "plans.json").is_file():
        return []
    return [fold.name for fold in model.glob("fold_*") if any(fold.glob("checkpoint_*.pth")) or is_being_trained(fold)]


def begun_recipe(model: Path, trainer: str) -> Recipe | None:
    """The stored recipe of a model that has folds, finished or under way."""
    return stored_recipe(read_json(model / "plans.json"), trainer) if _begun_folds(model) else None


def refuse_other_settings(model: Path, recipe: Recipe, trained_on: Json | None = None) -> None:
    """Refuses if `model` has folds, finished or under way, from another recipe, data or split."""
    folds = _begun_folds(model)
    if not folds:
        return
    saved = read_json(model / "plans.json")
    saved_recipe = stored_recipe(saved, recipe.trainer)
    differences = changed_settings(saved_recipe.model_dump() if saved_recipe else {}, recipe.model_dump())
    changes = [phrase for key, phrase in differences.items() if key != "description"]
    saved_identity = plans_section(saved).get("trained_on", {})
    changes += [
        f"the {key} has changed" for key, value in (trained_on or {}).items() if saved_identity.get(key, value) != value
    ]
    if changes:
        raise UserError(
            f"{model} holds {', '.join(sorted(folds))} from other settings: {'; '.join(changes)}. "
            "Move that folder away, or give the new plans another name with `nnunet-ext plan --name`."
        )


def set_earlier_run_aside(fold: Path) -> Path | None:
    """Moves an earlier run's files to a folder, which it returns. `--c` and reports would take them for new ones."""
    names = ("checkpoint_*.pth", VALIDATION_FOLDER, LOGITS_FOLDER, RECORD_FILE, APPEARANCE_FILE, SEEN_FILE)
    earlier = [path for name in names for path in fold.glob(name)]
    if not earlier:
        return None
    archive = dated_folder(fold, "replaced")
    for path in earlier:
        path.rename(archive / path.name)
    return archive
