"""Reads nnU-Net's checkpoints as data, so that one from a stranger cannot run code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ext.errors import FileError
from nnunet_ext.storage.files import reuse_key

FINAL_CHECKPOINT = "checkpoint_final.pth"
LATEST_CHECKPOINT = "checkpoint_latest.pth"
BEST_CHECKPOINT = "checkpoint_best.pth"
# What our trainers leave in a fold's folder once it is validated.
RECORD_FILE = "training.json"
SEEN_FILE = "seen.json"
APPEARANCE_FILE = "appearance.json"
FEATURES_FILE = "features.safetensors"
VALIDATION_FOLDER = "validation"
LOGITS_FOLDER = "validation_logits"
# What an exported model has in place of nnU-Net's plans.
CARD_FILE = "model.json"
PROVENANCE_FILE = "provenance.json"
_DAMAGED = "is damaged or no checkpoint. Copy it again, or train the fold again."

# nnU-Net's log holds numpy scalars. Checkpoints from before numpy 2 name another module for them.
_SCALAR: Any = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in (np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_)),
]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint's weights and log, on the CPU. A file that holds anything but data is refused."""
    # Slow to import, and an exported model's card is read without it.
    import torch

    try:
        with torch.serialization.safe_globals(_HARMLESS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise FileError(path, "holds more than weights and numbers, and could run code. It was not opened.") from error
    except (RuntimeError, EOFError) as error:
        raise FileError(path, _DAMAGED) from error
    if not isinstance(checkpoint, dict) or "network_weights" not in checkpoint:
        raise FileError(path, "is not one of nnU-Net's checkpoints.")
    return checkpoint


def checkpoint_stamp(path: Path) -> str:
    """A cheap hash of a checkpoint's weights, from the checksums that the file lists. A copy has the same."""
    try:
        with zipfile.ZipFile(path) as archive:
            return reuse_key([entry.CRC for entry in archive.infolist() if "/data/" in entry.filename])
    except zipfile.BadZipFile as error:
        raise FileError(path, _DAMAGED) from error


def final_checkpoints(model: Path) -> dict[str, Path]:
    """The checkpoint of each finished fold. `fold_all` counts only where there is no numbered fold."""
    found = {path.parent.name.removeprefix("fold_"): path for path in model.glob(f"fold_*/{FINAL_CHECKPOINT}")}
    numbered = {fold: found[fold] for fold in sorted(filter(str.isdecimal, found), key=int)}
    return numbered or {fold: path for fold, path in found.items() if fold == "all"}
