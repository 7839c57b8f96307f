"""The warnings at the top of a report: everything known that makes a figure less than it seems."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from nnunet_ext.comparison.scored_models import Comparison, Predictions
from nnunet_ext.datasets.format import data_hash
from nnunet_ext.datasets.leaks import copies_within
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.datasets.splits import about_lacking_classes
from nnunet_ext.errors import some_of
from nnunet_ext.evaluation.overlap import recall
from nnunet_ext.evaluation.rules import Rules, group_of_dataset
from nnunet_ext.evaluation.scoring import counts_with_borders
from nnunet_ext.imaging.images import decode
from nnunet_ext.imaging.label_names import IGNORE_NAME
from nnunet_ext.models.chosen_cleanup import CLEANUP_FILE, ChosenCleanup
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.pages.tables import figure

_MIN_RECALL = 0.01
_NOTABLE_DICE_LOSS = 0.005


def why_not_comparable(model: TrainedModel, dataset: RawDataset) -> str | None:
    """Why a model is left out of its dataset's report, or None if it takes part."""
    has_same_labels = model.description["labels"] == dataset.description["labels"]
    if not has_same_labels or data_hash(model.description) != data_hash(dataset.description):
        return f"{model.name} is left out: it was trained on different data, before the dataset was replaced."
    if not model.folds:
        return f"{model.name} is left out: none of its numbered folds has finished training and validation."
    return None


def about_unlearnt_classes(comparison: Comparison) -> list[str]:
    """Warns of each class that a model almost never finds."""
    return [
        f"{entry.name} never learnt {name}: it finds {figure(found, '.1%')} of it ({comparison.title.lower()})."
        for entry in comparison.entries
        for name, figures in list(entry.summary["classes"].items())[1:]
        if (found := figures["pooled"]["recall"]) is not None and found < _MIN_RECALL
    ]


def about_harmful_cleanups(comparison: Comparison) -> list[str]:
    """Warns where a clean-up lowers the pooled Dice, as a choice that helped other patients can."""
    warnings = []
    for entry in comparison.entries:
        cleaned, plain = entry.summary["pooled"]["dice"], entry.summary["without_cleanup"]["pooled"]["dice"]
        if cleaned is not None and plain is not None and cleaned < plain - _NOTABLE_DICE_LOSS:
            warnings.append(
                f"{entry.name}: the clean-up lowers the pooled Dice from {plain:.3f} to {cleaned:.3f} "
                f"({comparison.title.lower()}). The model may need more training, or its settings suit other patients."
            )
    return warnings


def about_dropped_cleanups(models: Sequence[TrainedModel], chosen: Mapping[str, ChosenCleanup | None]) -> list[str]:
    """Warns of models whose stored clean-up was chosen for earlier weights."""
    return [
        f"{model.name} was trained again after its clean-up was chosen, so it now has the default one. "
        "`nnunet-ext run` chooses anew."
        for model in models
        if chosen[model.name] is None and (model.folder / CLEANUP_FILE).exists()
    ]


def about_unlearnt_borders(validated: Mapping[str, Predictions], dataset: RawDataset) -> list[str]:
    """Warns of borders that a model almost never finds. Scores hide this, as they merge a border into its class."""
    if not dataset.has_borders:
        return []
    names, classes = list(dataset.labels), len(dataset.class_names)
    warnings = []
    for model, predictions in validated.items():
        cases = [case for case in dataset.in_split("train") if case.name in predictions.by_case]
        found = recall(counts_with_borders(cases, predictions.by_case, Rules.for_dataset(dataset, cases)))
        warnings += [
            f"{model} never learnt {names[label]}: it finds {figure(found[label], '.1%')} of it (cross-validation). "
            f"Objects of {names[label - classes]} that touch will be merged, so their counts and sizes will be wrong."
            for label in range(classes + 1, 2 * classes + 1)
            if found[label] < _MIN_RECALL
        ]
    return warnings


def about_classes_of_folds(dataset: RawDataset, are_scored: bool = True) -> list[str]:
    """Warns of folds that lack a class. Unless their own cases `are_scored`, only what they cannot learn matters."""

    @cache
    def labels_in(case: str) -> set[int]:
        file = dataset.folder / "labelsTr" / f"{case}{dataset.description['file_ending']}"
        return set(np.unique(decode(file)[0]).tolist()) if file.exists() else set()

    classes = {name: label for name, label in dataset.labels.items() if label and name != IGNORE_NAME}
    return about_lacking_classes(dataset.folds, classes, lambda case, label: label in labels_in(case), are_scored)


def about_copies(dataset: RawDataset) -> list[str]:
    """Warns of copies of one image on both sides of a split, which other tools' datasets and splits can have."""
    tested = {case.name: case.images[0] for case in dataset.in_split("test")}
    sides = [(set(fold["train"]), set(fold["val"]) | tested.keys()) for fold in dataset.folds]
    parted = [
        " and ".join(cases)
        for cases in copies_within(dataset.training_images | tested)
        if any(learnt.intersection(cases) and scored.intersection(cases) for learnt, scored in sides)
    ]
    if not parted:
        return []
    return [f"Copies of one image are both learnt and scored, so the scores are too high: {some_of(parted, 3)}."]


def about_external_copies(cases: Sequence[Reference]) -> list[str]:
    """Warns of copies of one image among the cases of an external set."""
    copies = [" and ".join(each) for each in copies_within({case.name: case.images[0] for case in cases})]
    if not copies:
        return []
    return [f"Copies of one image are each scored, so it counts more than once: {some_of(copies, 3)}."]


def about_quality_filter(dataset: RawDataset) -> list[str]:
    """Warns of a dataset whose patches went through HT-Net's quality filter."""
    if dataset.is_quality_filtered:
        return ["The paper's quality filter spared tumour patches, which inflates the scores."]
    return []


def about_scored_tiles(dataset: RawDataset) -> list[str]:
    """Warns where the scored tiles are no fair sample of their slides."""
    if dataset.has_guided_tiles:
        return [
            f"The tiles of {dataset.folder.name} were chosen with the outlines in view, as in the Dino-NestedUNet "
            "paper. They hold far more tumour than the slides do, so their scores do not estimate the slides'."
        ]
    # Release 0.1.0 drew the scored tiles of a large slide at random, and kept no weights.
    rows = [row for row in dataset.manifest.values() if row["role"] == "grid" and "weight" not in row]
    limit = dataset.section.get("settings", {}).get("grid_limit")
    if not limit or limit not in Counter(row["slide"] for row in rows).values():
        return []
    return [
        f"{dataset.folder.name} was made by nnunet-ext 0.1.0, whose scored tiles can miss small objects and are not "
        "weighted. Convert it again for scores that estimate the whole slides'."
    ]


def about_partial_labels(dataset: RawDataset) -> list[str]:
    """Warns of slides that are only partly marked, or whose outlines began as a model's."""
    records = dataset.slides.values()
    warnings = []
    if partial := [record.tissue for record in records if record.is_partial]:
        marked = 1 - sum(each.ignored for each in partial) / max(sum(each.total for each in partial), 1e-12)
        warnings.append(
            f"{len(partial)} of {len(records)} slides are only partly marked. Scores cover only what was marked, which "
            f"is {marked:.1%} of their tissue, and their glass. Marks tend to lie on easy tissue, so scores run high."
        )
    if drafted := sum(record.has_drafts for record in records):
        warnings.append(
            f"{drafted} slides have corrections of a model's outlines. Those train, and are left out of every score."
        )
    return warnings


def about_training(models: Sequence[TrainedModel], dataset: RawDataset) -> list[str]:
    """Warns of missing folds, and of data that changed between the models' runs. This holds on any cases."""
    warnings = []
    lacking: dict[tuple[int, ...], list[str]] = {}
    for model in models:
        finished = {fold.number for fold in model.folds}
        missing = tuple(number for number in range(len(dataset.folds)) if number not in finished)
        lacking.setdefault(missing, []).append(model.name)
    for missing, names in lacking.items():
        if missing:
            who = "every model" if len(names) == len(models) > 1 else ", ".join(names)
            warnings.append(f"Missing folds for {who}: {some_of(missing)}. The figures are of the finished folds.")
    identities = [model.section.get("trained_on", {}) for model in models]
    for key, changed in (("data", "labels"), ("image data", "images")):
        if len({identity[key] for identity in identities if key in identity}) > 1:
            warnings.append(f"The models were trained on different data: {changed} were changed between their runs.")
    return warnings


def about_validation(models: Sequence[TrainedModel], dataset: RawDataset) -> list[str]:
    """Warns where a model's cross-validation is optimistic, or not comparable with the others'."""
    group = group_of_dataset(dataset)
    warnings = []
    for model in models:
        if others := folds_of_another_split(model, dataset):
            warnings.append(f"{model.name} used a different split than the dataset's, in folds {some_of(others)}.")
        if any(fold.record.get("chosen_on_validation") for fold in model.folds):
            warnings.append(
                f"{model.name}: the epoch was chosen on the scored fold, so its cross-validation is optimistic."
            )
        if scores_what_tuned_it(model, dataset):
            _, tuned_fold = _tuned_on(model)
            warnings.append(
                f"{model.name} was tuned on the training {group}s of fold {tuned_fold}. Its other folds score those "
                f"{group}s, so their figures are optimistic."
            )
        if model.recipe and len({bool(fold.logits) for fold in model.folds}) > 1:
            earlier = some_of([fold.number for fold in model.folds if not fold.logits])
            warnings.append(
                f"{model.name}: folds {earlier} were validated with nnU-Net's windows, and the others with the "
                "recipe's. Validate them again with `nnUNetv2_train ... --val`."
            )
    if len({frozenset(case for fold in model.folds for case in fold.cases) for model in models}) > 1:
        warnings.append(
            "The models used different folds, so their rows cover different cases. Use the paired differences."
        )
    return warnings


def folds_of_another_split(model: TrainedModel, dataset: RawDataset) -> list[int]:
    """The model's folds that held out other cases than the dataset's do."""
    folds = dataset.folds
    return [
        fold.number
        for fold in model.folds
        if fold.number >= len(folds) or set(fold.cases) != set(folds[fold.number]["val"])
    ]


def scores_what_tuned_it(model: TrainedModel, dataset: RawDataset) -> bool:
    """Whether one of its folds holds out cases on which `tune` chose its recipe's numbers."""
    tuned_on, tuned_fold = _tuned_on(model)
    return tuned_on == dataset.folder.name and any(str(fold.number) != tuned_fold for fold in model.folds)


def _tuned_on(model: TrainedModel) -> tuple[str, str]:
    """The dataset and the fold on which `tune` chose its recipe's numbers. Both are empty if it did not."""
    dataset, _, fold = (model.recipe or {}).get("tuned_on", "").rpartition(" fold ")
    return dataset, fold


def about_external_set(
    models: Sequence[TrainedModel], dataset: RawDataset, other: RawDataset, distinct_patients: bool
) -> list[str]:
    """Warns where the `other` dataset may not be new to models that were trained on `dataset`."""
    warnings = [
        f"{model.name} was tuned on {other.folder.name}, so its figures there are optimistic."
        for model in models
        if _tuned_on(model)[0] == other.folder.name
    ]
    unnamed = [each.folder.name for each in (dataset, other) if each.section.get("grouped_by") != "patient"]
    if unnamed and not distinct_patients:
        warnings.append(
            f"A leak cannot be ruled out: {' and '.join(unnamed)} {'are' if unnamed[1:] else 'is'} not grouped by "
            "patient, so one who is in both datasets goes unnoticed. If they share none, give --distinct-patients."
        )
    if (group := group_of_dataset(other)) != "patient":
        warnings.append(
            f"Intervals take the {group}s as independent. If several are of one person, they are too narrow."
        )
    if len({tuple(fold.number for fold in model.folds) for model in models}) > 1:
        warnings.append("The models are ensembles of different folds.")
    return warnings


def about_patients(models: Sequence[TrainedModel], dataset: RawDataset) -> list[str]:
    """Warns where a patient is, or may be, on both sides of a split."""
    group = group_of_dataset(dataset)
    warnings = []
    if (grouped_by := dataset.section.get("grouped_by", "case")) != "patient":
        unit = dataset.unit if grouped_by == "case" else grouped_by
        warnings.append(
            f"Folds are by {unit}, not by patient. If a patient has several {unit}s, the split leaks "
            "and the scores are too high."
        )
    patient_of = {case: row["patient"] for case, row in dataset.manifest.items() if row["split"] == "train"}
    folds, leaked = dataset.folds, set()
    for number, cases in {(fold.number, frozenset(fold.cases)) for model in models for fold in model.folds}:
        is_listed = number < len(folds) and cases == set(folds[number]["val"])
        trained = folds[number]["train"] if is_listed else patient_of.keys() - cases
        leaked |= {patient_of.get(case, case) for case in cases} & {patient_of.get(case, case) for case in trained}
    if leaked:
        warnings.append(f"{len(leaked)} {group}s are on both sides of a fold's split ({some_of(sorted(leaked), 5)}).")
    tested = {reference.patient for reference in dataset.in_split("test")}
    if shared := tested & set(patient_of.values()):
        warnings.append(
            f"{len(shared)} of the test set's {len(tested)} {group}s are on both sides: they were trained on too."
        )
    return warnings
