"""Trains the network of one fold, from its last checkpoint if it has one."""

import math
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch

from nnunet_ext.classification.patches import BalancedBatches, patch_grid
from nnunet_ext.errors import FileError
from nnunet_ext.losses.dcca import danet_loss
from nnunet_ext.networks.danet.network import DANet
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.runtime.devices import memory_layout, mixed_precision, reuse_freed_memory
from nnunet_ext.runtime.progress import bars, is_shown
from nnunet_ext.runtime.spinning import sharing_cores
from nnunet_ext.storage.files import atomic_path
from nnunet_ext.trainers.batches import Batch, loader_workers
from nnunet_ext.trainers.graphs import GraphedSteps
from nnunet_ext.trainers.optimization import EpochSchedule, build_optimizer
from nnunet_ext.trainers.saving import Interval
from nnunet_ext.trainers.stepping import Stepper, finite_losses


@dataclass
class History:
    """The mean training loss of each finished epoch, and the time and steps they took together."""

    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    steps: int = 0


def _say(message: str) -> None:
    if is_shown():
        print(message, file=sys.stderr)


class Fitting:
    """The training of one fold's network. It never sees the held-out images: the last epoch is the one that is kept."""

    def __init__(self, network: DANet, recipe: ClassifierRecipe, device: torch.device, checkpoint: Path) -> None:
        self.recipe, self.device, self.checkpoint = recipe, device, checkpoint
        self.history = History()
        self.network = network.to(device, memory_format=memory_layout(device))  # type: ignore[call-overload]
        reuse_freed_memory(device)
        self.optimizer = build_optimizer(network.parameters(), recipe.optimizer)
        if checkpoint.exists():
            self._resume()
        elif recipe.network.pretrained:
            file = recipe.network.backbone_weights
            network.load_pretrained(Path(file) if file else None)

    def _resume(self) -> None:
        try:
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise FileError(self.checkpoint, "is damaged. Delete it, and this fold starts afresh.") from error
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = History(**state["history"])

    def _save(self) -> None:
        state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        with atomic_path(self.checkpoint) as partial:
            torch.save(state | {"history": asdict(self.history)}, partial)

    def run(self, files_by_class: Sequence[Sequence[Path]], seed: int, title: str) -> History:
        """Trains the remaining epochs on the images' layer files, under a progress bar with this `title`."""
        recipe, history = self.recipe, self.history
        steps = self._steps_per_epoch(files_by_class)
        batches = BalancedBatches(files_by_class, recipe, seed, self.device)
        remaining = range(history.steps, recipe.epochs * steps)
        loader = batches.stream(remaining, self.device, loader_workers(self.device))
        step = GraphedSteps(Stepper(self.network, self.optimizer, recipe.optimizer.gradient_clip), self._loss, _say)
        interval = Interval.of_checkpoints(self.device)
        with closing(loader), sharing_cores(), bars() as progress:
            task = progress.add_task(title, total=remaining.stop, completed=remaining.start)
            self.network.train()
            for epoch in range(len(history.losses), recipe.epochs):
                started, losses = time.perf_counter(), []
                # Dropout then draws the same numbers in a resumed run.
                torch.manual_seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))
                EpochSchedule(self.optimizer, recipe).step(epoch)
                for _ in range(steps):
                    losses.append(step(next(loader)))
                    progress.advance(task)
                history.losses.append(float(np.mean(finite_losses(losses, epoch))))
                history.seconds += time.perf_counter() - started
                history.steps += steps
                if interval.has_passed() or epoch + 1 == recipe.epochs:
                    self._save()
        return history

    def _steps_per_epoch(self, files_by_class: Sequence[Sequence[Path]]) -> int:
        if self.recipe.iterations_per_epoch != "pass":
            return self.recipe.iterations_per_epoch
        shapes = [np.load(file, mmap_mode="r").shape for files in files_by_class for file in files]
        patches = sum(len(patch_grid(shape, self.recipe.input_size)) for shape in shapes)
        return math.ceil(patches / self.recipe.batch_size)

    def _loss(self, batch: Batch) -> torch.Tensor:
        layout, settings = memory_layout(self.device), self.recipe.loss
        image, mask = (batch[key].contiguous(memory_format=layout) for key in ("image", "mask"))
        with mixed_precision(self.device):
            output = self.network(image, mask)
        return danet_loss(output, batch["label"], settings.dcca_weight, settings.dcca_dimensions)
