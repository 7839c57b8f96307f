"""Progress bars and notices on standard error, for the command line. Python callers see none."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")
# Gets each line that a long job has to say.
Announce = Callable[[str], None]
# A variable, so that worker processes inherit it.
_SHOWN = "NNUNET_EXT_PROGRESS"


def silently(message: str) -> None:
    """The `Announce` that says nothing."""


def is_shown() -> bool:
    """Whether this process, or one that started it, has called `show`."""
    return bool(os.environ.get(_SHOWN))


def show() -> None:
    """Turns on bars and logged warnings, here and in worker processes."""
    os.environ[_SHOWN] = "1"
    if logging.lastResort:
        logging.getLogger("nnunet_ext").addHandler(logging.lastResort)


def bars(with_counts: bool = True) -> Progress:
    """A display of progress bars, which draws only after `show` and on a terminal."""
    console = Console(stderr=True)
    counts = [MofNCompleteColumn(), TimeRemainingColumn()] if with_counts else []
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), *counts)
    return Progress(*columns, console=console, transient=True, disable=not (is_shown() and console.is_terminal))


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields the items under a progress bar."""
    with bars() as progress:
        yield from progress.track(items, total, description=description)
