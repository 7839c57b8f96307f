"""Shows how the folds of a run are getting on, from the file that each trainer writes, on a cluster too."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nnunet_ext.runtime.progress import Announce, bars
from nnunet_ext.trainers.epoch_log import Progress
from nnunet_ext.training.folds import FoldJob

_POLL_SECONDS = 2
_SECONDS_BETWEEN_LINES = 20


@contextmanager
def showing_progress(jobs: Sequence[FoldJob], announce: Announce) -> Iterator[None]:
    """Shows each fold's progress while the block runs: as a bar on a terminal, and elsewhere as a line now and then.

    A fold that has finished gets a line in either case.
    """
    unfinished = dict(enumerate(jobs))
    known = [Progress.read(job.folder) for job in jobs]
    next_line_at = [0.0] * len(jobs)
    with bars(with_counts=False) as display:
        tasks = [display.add_task(str(job), total=int(job.planned.recipe.epochs), visible=False) for job in jobs]

        def show() -> None:
            for index, job in list(unfinished.items()):
                is_finished, progress = job.is_finished, Progress.read(job.folder)
                if progress and progress != known[index]:
                    known[index] = progress
                    text = f"{job}: {progress}"
                    display.update(tasks[index], description=text, completed=progress.epochs, visible=True)
                    is_due = time.monotonic() >= next_line_at[index] or progress.epochs == progress.total
                    if display.disable and is_due:
                        next_line_at[index] = time.monotonic() + _SECONDS_BETWEEN_LINES
                        announce(text)
                if is_finished:
                    display.update(tasks[index], visible=False)
                    announce(f"{unfinished.pop(index)}: finished")

        with polling(show):
            yield
        show()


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
