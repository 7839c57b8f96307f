"""The papers' tables, for a dataset that was converted with a paper's protocol. Neither paper has a clean-up."""

from collections.abc import Sequence

import numpy as np

from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.evaluation.rules import Rules
from nnunet_ext.evaluation.scoring import pooled_counts
from nnunet_ext.evaluation.summary import Summary, over_folds
from nnunet_ext.inference.cases import CasePredictions
from nnunet_ext.models.model import load_model
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.pages.published import Ours, PublishedTable, changed_keys, published_tables
from nnunet_ext.pages.tables import Table
from nnunet_ext.recipes.loading import load_recipe
from nnunet_ext.recipes.stored import read_stored
from nnunet_ext.runtime.devices import pick_device

_OVER_FOLDS = (
    "Ours are without clean-up, from each fold's pooled counts, as mean ± deviation over the folds. Each fold predicts "
    "the test set by itself."
)
_OVER_TILES = (
    "Ours are of the tumour class, without clean-up, as mean ± deviation over the tiles. A tile with no tumour in "
    "either mask has no Dice and is left out; the paper does not say how it counts those."
)


def tables_of_own_sets(
    dataset: RawDataset,
    models: Sequence[TrainedModel],
    comparisons: Sequence[Comparison],
    predict_test: bool,
    device: str | None,
) -> list[Table]:
    """The paper's tables of this cohort, with our figures from cross-validation and the test set."""
    published = [table for table in _published_for(dataset) if not table.external]
    summaries = {each.key: _without_cleanup(each) for each in comparisons}
    validated, tested = summaries["cross_validation"], summaries.get("test", {})
    models = [model for model in models if any(model.recipe_name in table.recipes for table in published)]
    if dataset.protocol and dataset.protocol.averages_over_tiles:
        ours = [_ours(model, "test set", tested[model.name]["per_case"]) for model in models if model.name in tested]
        counts, scores = published or (None, None)
        return [_tile_counts(counts, dataset), scores.beside(ours, _OVER_TILES)] if counts and scores else []
    ours = []
    for model in models:
        if model.name in tested and (figures := _test_by_fold(model, dataset, predict_test, device)):
            ours.append(_ours(model, "test set", figures))
        ours.append(_ours(model, "validation folds", validated[model.name]["per_fold"]))
    return [table.beside(ours, _OVER_FOLDS) for table in published]


def tables_of_external_set(
    dataset: RawDataset, other: RawDataset, models: Sequence[TrainedModel], comparison: Comparison
) -> list[Table]:
    """The paper's tables of models that were trained on `dataset` and tested on `other`, with our figures."""
    summaries = _without_cleanup(comparison)
    return [
        table.beside(
            [
                _ours(model, other.folder.name, summaries[model.name]["per_case"])
                for model in models
                if model.recipe_name in table.recipes
            ],
            f"{_OVER_TILES} Its mDice and mIoU lie too close for pooled counts, so we read them as such means.",
        )
        for table in _published_for(dataset)
        if table.external == other.settings.get("converter") and other.protocol == dataset.protocol
    ]


def _published_for(dataset: RawDataset) -> list[PublishedTable]:
    if dataset.protocol is None:
        return []
    tables = published_tables(dataset.protocol.paper)
    return [table for table in tables if table.cohort == dataset.settings["converter"]]


def _without_cleanup(comparison: Comparison) -> dict[str, Summary]:
    return {entry.name: entry.summary["without_cleanup"] for entry in comparison.entries}


def _ours(model: TrainedModel, scored_on: str, figures: Summary) -> Ours:
    used = read_stored(model.recipe, model.name) if model.recipe else None
    changes = changed_keys(load_recipe(model.recipe_name), used) if used else "another trainer"
    return Ours(model.recipe_name, f"{model.name}, {scored_on}", figures, changes)


def _test_by_fold(model: TrainedModel, dataset: RawDataset, predict: bool, device: str | None) -> Summary | None:
    """None if a fold has not predicted the test set, and is not to."""
    cases, counts = dataset.in_split("test"), []
    for fold in model.folds:
        alone = load_model(model.folder, [fold.number])
        # A single fold is its own ensemble.
        parent = fold.validation.with_name("predictions") if len(model.folds) > 1 else None
        masks = CasePredictions(alone, dataset.folder.name, cases, parent=parent)
        if predict:
            masks.complete(pick_device(device))
        elif not masks.is_complete:
            return None
        plain = {case: each.without_cleanup() for case, each in masks.predictions.items()}
        counts.append(pooled_counts(cases, plain, Rules.for_dataset(dataset, cases)))
    return over_folds(np.array(counts))


def _tile_counts(published: PublishedTable, dataset: RawDataset) -> Table:
    fold = dataset.folds[0]
    counts = {
        "slides": len({row["slide"] for row in dataset.manifest.values()}),
        "train": len(fold["train"]),
        "validation": len(fold["val"]),
        "test": len(dataset.in_split("test")),
    }
    ours = Ours("", dataset.folder.name, {key: {"mean": count, "sd": None} for key, count in counts.items()})
    return published.beside([ours], "The paper does not say how many tiles it took from each slide.")
