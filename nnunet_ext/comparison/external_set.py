"""`report --external`: scores models on another dataset, without the cases that they have seen."""

from collections.abc import Sequence
from dataclasses import replace

from nnunet_ext.comparison import cautions
from nnunet_ext.comparison.scored_models import Comparison, Contest, Predictions, compare
from nnunet_ext.comparison.starting_model import fine_tuned
from nnunet_ext.datasets import leaks
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.inference.cases import CasePredictions
from nnunet_ext.models.model import load_model
from nnunet_ext.models.seen import identities, read_seen
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.runtime.devices import pick_device
from nnunet_ext.storage.names import class_key


def compare_on_external_set(contest: Contest, other: RawDataset) -> Comparison:
    """Predicts the `other` dataset's cases with each model's ensemble, and scores them."""
    dataset, options = contest.dataset, contest.options
    if other == dataset:
        raise UserError("--external names the dataset that the models were trained on. Give another dataset's ID.")
    resample = not options.same_resolution
    no_resolution = "records no resolution. Convert it with --mpp, or give --same-resolution if both agree."
    if resample and not dataset.section.get("mpp_x"):
        raise FileError(dataset.folder, no_resolution)
    if resample and not all(case.resolution for case in other.references):
        raise FileError(other.folder, no_resolution)
    relabel = _match_labels(contest, other)
    cases = _unseen(contest, other)
    contest.warnings += cautions.about_external_copies(cases)
    predictions = {}
    for model in contest.models:
        masks = CasePredictions(load_model(model.folder), other.folder.name, cases, resample, relabel)
        masks.complete(pick_device(options.device))
        predictions[model.name] = Predictions(masks.predictions)
    unscored = tuple(label for label in range(1, len(other.class_names) + 1) if label not in relabel.values())
    rules = replace(Rules.for_dataset(other, cases, options.tolerance), unscored=unscored)
    note = f"Every scored {other.unit} of {other.folder.name}, predicted by each model's ensemble with no fine-tuning."
    return compare("external", note, cases, predictions, rules, other.unit, contest.baseline)


def _unseen(contest: Contest, other: RawDataset) -> list[Reference]:
    """Without the cases that are no test of the models, since they have seen their pixels or their patient."""
    dataset, options, warnings = contest.dataset, contest.options, contest.warnings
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
    if earlier := _seen_before_fine_tuning(contest.models, other, by_name) - same_pixels - same_patients:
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
    records = [read_seen(model.folder, fold.number) for model in fine_tuned(models) for fold in model.folds]
    known = {case.name: identities(other, case.name) for case in other.references} if records else {}
    return {case for case, identity in known.items() if any(seen.includes(*identity, by_name) for seen in records)}


def _match_labels(contest: Contest, other: RawDataset) -> dict[int, int]:
    """The other dataset's label for each of ours that it has."""
    ours = {class_key(name): label for label, name in enumerate(contest.dataset.class_names, start=1)}
    theirs = {class_key(name): label for label, name in enumerate(other.class_names, start=1)}
    pairs = [match.partition("=") for match in contest.options.match]
    renamed = {class_key(own): class_key(their) for own, _, their in pairs}
    wanted = {label: renamed.get(name, name) for name, label in ours.items()}
    relabel = {label: theirs[name] for label, name in wanted.items() if name in theirs}
    if not relabel or not renamed.keys() <= ours.keys() or not set(renamed.values()) <= theirs.keys():
        raise UserError(
            f"The models know {some_of(ours)}, and {other.folder.name} has {some_of(theirs)}. "
            "Say which are the same with --match OURS=THEIRS."
        )
    if lost := [name for name, label in ours.items() if label not in relabel]:
        contest.warnings.append(
            f"{other.folder.name} has no {some_of(lost)}, so those predictions count as background."
        )
    if unknown := [name for name, label in theirs.items() if label not in relabel.values()]:
        contest.warnings.append(f"The models do not know {some_of(unknown)}, so those pixels are not scored.")
    return relabel
