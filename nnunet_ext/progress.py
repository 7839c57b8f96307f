"""A progress bar on standard error, which stays silent unless that is a terminal."""

from collections.abc import Iterable
from typing import TypeVar

import rich.progress
from rich.console import Console
from rich.markup import escape

Item = TypeVar("Item")


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return rich.progress.track(
        items,
        escape(description),
        total=total,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
