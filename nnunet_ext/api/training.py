"""`nnunet_ext.plan`, `run`, `tune` and `report`."""

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import Folds, Pairs, PathLike, Texts
from nnunet_ext.comparison.report import Report, ReportRequest, make_report
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.runtime.slurm import Slurm
from nnunet_ext.training import plan as planning
from nnunet_ext.training import run as running
from nnunet_ext.training.tuning import tune as tuning


def plan(
    dataset: int, recipe: PathLike, *, settings: Pairs = None, name: str | None = None, announce: Announce = silently
) -> planning.Planned:
    """Preprocesses `dataset` where needed, and writes plans that nnU-Net's own commands can train `recipe` from."""
    return planning.plan(dataset, str(recipe), arguments.as_settings(settings), name, announce)


def run(
    dataset: int,
    recipes: PathLike | Texts = None,
    *,
    folds: Folds = None,
    settings: Pairs = None,
    name: str | None = None,
    start_from: PathLike | None = None,
    distinct_patients: bool = False,
    baseline: str | None = None,
    device: str | None = None,
    slurm: Slurm | None = None,
    announce: Announce = silently,
) -> running.RunOutcome:
    """Plans, trains and reports on one recipe or several. Finished folds are passed over, and interrupted ones resume.

    With no `recipes` it takes the recommended one for the device. `settings` change keys of every recipe.
    `start_from` is `--from`: the model to fine-tune.
    A fold that fails is listed in the result, and the others finish.
    """
    return running.run(
        dataset,
        arguments.as_texts(recipes),
        folds=arguments.as_fold_numbers(folds),
        settings=arguments.as_settings(settings),
        name=name,
        start_from=arguments.as_optional_path(start_from),
        distinct_patients=distinct_patients,
        baseline=baseline,
        device=device,
        slurm=slurm,
        announce=announce,
    )


def tune(
    dataset: int,
    recipe: PathLike,
    output: PathLike | None = None,
    *,
    fold: int = 0,
    trials: int = 20,
    settings: Pairs = None,
    workers: int | None = None,
    device: str | None = None,
    slurm: Slurm | None = None,
    announce: Announce = silently,
) -> tuning.Tuned:
    """Searches the learning rate and loss weights of `recipe`, and writes the best as the recipe file `output`.

    It sees only the training patients of `fold`. Call it again to resume, or with more `trials` to go on.
    """
    return tuning.tune(
        dataset,
        str(recipe),
        arguments.as_optional_path(output),
        fold=fold,
        trials=trials,
        settings=arguments.as_settings(settings),
        workers=workers,
        device=device,
        slurm=slurm,
        announce=announce,
    )


def report(
    dataset: int,
    output: PathLike | None = None,
    *,
    baseline: str | None = None,
    tolerance: float | None = None,
    predict_test: bool = False,
    external: int | None = None,
    match: Pairs = None,
    same_resolution: bool = False,
    distinct_patients: bool = False,
    case: Texts = None,
    slides: PathLike | None = None,
    annotations: PathLike | None = None,
    device: str | None = None,
    slurm: Slurm | None = None,
    announce: Announce = silently,
) -> Report:
    """Compares every model trained on `dataset`, on its own cases or on those of the dataset `external`.

    `tolerance` is surface Dice's, in micrometres, or in pixels where no resolution is recorded.
    """
    request = ReportRequest(
        dataset,
        arguments.as_optional_path(output),
        baseline=baseline,
        tolerance=tolerance,
        predict_test=predict_test,
        external=external,
        matches=arguments.as_pairs(match),
        same_resolution=same_resolution,
        device=device,
        distinct_patients=distinct_patients,
        cases=arguments.as_texts(case),
        slides=arguments.as_optional_path(slides),
        annotations=arguments.as_optional_path(annotations),
        slurm=slurm,
    )
    return make_report(request, announce)
