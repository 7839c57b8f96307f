"""Whether preprocessed data still matches its raw dataset."""

import hashlib
import json
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import DESCRIPTION_FILE, SPLITS_FILE, data_hash
from nnunet_ext.errors import UserError
from nnunet_ext.storage.files import read_json
from nnunet_ext.trainers.raw_images import RawImages, recorded_pixels

REFERENCE_FOLDER = "gt_segmentations"


def raw_folder(dataset_name: str) -> Path | None:
    """The raw dataset's folder, or None on a machine that was given only the preprocessed data."""
    folder = folders.root(folders.RAW) / dataset_name if folders.is_set(folders.RAW) else None
    return folder if folder is not None and (folder / DESCRIPTION_FILE).is_file() else None


def why_stale(preprocessed: Path, plans: dict[str, Any], configuration: str) -> str | None:
    """The reason why the preprocessed data cannot be trusted, if there is one."""
    data_identifier = PlansManager(plans).get_configuration(configuration).data_identifier
    if not (preprocessed / data_identifier).is_dir() or not (preprocessed / REFERENCE_FOLDER).is_dir():
        return "the preprocessed cases are missing, or the dataset was replaced"
    raw = raw_folder(preprocessed.name)
    if raw is None:
        return None
    description = read_json(raw / DESCRIPTION_FILE)
    if description != read_json(preprocessed / DESCRIPTION_FILE):
        return "the raw dataset has changed since it was preprocessed"
    for label in sorted((raw / "labelsTr").glob(f"[!.]*{description['file_ending']}")):
        case = label.name.removesuffix(description["file_ending"])
        reference = preprocessed / REFERENCE_FOLDER / label.name
        if not reference.is_file() or not (preprocessed / data_identifier / f"{case}.pkl").is_file():
            return f"the case {case} has not been preprocessed"
        if reference.read_bytes() != label.read_bytes():
            return f"{label} has changed since it was preprocessed"
    if image := RawImages(raw, preprocessed, plans, configuration).first_changed():
        return f"{image} has changed since it was preprocessed"
    return None


def refuse_diverged_splits(preprocessed: Path) -> None:
    """Refuses if the preprocessed folder's split is not that of the raw dataset. nnU-Net copies it only once."""
    raw = raw_folder(preprocessed.name)
    if raw is None or not (raw / SPLITS_FILE).is_file():
        return
    original, copy = raw / SPLITS_FILE, preprocessed / SPLITS_FILE
    if not copy.is_file() or read_json(original) != read_json(copy):
        raise UserError(
            f"The split in {copy} is missing or differs from {original}. Copy the one that you want over the other."
        )


def identity(preprocessed: Path, dataset_json: dict[str, Any]) -> dict[str, str]:
    """Hashes that tell whether two folds were trained on the same data and the same split."""
    data = hashlib.sha256(json.dumps([data_hash(dataset_json), dataset_json["labels"]], sort_keys=True).encode())
    for reference in sorted((preprocessed / REFERENCE_FOLDER).iterdir()):
        data.update(reference.name.encode() + reference.read_bytes())
    folds = [[sorted(fold["train"]), sorted(fold["val"])] for fold in read_json(preprocessed / SPLITS_FILE)]
    hashes = {"data": data.hexdigest(), "split": hashlib.sha256(json.dumps(folds).encode()).hexdigest()}
    if pixels := recorded_pixels(preprocessed):
        hashes["image data"] = pixels
    return hashes
