"""nnU-Net's three folders, and the datasets in them."""

import os
from pathlib import Path

from nnunet_ext.errors import UserError

RAW = "nnUNet_raw"
PREPROCESSED = "nnUNet_preprocessed"
RESULTS = "nnUNet_results"
VARIABLES = (RAW, PREPROCESSED, RESULTS)


def is_set(variable: str) -> bool:
    """Whether one of nnU-Net's variables names a folder."""
    return bool(os.environ.get(variable))


def root(variable: str) -> Path:
    """The folder that one of nnU-Net's variables names. Refuses if it is not set."""
    if not is_set(variable):
        raise UserError(f"The variable {variable} is not set. Set it with: export {variable}=/path/to/{variable}")
    return Path(os.environ[variable])


def dataset_prefix(dataset_id: int) -> str:
    """What a dataset's folder begins with, as in `Dataset007`."""
    return f"Dataset{dataset_id:03d}"


def folders_with_id(dataset_id: int) -> list[Path]:
    """Every folder that nnU-Net takes for this dataset: raw first, then preprocessed, then results."""
    pattern = f"{dataset_prefix(dataset_id)}*"
    return [path for name in filter(is_set, VARIABLES) for path in sorted(root(name).glob(pattern)) if path.is_dir()]


def dataset_name(dataset_id: int) -> str:
    """The folder name of the dataset with this ID. Refuses if there is none, or several."""
    found = folders_with_id(dataset_id)
    names = {folder.name for folder in found}
    if not names:
        raise UserError(f"There is no dataset {dataset_id} in {root(RAW)}. Make it with `nnunet-ext convert`.")
    if len(names) > 1:
        listed = ", ".join(map(str, found))
        raise UserError(f"Several datasets have the ID {dataset_id}: {listed}. Move all but one away.")
    return names.pop()
