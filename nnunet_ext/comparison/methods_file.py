"""`methods.md` beside a report: the Methods text of how its models were trained and scored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nnunet_ext.comparison.scored_models import Comparison
from nnunet_ext.comparison.scored_provenance import SET_PLACES, with_scores
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.methods.data import about_data, about_labels, source_of
from nnunet_ext.methods.document import HOW_TO_USE, Document
from nnunet_ext.methods.prediction import about_cleanup, about_windows
from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.methods.scores import about_cases_without_dice
from nnunet_ext.methods.training import about_versions
from nnunet_ext.methods.wording import counted, named, paragraph
from nnunet_ext.models.chosen_cleanup import ChosenCleanup
from nnunet_ext.models.trained import TrainedModel
from nnunet_ext.objects.cleanup import Cleanup
from nnunet_ext.pages.tables import figure, with_interval
from nnunet_ext.recipes.schema import PredictionSettings


@dataclass(frozen=True)
class Study:
    """What a report did: it scored `models` of `dataset` in the `comparisons`, perhaps on an `external` dataset."""

    dataset: RawDataset
    external: RawDataset | None
    is_resampled: bool
    models: Sequence[TrainedModel]
    chosen: Mapping[str, ChosenCleanup | None]
    comparisons: Sequence[Comparison]

    def cleanup_of(self, model: TrainedModel) -> Cleanup:
        """The clean-up that a model ships with."""
        choice = self.chosen[model.name]
        return choice.cleanup if choice else Cleanup.of_specks(self.dataset.class_names, self.dataset.resolution)

    @cached_property
    def provenances(self) -> dict[str, Provenance]:
        """The account of each model, with its scores in this study."""
        return {
            model.name: with_scores(model, self.dataset, self.comparisons, self.chosen[model.name] is not None)
            for model in self.models
        }


def methods_text(
    study: Study, whole_slides: Summary, warnings: Sequence[str], versions: dict[str, str], commands: Sequence[str]
) -> str:
    """The file's content. `whole_slides` has the figures of `whole_slide_figures`."""
    document, dataset = Document("Methods"), study.dataset
    document.paragraphs([HOW_TO_USE])
    data = about_data(dataset.folder.name, dataset.description, dataset.class_names, dataset)
    document.section("Data", [data, paragraph(_about_external_set(study))])
    for model in study.models:
        provenance = study.provenances[model.name]
        making = provenance.making if provenance.origin else [provenance.training]
        further = [*_about_differences(study, model), *_about_whole_slides(whole_slides, model)]
        prediction = paragraph(_about_prediction(study, model))
        document.section(model.name, [*making, prediction, *provenance.scores, paragraph(further)])
    document.items("What the report warns of", warnings)
    document.section("Software and commands", [f"The models were scored with {about_versions(versions)}."])
    document.commands(commands)
    return document.finished()


def _about_external_set(study: Study) -> Iterator[str]:
    if (other := study.external) is None:
        return
    yield f"The external set was {source_of(other.folder.name, other.description)}, on which nothing was fine-tuned."
    scored = study.comparisons[0].entries[0].summary["cases"]
    if leaking := len(other.references) - scored:
        yield f"Of its {other.unit}s, {leaking:,} were not scored, since the models had seen them or their patients."
    if study.is_resampled:
        yield f"Its {other.unit}s were resampled to the training data's resolution, where theirs differed."
    yield from about_labels(other)


def _about_prediction(study: Study, model: TrainedModel) -> Iterator[str]:
    history = model.folds[0].history
    settings = history.recipe.prediction if history.recipe else PredictionSettings()
    is_validation = any(comparison.key == "cross_validation" for comparison in study.comparisons)
    by_nnunet = [fold.number for fold in model.folds if is_validation and not fold.logits]
    if len(by_nnunet) < len(model.folds) or len(study.comparisons) > 1:
        # A network that never saw a flip is not mirrored, whatever the recipe asks for.
        mirror = bool(history.recipe and history.recipe.augmentation.flip and settings.mirror)
        yield about_windows(history.patch_size, settings.overlap, mirror)
    if by_nnunet:
        yield f"The held-out cases of {named('fold', by_nnunet)} were predicted with nnU-Net's own windows."
    # The tiles of an early release's dataset have no map of their slide's glass.
    has_maps = all(each.rules.glass and each.rules.glass.tiles != {} for each in study.comparisons)
    if study.dataset.resolution and has_maps:
        yield "Whatever was predicted on glass became background."
    if study.chosen[model.name]:
        yield "A clean-up was chosen on the held-out cases of these folds, for test sets and new slides."
    yield from about_cleanup(study.cleanup_of(model), study.dataset.has_borders)


def _about_differences(study: Study, model: TrainedModel) -> Iterator[str]:
    for comparison in study.comparisons:
        if difference := comparison.summaries.get(model.name, {}).get("difference"):
            yield (
                f"{SET_PLACES[comparison.key]}, its mean Dice by {comparison.unit} differed from that of "
                f"{comparison.baseline} by {with_interval(difference['per_case_dice'], '+.3f')}, on the "
                f"{counted(difference['cases'], comparison.unit)} that both predicted."
            )


def _about_whole_slides(whole_slides: Summary, model: TrainedModel) -> Iterator[str]:
    for key, by_model in whole_slides.items():
        if figures := by_model.get(model.name):
            yield (
                f"{SET_PLACES[key]}, on {counted(figures['slides'], 'whole slide')}, the mean Dice by slide was "
                f"{figure(figures['dice_by_slide']['mean'])}, and the pooled Dice was {figure(figures['pooled_dice'])}."
            )
            yield about_cases_without_dice(figures["slides"], figures["dice_by_slide"], "slide")
