"""Chooses and stores each model's clean-up."""

from pathlib import Path

from nnunet_ext.datasets.format import data_hash
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.evaluation.cleanup_choice import CleanupChooser
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.models.chosen_cleanup import CLEANUP_FILE, ChosenCleanup, read_chosen_cleanup
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.reports.comparison import validation_predictions
from nnunet_ext.storage.files import digest_of, reuse_key, write_json


def stored_cleanup(model: TrainedModel, dataset: RawDataset) -> ChosenCleanup | None:
    return read_chosen_cleanup(model.folder, data_hash(model.description), dataset.class_names)


def choose_cleanup(model: TrainedModel, dataset: RawDataset) -> ChosenCleanup:
    """Again only if a fold has been added or validated anew."""
    summaries: list[Path] = [fold.validation / "summary.json" for fold in model.folds]
    key = reuse_key(digest_of(summaries))
    if (stored := stored_cleanup(model, dataset)) and stored.key == key:
        return stored
    cases = dataset.in_split("train")
    predictions = validation_predictions(model, dataset, None).by_case
    chooser = CleanupChooser(cases, predictions, Rules.for_dataset(dataset, cases), dataset.resolution)
    chosen = ChosenCleanup(
        cleanup=chooser.choose(unseen=set()),
        without_fold={fold.number: chooser.choose(unseen=set(fold.cases)) for fold in model.folds},
        data=data_hash(model.description),
        key=key,
    )
    write_json(model.folder / CLEANUP_FILE, chosen.model_dump(mode="json"))
    return chosen
