"""Refuses a training that cannot work or would mislead, before nnU-Net has made a folder for it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.crossval_split import generate_crossval_split
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import SECTION, SPLITS_FILE, data_hash
from nnunet_ext.errors import UserError
from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.storage.files import read_json, write_json
from nnunet_ext.trainers import freshness, model_folder
from nnunet_ext.trainers.plans import Json, plans_section, stored_recipe


def refuse_unfit_configuration(trainer: str, plans: Json, configuration: str, dataset_json: Json) -> None:
    """Refuses what our trainers cannot learn: 3D, cascades and region labels."""
    manager = PlansManager(plans)
    if configuration not in manager.available_configurations:
        raise UserError(f"The plans have no configuration '{configuration}'. Our trainers are 2D: use 2d.")
    resolved = manager.get_configuration(configuration).configuration
    if len(resolved["patch_size"]) != 2 or resolved.get("previous_stage"):
        raise UserError(f"The configuration '{configuration}' is 3D or a cascade. Our trainers are 2D: use 2d.")
    if manager.get_label_manager(dataset_json).has_regions:
        raise UserError(
            f"{plans['dataset_name']} has region labels, which {trainer} does not support. "
            "Give each label one number in dataset.json, or use nnUNetTrainer."
        )


@dataclass(frozen=True)
class Request:
    """A fold that nnU-Net asks one of our trainers to train."""

    trainer: str
    plans: Json
    configuration: str
    fold: int | str
    dataset_json: Json

    def recipe(self, default: str) -> Recipe:
        """The recipe in the plans. With nnU-Net's own plans, that of the folds already there, or else `default`."""
        section, name = plans_section(self.plans), self.plans["plans_name"]
        if not section:
            begun = model_folder.begun_recipe(self._model_folder, self.trainer)
            return begun or load_recipe(default).model_copy(update={"trainer": self.trainer})
        recipe = stored_recipe(self.plans, self.trainer)
        if recipe is None:
            raise UserError(
                f"The plans {name} are for {', '.join(section['recipes'])}, not {self.trainer}. Use that trainer, "
                f"or add a recipe: nnunet-ext plan -d {self._dataset_id} --recipe {default} --name {name}"
            )
        if section.get("planned_for", data_hash(self.dataset_json)) != data_hash(self.dataset_json):
            raise UserError(f"The plans {name} are stale: the dataset was replaced. Run `nnunet-ext plan` again.")
        return recipe

    def checked_plans(
        self, recipe: Recipe, apply_recipe: Callable[[Recipe, Json, str, Json], Json]
    ) -> tuple[Json, Recipe]:
        """The plans to train with and their recipe, once every check has passed. They record the data and the split."""
        refuse_unfit_configuration(self.trainer, self.plans, self.configuration, self.dataset_json)
        self._refuse_stale_data()
        applied = apply_recipe(recipe, self.plans, self.configuration, self.dataset_json)
        recipe = stored_recipe(applied, recipe.trainer) or recipe
        self._refuse_edited_plans(applied)
        self._write_missing_split()
        self._refuse_missing_fold()
        if recipe.minutes and dist.is_available() and dist.is_initialized():
            raise UserError("A budget in minutes is for one GPU. Train with -num_gpus 1, or remove `minutes`.")
        trained_on = freshness.identity(self._preprocessed, self.dataset_json)
        model_folder.refuse_other_settings(self._model_folder, recipe, trained_on)
        applied[SECTION]["trained_on"] = trained_on
        return {"continue_training": False} | applied, recipe

    @property
    def _dataset_id(self) -> int:
        return int(self.plans["dataset_name"].removeprefix("Dataset")[:3])

    @property
    def _preprocessed(self) -> Path:
        return folders.root(folders.PREPROCESSED) / str(self.plans["dataset_name"])

    @property
    def _model_folder(self) -> Path:
        plans = self.plans
        return model_folder.path_of(plans["dataset_name"], self.trainer, plans["plans_name"], self.configuration)

    def _refuse_stale_data(self) -> None:
        if reason := freshness.why_stale(self._preprocessed, self.plans, self.configuration):
            raise UserError(
                f"{self._preprocessed} is stale: {reason}. Preprocess again with "
                f"`nnunet-ext plan -d {self._dataset_id} --recipe RECIPE`."
            )
        freshness.refuse_diverged_splits(self._preprocessed)

    def _refuse_edited_plans(self, applied: Json) -> None:
        """In plans of ours the recipe wins, so an edit by hand would be lost in silence."""
        if len(plans_section(self.plans).get("recipes", {})) != 1:
            return
        written = PlansManager(self.plans).get_configuration(self.configuration).configuration
        wanted = applied["configurations"][self.configuration]
        for key in ("patch_size", "batch_size"):
            if written[key] != wanted[key]:
                raise UserError(
                    f"The plans {applied['plans_name']} have {key} {written[key]}, but their recipe says "
                    f"{wanted[key]}. Change it with `nnunet-ext plan --set {key}=...`, not in the plans file."
                )

    def _write_missing_split(self) -> None:
        """nnU-Net would make this split only once training starts, which is too late to record it."""
        if not (self._preprocessed / SPLITS_FILE).is_file():
            configuration = PlansManager(self.plans).get_configuration(self.configuration)
            folder = str(self._preprocessed / configuration.data_identifier)
            cases = sorted(infer_dataset_class(folder).get_identifiers(folder))
            write_json(self._preprocessed / SPLITS_FILE, generate_crossval_split(cases))

    def _refuse_missing_fold(self) -> None:
        """nnU-Net would train such a fold on a random split."""
        splits = self._preprocessed / SPLITS_FILE
        count = len(read_json(splits))
        if self.fold != "all" and not 0 <= int(self.fold) < count:
            raise UserError(f"There is no fold {self.fold}: {splits} has folds 0 to {count - 1}. Choose one of those.")
