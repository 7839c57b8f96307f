"""Chooses and stores each model's clean-up."""

from dataclasses import replace

from nnunet_ext.comparison.scored_models import validation_predictions
from nnunet_ext.datasets.format import data_hash
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.evaluation.cleanup_choice import CleanupChooser
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.models.carried import carry_fold_files
from nnunet_ext.models.chosen_cleanup import (
    ChosenCleanup,
    PatientsCleanup,
    read_chosen_cleanup,
    validation_key,
    weight_stamps,
    write_chosen_cleanup,
)
from nnunet_ext.models.seen import carry_seen
from nnunet_ext.models.trained import TrainedFold, TrainedModel

_MAX_GROUPS = 10


def stored_cleanup(model: TrainedModel, dataset: RawDataset) -> ChosenCleanup | None:
    """The clean-up that was chosen for a model's present weights, if any. Changes no file."""
    stored = _read(model, dataset)
    if stored and stored.format_version == 1 and len(stored.without_fold) == 1:
        # That version kept no choices by patient, without which a single fold is scored with the default.
        folds = [fold for fold in model.folds if fold.number in stored.without_fold]
        stored.without_patients = _chosen(replace(model, folds=folds), dataset).without_patients if folds else []
    return stored


def choose_cleanup(model: TrainedModel, dataset: RawDataset) -> ChosenCleanup:
    """Chooses and stores a model's clean-up, unless no fold has been added, trained or validated since the last.

    It leaves the model ready for nnU-Net's zip, also one that an earlier release or nnU-Net's own trainer made.
    """
    for fold in model.folds:
        carry_seen(model.folder, fold.number)
        carry_fold_files(fold.validation.parent)
    stored = _read(model, dataset)
    key = validation_key(model.folder, [fold.number for fold in model.folds])
    chosen = stored if stored and stored.format_version > 2 and stored.key == key else _chosen(model, dataset)
    write_chosen_cleanup(model.folder, chosen)
    return chosen


def _read(model: TrainedModel, dataset: RawDataset) -> ChosenCleanup | None:
    return read_chosen_cleanup(model.folder, data_hash(model.description), dataset.class_names)


def _chosen(model: TrainedModel, dataset: RawDataset) -> ChosenCleanup:
    cases, folds = dataset.in_split("train"), [fold.number for fold in model.folds]
    predictions = validation_predictions(model, dataset, None).by_case
    chooser = CleanupChooser(cases, predictions, Rules.for_dataset(dataset, cases), dataset.resolution)
    without_patients = _without_patients(chooser, model.folds[0]) if len(folds) == 1 else []
    # A choice from a single patient could be scored on nobody else, so the model ships what is scored.
    cleanup = without_patients[0].cleanup if len(without_patients) == 1 else chooser.choose(unseen=set())
    return ChosenCleanup(
        cleanup=cleanup,
        without_fold={fold.number: chooser.choose(unseen=set(fold.cases)) for fold in model.folds},
        without_patients=without_patients,
        data=data_hash(model.description),
        key=validation_key(model.folder, folds) or "",
        weights=weight_stamps(model.folder, folds),
    )


def _without_patients(chooser: CleanupChooser, fold: TrainedFold) -> list[PatientsCleanup]:
    """Deals the fold's patients into groups, each of which gets a choice from the others."""
    patient_of = chooser.patient_of
    patients = sorted({patient_of[case] for case in fold.cases if case in patient_of})
    choices = []
    for first in range(min(len(patients), _MAX_GROUPS)):
        group = set(patients[first::_MAX_GROUPS])
        unseen = {case for case, patient in patient_of.items() if patient in group}
        choices.append(PatientsCleanup(patients=sorted(group), cleanup=chooser.choose(unseen)))
    return choices
