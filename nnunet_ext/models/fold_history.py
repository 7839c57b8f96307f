"""What a fold's checkpoint records of its training: epochs, steps, time, hardware and versions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from nnunet_ext.datasets.format import our_section
from nnunet_ext.errors import FileError
from nnunet_ext.models.carried import CARRIER_FILE, read_fold_json
from nnunet_ext.models.checkpoints import RECORD_FILE, read_checkpoint
from nnunet_ext.recipes.schema import Loss, Recipe
from nnunet_ext.recipes.stored import read_stored
from nnunet_ext.storage.files import read_json

# Our keys in a checkpoint's log, which has a value for each epoch.
COMPILE_SECONDS, EPOCH_FACTS = "compile_seconds", "epoch_facts"
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "is_pretrained")


class EpochFacts(BaseModel, frozen=True):
    """How one epoch ran. A training can be resumed on other `hardware`, or by another release.

    `loss` has the values that were chosen for a recipe's "auto". What was not recorded is None or empty.
    """

    steps: int | None = None
    hardware: str = ""
    devices: int | None = None
    threads: int | None = None
    precision: str = ""
    versions: dict[str, str] = {}
    loss: dict[str, Any] = {}


@dataclass(frozen=True)
class FoldHistory:
    """A fold's training as it happened. `losses`, `dice` and `epochs` have an entry for each epoch.

    nnU-Net's own trainers have no `recipe`.
    """

    name: str
    trainer: str
    recipe: Recipe | None
    architecture: dict[str, Any]
    patch_size: list[int]
    batch_size: int | None
    parameters: int
    seconds: float
    losses: list[float]
    dice: list[float]
    epochs: list[EpochFacts]

    @property
    def steps(self) -> int | None:
        """The steps of all epochs, if each one's are known."""
        steps = [epoch.steps for epoch in self.epochs]
        return sum(filter(None, steps)) if all(steps) else None

    @property
    def loss(self) -> Loss | None:
        """The loss with the weights that were used, or else as the recipe has it."""
        if self.epochs[-1].loss:
            return Loss(**self.epochs[-1].loss)
        return self.recipe.loss if self.recipe else None


def read_history(checkpoint_file: Path) -> FoldHistory:
    """The history in a fold's checkpoint."""
    # It takes seconds to import.
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    checkpoint = read_checkpoint(checkpoint_file)
    log, trainer, arguments = checkpoint["logging"], checkpoint["trainer_name"], checkpoint["init_args"]
    # nnU-Net writes the folder's plans anew for each fold, so a checkpoint's own come first.
    plans = arguments.get("plans") or read_json(checkpoint_file.parents[1] / "plans.json")
    stored = our_section(plans, checkpoint_file).get("recipes", {}).get(trainer)
    recipe = read_stored(stored, str(checkpoint_file)) if stored else None
    configuration = PlansManager(plans).get_configuration(arguments["configuration"])
    try:
        unlogged = _facts_beside(checkpoint_file.parent, recipe)
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"has a damaged {CARRIER_FILE} or {RECORD_FILE}. Copy the model again."
        raise FileError(checkpoint_file.parent, problem) from error
    logged = log.get(EPOCH_FACTS, [None] * len(log["train_losses"]))
    # nnU-Net's U-Net lists each tensor under several names.
    sizes = {
        tensor.data_ptr(): tensor.numel()
        for key, tensor in checkpoint["network_weights"].items()
        if not key.endswith(_BUFFERS)
    }
    in_epochs = np.sum(np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"]))
    return FoldHistory(
        name=checkpoint_file.parent.name.removeprefix("fold_"),
        trainer=trainer,
        recipe=recipe,
        architecture=configuration.configuration["architecture"],
        patch_size=list(configuration.patch_size),
        batch_size=configuration.configuration.get("batch_size"),
        parameters=sum(sizes.values()),
        seconds=float(in_epochs - sum(log.get(COMPILE_SECONDS, []))),
        losses=list(map(float, log["train_losses"])),
        dice=list(map(float, log["mean_fg_dice"])),
        epochs=[EpochFacts(**facts) if facts else unlogged for facts in logged],
    )


def _facts_beside(fold: Path, recipe: Recipe | None) -> EpochFacts:
    """For epochs of nnU-Net's own trainers and of releases before 0.3.0: what the fold's other files tell."""
    debug, record = (read_fold_json(fold / name) or {} for name in (CARRIER_FILE, RECORD_FILE))
    has_fixed_steps = "num_iterations_per_epoch" in debug and not (recipe and recipe.minutes)
    hardware = "CPU" if debug.get("device") == "cpu" else ""
    if "gpu_name" in debug:
        hardware = f"GPU ({debug['gpu_name']})"
    return EpochFacts(
        steps=int(debug["num_iterations_per_epoch"]) if has_fixed_steps else None,
        hardware=hardware,
        devices=None if debug.get("is_ddp") == "True" else 1,
        versions=record.get("versions") or ({"torch": debug["torch_version"]} if "torch_version" in debug else {}),
    )
