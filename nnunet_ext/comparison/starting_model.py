"""Predicts a fine-tuned model's cases with the model that it started from, so that a report can compare the two."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_ext.comparison.scored_models import Predictions
from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError
from nnunet_ext.evaluation.rules import Prediction
from nnunet_ext.inference.cases import CasePredictions
from nnunet_ext.models.checkpoints import FINAL_CHECKPOINT
from nnunet_ext.models.chosen_cleanup import read_chosen_cleanup
from nnunet_ext.models.model import load_model
from nnunet_ext.models.seen import read_seen
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.storage.files import digest_of, read_json
from nnunet_ext.trainers.fine_tuning import has_same_outputs


def fine_tuned(models: Sequence[TrainedModel]) -> list[TrainedModel]:
    """Those of the models that started from another."""
    return [model for model in models if model.recipe and model.recipe.get("start_from")]


class StartingModel:
    """The model that `tuned` started from. It is left as it is: its predictions are kept in the folder of `tuned`."""

    def __init__(self, tuned: TrainedModel, dataset: RawDataset, device: str | None) -> None:
        assert tuned.recipe
        self.name = f"before {tuned.name}"
        self._folder = Path(tuned.recipe["start_from"])
        self._tuned, self._dataset, self._device = tuned, dataset, device
        for fold in tuned.folds:
            file = self._folder / f"fold_{fold.number}" / FINAL_CHECKPOINT
            if not file.is_file() or read_seen(tuned.folder, fold.number).started_from != digest_of([file]):
                raise FileError(file, "has gone, or has been trained again since.")
        self._description = read_json(self._folder / DESCRIPTION_FILE)
        if not has_same_outputs(self._description, dataset.description):
            raise FileError(self._folder, "has other classes.")

    def cross_validation(self) -> Predictions:
        """Predicts each held-out case of the tuned model with this model's fold of the same number."""
        by_case: dict[str, Prediction] = {}
        fold_of: dict[str, int] = {}
        for fold in self._tuned.folds:
            names = set(fold.cases)
            cases = [case for case in self._dataset.in_split("train") if case.name in names]
            by_case |= self._predicted(cases, [fold.number], f"fold_{fold.number}", is_held_out=True)
            fold_of |= dict.fromkeys(names, fold.number)
        return Predictions(by_case, fold_of)

    def test(self) -> Predictions:
        """Predicts the test set with the ensemble of the folds that were tuned."""
        folds = [fold.number for fold in self._tuned.folds]
        return Predictions(self._predicted(self._dataset.in_split("test"), folds, "test", is_held_out=False))

    def _predicted(
        self, cases: Sequence[Reference], folds: Sequence[int], name: str, is_held_out: bool
    ) -> dict[str, Prediction]:
        model = load_model(self._folder, folds)
        masks = CasePredictions(model, name, cases, resample=True, parent=self._tuned.folder / "before")
        masks.complete(pick_device(self._device))
        predictions = masks.predictions
        chosen = read_chosen_cleanup(self._folder, data_hash(self._description), model.card.class_names)
        if is_held_out and chosen:
            for case in cases:
                own = predictions[case.name]
                cleanup = chosen.for_scoring(folds[0], case.patient).in_pixels(own.resolution)
                predictions[case.name] = replace(own, cleanup=cleanup)
        return predictions
