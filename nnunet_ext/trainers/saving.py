"""How often a training writes to disk. On a GPU, an epoch can take less time than its checkpoint and its plot."""

import time
from dataclasses import dataclass, field

import torch
from nnunetv2.training.logging.nnunet_logger import LocalLogger

_SECONDS = 60.0


@dataclass
class Interval:
    seconds: float = _SECONDS
    _started: float = field(default_factory=time.monotonic)

    @classmethod
    def of_checkpoints(cls, device: torch.device) -> "Interval":
        return cls(_SECONDS if device.type == "cuda" else 0)

    def has_passed(self) -> bool:
        """If so, the next one starts."""
        if time.monotonic() - self._started < self.seconds:
            return False
        self._started = time.monotonic()
        return True


class OccasionalPlots(LocalLogger):
    def __init__(self) -> None:
        super().__init__()
        self.interval = Interval()

    def plot_progress_png(self, output_folder: str) -> None:
        if self.interval.has_passed():
            super().plot_progress_png(output_folder)
