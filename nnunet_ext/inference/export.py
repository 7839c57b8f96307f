"""Writes the files of an exported model, which hold no pickle."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from nnunet_ext.errors import FileError
from nnunet_ext.inference.engines.graphs import is_faithful, write_graph
from nnunet_ext.models.checkpoints import CARD_FILE
from nnunet_ext.models.model import Model, load_model
from nnunet_ext.models.seen import export_seen, recorded_seen
from nnunet_ext.models.training_features import features_file, read_training_features
from nnunet_ext.models.weights import save_weights
from nnunet_ext.storage.files import write_json
from nnunet_ext.storage.work import atomic_folder


def refuse_occupied(folder: Path) -> None:
    """Refuses unless `folder` is new or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(folder, "exists already. Choose a new folder with -o.")


def export_model(model: Model, folder: Path, *, onnx: bool = True) -> float:
    """Writes an exported model. Returns how far ONNX's logits are from torch's at most, as a share of their range."""
    refuse_occupied(folder)
    card, differences = model.card.model_copy(deep=True), []
    with atomic_folder(folder) as written:
        networks = model.networks()
        for fold, network, source in zip(card.folds, networks, model.weights, strict=True):
            weights = written / f"fold_{fold}.safetensors"
            save_weights(network, weights)
            if features := read_training_features(source):
                features.save(features_file(weights))
            if seen := recorded_seen(model.folder, fold):
                export_seen(seen, written, fold)
            if onnx:
                differences.append(write_graph(network, card, written / f"fold_{fold}.onnx"))
        if not all(map(is_faithful, differences)):
            raise FileError(
                model.folder, f"was not exported: its ONNX graph differs from torch by {np.max(differences):.2g}."
            )
        # The path means nothing on another machine, and may say more about this one than its owner likes.
        card.architecture["arch_kwargs"].pop("encoder_weights", None)
        write_json(written / CARD_FILE, card.model_dump(mode="json"))
        if not all(map(_have_same_weights, networks, load_model(written).networks())):
            raise FileError(model.folder, "was not exported: its weights did not read back as they were written.")
    return max(differences, default=0.0)


def _have_same_weights(first: nn.Module, second: nn.Module) -> bool:
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))
