"""Finds and reads the published weights of timm models, and checks that they fit whole."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm.models
import torch
from torch import Tensor

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.storage.hub import from_hub


def read_weights(file: Path, recipe_key: str) -> dict[str, Tensor]:
    """The tensors in a file of weights, read as data. `recipe_key` is the setting that an error names."""
    if not file.is_file():
        raise FileError(file, f"there is no such weights file. Correct {recipe_key}.")
    try:
        return timm.models.load_state_dict(str(file), weights_only=True)
    except Exception as error:  # Damaged pickles and safetensors raise errors of many unrelated types.
        raise FileError(
            file,
            f"is not a whole file of plain weights ({type(error).__name__}). It may be an error page or a cut-off "
            "download. Download it again, after accepting the model's licence.",
        ) from error


def fetch_weights(name: str, published: Mapping[str, Any], recipe_key: str) -> Path:
    """The file of a model's published weights, downloaded unless cached. `published` is its `pretrained_cfg`."""
    use_a_file = f"give a downloaded file with `--set {recipe_key}=FILE`"
    repository, url = published.get("hf_hub_id"), published.get("url")
    if not repository and not url:
        raise UserError(f"timm has no published weights for {name}. Choose another model, or {use_a_file}.")
    try:
        if repository:
            return from_hub(repository, published.get("hf_hub_filename", "model.safetensors"))
        return _from_url(str(url))
    except Exception as error:  # The hub's and the HTTP libraries' errors share no base class.
        advice = (
            f"If the model is gated, accept its licence at https://huggingface.co/{repository} and run `hf auth login`."
            if repository
            else f"They are at {url}."
        )
        raise UserError(
            f"The weights of {name} could not be fetched ({type(error).__name__}). {advice} If this machine has no "
            f"network, {use_a_file}."
        ) from error


def _from_url(url: str) -> Path:
    file = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        named_hash = torch.hub.HASH_REGEX.search(file.name)
        torch.hub.download_url_to_file(url, str(file), named_hash[1] if named_hash else None)
    return file


def without_classifier(state: Mapping[str, Tensor], published: Mapping[str, Any]) -> dict[str, Tensor]:
    """The weights without those of the classifier that the model's `pretrained_cfg` names."""
    heads = published["classifier"]
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    return {key: value for key, value in state.items() if not key.startswith(prefixes)}


def refuse_misfit(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    """Raises a ValueError that names what differs, unless `state` is finite and has just the `wanted` tensors."""
    faults = {
        "it lacks": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "the model has no place for": [key for key in state if key not in wanted],
        "shapes differ in": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
        "values are not finite in": [key for key, value in state.items() if not value.isfinite().all()],
    }
    if any(faults.values()):
        raise ValueError("; ".join(f"{fault} {some_of(keys, 3)}" for fault, keys in faults.items() if keys))
