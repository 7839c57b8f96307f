"""Real processes without the ten seconds of imports: each is forked from a server that has made them once.

Tests marked `slow` do without this unless they are `warm`, and start fresh interpreters as users do.
"""

import multiprocessing
import multiprocessing.context
import os
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

from nnunet_ext.runtime import programs, workers

_IMPORTED_ONCE = [
    "nnunetv2.run.run_training",
    "nnunetv2.experiment_planning.plan_and_preprocess_entrypoints",
    "nnunet_ext.trainers.catalogue",
    "nnunet_ext.segmentation.segment",
    # What the package imports only once it is needed.
    "nnunet_ext.segmentation.extraction",
    "nnunet_ext.models.building",
    "nnunet_ext.evaluation.agreement",
    "nnunet_ext.slides.sources.dicom",
    "nnunet_ext.slides.sources.ome_zarr",
    "matplotlib.figure",
    "rasterio.features",
    "tests.workspace",
]
multiprocessing.set_forkserver_preload(_IMPORTED_ONCE)


class WarmProcess(multiprocessing.context.ForkServerProcess):
    """Like a spawned process, it has the variables that its parent had when it was made."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.environment = dict(os.environ)

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        # Its own children need no second server.
        multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")
        multiprocessing.set_start_method("fork", force=True)
        super().run()


class WarmContext(multiprocessing.context.ForkServerContext):
    Process = WarmProcess


def _run_entry_point(name, arguments, log_file, folder):
    os.chdir(folder)
    with Path(log_file).open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if name == sys.executable:
        sys.argv = arguments[arguments.index("-m") + 1 :]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = [name, *arguments]
        sys.exit(entry_points(group="console_scripts")[name].load()())


def run_program(name, arguments, environment, log, folder=None):
    process = WarmProcess(target=_run_entry_point, args=(name, arguments, log.name, folder or Path.cwd()))
    process.environment = dict(environment)
    process.start()
    process.join()
    return process.exitcode


def output_of(name, arguments, environment, folder):
    """The exit code, and what the program printed."""
    with tempfile.NamedTemporaryFile("w+") as log:
        return run_program(name, arguments, environment, log, folder), log.read()


def _set_variables(variables):
    os.environ.update(variables)


def new_worker(environment):
    return ProcessPoolExecutor(1, WarmContext(), _set_variables, (environment,))


def use(monkeypatch):
    monkeypatch.setitem(multiprocessing.context._concrete_contexts, "spawn", WarmContext())
    monkeypatch.setattr(programs, "run_program", run_program)
    monkeypatch.setattr(workers, "new_worker", new_worker)
