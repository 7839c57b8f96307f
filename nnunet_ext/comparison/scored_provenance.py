"""Adds a model's held-out scores to the account of its making."""

import logging
from collections.abc import Sequence

from nnunet_ext.comparison import cautions
from nnunet_ext.comparison.cleanups import stored_cleanup
from nnunet_ext.comparison.scored_models import Comparison, cross_validation, validation_predictions
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import FileError
from nnunet_ext.methods.provenance import Provenance, provenance_of, recount
from nnunet_ext.methods.scores import about_scores
from nnunet_ext.methods.wording import named, paragraph
from nnunet_ext.models.checkpoints import final_checkpoints
from nnunet_ext.models.model import Model
from nnunet_ext.models.seen import dataset_of
from nnunet_ext.models.trained import TrainedModel, trained_model

SET_PLACES = {"cross_validation": "In cross-validation", "test": "In the test set", "external": "In the external set"}
_log = logging.getLogger(__name__)


def with_scores(
    model: TrainedModel, dataset: RawDataset, comparisons: Sequence[Comparison], is_chosen: bool
) -> Provenance:
    """The account of all of a model's folds, with its scores in the `comparisons`.

    `is_chosen` says whether a clean-up was chosen for it.
    """
    checkpoints, scores = final_checkpoints(model.folder), []
    for comparison in comparisons:
        if not (summary := comparison.summaries.get(model.name)):
            continue
        if comparison.key == "cross_validation":
            how = f"of {named('fold', summary['folds'])}"
            remarks = _about_validation(model, dataset, is_chosen, comparison.rules.group)
        else:
            together = " together" if len(checkpoints) > 1 else ""
            how, remarks = f"(predicted by {named('fold', checkpoints)}{together})", []
        opening = f"{SET_PLACES[comparison.key]} {how}"
        scores.append(paragraph([about_scores(opening, summary, comparison.unit), *remarks]))
    return recount(model.folder, list(checkpoints.values())).model_copy(update={"scores": scores})


def scored_provenance(model: Model) -> Provenance:
    """A model's account. If that has no scores, its folds' validation is scored now, where that is at hand."""
    provenance, dataset = provenance_of(model), dataset_of(model.folder)
    if provenance.scores or not provenance.training or dataset is None or model.card.region_labels:
        return provenance
    trained = trained_model(model.folder)
    if cautions.why_not_comparable(trained, dataset):
        return provenance
    try:
        chosen = stored_cleanup(trained, dataset)
        comparison = cross_validation(dataset, {trained.name: validation_predictions(trained, dataset, chosen)})
    except FileError as error:
        # nnU-Net's zip leaves the validation's masks behind.
        _log.warning(f"Warning: the model's card has no score. {error}")
        return provenance
    return with_scores(trained, dataset, [comparison], chosen is not None)


def _about_validation(model: TrainedModel, dataset: RawDataset, is_chosen: bool, group: str) -> list[str]:
    sentences = [f"Each {group} was scored with a clean-up that was chosen without it."] if is_chosen else []
    if others := cautions.folds_of_another_split(model, dataset):
        sentences.append(f"For {named('fold', others)}, training used another split than the one that is described.")
    if best := [fold.number for fold in model.folds if fold.record.get("chosen_on_validation")]:
        sentences.append(
            f"For {named('fold', best)}, the scored epoch was chosen on these {dataset.unit}s, which raises the scores."
        )
    if cautions.scores_what_tuned_it(model, dataset):
        sentences.append(f"Some of these {group}s took part in the search for its settings, which raises the scores.")
    return sentences
