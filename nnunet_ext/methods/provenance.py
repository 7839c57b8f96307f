"""The account of how a model was made and scored, which travels with it. It names no patient, slide or path."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from nnunet_ext.datasets.format import DESCRIPTION_FILE, has_borders
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.imaging.label_names import class_names
from nnunet_ext.methods.data import about_data, terms_of_data
from nnunet_ext.methods.training import Training
from nnunet_ext.methods.wording import paragraph
from nnunet_ext.models.carried import read_section, write_section
from nnunet_ext.models.checkpoints import (
    CARD_FILE,
    FINAL_CHECKPOINT,
    PROVENANCE_FILE,
    checkpoint_stamp,
    final_checkpoints,
)
from nnunet_ext.models.fold_history import FoldHistory, read_history
from nnunet_ext.models.model import Model
from nnunet_ext.models.seen import dataset_of, recorded_seen
from nnunet_ext.storage.files import digest_of, read_json, write_json

_SECTION = "provenance"
_UNRECORDED = "This model was exported by a release before 0.3.0, which kept no account of its data and training."
_GONE = "That model was no longer at hand as it had been, so nothing is known of it."
_EARLIER_TERMS = "The model that it was made from: its terms are not recorded. Ask whoever trained that."


class Provenance(BaseModel, frozen=True):
    """Paragraphs on a model's training `data`, its `training` and its held-out `scores`.

    `origin` tells of the model that it started from or learnt from. `terms` are those of the data and weights that
    went into it. In a results folder, `weights` has a hash of each fold that this is about.
    """

    format_version: Literal[1] = 1
    origin: list[str] = []
    data: str
    training: str = ""
    scores: list[str] = []
    terms: list[str] = []
    weights: dict[str, str] = {}

    @property
    def making(self) -> list[str]:
        """All paragraphs but those on the scores."""
        return [*self.origin, *filter(None, (self.data, self.training))]

    @property
    def paragraphs(self) -> list[str]:
        return [*self.making, *self.scores]

    def after(self, earlier: "Provenance", opening: str, closing: str) -> "Provenance":
        """With the account of the `earlier` model between two sentences that say what it was to this one."""
        first, *others = earlier.making
        origin = [paragraph([opening, first]), *others]
        terms = list(dict.fromkeys([*self.terms, *(earlier.terms or [_EARLIER_TERMS])]))
        return self.model_copy(update={"origin": origin, "data": paragraph([closing, self.data]), "terms": terms})

    def carry_in(self, folder: Path) -> None:
        """Stores it with the model in a results `folder`, where nnU-Net's zip takes it along."""
        write_section(folder, _SECTION, self.model_dump(mode="json"))

    def export_to(self, folder: Path) -> None:
        """Stores it in the `folder` of an exported model."""
        write_json(folder / PROVENANCE_FILE, self.model_dump(mode="json"))


def provenance_of(model: Model) -> Provenance:
    """The stored account if it still holds, or else one without scores, from the checkpoints and the dataset."""
    if stored := stored_provenance(model.folder):
        return stored
    if (model.folder / CARD_FILE).exists():
        return Provenance(data=_UNRECORDED)
    try:
        return recount(model.folder, model.weights)
    except LookupError:
        # People strip checkpoints to share them, and those still predict.
        return Provenance(data="This model's checkpoints hold no record of its training.")


def stored_provenance(folder: Path) -> Provenance | None:
    """None if the model has none, or if it has a fold that was added or trained again since."""
    file = folder / PROVENANCE_FILE
    if (content := read_json(file) if file.exists() else read_section(folder, _SECTION)) is None:
        return None
    try:
        stored = Provenance.model_validate(content)
    except ValidationError as error:
        problem = "has an account of its training that is damaged, or from a newer nnunet-ext. Copy the model again."
        raise FileError(folder, f"{problem} {error}") from error
    return stored if _stamps(list(final_checkpoints(folder).values())).items() <= stored.weights.items() else None


def recount(folder: Path, checkpoints: Sequence[Path]) -> Provenance:
    """The account of those folds of a results folder that have these `checkpoints`, without scores."""
    name, description = read_json(folder / "plans.json")["dataset_name"], read_json(folder / DESCRIPTION_FILE)
    # A region label is a list.
    labels = {label: int(np.max(value)) for label, value in description["labels"].items()}
    classes = class_names(labels, has_borders(description))
    training = Training(list(map(read_history, checkpoints)))
    own = Provenance(
        data=_about_data(name, description, classes, folder),
        training=training.text(),
        terms=[terms_of_data(name, description), *training.terms()],
        weights=_stamps(checkpoints),
    )
    if not (training.recipe and training.recipe.start_from):
        return own
    earlier = _start_of(folder, Path(training.recipe.start_from), training.folds) or Provenance(data=_GONE)
    opening = "The model was fine-tuned from an earlier one, which is described first."
    return own.after(earlier, opening, "It was then fine-tuned, fold by fold.")


def _about_data(name: str, description: dict[str, Any], classes: Sequence[str], folder: Path) -> str:
    """A dataset that has lost or gained files counts as not at hand. Those of other tools have no hash to tell."""
    with suppress(FileError):
        if (dataset := dataset_of(folder)) and len(dataset.training_images) == description.get("numTraining"):
            return about_data(name, description, classes, dataset)
    return about_data(name, description, classes, None)


def _start_of(folder: Path, start: Path, folds: Sequence[FoldHistory]) -> Provenance | None:
    """The account of the model in `start`, if that still has the weights that each of the `folds` began with."""
    with suppress(UserError, OSError, LookupError):
        for fold in folds:
            seen = recorded_seen(folder, fold.name)
            if not seen or seen.started_from != digest_of([start / f"fold_{fold.name}" / FINAL_CHECKPOINT]):
                return None
        return stored_provenance(start) or recount(start, list(final_checkpoints(start).values()))
    return None


def _stamps(checkpoints: Sequence[Path]) -> dict[str, str]:
    return {file.parent.name.removeprefix("fold_"): checkpoint_stamp(file) for file in checkpoints}
