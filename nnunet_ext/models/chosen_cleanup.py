"""`cleanup.json`: the clean-up that cross-validation chose for the model in a results folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash
from nnunet_ext.errors import FileError
from nnunet_ext.models.carried import CARRIER_FILE, section_by_fold, write_section
from nnunet_ext.models.checkpoints import VALIDATION_FOLDER, checkpoint_stamp, final_checkpoints
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.storage.files import digest_of, read_json, reuse_key, write_json

CLEANUP_FILE = "cleanup.json"
_SECTION = "cleanup"


class PatientsCleanup(BaseModel):
    """The clean-up that was chosen without these `patients`, and so can be scored on them."""

    patients: list[str]
    cleanup: Cleanup


class ChosenCleanup(BaseModel):
    """The `cleanup` that a model ships with, and the choices that score it on patients who took no part in them.

    Each fold is scored with the choice made `without_fold`, and a single fold with those made `without_patients`.
    `data` is the hash of the dataset, `key` identifies the predictions, and `weights` those of each fold. Version 1
    lacks `weights` and `without_patients`, and before version 3 a choice paid no heed to the counts.
    """

    format_version: Literal[1, 2, 3] = 3
    cleanup: Cleanup
    without_fold: dict[int, Cleanup]
    without_patients: list[PatientsCleanup] = []
    data: str | None
    key: str
    weights: dict[int, str] = {}

    def for_scoring(self, fold: int, patient: str | None) -> Cleanup:
        """A choice made without the `patient`, whom `fold` held out. With None, one made without all of the fold."""
        if self.without_patients and patient is not None:
            return next((own.cleanup for own in self.without_patients if patient in own.patients), self.cleanup)
        return self.without_fold.get(fold, self.cleanup)

    def is_for_the_folds_of(self, model: Path) -> bool:
        """Whether a fold that it was chosen on is left in `model`, and none of them has been trained again."""
        stamps = weight_stamps(model, self.without_fold)
        if not stamps:
            return False
        if self.format_version > 1:
            return stamps.items() <= self.weights.items()
        # Version 1 knows the folds only by their validation, which a copy of the model may lack.
        return validation_key(model, self.without_fold) in (self.key, None)


def weight_stamps(model: Path, folds: Iterable[int]) -> dict[int, str]:
    """A hash of the weights of each of the `folds` that is finished."""
    files = final_checkpoints(model)
    return {fold: checkpoint_stamp(files[str(fold)]) for fold in folds if str(fold) in files}


def validation_key(model: Path, folds: Iterable[int]) -> str | None:
    """Identifies what the `folds` predicted for their held-out cases. None if one is not validated."""
    summaries = [model / f"fold_{fold}" / VALIDATION_FOLDER / "summary.json" for fold in sorted(folds)]
    return reuse_key(digest_of(summaries)) if all(map(Path.exists, summaries)) else None


def held_out_cleanup(model: Path, fold: int, classes: list[str], patient: str | None) -> Cleanup | None:
    """The clean-up that scores a `patient` whom `fold` held out, if one was chosen for that results folder."""
    chosen = read_chosen_cleanup(model, data_hash(read_json(model / DESCRIPTION_FILE)), classes)
    return chosen.for_scoring(fold, patient) if chosen else None


def read_chosen_cleanup(model: Path, data: str | None, classes: list[str]) -> ChosenCleanup | None:
    """A results folder's chosen clean-up. None if it has none, or has since been trained again, on any `data`."""
    for file, content in _stored(model):
        try:
            chosen = ChosenCleanup.model_validate(content)
        except ValidationError as error:
            advice = "Delete it and `run` again."
            raise FileError(file, f"is damaged, or from a newer nnunet-ext. {advice} {error}") from error
        if chosen.data == data and list(chosen.cleanup.classes) == classes and chosen.is_for_the_folds_of(model):
            return chosen
    return None


def write_chosen_cleanup(model: Path, chosen: ChosenCleanup) -> None:
    """Stores a results folder's clean-up beside the folds, and where nnU-Net's zip carries it."""
    content, file = chosen.model_dump(mode="json"), model / CLEANUP_FILE
    write_section(model, _SECTION, content)
    if not file.exists() or read_json(file) != content:
        write_json(file, content)


def could_have_cleanup(model: Path) -> bool:
    """Whether `run` has chosen a clean-up for a results folder, or would: a numbered fold of it was validated."""
    return (model / CLEANUP_FILE).exists() or any(model.glob(f"fold_[0-9]*/{VALIDATION_FOLDER}/summary.json"))


def _stored(model: Path) -> Iterator[tuple[Path, Any]]:
    """The file, and then the folds' copies of it."""
    if (model / CLEANUP_FILE).exists():
        yield model / CLEANUP_FILE, read_json(model / CLEANUP_FILE)
    for checkpoint, content in zip(final_checkpoints(model).values(), section_by_fold(model, _SECTION), strict=True):
        if content is not None:
            yield checkpoint.with_name(CARRIER_FILE), content
