"""A trained model as data: a card, and weights that are read without running any of their code."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash, our_section
from nnunet_ext.errors import FileError, some_of
from nnunet_ext.models.card import ModelCard, describe
from nnunet_ext.models.checkpoints import CARD_FILE, final_checkpoints, read_checkpoint
from nnunet_ext.models.chosen_cleanup import could_have_cleanup, read_chosen_cleanup
from nnunet_ext.models.locating import locate_model
from nnunet_ext.models.training_features import read_usual_features
from nnunet_ext.models.training_images import read_usual_appearance
from nnunet_ext.storage.files import digest_of, read_json

if TYPE_CHECKING:
    from torch import nn

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """A trained model: its card, and a file of `weights` for each of the card's folds."""

    folder: Path
    card: ModelCard
    weights: Sequence[Path]

    def digest(self) -> str:
        """A hash of all that decides a window's logits. What is done around the networks does not count."""
        left_out = {"name", "dataset", "has_borders", "prediction", "cleanup", "colours", "appearance", "keep_ink"}
        left_out.add("lacks_cleanup")
        if not self.card.colour_profile:
            left_out.add("colour_profile")
        # Results and classifiers store this digest, so a new version of the card must not change it.
        settings = self.card.model_dump(mode="json", exclude=left_out) | {"format_version": 1}
        return hashlib.sha256(json.dumps([settings, digest_of(self.weights)], sort_keys=True).encode()).hexdigest()

    def networks(self) -> list["nn.Module"]:
        """Builds each fold's network with its weights, ready to predict."""
        # These imports take seconds, which a process that only reads the card is spared.
        from nnunet_ext.models.building import build_network

        return [build_network(self.folder, self.card, path).eval().requires_grad_(False) for path in self.weights]


def warn_of_lacking_cleanup(card: ModelCard) -> None:
    """Logs a warning if the model lacks its chosen clean-up. It is for work that applies that."""
    if warning := card.cleanup_warning:
        _log.warning(warning)


def load_model(name: Path | str, folds: Sequence[str | int] = ()) -> Model:
    """Opens a results folder, one fold's folder in it or an exported model, as `locate_model` finds it.

    No `folds` means all.
    """
    path = locate_model(name).resolve()
    if path.name.startswith("fold_") and (path.parent / "plans.json").exists():
        folds = [path.name.removeprefix("fold_")]
        path = path.parent
    names = [str(fold) for fold in folds]
    try:
        if (path / CARD_FILE).exists():
            card = ModelCard.from_stored(read_json(path / CARD_FILE))
            weights = _chosen_folds(path, {fold: path / f"fold_{fold}.safetensors" for fold in card.folds}, names)
        elif (path / "plans.json").exists():
            weights = _chosen_folds(path, final_checkpoints(path), names)
            card = _card_of_results(path, next(iter(weights.values())))
            card.appearance = read_usual_appearance([file.parent for file in weights.values()])
        elif inside := [plans.parent.name for plans in path.glob("*/plans.json")]:
            raise FileError(path, f"is not a model. Give one of its folders: {some_of(inside)}.")
        else:
            raise FileError(path, "is not a model. Give a folder with plans.json or model.json.")
    except (ValidationError, KeyError) as error:
        raise FileError(path, f"is damaged, or from a newer nnunet-ext: {error}") from error
    files = list(weights.values())
    return Model(path, card.model_copy(update={"folds": list(weights), "features": read_usual_features(files)}), files)


def _chosen_folds(folder: Path, available: dict[str, Path], folds: Sequence[str]) -> dict[str, Path]:
    if not available:
        raise FileError(folder, "has no finished fold. Finish training with `nnUNetv2_train ... --c`.")
    if missing := [fold for fold in folds if fold not in available]:
        raise FileError(folder, f"has no finished fold {some_of(missing)}. Choose from: {some_of(available)}.")
    return {fold: path for fold, path in available.items() if fold in folds or not folds}


def _card_of_results(folder: Path, checkpoint_file: Path) -> ModelCard:
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    checkpoint = read_checkpoint(checkpoint_file)
    description = read_json(folder / DESCRIPTION_FILE)
    plans = PlansManager(read_json(folder / "plans.json"))
    configuration = plans.get_configuration(checkpoint["init_args"]["configuration"]).configuration
    if len(configuration["patch_size"]) != 2 or len(configuration["normalization_schemes"]) != 3:
        raise FileError(folder, "is not a 2D model of RGB images. Use nnUNetv2_predict for it.")
    if plans.transpose_forward != [0, 1, 2]:
        raise FileError(folder, "was trained on transposed volumes, not on images. Use nnUNetv2_predict for it.")
    trainer = checkpoint["trainer_name"]
    if trainer.startswith("nnUNetTrainerBN"):
        # This stock variant changes its network without saying so in the plans.
        configuration["architecture"]["arch_kwargs"]["norm_op"] = "torch.nn.BatchNorm2d"
    # Refuses a newer format here, where the error can name the whole path.
    our_section(description, folder / DESCRIPTION_FILE)
    card = describe(plans, configuration, description, checkpoint.get("inference_allowed_mirroring_axes"), trainer)
    chosen = read_chosen_cleanup(folder, data_hash(description), card.class_names)
    cleanup = {"cleanup": chosen.cleanup} if chosen else {"lacks_cleanup": could_have_cleanup(folder)}
    return card.model_copy(update={"name": folder.name, **cleanup})
