"""Errors that a user can put right. Their messages name the file, the cause and the fix."""

import errno
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """Base of every error that the command line shows without a traceback."""


class FileError(UserError):
    """One file cannot be used."""

    def __init__(self, path: Path | str, problem: str) -> None:
        # Both go to the base class so that the error survives the trip from a worker process.
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class OptionError(UserError, ValueError):
    """An option has a value that it cannot have. Its message names keywords, and `with_flags` the command line's."""

    def __init__(self, with_keywords: str, with_flags: str) -> None:
        super().__init__(with_keywords, with_flags)
        self.with_flags = with_flags

    def __str__(self) -> str:
        return self.args[0]


def about_file(path: Path, error: UserError) -> FileError:
    """An error from work on `path` as one that names a file."""
    return error if isinstance(error, FileError) else FileError(path, str(error))


def is_disk_full(error: BaseException) -> bool:
    """Whether an error says that the disk or the quota is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def refuse_all(heading: str, problems: Iterable[object]) -> None:
    """Raises one error that lists every problem, if there is any, so that one round of fixes is enough."""
    lines = [f"  - {problem}" for problem in problems]
    if lines:
        raise UserError("\n".join([heading, *lines]))


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
