"""The base of every trainer of ours, the stock one included: its recipe, saving, stopping and validation."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.datasets.format import SECTION
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.datasets.splits import Fold
from nnunet_ext.errors import UserError
from nnunet_ext.inference.feature_fitting import describe_features
from nnunet_ext.models.carried import carry_fold_files
from nnunet_ext.models.checkpoints import (
    BEST_CHECKPOINT,
    FINAL_CHECKPOINT,
    LATEST_CHECKPOINT,
    RECORD_FILE,
    VALIDATION_FOLDER,
    read_checkpoint,
)
from nnunet_ext.models.fold_history import COMPILE_SECONDS, EPOCH_FACTS, EpochFacts
from nnunet_ext.models.seen import SEEN_FILE, Seen, read_seen
from nnunet_ext.models.training_images import describe_training_images, training_images
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.runtime.devices import PRECISION_NAMES, hardware_name, reuse_freed_memory
from nnunet_ext.runtime.spinning import sharing_cores
from nnunet_ext.runtime.versions import versions_of
from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.storage.files import atomic_path, write_json
from nnunet_ext.trainers import checks, fine_tuning, freshness, model_folder, validation
from nnunet_ext.trainers.configuring import Findings, configured, for_labels
from nnunet_ext.trainers.epoch_log import PROGRESS_FILE, EpochLog, Progress, TimeBudget
from nnunet_ext.trainers.plans import (
    Json,
    Task,
    is_unit_rgb,
    patch_size_of,
    planned_settings,
    with_recipe,
)
from nnunet_ext.trainers.saving import Interval, Saving


class TrainingRefused(SystemExit, UserError):
    """Ends nnU-Net's own command with the message alone, and no traceback."""


class _Stopped(Exception):
    """Leaves nnU-Net's loop, which has no other way to end early."""


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise TrainingRefused(f"Error: {error}") from error


class GuardedTrainer(nnUNetTrainer):
    """nnU-Net's trainer, following a recipe and refusing runs that would mislead.

    Before training, a caller may set `split` in place of the fold's own, and add to `stop_rules`. Each rule is asked
    before every epoch, and gives a reason to stop or None.
    """

    default_recipe: ClassVar[str]

    def __init__(
        self,
        plans: Json,
        configuration: str,
        fold: int | str,
        dataset_json: Json,
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net's signature)
    ) -> None:
        request = checks.Request(type(self).__name__, plans, configuration, fold, dataset_json)
        with _without_traceback():
            plans, self.recipe = request.checked_plans(request.recipe(self.default_recipe), self.apply_recipe)
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.configured = configured(self.recipe, Findings(plans, dataset_json))
        self.num_epochs = int(self.recipe.epochs)
        self.fold_folder = Path(self.output_folder)
        self.split: Fold | None = None
        self.stop_rules: list[Callable[[EpochLog], str | None]] = [self._lack_of_patience]
        self.loaded_checkpoint: str | None = None
        # nnU-Net then offers every epoch to `save_checkpoint`, where `saving` decides.
        self.save_every = 1
        self.saving = Saving(self.fold_folder, self.recipe.final_weights == "best", Interval.of_checkpoints(device))
        self.epoch_log = self.logger.local_logger = EpochLog(self.saving.is_plot_due)
        self._budget = TimeBudget(60 * self.recipe.minutes, self.num_epochs) if self.recipe.minutes else None
        self._compiled_steps: set[str] = set()
        self._compile_seconds = 0.0
        reuse_freed_memory(device)
        # nnU-Net's command takes all of the machine's cores, also where a job was given fewer.
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))

    @classmethod
    def architecture(cls, recipe: Recipe, task: Task) -> Json:
        """The plans' `architecture` entry, from which nnU-Net builds the network to train and to predict."""
        raise NotImplementedError

    @classmethod
    def apply_recipe(cls, recipe: Recipe, plans: Json, configuration: str, dataset_json: Json) -> Json:
        """A copy of `plans` that holds `recipe`, and whose `configuration` has its patch, batch and network.

        They hold automatic epochs as the number that was chosen.
        """
        checks.refuse_unfit_configuration(cls.__name__, plans, configuration, dataset_json)
        manager = PlansManager(plans)
        resolved = manager.get_configuration(configuration).configuration
        findings = Findings(plans, dataset_json)
        recipe = for_labels(recipe, findings)
        settled = configured(recipe, findings)
        recipe = recipe.model_copy(update={"epochs": settled.epochs})
        planned = planned_settings(plans, resolved)
        task = Task(
            input_channels=len(resolved["normalization_schemes"]),
            num_classes=manager.get_label_manager(dataset_json).num_segmentation_heads,
            unit_rgb_input=is_unit_rgb(resolved),
            patch_size=patch_size_of(settled, planned),
            planned_architecture=planned["architecture"],
        )
        applied = with_recipe(plans, configuration, recipe, settled, planned, cls.architecture(settled, task))
        applied[SECTION]["found"] = findings.found
        return applied

    @contextmanager
    def _fold_to_ourselves(self) -> Iterator[None]:
        lock = model_folder.fold_lock(self.fold_folder) if self.local_rank == 0 else nullcontext()
        with _without_traceback(), lock:
            yield

    def bare_network(self) -> Any:
        """The network without the wrappers of DDP and `torch.compile`."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def do_split(self) -> tuple[list[str], list[str]]:
        return (self.split["train"], self.split["val"]) if self.split else super().do_split()

    def run_training(self) -> None:
        if self.loaded_checkpoint == FINAL_CHECKPOINT:
            self.print_to_log_file("This fold has finished training.")
            return
        with self._fold_to_ourselves(), sharing_cores():
            if self.local_rank == 0:
                for leftover in self.fold_folder.glob(".partial-*"):
                    leftover.unlink()
            if not self.loaded_checkpoint:
                self._begin()
            try:
                super().run_training()
            except _Stopped as reason:
                self.print_to_log_file(f"Stopping early: {reason}.")
                self.on_train_end()

    def _begin(self) -> None:
        """Clears the folder, loads what a fine-tuned fold starts from, and records whose tissue it will have seen."""
        seen = None
        if self.local_rank == 0:
            (self.fold_folder / PROGRESS_FILE).unlink(missing_ok=True)
            if archive := model_folder.set_earlier_run_aside(self.fold_folder):
                self.print_to_log_file(f"Starting afresh. The earlier run of this fold is now in {archive}.")
            if raw := self._raw_dataset():
                seen = Seen.of(raw, self.do_split()[0])
        if start := self.recipe.start_from:
            if not self.was_initialized:
                self.initialize()
            digest = fine_tuning.load_start(self.bare_network(), self.recipe, self.fold, self.dataset_json)
            self.print_to_log_file(f"Starting from fold {self.fold} of {start}.")
            if seen:
                seen |= read_seen(Path(start), self.fold)
                seen.started_from = digest
        if seen:
            write_json(self.fold_folder / SEEN_FILE, seen.model_dump())

    def on_epoch_start(self) -> None:
        """The one place where training stops early. It is reached after a restart too."""
        for rule in self.stop_rules:
            if reason := rule(self.epoch_log):
                raise _Stopped(reason)
        self._compile_seconds = 0.0
        super().on_epoch_start()

    def _lack_of_patience(self, log: EpochLog) -> str | None:
        if 0 < self.recipe.early_stopping <= log.epochs_since_best():
            return f"no better Dice since epoch {log.best_epoch()}"
        return None

    def on_train_epoch_start(self) -> None:
        if self._budget:
            self.num_iterations_per_epoch = self._budget.steps_of_next_epoch(self.epoch_log.seconds())
            self.print_to_log_file(f"Steps in this epoch: {self.num_iterations_per_epoch}")
        super().on_train_epoch_start()

    def train_step(self, batch: Json) -> Json:
        with self._timing_first_step("training"):
            return self.learn_from(batch)

    def validation_step(self, batch: Json) -> Json:
        with self._timing_first_step("validation"):
            return self.score(batch)

    def learn_from(self, batch: Json) -> Json:
        """One training step, which gives its loss."""
        return dict(super().train_step(batch))

    def score(self, batch: Json) -> Json:
        """One validation step, which gives its loss and its counts of pixels."""
        return dict(super().validation_step(batch))

    @contextmanager
    def _timing_first_step(self, kind: str) -> Iterator[None]:
        """The first step of each kind compiles and tries cuDNN's kernels, which says nothing of the pace."""
        started = time.time()
        yield
        if kind not in self._compiled_steps and (self.device.type == "cuda" or self._do_i_compile()):
            self._compile_seconds += time.time() - started
        self._compiled_steps.add(kind)

    def on_epoch_end(self) -> None:
        self.logger.log(COMPILE_SECONDS, self._compile_seconds, self.current_epoch)
        self.epoch_log.log(EPOCH_FACTS, self._epoch_facts().model_dump(), self.current_epoch)
        super().on_epoch_end()
        if self.local_rank == 0:
            Progress.of(self.epoch_log, self.recipe).write(self.fold_folder)

    def precision(self) -> torch.dtype:
        """The type that a training step computes in."""
        return torch.float16 if self.device.type == "cuda" else torch.float32

    def _epoch_facts(self) -> EpochFacts:
        return EpochFacts(
            steps=self.num_iterations_per_epoch,
            hardware=hardware_name(self.device),
            devices=dist.get_world_size() if self.is_ddp else 1,
            threads=torch.get_num_threads() if self.device.type == "cpu" else None,
            precision=PRECISION_NAMES[self.precision()],
            versions=versions_of("nnunetv2", "torch"),
            loss=self.configured.loss.model_dump(mode="json"),
        )

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.local_rank == 0:
            self.logger.plot_progress_png(self.output_folder)
        self.loaded_checkpoint = FINAL_CHECKPOINT

    def save_checkpoint(self, filename: str) -> None:
        """Takes nnU-Net's offer to save, and writes the files that `saving` chooses, each whole or not at all."""
        offered = Path(filename)
        for name in self.saving.checkpoints_to_write(offered.name, self.epoch_log):
            if name == FINAL_CHECKPOINT and self.saving.ships_best:
                self._load_best_weights()
            if self.local_rank == 0 and not self.disable_checkpointing:
                with atomic_path(offered.with_name(name)) as partial:
                    super().save_checkpoint(str(partial))

    def _load_best_weights(self) -> None:
        if self.is_ddp:
            dist.barrier()
        self.bare_network().load_state_dict(read_checkpoint(self.fold_folder / BEST_CHECKPOINT)["network_weights"])
        self.print_to_log_file(f"The final weights are those of epoch {self.epoch_log.best_epoch()}.")

    def load_checkpoint(self, filename_or_checkpoint: Any) -> None:
        super().load_checkpoint(filename_or_checkpoint)
        self.loaded_checkpoint = Path(filename_or_checkpoint).name
        if self.loaded_checkpoint == LATEST_CHECKPOINT and self.saving.resumes_from_best(self.current_epoch):
            super().load_checkpoint(str(self.fold_folder / BEST_CHECKPOINT))

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        with self._fold_to_ourselves(), sharing_cores():
            self._validate(save_probabilities)

    def _validate(self, save_probabilities: bool) -> None:
        if self.local_rank == 0:
            # Until the new ones are written, these would vouch for a mix of old and new predictions.
            (self.fold_folder / RECORD_FILE).unlink(missing_ok=True)
            (self.fold_folder / VALIDATION_FOLDER / "summary.json").unlink(missing_ok=True)
        is_batched = validation.has_rgb_images(self)
        with self._describing_training_images():
            if is_batched:
                is_saved = self.loaded_checkpoint and not self.disable_checkpointing
                checkpoint = self.fold_folder / str(self.loaded_checkpoint) if is_saved else None
                validation.validate(self, self.bare_network(), checkpoint, save_probabilities)
            else:
                super().perform_actual_validation(save_probabilities)
        if self.local_rank == 0:
            if raw := self._raw_dataset():
                describe_features(self.fold_folder, training_images(raw, self.do_split()[0]), self.device)
            record = {
                "format_version": 1,
                "validated_epoch": self.epoch_log.best_epoch() if self.saving.ships_best else self.current_epoch - 1,
                "chosen_on_validation": self.recipe.chooses_on_validation or self.loaded_checkpoint == BEST_CHECKPOINT,
                "prediction": self.recipe.prediction.model_dump() if is_batched else None,
                "versions": versions_of("nnunetv2", "torch"),
            }
            write_json(self.fold_folder / RECORD_FILE, record)
            carry_fold_files(self.fold_folder, are_new=True)

    @contextmanager
    def _describing_training_images(self) -> Iterator[None]:
        """Records their appearance in a thread while the block runs."""
        if self.local_rank or not (raw := self._raw_dataset()):
            yield
            return
        with ThreadPoolExecutor(1) as thread:
            described = thread.submit(describe_training_images, self.fold_folder, raw, self.do_split()[0])
            yield
            described.result()

    def _raw_dataset(self) -> RawDataset | None:
        folder = freshness.raw_folder(self.plans_manager.dataset_name)
        return RawDataset(folder) if folder else None
