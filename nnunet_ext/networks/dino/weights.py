"""Loads the ViT's pretrained weights, whole or not at all."""

import contextlib
import io
import sys
from pathlib import Path

import huggingface_hub
import timm.models
from torch import Tensor

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.networks.dino.vit import FrozenViT

_USE_A_FILE = "give a downloaded file with `nnunet-ext plan --set network.encoder_weights=FILE`"


def load_pretrained(vit: FrozenViT, file: Path | None) -> None:
    """From `file`, in timm's or Meta's layout, or else from the Hugging Face hub or its cache."""
    file = file or _fetch(vit)
    state = _read(file)
    try:
        vit.model.load_state_dict(_in_timm_layout(vit, state))
    except (ValueError, KeyError, RuntimeError, AttributeError) as error:
        raise FileError(
            file, f"does not fit {vit.name}: {error}. Download it again, or set network.encoder to its architecture."
        ) from error
    vit.is_pretrained.fill_(True)


def _read(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise FileError(file, "there is no such weights file. Correct network.encoder_weights.")
    try:
        return timm.models.load_state_dict(str(file), weights_only=True)
    except Exception as error:  # Damaged pickles and safetensors raise errors of many unrelated types.
        raise FileError(
            file,
            f"is not a whole file of plain weights ({type(error).__name__}). It may be an error page or a cut-off "
            "download. Download it again, after accepting the model's licence.",
        ) from error


def _fetch(vit: FrozenViT) -> Path:
    published = vit.model.pretrained_cfg
    repository = published.get("hf_hub_id")
    if not repository:
        raise UserError(f"timm has no published weights for {vit.name}. Choose another encoder, or {_USE_A_FILE}.")
    filename = published.get("hf_hub_filename", "model.safetensors")
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, filename), str):
        return Path(cached)
    try:
        # This fails at once where the download itself would retry for a minute.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, filename), timeout=30)
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # The hub's and its HTTP library's errors share no base class.
        raise UserError(
            f"The weights of {vit.name} could not be fetched ({type(error).__name__}). If the model is gated, accept "
            f"its licence at https://huggingface.co/{repository} and run `hf auth login`. If this machine has no "
            f"network, {_USE_A_FILE}."
        ) from error


def _in_timm_layout(vit: FrozenViT, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """timm's own loader is not strict here: it resamples patches, drops biases and tolerates missing blocks."""
    wanted = vit.model.state_dict()
    patches = state.get("patch_embed.proj.weight")
    if patches is not None and patches.shape[2:] != (vit.patch, vit.patch):
        raise ValueError(f"its patches are {patches.shape[-1]} pixels wide, not {vit.patch}")
    has_biases = any(key.endswith("attn.qkv.bias") and value.any() for key, value in state.items())
    if has_biases and not any(key.endswith(("qkv.bias", "q_bias")) for key in wanted):
        raise ValueError("it has attention biases, for which timm's DINOv3 names end in _qkvb")
    with contextlib.redirect_stdout(io.StringIO()):
        converted = sys.modules[type(vit.model).__module__].checkpoint_filter_fn(state, vit.model)
    converted = {key: value for key, value in converted.items() if not key.startswith("head.")}
    faults = {
        "it lacks": [key for key in wanted if key not in converted],
        "the encoder has no place for": [key for key in converted if key not in wanted],
        "shapes differ in": [key for key in wanted if key in converted and converted[key].shape != wanted[key].shape],
        "values are not finite in": [key for key, value in converted.items() if not value.isfinite().all()],
    }
    if any(faults.values()):
        raise ValueError("; ".join(f"{fault} {some_of(keys, 3)}" for fault, keys in faults.items() if keys))
    return converted
