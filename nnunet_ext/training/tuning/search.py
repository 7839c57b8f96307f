"""What is searched, the record of each trial, and Optuna's choice of the next one and of those to stop.

The records are the only state. Optuna gets them afresh for each question, so any number of processes can share them.
"""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ValidationError

from nnunet_ext.errors import FileError, UserError
from nnunet_ext.recipes.schema import LOSS_WEIGHTS, Recipe
from nnunet_ext.storage.files import flattened, read_json, write_json

if TYPE_CHECKING:
    from optuna import Study

LEARNING_RATE = "optimizer.learning_rate"
_RANDOM_TRIALS = 4
_TRIALS_BEFORE_PRUNING = 2
_RECORD_FILE = "trial.json"


@dataclass(frozen=True)
class Range:
    """The values that one key may take. `start` is the recipe's own."""

    start: float
    low: float
    high: float
    is_logarithmic: bool = True


class Trial(BaseModel):
    """One training with one set of values.

    `curve` is the Dice of the validation batches after each epoch, and `dice` that of whole cases at the end.
    """

    format_version: Literal[1] = 1
    number: int
    values: dict[str, float]
    state: Literal["running", "finished", "pruned", "diverged"] = "running"
    curve: list[float] = []
    dice: float | None = None

    def __str__(self) -> str:
        values = ", ".join(f"{key} = {value:g}" for key, value in self.values.items())
        outcome = f"{self.state} after {len(self.curve)} epochs" if self.dice is None else f"Dice {self.dice:.3f}"
        return f"Trial {self.number} ({values}): {outcome}"


def refuse_without_optuna() -> None:
    """Refuses unless the optional Optuna is installed."""
    if importlib.util.find_spec("optuna") is None:
        raise UserError("tune needs Optuna. Install it with: pip install 'optuna>=4,<6'")


def ranges_of(recipe: Recipe) -> dict[str, Range]:
    """The keys to search in a configured recipe. Each range holds the recipe's own value."""
    own = flattened(recipe.model_dump())
    rate = recipe.optimizer.learning_rate
    bounds = {
        LEARNING_RATE: (max(rate / 10, recipe.schedule.minimum_learning_rate), rate * 10),
        "loss.foreground_weight": (1, 10),
        "loss.dice_weight": (0.2, 5),
        "loss.head_weight": (0, 1),
        "loss.tail_weight": (0, 1),
    }
    # HT-Net's ablations have no auxiliary outputs.
    is_ablation = recipe.network.get("variant", "full") != "full"
    weights = ["foreground_weight"] if is_ablation else LOSS_WEIGHTS[recipe.loss.name]
    ranges = {}
    for key in (LEARNING_RATE, *(f"loss.{weight}" for weight in weights)):
        low, high = min(bounds[key][0], own[key]), max(bounds[key][1], own[key])
        ranges[key] = Range(own[key], low, high, is_logarithmic=low > 0)
    return ranges


@dataclass(frozen=True)
class Search:
    """A search, whose trials are recorded in `folder`."""

    folder: Path
    ranges: Mapping[str, Range]
    epochs: int
    seed: int

    def folder_of(self, number: int) -> Path:
        """The folder of a trial's record and log."""
        return self.folder / f"trial_{number}"

    def read(self, number: int) -> Trial | None:
        """A trial's record, or None if it has not begun."""
        file = self.folder_of(number) / _RECORD_FILE
        try:
            return Trial.model_validate(read_json(file)) if file.exists() else None
        except ValidationError as error:
            raise FileError(file, "is damaged. Delete its folder, and that trial runs again.") from error

    def write(self, trial: Trial) -> None:
        """Replaces a trial's record."""
        write_json(self.folder_of(trial.number) / _RECORD_FILE, trial.model_dump())

    def ended(self) -> list[Trial]:
        """The trials that are no longer running, in order."""
        numbers = sorted(int(path.name.removeprefix("trial_")) for path in self.folder.glob("trial_[0-9]*"))
        return [trial for trial in map(self.read, numbers) if trial and trial.state != "running"]

    def propose(self, number: int) -> Trial:
        """The values to try next. Trial 0 is the recipe as it stands, so that the search cannot end below it."""
        if number == 0:
            return Trial(number=0, values={key: span.start for key, span in self.ranges.items()})
        asked = self._study(self.ended(), number).ask(self._distributions()).params
        values = {key: min(max(float(f"{asked[key]:.3g}"), span.low), span.high) for key, span in self.ranges.items()}
        return Trial(number=number, values=values)

    def should_prune(self, trial: Trial) -> bool:
        """Whether a trial's best Dice is under the finished trials' median, after a quarter of the epochs."""
        if trial.number == 0 or len(trial.curve) >= self.epochs:
            return False
        study = self._study([*self.ended(), trial], trial.number)
        return study.pruner.prune(study, study.trials[-1])

    def _distributions(self) -> dict[str, Any]:
        from optuna.distributions import FloatDistribution

        return {key: FloatDistribution(span.low, span.high, span.is_logarithmic) for key, span in self.ranges.items()}

    def _study(self, trials: Sequence[Trial], number: int) -> "Study":
        import optuna
        from optuna.trial import TrialState

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, seed=(self.seed * 1000 + number) % 2**32
            ),
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=self.epochs // 4),
        )
        states = {"running": TrialState.RUNNING, "finished": TrialState.COMPLETE}
        for trial in trials:
            # A trial that diverged counts as pruned, since the sampler would not learn from a failed one.
            frozen = optuna.trial.create_trial(
                state=states.get(trial.state, TrialState.PRUNED),
                value=trial.dice,
                params=trial.values,
                distributions=self._distributions(),
                intermediate_values=dict(enumerate(trial.curve)),
            )
            study.add_trial(frozen)
        return study
