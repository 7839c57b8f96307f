"""Shows how the folds of a run are getting on. It reads their logs, which works on a cluster too."""

import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.runtime.progress import Announce, bars
from nnunet_ext.training.folds import FoldJob

_POLL_SECONDS = 2
_SECONDS_BETWEEN_LINES = 20
_EPOCH = re.compile(
    r": Epoch (\d+) *\n(?:(?!.*: Epoch \d).*\n)*?"
    r".*: train_loss (\S+) *\n.*\n.*: Pseudo dice (.*)\n.*: Epoch time: (\S+) s"
)


@dataclass(frozen=True)
class Standing:
    """After `epochs` of `total`. `dice` is that of the validation batches, and None if they held no class."""

    epochs: int
    total: int
    loss: float
    dice: float | None
    seconds_left: float

    def __str__(self) -> str:
        dice = "absent" if self.dice is None else f"{self.dice:.3f}"
        hours, minutes = divmod(max(1, round(self.seconds_left / 60)), 60)
        left = f"about {f'{hours} h ' if hours else ''}{minutes} min left" if self.epochs < self.total else "validating"
        return f"epoch {self.epochs} of {self.total}, loss {self.loss:.3f}, Dice {dice}, {left}"


def standing_in(log: str, recipe: Recipe) -> Standing | None:
    """None before the first epoch has ended."""
    epochs = _EPOCH.findall(log)
    if not epochs:
        return None
    # An epoch that a resumed run repeats counts once.
    seconds = list({int(number): float(taken) for number, _, _, taken in epochs}.values())
    number, loss, dice, _ = epochs[-1]
    done, by_class = int(number) + 1, [float(each) for each in re.findall(r"\d\.\d+", dice)]
    left = (
        60 * recipe.minutes - sum(seconds)
        if recipe.minutes
        else (recipe.epochs - done) * statistics.median(seconds[-5:])
    )
    return Standing(done, recipe.epochs, float(loss), statistics.mean(by_class) if by_class else None, left)


class _Follower:
    def __init__(self, job: FoldJob) -> None:
        self.job, self.announced_at = job, -float("inf")
        self.standing: Standing | None = None
        self._log_size = job.log_size

    def news(self) -> Standing | None:
        if (size := self.job.log_size) == self._log_size:
            return None
        self._log_size, before = size, self.standing
        self.standing = standing_in(self.job.log(), self.job.planned.recipe)
        return None if self.standing == before else self.standing


@contextmanager
def following(jobs: Sequence[FoldJob], announce: Announce) -> Iterator[None]:
    """A terminal gets a bar for each fold that has begun. Elsewhere, lines are announced now and then."""
    followers = list(map(_Follower, jobs))
    with bars(with_counts=False) as progress:
        tasks = [progress.add_task(str(job), total=job.planned.recipe.epochs, visible=False) for job in jobs]

        def follow() -> None:
            for task, follower in zip(tasks, followers, strict=True):
                if standing := follower.news():
                    text = f"{follower.job}: {standing}"
                    progress.update(task, description=text, completed=standing.epochs, visible=True)
                    is_due = time.monotonic() - follower.announced_at > _SECONDS_BETWEEN_LINES
                    if progress.disable and (is_due or standing.epochs == standing.total):
                        follower.announced_at = time.monotonic()
                        announce(text)
                elif follower.job.is_finished:
                    progress.update(task, visible=False)

        with polling(follow):
            yield


@contextmanager
def polling(look: Callable[[], None]) -> Iterator[None]:
    """Calls `look` now and then in a thread, for as long as the block takes."""
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(_POLL_SECONDS):
            look()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
