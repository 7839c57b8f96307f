"""All that prediction needs to know of a model, apart from its weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from nnunet_ext.datasets.format import DESCRIPTION_FILE, colour_profile, has_borders, median_resolution, our_section
from nnunet_ext.imaging.label_names import BACKGROUND_NAME, BORDER_NAME, IGNORE_NAME, class_names
from nnunet_ext.imaging.profiles import ColourProfile
from nnunet_ext.models.training_features import UsualFeatures
from nnunet_ext.objects.cleanup import ClassCleanup, Cleanup
from nnunet_ext.objects.segmenter import Segmenter
from nnunet_ext.options.shared import CleanupOverrides
from nnunet_ext.recipes.schema import PredictionSettings
from nnunet_ext.slides.appearance import UsualAppearance
from nnunet_ext.slides.geometry import Resolution

if TYPE_CHECKING:
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

Byte = Annotated[int, Field(ge=0, le=255)]
Scheme = Literal[
    "RGBTo01Normalization", "ZScoreNormalization", "RescaleTo01Normalization", "NoNormalization", "CTNormalization"
]


class ModelCard(BaseModel):
    """What a model predicts and how its input is prepared. An export stores it as `model.json`.

    `labels` names each value of nnU-Net's mask. With `region_labels`, each output paints one of them. `cleanup` is the
    one that was chosen for the model, if any was, and it `lacks_cleanup` if it should have one. `colours` are those
    that its classes were drawn in, and `appearance` is that of its training images. Without their `colour_profile`,
    it gets every slide as stored.
    With `keep_ink`, its dataset was converted without the ink rule. `features` sums up files beside the weights, and
    is not stored.
    """

    format_version: Literal[3] = 3
    name: str
    dataset: str
    labels: dict[str, int]
    region_labels: list[int] | None = None
    mpp: tuple[PositiveFloat, PositiveFloat] | None
    patch_size: tuple[PositiveInt, PositiveInt]
    normalization: tuple[Scheme, Scheme, Scheme]
    normalize_without_black: list[bool]
    intensities: dict[str, dict[str, float]]
    mirror_axes: list[Literal[0, 1]]
    architecture: dict[str, Any]
    folds: list[str]
    has_borders: bool = False
    prediction: PredictionSettings = PredictionSettings()
    cleanup: Cleanup | None = None
    lacks_cleanup: bool = False
    colours: dict[str, tuple[Byte, Byte, Byte]] = {}
    appearance: UsualAppearance | None = None
    colour_profile: ColourProfile | None = None
    keep_ink: bool = False
    features: UsualFeatures | None = Field(None, exclude=True)

    @classmethod
    def from_stored(cls, content: Any) -> Self:
        """The card in an exported model's `model.json`, of any release."""
        if isinstance(content, dict) and content.get("format_version", 1) == 1:
            # Release 0.1.0 stored no `has_borders`, and gave borders only to GlaS. The key `int8` of release 0.2.0 is
            # ignored, since the whole weights lie beside the 8-bit graphs.
            labels = content.get("labels")
            is_glas = isinstance(labels, dict) and list(labels) == [BACKGROUND_NAME, "gland", BORDER_NAME]
            content = {"has_borders": is_glas} | content | {"format_version": 2}
        if isinstance(content, dict) and content["format_version"] == 2:
            content = content | {"format_version": 3}
        return cls.model_validate(content)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.cleanup and list(self.cleanup.classes) != self.class_names:
            raise ValueError("its clean-up is not for its classes")
        return self

    @property
    def class_names(self) -> list[str]:
        """The classes' names, without background and borders."""
        return class_names(self.labels, self.has_borders)

    @property
    def typed_cores(self) -> slice | None:
        """The outputs that are cores, if the network has one head for shapes and one for types."""
        arguments = self.architecture.get("arch_kwargs")
        return slice(1, len(self.classes)) if isinstance(arguments, dict) and arguments.get("types") else None

    @property
    def classes(self) -> dict[str, int]:
        """What each value means in a finished mask, which has no borders."""
        return dict(list(self.labels.items())[: 1 + len(self.class_names)])

    @property
    def shipped_cleanup(self) -> Cleanup:
        """The chosen clean-up, or else the default one, in square micrometres."""
        return (self.cleanup or Cleanup.of_specks(self.class_names, None)).in_micrometres(self.resolution)

    @property
    def cleanup_warning(self) -> str | None:
        """What to tell whoever uses a model that lacks its chosen clean-up."""
        if not self.lacks_cleanup:
            return None
        return (
            f"Warning: {self.name} has no clean-up that was chosen for its weights, so it gets thresholds of 0.5 and "
            "the default sizes, and its results can differ much from its report's. `nnunet-ext run` chooses one, on "
            "the machine that has its dataset. Zip or export the model after that."
        )

    @property
    def resolution(self) -> Resolution | None:
        return Resolution(*self.mpp) if self.mpp else None

    @property
    def output_labels(self) -> list[int]:
        """The label that each of the network's outputs stands for."""
        return self.region_labels or list(range(len(self.labels)))

    @property
    def class_outputs(self) -> list[int]:
        """As `output_labels`, without the borders."""
        return self.region_labels or list(self.classes.values())

    def keeps_ink(self, asked: bool | None) -> bool:
        """Whether nothing is left out as ink: as the user `asked`, or else as in its dataset."""
        return self.keep_ink if asked is None else asked

    def cleanup_as_asked(self, is_on: bool, overrides: CleanupOverrides, resolution: Resolution | None) -> Cleanup:
        """The shipped clean-up or none, with the user's `overrides`, for a model that works at `resolution`."""
        cleanup = self.shipped_cleanup if is_on else Cleanup.off(self.class_names)
        return cleanup.in_micrometres(resolution).overridden_by(overrides)

    def cleanup_in_pixels(self, cleanup: Cleanup, resolution: Resolution | None) -> Cleanup:
        """The clean-up for a mask at `resolution`, with an entry for every label, since regions can skip some."""
        by_label = {self.labels[name]: own for name, own in cleanup.in_pixels(resolution).classes.items()}
        labels = range(1, max(by_label) + 1)
        return Cleanup(classes={str(label): by_label.get(label, ClassCleanup()) for label in labels})

    def segmenter(self, cleanup: Cleanup | None) -> Segmenter:
        """What turns logits into a mask, given `cleanup_in_pixels`. With None, the most probable label wins."""
        cleanup = cleanup or self.cleanup_in_pixels(Cleanup.off(self.class_names), None)
        return Segmenter(cleanup, self.has_borders, self.region_labels)


def describe(
    plans: "PlansManager",
    configuration: dict[str, Any],
    description: dict[str, Any],
    mirror_axes: Sequence[Any] | None,
    trainer: str,
) -> ModelCard:
    """The card of what `trainer` makes of these plans and this dataset, with no fold yet."""
    labels = {name: value for name, value in description["labels"].items() if name != IGNORE_NAME}
    has_regions = any(isinstance(value, list) for value in labels.values())
    regions = description.get("regions_class_order") if has_regions else None
    if regions:
        names = [name for name in labels if name != BACKGROUND_NAME]
        labels = {BACKGROUND_NAME: 0} | dict(zip(names, regions, strict=True))
    recipe = our_section(plans.plans, "plans.json").get("recipes", {}).get(trainer, {})
    section = our_section(description, DESCRIPTION_FILE)
    return ModelCard(
        name=trainer,
        dataset=plans.dataset_name,
        labels=dict(sorted(labels.items(), key=lambda label: int(label[1]))),
        region_labels=regions,
        mpp=median_resolution(description),
        patch_size=configuration["patch_size"],
        normalization=configuration["normalization_schemes"],
        normalize_without_black=configuration["use_mask_for_norm"],
        intensities=plans.foreground_intensity_properties_per_channel,
        mirror_axes=list(mirror_axes or []),
        architecture=configuration["architecture"],
        folds=[],
        has_borders=has_borders(description),
        prediction=recipe.get("prediction", {}),
        colours=section.get("colours", {}),
        colour_profile=colour_profile(description),
        keep_ink=bool(section.get("settings", {}).get("keep_ink")),
    )
