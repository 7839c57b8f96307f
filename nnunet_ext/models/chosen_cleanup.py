"""`cleanup.json`: the clean-up that cross-validation chose for the model in a results folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash
from nnunet_ext.errors import FileError
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.storage.files import read_json

CLEANUP_FILE = "cleanup.json"


class ChosenCleanup(BaseModel):
    """The model ships with `cleanup`. Each fold that it was chosen on is scored with the choice made `without_fold`.

    `data` is the hash of the dataset, and `key` identifies the predictions.
    """

    format_version: Literal[1] = 1
    cleanup: Cleanup
    without_fold: dict[int, Cleanup]
    data: str | None
    key: str

    def for_scoring(self, fold: int) -> Cleanup:
        return self.without_fold.get(fold, self.cleanup)


def held_out_cleanup(model: Path, fold: int, classes: list[str]) -> Cleanup | None:
    """The choice that was made without `fold`, for the model in that results folder."""
    chosen = read_chosen_cleanup(model, data_hash(read_json(model / DESCRIPTION_FILE)), classes)
    return chosen.for_scoring(fold) if chosen else None


def read_chosen_cleanup(model: Path, data: str | None, classes: list[str]) -> ChosenCleanup | None:
    """None too where the folder has been trained again on other `data`."""
    file = model / CLEANUP_FILE
    if not file.exists():
        return None
    try:
        chosen = ChosenCleanup.model_validate(read_json(file))
    except ValidationError as error:
        raise FileError(file, f"is damaged, or from a newer nnunet-ext. Delete it and `run` again. {error}") from error
    return chosen if chosen.data == data and list(chosen.cleanup.classes) == classes else None
