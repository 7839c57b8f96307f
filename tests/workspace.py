"""Runs the real commands against nnU-Net folders of a test's own."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from nnunet_ext.cli.main import main
from nnunet_ext.storage.tables import read_table
from tests import warm

SCRIPTS = Path(sysconfig.get_path("scripts"))
TINY = ("epochs=2", "iterations_per_epoch=2", "batch_size=2", "patch_size=32", "validation_iterations=1")


@dataclass
class Outcome:
    code: int
    text: str


@dataclass
class Workspace:
    root: Path

    @property
    def variables(self):
        folders = {f"nnUNet_{name}": str(self.root / name) for name in ("raw", "preprocessed", "results")}
        return folders | {"nnUNet_def_n_proc": "1"}

    def activated(self):
        return mock.patch.dict(os.environ, self.variables)

    def raw(self, dataset_id=1):
        return next((self.root / "raw").glob(f"Dataset{dataset_id:03d}_*"))

    def preprocessed(self, dataset_id=1):
        return self.root / "preprocessed" / self.raw(dataset_id).name

    def model(self, trainer, plans, dataset_id=1):
        return self.root / "results" / self.raw(dataset_id).name / f"{trainer}__{plans}__2d"

    def description(self, dataset_id=1):
        return load(self.raw(dataset_id) / "dataset.json")

    def manifest(self, dataset_id=1):
        return {row["case"]: row for row in read_table(self.raw(dataset_id) / "manifest.csv")}

    def folds(self, dataset_id=1):
        return load(self.raw(dataset_id) / "splits_final.json")

    def attempt(self, *arguments):
        """`nnunet-ext` in this process, which saves importing torch each time."""
        output, code = io.StringIO(), 0
        with (
            self.activated(),
            mock.patch.object(sys, "argv", ["nnunet-ext", *map(str, arguments)]),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            try:
                main()
            except SystemExit as exit_:
                code = exit_.code or 0
        return Outcome(1, output.getvalue() + code) if isinstance(code, str) else Outcome(code, output.getvalue())

    def ext(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.code == 0, outcome.text
        return outcome.text

    def refusal(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.code != 0, outcome.text
        return outcome.text

    def plan(self, recipe, *settings, name="tiny", dataset_id=1):
        options = [f"--set={setting}" for setting in (*TINY, *settings)]
        return self.ext("plan", "-d", dataset_id, "--recipe", recipe, "--name", name, *options)

    def run(self, program, *arguments):
        """An installed program, in a process that has made its imports already."""
        code, text = warm.output_of(program, list(map(str, arguments)), os.environ | self.variables, self.root)
        assert code == 0, text
        return text

    def start(self, program, *arguments, **variables):
        """An installed program, in a fresh interpreter."""
        return subprocess.Popen(
            [SCRIPTS / program, *map(str, arguments)],
            env=os.environ | self.variables | variables,
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_fresh(self, program, *arguments, succeeds=True, **variables):
        process = self.start(program, *arguments, **variables)
        text, _ = process.communicate()
        assert (process.returncode == 0) == succeeds, text
        return text

    def trainer(
        self,
        name="nnUNetTrainerHTNet",
        plans="tiny",
        fold=0,
        resume=False,
        configuration="2d",
        dataset_id=1,
        weights=None,
    ):
        """A trainer as the stock command sets it up."""
        from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

        with self.activated():
            trainer = get_trainer_from_args(
                str(dataset_id), configuration, fold, name, plans, resume, torch.device("cpu")
            )
            maybe_load_checkpoint(trainer, resume, False, weights and str(weights))
        # nnU-Net's plot takes longer than these tests' epochs.
        trainer.logger.plot_progress_png = lambda folder: None
        return trainer

    def copied_to(self, root):
        shutil.copytree(self.root, root, dirs_exist_ok=True)
        return Workspace(root)


def load(path):
    return json.loads(path.read_text())


def checkpoint(path):
    return torch.load(path, weights_only=False)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.stdout.read()
        time.sleep(0.1)
