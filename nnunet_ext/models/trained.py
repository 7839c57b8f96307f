"""Finds the models in a dataset's results folder, and what was recorded of their training."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import DESCRIPTION_FILE, our_section
from nnunet_ext.models.carried import read_fold_json
from nnunet_ext.models.checkpoints import LOGITS_FOLDER, RECORD_FILE, VALIDATION_FOLDER, final_checkpoints
from nnunet_ext.models.fold_history import FoldHistory, read_history
from nnunet_ext.storage.files import read_json


@dataclass(frozen=True)
class TrainedFold:
    """A finished fold, with the `cases` that it was validated on."""

    number: int
    validation: Path
    cases: list[str]
    history: FoldHistory
    record: dict[str, Any]

    @cached_property
    def logits(self) -> Path | None:
        """The folder of the validation's logits, which only our own trainers keep."""
        return self.validation.with_name(LOGITS_FOLDER) if self.record.get("prediction") else None


@dataclass(frozen=True)
class TrainedModel:
    """A results folder, named TRAINER__PLANS__CONFIGURATION by nnU-Net, with its validated folds."""

    name: str
    folder: Path
    folds: list[TrainedFold]
    plans: dict[str, Any]
    description: dict[str, Any]

    @property
    def trainer(self) -> str:
        return self.folder.name.split("__")[0]

    @property
    def plans_name(self) -> str:
        return self.folder.name.split("__")[1]

    @property
    def configuration(self) -> str:
        return self.folder.name.split("__")[2]

    @property
    def section(self) -> dict[str, Any]:
        return our_section(self.plans, self.folder / "plans.json")

    @property
    def recipe(self) -> dict[str, Any] | None:
        return self.section.get("recipes", {}).get(self.trainer)

    @property
    def arguments(self) -> list[str]:
        """The arguments of the command that planned it. Release 0.1.0 and nnU-Net's own commands record none."""
        return list(self.section.get("arguments", {}).get(self.trainer, []))

    @property
    def recipe_name(self) -> str:
        return (self.arguments[1] if self.arguments[:1] == ["--recipe"] else self.plans_name).lower()


def find_models(dataset_name: str) -> list[TrainedModel]:
    """Every model of a dataset. Each is named by its plans where that says enough, and else by its trainer too."""
    results = folders.root(folders.RESULTS) / dataset_name
    found = [path.parent for path in sorted(results.glob("*/plans.json")) if path.parent.name.count("__") == 2]
    return [trained_model(folder, _name_of(folder, found)) for folder in found]


def trained_model(folder: Path, name: str = "The model") -> TrainedModel:
    """The model in a results folder."""
    folds = [_fold(int(fold), path) for fold, path in final_checkpoints(folder).items() if _is_validated(path.parent)]
    return TrainedModel(name, folder, folds, read_json(folder / "plans.json"), read_json(folder / DESCRIPTION_FILE))


def _name_of(folder: Path, every_model: list[Path]) -> str:
    trainer, plans, configuration = folder.name.split("__")
    has_own_plans = sum(f"__{plans}__" in other.name for other in every_model) == 1
    if has_own_plans and not plans.startswith("nnUNet"):
        return plans
    words = [trainer]
    if plans != "nnUNetPlans":
        words.append(plans)
    if configuration != "2d":
        words.append(configuration)
    return " ".join(words)


def _is_validated(fold: Path) -> bool:
    return fold.name != "fold_all" and (fold / VALIDATION_FOLDER / "summary.json").exists()


def _fold(number: int, checkpoint_file: Path) -> TrainedFold:
    folder = checkpoint_file.parent
    scored = read_json(folder / VALIDATION_FOLDER / "summary.json")["metric_per_case"]
    return TrainedFold(
        number,
        folder / VALIDATION_FOLDER,
        cases=[re.split(r"[/\\]", case["prediction_file"])[-1].rpartition(".")[0] for case in scored],
        history=read_history(checkpoint_file),
        record=read_fold_json(folder / RECORD_FILE) or {},
    )
