"""Describes a dataset and its split. No patient, slide or case is named."""

from collections.abc import Sequence
from typing import Any

from nnunet_ext.datasets.format import DESCRIPTION_FILE, has_borders, median_resolution, our_section
from nnunet_ext.datasets.protocols import PROTOCOLS
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.evaluation.rules import group_of_dataset
from nnunet_ext.methods.references import COHORTS
from nnunet_ext.methods.wording import counted, listed, micrometres, paragraph, pixels


def source_of(name: str, description: dict[str, Any]) -> str:
    """What a text calls the dataset with this `dataset.json`."""
    cohort = COHORTS.get(_settings(description).get("converter", ""))
    if cohort is None:
        return f"the dataset {name}"
    return f"the {cohort.name} cohort {cohort.work}" if cohort.work else f"the {cohort.name} cohort"


def terms_of_data(name: str, description: dict[str, Any]) -> str:
    """The terms of the training data, as far as its converter knows them."""
    if cohort := COHORTS.get(_settings(description).get("converter", "")):
        return f"The training data, {cohort.name}: {cohort.terms}."
    return f"The training data, {name}: its terms are not recorded. Ask whoever trained the model."


def about_data(name: str, description: dict[str, Any], classes: Sequence[str], dataset: RawDataset | None) -> str:
    """A paragraph on the training data. Without the `dataset` itself, it has only what `description` records."""
    settings, resolution = _settings(description), median_resolution(description)
    unit = "tile" if "grid_limit" in settings else "image"
    cases = (
        amount(dataset, list(dataset.training_images)) if dataset else counted(description.get("numTraining", 0), unit)
    )
    sentences = [
        f"The training data were {cases}, from {source_of(name, description)}, labelled for {listed(classes)}."
    ]
    if side := settings.get("side") or settings.get("size"):
        sentences.append(f"The {unit}s had {pixels((side, side))}.")
    if resolution:
        sentences.append(f"The median resolution was {micrometres(resolution)}.")
    if protocol := PROTOCOLS.get(settings.get("protocol", "")):
        sentences.append(f"They were prepared and split as in the {protocol.paper} paper.")
    if has_borders(description):
        width = f", up to {settings['border_pixels']} pixels wide," if "border_pixels" in settings else ""
        sentences.append(f"The rim of each object{width} had a label of its own, so that touching objects come apart.")
    if dataset is None:
        return paragraph([*sentences, "The dataset was not at hand as it had been, so its split is not described."])
    return paragraph([*sentences, *_about_tiles(dataset), *about_labels(dataset), *_about_split(dataset)])


def amount(dataset: RawDataset, cases: Sequence[str]) -> str:
    """How much tissue the `cases` are, such as "462 tiles of 12 slides of 10 patients"."""
    rows = [dataset.manifest[case] for case in cases if case in dataset.manifest]
    group, parts = group_of_dataset(dataset), [counted(len(cases), dataset.unit)]
    if rows and (dataset.is_tiled or group == "slide"):
        parts.append(counted(len({row["slide"] for row in rows}), "slide"))
    if rows and group == "patient":
        parts.append(counted(len({row["patient"] for row in rows}), "patient"))
    return " of ".join(parts)


def about_labels(dataset: RawDataset) -> list[str]:
    """Sentences on whatever makes a dataset's scores differ from those on whole, fully labelled tissue."""
    records, sentences = dataset.slides.values(), []
    if partial := sum(record.is_partial for record in records):
        sentences.append(
            f"On {partial} of {counted(len(records), 'slide')} only part of the tissue was marked, and the rest had no "
            "label and was not scored."
        )
    if drafted := sum(record.has_drafts for record in records):
        sentences.append(f"On {counted(drafted, 'slide')}, corrections of a model's outlines were never scored.")
    if dataset.is_quality_filtered:
        sentences.append("A quality filter dropped some tiles but spared those with tumour, which raises the scores.")
    if dataset.has_guided_tiles:
        sentences.append(
            "Tiles were chosen with the outlines in view, so scores do not estimate those of whole slides."
        )
    elif any(case.weight != 1 for case in dataset.references):
        sentences.append("Scored tiles were a sample of each slide's grid, weighted by the number that each stood for.")
    return sentences


def _settings(description: dict[str, Any]) -> dict[str, Any]:
    return dict(our_section(description, DESCRIPTION_FILE).get("settings", {}))


def _about_tiles(dataset: RawDataset) -> list[str]:
    sampled = sum(row["role"] != "grid" and row["split"] == "train" for row in dataset.manifest.values())
    if not sampled:
        return []
    mined = " or from an earlier model's errors" if dataset.settings.get("mined") else ""
    return [f"Of the tiles, {sampled:,} were drawn along the annotations{mined}, and served only for training."]


def _about_split(dataset: RawDataset) -> list[str]:
    """It goes by who is on each side of the split, whatever the converter was asked for."""
    group, folds = group_of_dataset(dataset), dataset.folds

    def owners(cases: Sequence[str]) -> set[str]:
        return {dataset.manifest.get(case, {}).get("patient", case) for case in cases}

    sentences = []
    if folds:
        split = "One part was held out" if len(folds) == 1 else f"The data were split into {len(folds)} folds"
        shared = set().union(*(owners(fold["train"]) & owners(fold["val"]) for fold in folds))
        if shared:
            sentences.append(f"{split}, with {counted(len(shared), group)} on both sides, which raises the scores.")
        elif group == "patient":
            sentences.append(f"{split} by patient.")
        else:
            sentences.append(f"{split} by {group}, not by patient, so one patient may be on both sides.")
    if tested := [case.name for case in dataset.in_split("test")]:
        shared = owners(tested) & owners(list(dataset.training_images))
        overlap = f", and shared {counted(len(shared), group)} with the training data" if shared else ""
        sentences.append(f"A separate test set had {amount(dataset, tested)}{overlap}.")
    return sentences
