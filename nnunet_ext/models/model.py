"""A trained model as data: a card, and weights that are read without running any of their code."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from dynamic_network_architectures.architectures import unet
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from pydantic import ValidationError
from torch import nn

from nnunet_ext import networks
from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash, our_section
from nnunet_ext.errors import FileError, some_of
from nnunet_ext.models.card import ModelCard, describe
from nnunet_ext.models.checkpoints import final_checkpoints, read_checkpoint
from nnunet_ext.models.chosen_cleanup import read_chosen_cleanup
from nnunet_ext.models.training_images import read_usual_appearance
from nnunet_ext.models.weights import load_weights
from nnunet_ext.storage.files import digest_of, read_json

CARD_FILE = "model.json"
_NETWORKS: dict[str, Any] = {f"nnunet_ext.networks.{name}": getattr(networks, name) for name in networks.__all__} | {
    f"{unet.__name__}.{kind.__name__}": kind
    for kind in (unet.PlainConvUNet, unet.ResidualEncoderUNet, unet.ResidualUNet)
}
_LAYERS = {
    f"{module}.{layer.__name__}": layer
    for layer in (nn.Conv2d, nn.InstanceNorm2d, nn.BatchNorm2d, nn.Dropout2d, nn.LeakyReLU, nn.ReLU, nn.GELU, nn.SiLU)
    for module in ("torch.nn", layer.__module__)
}


@dataclass(frozen=True)
class Model:
    """A trained model: its card, and a file of `weights` for each of the card's folds."""

    folder: Path
    card: ModelCard
    weights: Sequence[Path]

    def digest(self) -> str:
        """A hash of all that decides a window's logits. What is done around the networks does not count."""
        left_out = {"name", "dataset", "has_borders", "prediction", "cleanup", "colours", "appearance"}
        # Results and classifiers store this digest, so a new version of the card must not change it.
        settings = self.card.model_dump(mode="json", exclude=left_out) | {"format_version": 1}
        return hashlib.sha256(json.dumps([settings, digest_of(self.weights)], sort_keys=True).encode()).hexdigest()

    def networks(self) -> list[nn.Module]:
        """Builds each fold's network with its weights, ready to predict."""
        return [self._network(path).eval().requires_grad_(False) for path in self.weights]

    def _network(self, weights: Path) -> nn.Module:
        architecture = self.card.architecture
        try:
            arguments = dict(architecture["arch_kwargs"])
            for key in architecture["_kw_requires_import"]:
                arguments[key] = arguments[key] and self._known(arguments[key], _LAYERS)
            kind = self._known(architecture["network_class_name"], _NETWORKS)
            network: nn.Module = kind(
                input_channels=3, num_classes=len(self.card.output_labels), deep_supervision=False, **arguments
            )
            if weights.suffix == ".safetensors":
                load_weights(network, weights)
            else:
                network.load_state_dict(read_checkpoint(weights)["network_weights"])
        except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise FileError(
                weights,
                f"does not fit the network that its plans describe ({str(error)[:300]}). The file may be damaged, or "
                "its trainer may build a network of its own, which only nnUNetv2_predict can run.",
            ) from error
        return network

    def _known(self, name: str, classes: dict[str, Any]) -> Any:
        if name not in classes:
            raise FileError(
                self.folder, f"names the class {name}, which is not one that is safe to load. It was not run."
            )
        return classes[name]


def load_model(path: Path, folds: Sequence[str | int] = ()) -> Model:
    """Opens an nnU-Net results folder, one fold's folder in it, or an exported model. No `folds` means all."""
    path = path.resolve()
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
    return Model(path, card.model_copy(update={"folds": list(weights)}), list(weights.values()))


def _chosen_folds(folder: Path, available: dict[str, Path], folds: Sequence[str]) -> dict[str, Path]:
    if not available:
        raise FileError(folder, "has no finished fold. Finish training with `nnUNetv2_train ... --c`.")
    if missing := [fold for fold in folds if fold not in available]:
        raise FileError(folder, f"has no finished fold {some_of(missing)}. Choose from: {some_of(available)}.")
    return {fold: path for fold, path in available.items() if fold in folds or not folds}


def _card_of_results(folder: Path, checkpoint_file: Path) -> ModelCard:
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
    return card.model_copy(update={"name": folder.name, "cleanup": chosen and chosen.cleanup})
