"""`nnunet-ext report`: compares every model trained on a dataset, on its own cases or on another dataset's."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pandas import DataFrame

from nnunet_ext.comparison import cautions, paper_tables
from nnunet_ext.comparison.cleanups import choose_cleanup, stored_cleanup
from nnunet_ext.comparison.options import ReportOptions
from nnunet_ext.comparison.report_files import ReportContent, claim_report_folder, write_report
from nnunet_ext.comparison.scored_models import Comparison, Predictions, compare, validation_predictions
from nnunet_ext.comparison.starting_model import Before
from nnunet_ext.comparison.whole_slides import WholeSlides
from nnunet_ext.datasets import folders, leaks
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.inference.cases import CasePredictions
from nnunet_ext.models.chosen_cleanup import ChosenCleanup
from nnunet_ext.models.model import load_model
from nnunet_ext.models.seen import identities, read_seen
from nnunet_ext.models.trained import TrainedModel, find_models
from nnunet_ext.models.training_images import APPEARANCE_FILE, describe_training_images
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.storage.names import class_key, matches_any
from nnunet_ext.storage.outputs import OutputFolder
from nnunet_ext.storage.tables import read_frame

_MAX_NAMED_CASES = 50
_STOCK_TRAINERS = ("nnUNetTrainer", "nnUNetTrainerStock")


@dataclass(frozen=True)
class Report:
    page: Path
    warnings: list[str]

    @property
    def comparison(self) -> DataFrame:
        """A row for each model in each set, with columns such as `pooled.dice` and `per_case.dice.mean`."""
        return read_frame(self.page.with_name("comparison.csv"), numbers="(?!(set|model|.*distance_unit|.*absent)$).*")

    @property
    def cases(self) -> DataFrame:
        """A row for each model, case and class."""
        return read_frame(
            self.page.with_name("cases.csv"), numbers="fold|tp|fp|fn|dice|hd95|surface_dice|weight|case_dice"
        )


def report_folder(options: ReportOptions) -> OutputFolder:
    """Refuses at once if writing the report would replace somebody's file."""
    name = "report" if options.external is None else f"report_on_{folders.dataset_name(options.external)}"
    default = folders.root(folders.RESULTS) / folders.dataset_name(options.dataset) / name
    sets = ["cross_validation", "test"] if options.external is None else ["external"]
    return claim_report_folder(options.output or default, sets, _named_cases(options))


def _named_cases(options: ReportOptions) -> list[str]:
    """As the dataset spells them. Each of the options' may have * and ? in it."""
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
    results = folders.root(folders.RESULTS) / dataset.folder.name
    found = [(model, cautions.why_not_comparable(model, dataset)) for model in find_models(dataset.folder.name)]
    models, warnings = [model for model, reason in found if not reason], [reason for _, reason in found if reason]
    if not models:
        raise FileError(results, " ".join(["has no finished model. Train one with `nnunet-ext run`.", *warnings]))
    whole = WholeSlides(dataset, options.slides, options.annotations) if options.slides else None
    befores = _befores(models, dataset, options, warnings) if options.external is None else []
    baseline = _baseline(models, [before.name for before in befores], options.baseline)
    for model in models if options.choose_cleanups else ():
        _describe_training_images(model, dataset)
    chosen = {
        model.name: (choose_cleanup if options.choose_cleanups else stored_cleanup)(model, dataset) for model in models
    }
    if options.external is None:
        title = dataset.folder.name
        warnings = cautions.about_classes_of_folds(dataset) + cautions.about_copies(dataset) + warnings
        warnings += cautions.about_partial_labels(dataset) + cautions.about_scored_tiles(dataset)
        warnings += cautions.about_training(models, dataset) + cautions.about_validation(models, dataset)
        warnings += cautions.about_patients(models, dataset) + cautions.about_quality_filter(dataset)
        comparisons = [
            _cross_validation(models, befores, chosen, dataset, options, baseline),
            *_test_set(models, befores, dataset, options, baseline, warnings),
        ]
        validated = {entry.name: entry.predictions for entry in comparisons[0].entries}
        papers = paper_tables.tables_of_own_sets(dataset, models, comparisons, options.predict_test, options.device)
    else:
        other = RawDataset.with_id(options.external)
        title = f"{dataset.folder.name} on {other.folder.name}"
        warnings = cautions.about_classes_of_folds(dataset, are_scored=False) + warnings
        warnings += cautions.about_partial_labels(other) + cautions.about_scored_tiles(other)
        warnings += cautions.about_quality_filter(other) + cautions.about_training(models, dataset)
        warnings += cautions.about_external_set(models, dataset, other, options.distinct_patients)
        comparisons = [_external(models, dataset, other, options, baseline, warnings)]
        # The other dataset need have no borders, so the models' own validation shows whether they were learnt.
        with_borders = models if dataset.has_borders else []
        validated = {model.name: validation_predictions(model, dataset, None) for model in with_borders}
        papers = paper_tables.tables_of_external_set(dataset, other, models, comparisons[0])
    unlearnt = cautions.about_unlearnt_classes(comparisons[0]) + cautions.about_unlearnt_borders(validated, dataset)
    warnings = unlearnt + warnings + cautions.about_dropped_cleanups(models, chosen)
    for comparison in comparisons:
        warnings += cautions.about_harmful_cleanups(comparison)
        groups = min(entry.summary["patients"] for entry in comparison.entries)
        warnings += cautions.about_intervals(comparison.title, groups, comparison.rules.group)
    commands = [
        *(line for model in models for line in _commands(model, options.dataset)),
        _report_command(options, baseline),
    ]
    default = Cleanup.of_specks(dataset.class_names, dataset.resolution)
    cleanups = {name: each.cleanup if each else default for name, each in chosen.items()}
    named = _named_cases(options)
    predicted = {case for each in comparisons for entry in each.entries for case in entry.predictions.by_case}
    if unseen := [case for case in named if case not in predicted]:
        warnings.append(f"There is no figure of {some_of(unseen)}, since no model has a held-out prediction of it.")
    scores = whole.scores(models, options.device, options.slurm, announce) if whole else []
    warnings += whole.warnings if whole else []
    content = ReportContent(
        title, models, comparisons, warnings, commands, dataset.section, cleanups, named, scores, papers
    )
    return Report(write_report(content, folder), warnings)


def _describe_training_images(model: TrainedModel, dataset: RawDataset) -> None:
    """For folds whose trainer did not."""
    for fold in model.folds:
        if not (fold.validation.parent / APPEARANCE_FILE).exists() and fold.number < len(dataset.folds):
            describe_training_images(fold.validation.parent, dataset, dataset.folds[fold.number]["train"])


def _befores(
    models: Sequence[TrainedModel], dataset: RawDataset, options: ReportOptions, warnings: list[str]
) -> list[Before]:
    befores = []
    for model in (model for model in models if model.recipe and model.recipe.get("start_from")):
        try:
            befores.append(Before(model, dataset, options.device))
        except FileError as error:
            warnings.append(f"{model.name} is not compared with the model that it started from. {error}")
    return befores


def _baseline(models: Sequence[TrainedModel], befores: Sequence[str], wanted: str | None) -> str:
    """A model from before fine-tuning or stock nnU-Net, where one took part, and else the first model."""
    stock = [model.name for model in models if model.trainer in _STOCK_TRAINERS]
    if wanted is None:
        return [*befores, *stock, models[0].name][0]
    names = [*(model.name for model in models), *befores]
    known = {model.folder.name.lower(): model.name for model in models} | {name.lower(): name for name in names}
    if wanted.lower() not in known:
        raise UserError(f"--baseline {wanted} is not one of the models: {', '.join(names)}.")
    return known[wanted.lower()]


def _cross_validation(
    models: Sequence[TrainedModel],
    befores: Sequence[Before],
    chosen: Mapping[str, ChosenCleanup | None],
    dataset: RawDataset,
    options: ReportOptions,
    baseline: str,
) -> Comparison:
    cases = dataset.in_split("train")
    predictions = {model.name: validation_predictions(model, dataset, chosen[model.name]) for model in models}
    predictions |= {before.name: before.cross_validation() for before in befores}
    note = f"Each {dataset.unit} is predicted by the fold that did not train on it."
    rules = Rules.for_dataset(dataset, cases, options.tolerance)
    return compare("cross_validation", "Cross-validation", note, cases, predictions, rules, baseline, dataset.unit)


def _test_set(
    models: Sequence[TrainedModel],
    befores: Sequence[Before],
    dataset: RawDataset,
    options: ReportOptions,
    baseline: str,
    warnings: list[str],
) -> list[Comparison]:
    cases, predictions, unpredicted = dataset.in_split("test"), {}, []
    rules = Rules.for_dataset(dataset, cases, options.tolerance)
    for model in models if cases else ():
        try:
            masks = CasePredictions(load_model(model.folder), dataset.folder.name, cases)
            if options.predict_test:
                masks.complete(pick_device(options.device))
                masks.write_cleaned(rules)
        except FileError as error:
            warnings.append(f"{model.name} could not predict the test set: {error}")
            continue
        if masks.is_complete:
            predictions[model.name] = Predictions(masks.predictions)
        else:
            unpredicted.append(model.name)
    if unpredicted:
        warnings.append(f"The test set is not scored for {some_of(unpredicted)}. Add --predict-test to predict it.")
    if not predictions:
        return []
    predictions |= {before.name: before.test() for before in befores}
    note = f"Each {dataset.unit} is predicted by the ensemble of a model's finished folds."
    return [compare("test", "Test set", note, cases, predictions, rules, baseline, dataset.unit)]


def _external(
    models: Sequence[TrainedModel],
    dataset: RawDataset,
    other: RawDataset,
    options: ReportOptions,
    baseline: str,
    warnings: list[str],
) -> Comparison:
    if other == dataset:
        raise UserError("--external names the dataset that the models were trained on. Give another dataset's ID.")
    cases = other.references
    for each, is_known in ((dataset, dataset.section.get("mpp_x")), (other, all(case.resolution for case in cases))):
        if not is_known and not options.same_resolution:
            raise FileError(
                each.folder, "records no resolution. Convert it with --mpp, or give --same-resolution if both agree."
            )
    relabel = _match_labels(dataset, other, options.match, warnings)
    cases = _unseen(models, dataset, other, options, warnings)
    warnings += cautions.about_external_copies(cases)
    predictions = {}
    for model in models:
        masks = CasePredictions(
            load_model(model.folder), other.folder.name, cases, not options.same_resolution, relabel
        )
        masks.complete(pick_device(options.device))
        predictions[model.name] = Predictions(masks.predictions)
    unscored = tuple(label for label in range(1, len(other.class_names) + 1) if label not in relabel.values())
    rules = replace(Rules.for_dataset(other, cases, options.tolerance), unscored=unscored)
    note = f"Every scored {other.unit} of {other.folder.name}, predicted by each model's ensemble with no fine-tuning."
    return compare("external", "External test", note, cases, predictions, rules, baseline, other.unit)


def _unseen(
    models: Sequence[TrainedModel], dataset: RawDataset, other: RawDataset, options: ReportOptions, warnings: list[str]
) -> list[Reference]:
    """Without the cases that are no test of the models, since they have seen their pixels or their patient."""
    cases = other.references
    same_pixels = leaks.with_trained_pixels(dataset, other, cases)
    same_patients = set() if options.distinct_patients else leaks.of_trained_patients(dataset, other, cases)
    reasons = []
    if same_pixels:
        reasons.append(
            f"{len(same_pixels)} are images or slides of the training set ({some_of(sorted(same_pixels), 3)})."
        )
    same_patients -= same_pixels
    if patients := sorted({case.patient for case in cases if case.name in same_patients}):
        reasons.append(
            f"{len(same_patients)} are of its patients ({some_of(patients, 3)}); if those are other "
            "people of the same names, give --distinct-patients."
        )
    by_name = other.section.get("grouped_by") == "patient" and not options.distinct_patients
    if earlier := _seen_before_fine_tuning(models, other, by_name) - same_pixels - same_patients:
        reasons.append(f"{len(earlier)} were trained on before fine-tuning ({some_of(sorted(earlier), 3)}).")
    leaking = same_pixels | same_patients | earlier
    unseen = [case for case in cases if case.name not in leaking]
    if not unseen:
        raise FileError(other.folder, f"has no case that the models have not seen: {' '.join(reasons)}")
    if reasons:
        warnings.insert(0, f"Cases that would leak are not scored: {' '.join(reasons)}")
    if shared := {case.name for case in unseen} & dataset.training_images.keys():
        warnings.append(
            f"The models trained on cases of the same names ({some_of(sorted(shared), 3)}), which may leak."
        )
    return unseen


def _seen_before_fine_tuning(models: Sequence[TrainedModel], other: RawDataset, by_name: bool) -> set[str]:
    """A fine-tuned model has also seen the data of the models that it started from, which its dataset may lack."""
    tuned = [model for model in models if model.recipe and model.recipe.get("start_from")]
    records = [read_seen(model.folder, fold.number) for model in tuned for fold in model.folds]
    known = {case.name: identities(other, case.name) for case in other.references} if records else {}
    return {case for case, identity in known.items() if any(seen.includes(*identity, by_name) for seen in records)}


def _match_labels(
    dataset: RawDataset, other: RawDataset, matches: Sequence[str], warnings: list[str]
) -> dict[int, int]:
    """The other dataset's label for each of ours that it has."""
    ours, theirs = (
        {class_key(name): label for label, name in enumerate(each.class_names, start=1)} for each in (dataset, other)
    )
    renamed = {class_key(own): class_key(their) for own, _, their in (match.partition("=") for match in matches)}
    relabel = {
        label: theirs[renamed.get(name, name)] for name, label in ours.items() if renamed.get(name, name) in theirs
    }
    if not relabel or not renamed.keys() <= ours.keys() or not set(renamed.values()) <= theirs.keys():
        raise UserError(
            f"The models know {some_of(ours)}, and {other.folder.name} has {some_of(theirs)}. "
            "Say which are the same with --match OURS=THEIRS."
        )
    if lost := [name for name, label in ours.items() if label not in relabel]:
        warnings.append(f"{other.folder.name} has no {some_of(lost)}, so those predictions count as background.")
    if unknown := [name for name, label in theirs.items() if label not in relabel.values()]:
        warnings.append(f"The models do not know {some_of(unknown)}, so those pixels are not scored.")
    return relabel


def _commands(model: TrainedModel, dataset_id: int) -> list[str]:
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
