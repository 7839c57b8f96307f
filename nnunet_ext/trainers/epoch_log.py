"""What a training records of its epochs, and what follows from that: its best epoch, its pace and its progress."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from nnunetv2.training.logging.nnunet_logger import LocalLogger
from pydantic import BaseModel, ValidationError

from nnunet_ext.models.fold_history import COMPILE_SECONDS, EPOCH_FACTS
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.storage.files import write_text

PROGRESS_FILE = "progress.json"
_STEPS_TO_MEASURE = 10
_RECENT_EPOCHS = 5


class EpochLog(LocalLogger):
    """nnU-Net's values of each epoch, and ours. Checkpoints hold it, so it survives a restart."""

    def __init__(self, is_plot_due: Callable[[], bool]) -> None:
        super().__init__()
        self.get_checkpoint().update({COMPILE_SECONDS: [], EPOCH_FACTS: []})
        self._is_plot_due = is_plot_due

    def load_checkpoint(self, checkpoint: dict[str, list[float]]) -> None:
        # Releases 0.1.0 and 0.2.0 logged neither, and their timestamps need no correction.
        epochs = len(checkpoint["lrs"])
        super().load_checkpoint({COMPILE_SECONDS: [0.0] * epochs, EPOCH_FACTS: [None] * epochs} | checkpoint)

    def plot_progress_png(self, output_folder: str) -> None:
        if self._is_plot_due():
            super().plot_progress_png(output_folder)

    def values(self, key: str) -> list[float]:
        """One value for each epoch."""
        return list(map(float, self.get_value(key, step=None)))

    def dice(self) -> list[float]:
        """The foreground Dice of each epoch's validation batches. It is NaN where they held no class."""
        return self.values("mean_fg_dice")

    def best_epoch(self) -> int:
        """The first epoch with the highest Dice, counted from 0, or the last one if none has a Dice."""
        dice = self.dice()
        return len(dice) - 1 if np.isnan(dice).all() else int(np.nanargmax(dice))

    def epochs_since_best(self) -> int:
        """How many epochs have ended without a better Dice."""
        return len(self.dice()) - 1 - self.best_epoch()

    def seconds(self) -> list[float]:
        """How long each epoch that has ended took, without compiling."""
        columns = map(self.values, ("epoch_start_timestamps", "epoch_end_timestamps", COMPILE_SECONDS))
        return [end - start - compiling for start, end, compiling in zip(*columns, strict=False)]


@dataclass
class TimeBudget:
    """Sizes epochs so that a training takes a given time, which lets fast and slow models be compared fairly."""

    seconds: float
    epochs: int
    _last_steps: int | None = None

    def steps_of_next_epoch(self, seconds_of_epochs: Sequence[float]) -> int:
        """An equal share of the time that is left. A short epoch first measures the pace, after a restart too."""
        if self._last_steps is None:
            self._last_steps = _STEPS_TO_MEASURE
        else:
            share = (self.seconds - sum(seconds_of_epochs)) / (self.epochs - len(seconds_of_epochs))
            self._last_steps = max(1, round(self._last_steps * share / seconds_of_epochs[-1]))
        return self._last_steps


class Progress(BaseModel):
    """How far a fold's training is: `epochs` of `total` have ended. A loss or Dice that is not finite is None."""

    format_version: Literal[1] = 1
    epochs: int
    total: int
    loss: float | None
    dice: float | None
    seconds_left: float

    @classmethod
    def of(cls, log: EpochLog, recipe: Recipe) -> "Progress":
        """The progress after the last epoch of `log`."""
        seconds, total = log.seconds(), int(recipe.epochs)
        if recipe.minutes:
            left = 60 * recipe.minutes - sum(seconds)
        else:
            left = (total - len(seconds)) * statistics.median(seconds[-_RECENT_EPOCHS:])
        loss, dice = (_if_finite(log.values(key)[-1]) for key in ("train_losses", "mean_fg_dice"))
        return cls(epochs=len(seconds), total=total, loss=loss, dice=dice, seconds_left=max(left, 0))

    @classmethod
    def read(cls, fold: Path) -> "Progress | None":
        """The progress in a fold's folder, or None if there is none that can be read just now."""
        try:
            return cls.model_validate_json((fold / PROGRESS_FILE).read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, fold: Path) -> None:
        """Replaces the progress in a fold's folder in one step."""
        write_text(fold / PROGRESS_FILE, self.model_dump_json())

    def __str__(self) -> str:
        loss = "not finite" if self.loss is None else f"{self.loss:.3f}"
        dice = "absent" if self.dice is None else f"{self.dice:.3f}"
        hours, minutes = divmod(max(1, round(self.seconds_left / 60)), 60)
        duration = f"{hours} h {minutes} min" if hours else f"{minutes} min"
        left = f"about {duration} left" if self.epochs < self.total else "validating"
        return f"epoch {self.epochs} of {self.total}, loss {loss}, Dice {dice}, {left}"


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
