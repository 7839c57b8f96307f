"""The base of the trainers that learn in our way: its batches, loss, optimiser and precision."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from nnunet_ext.datasets.format import has_borders
from nnunet_ext.errors import UserError
from nnunet_ext.losses.consistency import consistency_loss, with_pieces
from nnunet_ext.losses.targets import IGNORED
from nnunet_ext.networks.base import SegmentationNetwork
from nnunet_ext.objects.borders import without_borders
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.runtime.devices import memory_layout, mixed_precision, precision
from nnunet_ext.trainers.batches import Batch, Shard, TrainingBatches, ValidationBatches, loader_workers
from nnunet_ext.trainers.cases import Cases, Encoding
from nnunet_ext.trainers.depthwise import quicken_depthwise_gradients
from nnunet_ext.trainers.graphs import GraphedSteps
from nnunet_ext.trainers.guarded import GuardedTrainer
from nnunet_ext.trainers.loss_choice import build_loss
from nnunet_ext.trainers.optimization import EpochSchedule, build_optimizer
from nnunet_ext.trainers.plans import Json, Task, is_unit_rgb, network_entry
from nnunet_ext.trainers.stepping import Stepper, finite_losses

# Of the training. Before that, the network's own labels are not worth learning from.
_CONSISTENCY_START = 0.1


class RecipeTrainer(GuardedTrainer):
    """Trains `network_class` as a recipe says, with one of `losses`. A resumed run repeats an unbroken one."""

    network_class: ClassVar[type[nn.Module]]
    losses: ClassVar[tuple[str, ...]] = ("dice_ce",)

    @classmethod
    def architecture(cls, recipe: Recipe, task: Task) -> Json:
        return network_entry(cls.network_class, recipe, task)

    @classmethod
    def apply_recipe(cls, recipe: Recipe, plans: Json, configuration: str, dataset_json: Json) -> Json:
        if recipe.loss.name not in cls.losses:
            raise UserError(f"{cls.__name__} cannot use the loss '{recipe.loss.name}'. Use {' or '.join(cls.losses)}.")
        return super().apply_recipe(recipe, plans, configuration, dataset_json)

    @property
    def _seed(self) -> int:
        return self.recipe.seed * 1000 + (999 if self.fold == "all" else int(self.fold))

    def initialize(self) -> None:
        self.initial_lr = self.recipe.optimizer.learning_rate
        self.weight_decay = self.recipe.optimizer.weight_decay
        torch.manual_seed(self._seed)
        self._steps_in_epoch = itertools.count()
        super().initialize()

    def training_encoding(self, full_size: Encoding) -> Encoding:
        """How the training cases are held, where that differs from the validation cases."""
        return full_size

    def training_outputs(self, images: Tensor) -> list[Tensor]:
        """What the loss gets for the images of a training batch."""
        return list(self.network(images))

    def labelled_loss(self, outputs: list[Tensor], batch: Batch) -> Tensor:
        """The loss of the `training_outputs` on the pixels that have labels."""
        return self.loss(outputs, batch["target"])

    def validation_loss(self, outputs: list[Tensor], target: Tensor) -> Tensor:
        """The loss of the outputs for images in the dataset's own pixels."""
        return self.loss(outputs, target)

    def _do_i_compile(self) -> bool:
        """A CUDA graph takes the place of compiling, which takes minutes."""
        return False

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.bare_network().deep_supervision = enabled

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, EpochSchedule]:
        # nnU-Net asks for these before it wraps the network for DDP.
        network: Any = self.network
        network.to(memory_format=memory_layout(self.device))
        if self.device.type == "cpu":
            quicken_depthwise_gradients(network)
        settings = self.recipe.optimizer
        encoder = network.encoder_parameters() if isinstance(network, SegmentationNetwork) else []
        optimizer = build_optimizer(network.parameters(), settings, encoder, settings.encoder_rate)
        return optimizer, EpochSchedule(optimizer, self.recipe, self.recipe.schedule.warm_up)

    def _build_loss(self) -> nn.Module:
        return build_loss(self.configured.loss, self.configuration_manager.batch_dice, self.is_ddp)

    def plot_network_architecture(self) -> None:
        """nnU-Net's plot needs a package that it does not install, and would log an error on every run."""

    def get_dataloaders(self) -> tuple[Any, Any]:
        configuration, recipe = self.configuration_manager, self.recipe
        height, width = configuration.patch_size
        size, unit_rgb = (height, width), is_unit_rgb(configuration.configuration)
        labels = self.label_manager
        full_size = Encoding(self.num_input_channels, labels.num_segmentation_heads, labels.ignore_label, unit_rgb)
        training, validation = self.get_tr_and_val_datasets()
        shard = Shard(configuration.batch_size, self.local_rank, dist.get_world_size() if self.is_ddp else 1)
        one_pass = math.ceil(len(training.identifiers) / shard.batch_size)
        steps = one_pass if recipe.iterations_per_epoch == "pass" else recipe.iterations_per_epoch
        cases = Cases(training, self.training_encoding(full_size), self.device)
        for_consistency = bool(self.configured.loss.consistency)
        crops = TrainingBatches(
            cases, size, shard, steps, recipe.foreground_share, recipe.augmentation, self._seed, for_consistency
        )
        limit = None if recipe.chooses_on_validation else recipe.validation_iterations
        tiles = ValidationBatches(Cases(validation, full_size, self.device), size, shard, limit)
        self.num_iterations_per_epoch = steps
        self.num_val_iterations_per_epoch = len(tiles)
        self.inference_allowed_mirroring_axes = (0, 1) if recipe.augmentation.flip else None

        workers = loader_workers(self.device)
        return (
            crops.stream(itertools.count(self.current_epoch * steps), self.device, workers),
            tiles.stream(itertools.cycle(range(len(tiles))), self.device, workers // 2),
        )

    def precision(self) -> torch.dtype:
        return precision(self.device)

    def _outputs(self, forward: Callable[[Tensor], list[Tensor]], images: Tensor) -> list[Tensor]:
        with mixed_precision(self.device):
            outputs = forward(images.contiguous(memory_format=memory_layout(self.device)))
        return [output.float().contiguous() for output in outputs]

    def _training_loss(self, batch: Batch) -> Tensor:
        plain_logits = self._logits_as_in_prediction(batch["plain"]) if "plain" in batch else None
        outputs = self._outputs(self.training_outputs, batch["data"])
        loss = self.labelled_loss(outputs, batch)
        if plain_logits is None:
            return loss
        return loss + consistency_loss(outputs[0], with_pieces(plain_logits, batch["is_pasted"]), batch["unlabelled"])

    @torch.no_grad()
    def _logits_as_in_prediction(self, images: Tensor) -> Tensor:
        self.network.eval()
        try:
            return self._outputs(self.training_outputs, images)[0]
        finally:
            self.network.train()

    @cached_property
    def _step(self) -> GraphedSteps:
        stepper = Stepper(self.network, self.optimizer, self.recipe.optimizer.gradient_clip, self.grad_scaler)
        return GraphedSteps(stepper, self._training_loss, self.print_to_log_file)

    def _forget_step(self) -> None:
        """Frees the graph's memory. The next step captures a new one."""
        self.__dict__.pop("_step", None)

    def load_checkpoint(self, filename_or_checkpoint: Any) -> None:
        # A graph would go on updating the optimiser's former tensors.
        self._forget_step()
        super().load_checkpoint(filename_or_checkpoint)

    def learn_from(self, batch: Batch) -> Json:
        epochs = self.current_epoch + (next(self._steps_in_epoch) + 0.5) / self.num_iterations_per_epoch
        if self.recipe.schedule.warm_up:
            self.lr_scheduler.step(epochs)
        if "unlabelled" in batch:
            # The weight goes with the batch, since a CUDA graph would keep a plain number for ever.
            weight = self.configured.loss.consistency if epochs > _CONSISTENCY_START * self.num_epochs else 0
            batch = batch | {"unlabelled": batch["unlabelled"] * float(weight)}
        return {"loss": self._step(batch)}

    def on_train_epoch_end(self, train_outputs: list[Json]) -> None:
        losses = finite_losses([each["loss"] for each in train_outputs], self.current_epoch)
        if skipped := len(train_outputs) - len(losses):
            self.print_to_log_file(f"Skipped {skipped} steps whose loss was not finite.")
        super().on_train_epoch_end([{"loss": float(np.mean(losses))}])

    def score(self, batch: Batch) -> Json:
        outputs, target = self._outputs(self.network, batch["data"]), batch["target"]
        loss, logits = self.validation_loss(outputs, target), outputs[0]
        classes = logits.shape[1]
        truth, predicted = target[:, 0].long(), logits.max(1).indices
        if has_borders(self.dataset_json):
            # A border counts as its class, as it does in reports.
            classes = (classes + 1) // 2
            truth, predicted = (without_borders(each, classes - 1) for each in (truth, predicted))
        # Ignored pixels get a cell of their own, since picking the others out would wait for a GPU.
        cells = torch.where(truth == IGNORED, classes**2, truth * classes + predicted).flatten()
        counts = cells.new_zeros(classes**2 + 1).scatter_add_(0, cells, torch.ones_like(cells))
        return {"loss": loss, "confusion": counts[:-1].view(classes, classes)}

    def on_validation_epoch_end(self, val_outputs: list[Json]) -> None:
        losses, confusions = (torch.stack([each[key] for each in val_outputs]) for key in ("loss", "confusion"))
        confusion = confusions.sum(0).cpu().numpy()
        hits = np.diag(confusion)
        totals = {"tp_hard": hits, "fp_hard": confusion.sum(0) - hits, "fn_hard": confusion.sum(1) - hits}
        foreground = {key: counts[1:] for key, counts in totals.items()}
        super().on_validation_epoch_end([{"loss": losses.mean().item(), **foreground}])

    def on_train_epoch_start(self) -> None:
        # Dropout then draws the same numbers in a resumed run.
        seeds = np.random.SeedSequence([self._seed, self.current_epoch, self.local_rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self._steps_in_epoch = itertools.count()
        super().on_train_epoch_start()

    def on_train_start(self) -> None:
        if self.recipe.chooses_on_validation and (self.fold == "all" or self.disable_checkpointing):
            raise UserError(
                "This recipe chooses an epoch on the validation fold, which needs a numbered fold and checkpoints. "
                "Plan it with --set final_weights=last --set early_stopping=0."
            )
        if not self.was_initialized:
            self.initialize()
        network = self.bare_network()
        if isinstance(network, SegmentationNetwork):
            network.load_pretrained()
        super().on_train_start()

    def run_training(self) -> None:
        try:
            super().run_training()
        finally:
            self._forget_step()
            for loader in filter(None, (self.dataloader_train, self.dataloader_val)):
                loader.close()
