"""`nnunet-ext report`: compares every model trained on a dataset, on its own cases or on another dataset's."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pandas import DataFrame

from nnunet_ext.comparison import cautions, paper_tables
from nnunet_ext.comparison.cleanups import choose_cleanup, stored_cleanup
from nnunet_ext.comparison.external_set import compare_on_external_set
from nnunet_ext.comparison.methods_file import Study
from nnunet_ext.comparison.options import ReportOptions
from nnunet_ext.comparison.report_files import ReportContent, claim_report_folder, write_report
from nnunet_ext.comparison.scored_models import (
    Comparison,
    Contest,
    Predictions,
    compare,
    cross_validation,
    validation_predictions,
)
from nnunet_ext.comparison.starting_model import StartingModel, fine_tuned
from nnunet_ext.comparison.whole_slides import WholeSlides
from nnunet_ext.datasets import folders
from nnunet_ext.datasets.profile_cautions import about_scored_profiles
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.evaluation.bootstrap import about_intervals
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.inference.cases import CasePredictions
from nnunet_ext.inference.feature_fitting import describe_features, lacks_features
from nnunet_ext.models.chosen_cleanup import ChosenCleanup
from nnunet_ext.models.model import load_model
from nnunet_ext.models.trained import TrainedModel, find_models
from nnunet_ext.models.training_images import APPEARANCE_FILE, describe_training_images, training_images
from nnunet_ext.pages.rendering import ReportFolder
from nnunet_ext.pages.tables import Table
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.storage.names import matches_any
from nnunet_ext.storage.tables import read_frame

_MAX_NAMED_CASES = 50
_STOCK_TRAINERS = ("nnUNetTrainer", "nnUNetTrainerStock")
_Cleanups = Mapping[str, ChosenCleanup | None]


@dataclass(frozen=True)
class Report:
    """A written report: its HTML `page` and its `warnings`, with its tables as data frames."""

    page: Path
    warnings: list[str]

    @property
    def comparison(self) -> DataFrame:
        """A row for each model in each set, with columns such as `pooled.dice` and `per_case.dice.mean`."""
        return read_frame(self.page.with_name("comparison.csv"), numbers="(?!(set|model|.*distance_unit|.*absent)$).*")

    @property
    def cases(self) -> DataFrame:
        """A row for each model, case and class."""
        numbers = "fold|tp|fp|fn|dice|hd95|surface_dice|weight|case_dice|reference_objects|predicted_objects"
        return read_frame(self.page.with_name("cases.csv"), numbers=numbers)


@dataclass(frozen=True)
class _Sets:
    """The sets that a report scores. `validated` has the predictions that show whether borders were learnt."""

    title: str
    comparisons: list[Comparison]
    validated: Mapping[str, Predictions]
    paper_tables: list[Table]


def report_folder(options: ReportOptions) -> ReportFolder:
    """The folder that gets the report. Refuses at once if writing it would replace somebody's file."""
    name = "report" if options.external is None else f"report_on_{folders.dataset_name(options.external)}"
    default = folders.root(folders.RESULTS) / folders.dataset_name(options.dataset) / name
    sets = ["cross_validation", "test"] if options.external is None else ["external"]
    return claim_report_folder(options.output or default, sets, _named_cases(options))


def _named_cases(options: ReportOptions) -> list[str]:
    """The cases that `--case` names, with * and ? matched, as the dataset spells them."""
    if not options.case:
        return []
    dataset = RawDataset.with_id(options.dataset if options.external is None else options.external)
    known, named = [case.name for case in dataset.references], []
    for pattern in options.case:
        if not (found := [name for name in known if matches_any([name], [pattern])]):
            raise UserError(f"--case {pattern} is no scored case of {dataset.folder.name}. It has {some_of(known)}.")
        named += found
    if len(set(named)) > _MAX_NAMED_CASES:
        raise UserError(f"--case names {len(set(named))} cases, and a report shows {_MAX_NAMED_CASES}. Name fewer.")
    return list(dict.fromkeys(named))


def report(options: ReportOptions, announce: Announce = silently) -> Report:
    """Compares every model trained on `dataset`, on its own cases or on those of the dataset `external`."""
    folder = report_folder(options)
    dataset = RawDataset.with_id(options.dataset)
    models, warnings = _comparable_models(dataset)
    whole = WholeSlides(dataset, options.slides, options.annotations) if options.slides else None
    starts = _starting_models(models, dataset, options.device, warnings) if options.external is None else []
    contest = Contest(options, dataset, models, _baseline(models, starts, options.baseline), warnings)
    chosen = {model.name: _chosen_cleanup(model, dataset, options.choose_cleanups) for model in models}

    sets = _own_sets(contest, starts, chosen) if options.external is None else _external_set(contest, options.external)
    named = _named_cases(options)
    warnings = _all_warnings(contest, sets, chosen, named)
    slide_scores = []
    if whole:
        slide_scores = whole.scores(models, options.device, options.slurm, announce)
        warnings += whole.warnings

    external = None if options.external is None else RawDataset.with_id(options.external)
    study = Study(dataset, external, not options.same_resolution, models, chosen, sets.comparisons)
    if options.choose_cleanups:
        for model in models:
            study.provenances[model.name].carry_in(model.folder)
    training = [line for model in models for line in _training_commands(model, options.dataset)]
    content = ReportContent(
        title=sets.title,
        study=study,
        warnings=warnings,
        commands=[*training, _report_command(options, contest.baseline)],
        dataset_settings=_settings_to_show(dataset),
        named_cases=named,
        whole_slides=slide_scores,
        paper_tables=sets.paper_tables,
    )
    return Report(write_report(content, folder), warnings)


def _settings_to_show(dataset: RawDataset) -> dict[str, object]:
    """With the colour profile by its name, and not as a table."""
    shown = {key: value for key, value in dataset.section.items() if key != "colour_profile"}
    profile = dataset.colour_profile
    return shown | ({"colour_profile": profile.title} if profile and profile.is_known else {})


def _comparable_models(dataset: RawDataset) -> tuple[list[TrainedModel], list[str]]:
    """The dataset's finished models, and why each of the others is left out."""
    models, reasons = [], []
    for model in find_models(dataset.folder.name):
        if reason := cautions.why_not_comparable(model, dataset):
            reasons.append(reason)
        else:
            models.append(model)
    if not models:
        results = folders.root(folders.RESULTS) / dataset.folder.name
        raise FileError(results, " ".join(["has no finished model. Train one with `nnunet-ext run`.", *reasons]))
    return models, reasons


def _starting_models(
    models: Sequence[TrainedModel], dataset: RawDataset, device: str | None, warnings: list[str]
) -> list[StartingModel]:
    starts = []
    for model in fine_tuned(models):
        try:
            starts.append(StartingModel(model, dataset, device))
        except FileError as error:
            warnings.append(f"{model.name} is not compared with the model that it started from. {error}")
    return starts


def _chosen_cleanup(model: TrainedModel, dataset: RawDataset, may_write: bool) -> ChosenCleanup | None:
    """If it `may_write` to the model, this also describes the training images of folds whose trainer did not."""
    if not may_write:
        return stored_cleanup(model, dataset)
    for fold in model.folds:
        if fold.number < len(dataset.folds):
            folder, cases = fold.validation.parent, dataset.folds[fold.number]["train"]
            if not (folder / APPEARANCE_FILE).exists():
                describe_training_images(folder, dataset, cases)
            if lacks_features(folder):
                describe_features(folder, training_images(dataset, cases), pick_device("cpu"))
    return choose_cleanup(model, dataset)


def _baseline(models: Sequence[TrainedModel], starts: Sequence[StartingModel], wanted: str | None) -> str:
    """A model from before fine-tuning or stock nnU-Net, where one took part, and else the first model."""
    earlier = [start.name for start in starts]
    stock = [model.name for model in models if model.trainer in _STOCK_TRAINERS]
    if wanted is None:
        return [*earlier, *stock, models[0].name][0]
    names = [*(model.name for model in models), *earlier]
    known = {model.folder.name.lower(): model.name for model in models} | {name.lower(): name for name in names}
    if wanted.lower() not in known:
        raise UserError(f"--baseline {wanted} is not one of the models: {', '.join(names)}.")
    return known[wanted.lower()]


def _own_sets(contest: Contest, starts: Sequence[StartingModel], chosen: _Cleanups) -> _Sets:
    """Cross-validation and, where it has been predicted, the test set."""
    dataset, models, options = contest.dataset, contest.models, contest.options
    contest.warnings = [
        *cautions.about_classes_of_folds(dataset),
        *cautions.about_copies(dataset),
        *contest.warnings,
        *cautions.about_partial_labels(dataset),
        *cautions.about_scored_tiles(dataset),
        *about_scored_profiles(dataset, dataset),
        *cautions.about_training(models, dataset),
        *cautions.about_validation(models, dataset),
        *cautions.about_patients(models, dataset),
        *cautions.about_quality_filter(dataset),
    ]
    validated = {model.name: validation_predictions(model, dataset, chosen[model.name]) for model in models}
    validated |= {start.name: start.cross_validation() for start in starts}
    comparisons = [cross_validation(dataset, validated, contest.baseline, options.tolerance)]
    if tested := _test_set(contest, starts):
        comparisons.append(tested)
    papers = paper_tables.tables_of_own_sets(dataset, models, comparisons, options.predict_test, options.device)
    return _Sets(dataset.folder.name, comparisons, validated, papers)


def _test_set(contest: Contest, starts: Sequence[StartingModel]) -> Comparison | None:
    dataset, options = contest.dataset, contest.options
    if not (cases := dataset.in_split("test")):
        return None
    rules = Rules.for_dataset(dataset, cases, options.tolerance)
    predictions, unpredicted = {}, []
    for model in contest.models:
        try:
            masks = CasePredictions(load_model(model.folder), dataset.folder.name, cases)
            if options.predict_test:
                masks.complete(pick_device(options.device))
                masks.write_cleaned(rules)
        except FileError as error:
            contest.warnings.append(f"{model.name} could not predict the test set: {error}")
            continue
        if masks.is_complete:
            predictions[model.name] = Predictions(masks.predictions)
        else:
            unpredicted.append(model.name)
    if unpredicted:
        contest.warnings.append(
            f"The test set is not scored for {some_of(unpredicted)}. Add --predict-test to predict it."
        )
    if not predictions:
        return None
    predictions |= {start.name: start.test() for start in starts}
    note = f"Each {dataset.unit} is predicted by the ensemble of a model's finished folds."
    return compare("test", note, cases, predictions, rules, dataset.unit, contest.baseline)


def _external_set(contest: Contest, dataset_id: int) -> _Sets:
    dataset, models, other = contest.dataset, contest.models, RawDataset.with_id(dataset_id)
    contest.warnings = [
        *cautions.about_classes_of_folds(dataset, are_scored=False),
        *contest.warnings,
        *cautions.about_partial_labels(other),
        *cautions.about_scored_tiles(other),
        *about_scored_profiles(other, dataset),
        *cautions.about_quality_filter(other),
        *cautions.about_training(models, dataset),
        *cautions.about_external_set(models, dataset, other, contest.options.distinct_patients),
    ]
    comparison = compare_on_external_set(contest, other)
    # The other dataset need have no borders, so the models' own validation shows whether they were learnt.
    validated = {model.name: validation_predictions(model, dataset, None) for model in models if dataset.has_borders}
    papers = paper_tables.tables_of_external_set(dataset, other, models, comparison)
    return _Sets(f"{dataset.folder.name} on {other.folder.name}", [comparison], validated, papers)


def _all_warnings(contest: Contest, sets: _Sets, chosen: _Cleanups, named: Sequence[str]) -> list[str]:
    """The contest's warnings, with those that only the scores can show."""
    warnings = [
        *cautions.about_unlearnt_classes(sets.comparisons[0]),
        *cautions.about_unlearnt_borders(sets.validated, contest.dataset),
        *contest.warnings,
        *cautions.about_dropped_cleanups(contest.models, chosen),
    ]
    predicted: set[str] = set()
    for comparison in sets.comparisons:
        warnings += cautions.about_harmful_cleanups(comparison)
        groups = min(entry.summary["patients"] for entry in comparison.entries)
        warnings += about_intervals(comparison.title, groups, comparison.rules.group)
        predicted.update(*(entry.predictions.by_case for entry in comparison.entries))
    if unseen := [case for case in named if case not in predicted]:
        warnings.append(f"There is no figure of {some_of(unseen)}, since no model has a held-out prediction of it.")
    return warnings


def _training_commands(model: TrainedModel, dataset_id: int) -> list[str]:
    """Ours as it was given, where the plans record that, and else nnU-Net's own."""
    folds = [str(fold.number) for fold in model.folds]
    if model.arguments:
        return [shlex.join(["nnunet-ext", "run", "-d", str(dataset_id), *model.arguments, "--folds", ",".join(folds)])]
    which = ["-tr", model.trainer, "-p", model.plans_name]
    return [shlex.join(["nnUNetv2_train", str(dataset_id), model.configuration, fold, *which]) for fold in folds]


def _report_command(options: ReportOptions, baseline: str) -> str:
    flags = ["--predict-test"] if options.external is None else ["--external", str(options.external)]
    flags += [f"--match={match}" for match in options.match]
    flags += [f"--case={case}" for case in options.case]
    flags += [f"--{name}={path}" for name in ("slides", "annotations") if (path := getattr(options, name))]
    if options.same_resolution:
        flags.append("--same-resolution")
    if options.distinct_patients:
        flags.append("--distinct-patients")
    if options.tolerance is not None:
        flags += ["--tolerance", f"{options.tolerance:g}"]
    return shlex.join(["nnunet-ext", "report", "-d", str(options.dataset), "--baseline", baseline, *flags])
