"""`nnunet-ext run`: from a dataset and recipes to a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.comparison.options import ReportOptions
from nnunet_ext.comparison.report import Report, report, report_folder
from nnunet_ext.datasets import folders
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.datasets.splits import FOLD_COUNT
from nnunet_ext.errors import UserError, refuse_all, some_of
from nnunet_ext.models.locating import locate_results
from nnunet_ext.recipes.loading import load_recipe, recipe_path
from nnunet_ext.runtime.devices import pick_device, worker_environments
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.runtime.slurm import Slurm, submit, wait_for
from nnunet_ext.runtime.workers import result_or_error
from nnunet_ext.trainers import freshness, model_folder
from nnunet_ext.trainers.fine_tuning import Start
from nnunet_ext.training.folds import FoldJob, train_each, train_fold
from nnunet_ext.training.options import PlanOptions, RunOptions
from nnunet_ext.training.plan import Planned, plan, plan_fine_tuning
from nnunet_ext.training.progress import showing_progress


@dataclass(frozen=True)
class RunOutcome:
    """The result of `run`, with the folder of each model by its recipe.

    `report` is None if it could not be written, and `failures` then says why.
    """

    report: Report | None
    failures: list[str]
    models: dict[str, Path]


def run(options: RunOptions, announce: Announce = silently) -> RunOutcome:
    """Plans, trains and reports on one recipe or several. Finished folds are passed over, and interrupted ones resume.

    `settings` apply to every recipe, or to that of `start_from`. A fold that fails is listed in the result, and the
    others finish.
    """
    recipes, device, slurm = options.recipes, options.device, options.slurm
    dataset = RawDataset.with_id(options.dataset)
    start = Start(locate_results(options.start_from)) if options.start_from else None
    if not recipes and not start:
        recipes = (_recommended_recipe(device, slurm),)
        announce(f"Using the recommended recipe for this device, {recipes[0]}.")
    _refuse_unclear_request(recipes, options.settings, options.name)
    request = ReportOptions(
        dataset=options.dataset, baseline=options.baseline, predict_test=True, device=device, choose_cleanups=True
    )
    report_folder(request)
    environments = [] if slurm else worker_environments(pick_device(device))
    chosen = _chosen_folds(dataset, options.folds)
    if start:
        start.refuse_if_unfit(dataset, chosen, options.distinct_patients)
        if gains := start.about_new_tiles(dataset, chosen):
            announce(gains)
        plans = [plan_fine_tuning(options, start, announce)]
        recipes = (plans[0].plans_name,)
    else:
        shared = {"dataset": options.dataset, "settings": options.settings, "name": options.name}
        plans = [plan(PlanOptions(recipe=recipe, **shared), announce) for recipe in recipes]
    _refuse_old_folds(plans, dataset)
    gpus = max(1, slurm.gpus) if slurm else 1
    jobs = [FoldJob(planned, fold, device, gpus) for planned in plans for fold in chosen]
    waiting = [job for job in jobs if not job.is_finished]
    announce(f"{len(waiting)} folds to train, {len(jobs) - len(waiting)} finished already.")

    if slurm:
        logs = folders.root(folders.RESULTS) / dataset.folder.name / "slurm_logs"
        training = submit(train_fold, waiting, slurm, logs)
        reporting = submit(report, [request], slurm, logs, after=training)
        announce(f"Submitted to Slurm, with logs in {logs}. The jobs go on and write the report if you stop waiting.")
        outcomes = wait_for(training, waiting)
    else:
        outcomes = train_each(waiting, environments)
    failures = []
    with showing_progress(waiting, announce):
        for job, error in outcomes:
            if error:
                announce(f"{job}: failed")
                failures.append(f"{job}: {error}")
    announce("Choosing the clean-up, predicting the test set and writing the report.")
    if slurm:
        _, written = next(wait_for(reporting, [request]))
    else:
        written = result_or_error(report, request)
    models = {recipe: planned.model_folder for recipe, planned in zip(recipes, plans, strict=True)}
    if isinstance(written, UserError):
        return RunOutcome(None, [*failures, f"the report: {written}"], models)
    return RunOutcome(written, failures, models)


def _recommended_recipe(device: str | None, slurm: Slurm | None) -> str:
    """On a cluster, this machine says nothing of those that will train."""
    if slurm and not slurm.gpus:
        return "pretrained-cpu"
    kind = (device or "cuda").lower() if slurm else pick_device(device).type
    return "pretrained" if kind == "cuda" else "pretrained-cpu"


def _refuse_unclear_request(recipes: Sequence[str], settings: Sequence[str], name: str | None) -> None:
    """Before any preprocessing, which can take hours."""
    models = [(load_recipe(recipe, settings).trainer, name or recipe_path(recipe).stem) for recipe in recipes]
    twice = {model for model in models if models.count(model) > 1}
    refuse_all(
        "Give each recipe once, and run recipes of one trainer under different names:", map(" as ".join, sorted(twice))
    )


def _chosen_folds(dataset: RawDataset, folds: Sequence[int]) -> list[int]:
    # Without a split file, nnU-Net makes five folds when the first one starts.
    available = range(len(dataset.folds) or FOLD_COUNT)
    if unknown := [fold for fold in folds if fold not in available]:
        raise UserError(f"{dataset.folder.name} has no fold {some_of(unknown)}. Its folds are {some_of(available)}.")
    return sorted(set(folds or available))


def _refuse_old_folds(plans: Sequence[Planned], dataset: RawDataset) -> None:
    """A finished fold is passed over, so its trainer never gets to check that the data is still the same."""
    if dataset.folds:
        identity = freshness.identity(folders.root(folders.PREPROCESSED) / dataset.folder.name, dataset.description)
        for planned in plans:
            model_folder.refuse_other_settings(planned.model_folder, planned.recipe, identity)
