"""What a training saves, and when. On a GPU, an epoch can take less time than its checkpoint and its plot."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from nnunet_ext.models.checkpoints import BEST_CHECKPOINT, FINAL_CHECKPOINT, LATEST_CHECKPOINT, read_checkpoint
from nnunet_ext.trainers.epoch_log import EpochLog

_SECONDS = 60.0
_MOVING_AVERAGE = "ema_fg_dice"


@dataclass
class Interval:
    """The least time between two writes."""

    seconds: float = _SECONDS
    _started: float = field(default_factory=time.monotonic)

    @classmethod
    def of_checkpoints(cls, device: torch.device) -> "Interval":
        """A minute on a GPU. Elsewhere every epoch is saved."""
        return cls(_SECONDS if device.type == "cuda" else 0)

    def has_passed(self) -> bool:
        """Whether it is time to write. If so, the next interval starts."""
        if time.monotonic() - self._started < self.seconds:
            return False
        self._started = time.monotonic()
        return True


@dataclass
class Saving:
    """Decides which checkpoints and plots a fold writes.

    With `ships_best`, the best checkpoint is the epoch of the highest Dice, and gives the final weights. Otherwise it
    is nnU-Net's choice, by the moving average of the Dice, among the epochs that are saved.
    """

    fold: Path
    ships_best: bool
    checkpoint_interval: Interval
    _plot_interval: Interval = field(default_factory=Interval)
    _has_ended: bool = False

    def checkpoints_to_write(self, offered: str, log: EpochLog) -> list[str]:
        """The files to write, in order, when nnU-Net offers to save one.

        It offers the latest checkpoint after every epoch but the last, and the final one when training ends.
        """
        if offered == BEST_CHECKPOINT:
            return []
        self._has_ended = offered == FINAL_CHECKPOINT
        is_due = offered != LATEST_CHECKPOINT or self.checkpoint_interval.has_passed()
        names = [BEST_CHECKPOINT] if self._is_new_best(log, is_due) else []
        return [*names, offered] if is_due else names

    def is_plot_due(self) -> bool:
        """Whether to draw nnU-Net's plot: now and then, and when training has ended."""
        return self._has_ended or self._plot_interval.has_passed()

    def resumes_from_best(self, epochs_in_latest: int) -> bool:
        """Whether the best checkpoint holds the weights to ship and is ahead of the latest, as after a kill."""
        return self.ships_best and read_checkpoint(self.fold / BEST_CHECKPOINT)["current_epoch"] > epochs_in_latest

    def _is_new_best(self, log: EpochLog, is_due: bool) -> bool:
        if not log.dice():
            return False
        if self.ships_best:
            return log.epochs_since_best() == 0
        average = log.values(_MOVING_AVERAGE)[-1]
        if is_due and (self._best_average is None or average > self._best_average):
            self._best_average = average
            return True
        return False

    @cached_property
    def _best_average(self) -> float | None:
        """That of the best checkpoint, which an interrupted run may have left."""
        file = self.fold / BEST_CHECKPOINT
        return float(read_checkpoint(file)["logging"][_MOVING_AVERAGE][-1]) if file.exists() else None
