"""Replaces what a recipe leaves to the data or to the hub. The plans keep what was found, so it is found once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash, has_borders, our_section
from nnunet_ext.errors import UserError
from nnunet_ext.imaging.label_names import IGNORE_NAME, class_names
from nnunet_ext.networks.encoders import hub
from nnunet_ext.networks.encoders.catalogue import pathology_encoder
from nnunet_ext.objects import sizes
from nnunet_ext.objects.borders import Mask
from nnunet_ext.recipes.loading import for_objects
from nnunet_ext.recipes.schema import Recipe
from nnunet_ext.storage.hub import hub_repository
from nnunet_ext.trainers.freshness import REFERENCE_FOLDER
from nnunet_ext.trainers.plans import Json, plans_section

_LARGEST_SCALE = 4
# In pixels: four of a ViT's tokens. Nuclei at 40x are about half as wide.
_LARGE_DIAMETER = 64
_SMALLEST_WORKING_SIDE = 128
_MAX_BATCH_GROWTH = 4
_PATCH_STEP = 16
_PAPERS_WEIGHT = 5.0
_CONSISTENCY_WEIGHT = 2.0
# At this rate, batches of 12 crops of 256 pixels show each pixel 200 times. On GlaS, more than 180 gained nothing.
_PIXELS_A_STEP = 4000
_MIN_STEPS, _MAX_STEPS = 1250, 10_000
_MAX_EPOCHS = 40


@dataclass(frozen=True)
class LabelSurvey:
    """What the training labels look like, in pixels. `case_side` is the median of the cases' shorter sides."""

    object_diameter: float
    case_side: int
    foreground_share: float


class Findings:
    """Looks things up in the labels or on the hub, once each. `found` is what the plans are to keep."""

    def __init__(self, plans: Json, dataset_json: Json) -> None:
        self._plans, self._dataset_json = plans, dataset_json
        self.found: Json = dict(plans_section(plans).get("found", {}))

    @property
    def labels(self) -> LabelSurvey:
        if "labels" not in self.found:
            self.found["labels"] = asdict(_survey(self._plans, self._dataset_json))
        return LabelSurvey(**self.found["labels"])

    @property
    def classes_with_borders(self) -> int:
        """How many classes have a core and a border. That is all of them or none."""
        return len(class_names(_label_values(self._dataset_json), True)) if has_borders(self._dataset_json) else 0

    @cached_property
    def pixels(self) -> tuple[int, int]:
        """The labelled and the ignored pixels of all training cases. A large dataset's are estimated from a sample."""
        files = _label_files(self._plans, self._dataset_json)
        sample, outputs = sizes.surveyed(files), len(class_names(_label_values(self._dataset_json), False))
        counts = np.array([(np.count_nonzero(mask <= outputs), mask.size) for mask in _masks(self._plans, sample)])
        labelled, every = (counts.sum(0) * len(files) // len(sample)).tolist()
        return labelled, every - labelled

    @property
    def is_mostly_unlabelled(self) -> bool:
        if IGNORE_NAME not in self._dataset_json["labels"]:
            return False
        # Under the data's hash, since a fine-tuned model takes over the findings of the one that it starts from.
        key = f"is_mostly_unlabelled:{data_hash(self._dataset_json)}"
        if key not in self.found:
            labelled, ignored = self.pixels
            self.found[key] = ignored > labelled
        return bool(self.found[key])

    def hub_arguments(self, repository: str) -> Json:
        """The network's keys that a model on the hub publishes."""
        key = f"hf-hub:{repository}"
        if key not in self.found:
            self.found[key] = hub.arguments_of(repository)
        return dict(self.found[key])


def _label_values(dataset_json: Json) -> dict[str, int]:
    return {name: int(value) for name, value in dataset_json["labels"].items()}


def _label_files(plans: Json, dataset_json: Json) -> list[Path]:
    folder = folders.root(folders.PREPROCESSED) / str(plans["dataset_name"]) / REFERENCE_FOLDER
    return sorted(folder.glob(f"[!.]*{dataset_json['file_ending']}"))


def _masks(plans: Json, files: Sequence[Path]) -> Iterator[Mask]:
    reader = PlansManager(plans).image_reader_writer_class()
    for file in files:
        yield from reader.read_seg(str(file))[0][0].astype(np.uint8)


def _survey(plans: Json, dataset_json: Json) -> LabelSurvey:
    labels = _label_values(dataset_json)
    classes, with_borders = len(class_names(labels, has_borders(dataset_json))), len(class_names(labels, False))
    settings = our_section(dataset_json, DESCRIPTION_FILE).get("settings", {})
    has_strokes = settings.get("reading", {}).get("unlabelled") == "ignore"
    areas, sides = [], []
    foreground = counted = 0
    for mask in _masks(plans, sizes.surveyed(_label_files(plans, dataset_json))):
        # Cores stand for their objects, since borders would join those that touch.
        objects = sizes.connected_areas(mask * (mask <= classes))
        areas.append(sizes.areas_around_strokes(objects) if has_strokes else sizes.areas_of(objects))
        sides.append(min(mask.shape))
        foreground += int(np.count_nonzero((mask > 0) & (mask <= with_borders)))
        counted += int(np.count_nonzero(mask <= with_borders))
    diameter = sizes.typical_diameter(np.concatenate(areas))
    return LabelSurvey(round(diameter, 1), int(np.median(sides)), round(foreground / max(counted, 1), 4))


def for_labels(recipe: Recipe, findings: Findings) -> Recipe:
    """`recipe` with the keys that it has for objects of the labels' size."""
    if not recipe.depends_on_objects:
        return recipe
    return for_objects(recipe, "large" if findings.labels.object_diameter >= _LARGE_DIAMETER else "small")


def configured(recipe: Recipe, findings: Findings) -> Recipe:
    """`recipe` with values in place of every "auto" and `hf-hub:` name."""
    recipe = for_labels(recipe, findings)
    network = _with_hub_arguments(recipe.network, findings)
    changes = {}
    if str(network.get("scale")).lower() == "auto":
        network["scale"] = working_scale(findings.labels, recipe.working_diameter)
    for key, min_classes in (("depth", 1), ("types", 2)):
        if str(network.get(key)).lower() == "auto":
            network[key] = findings.classes_with_borders >= min_classes
        elif network.get(key) is True and not findings.classes_with_borders:
            raise UserError(f"network.{key} needs the objects' borders. Convert with --borders, or set it to false.")
    scale = network.get("scale")
    # Any other value is refused when the network's keys are checked.
    scale = scale if type(scale) is int and scale > 0 else 1
    if recipe.epochs == "auto":
        changes["epochs"] = automatic_epochs(recipe, findings.pixels[0] / scale**2)
    if recipe.patch_size == "auto":
        side = patch_side(findings.labels, recipe.working_patch_size, scale)
        changes["patch_size"] = side
        if recipe.batch_size != "planned":
            # Small cases get smaller patches, and more of them for the same work.
            more = min((recipe.working_patch_size * scale / side) ** 2, _MAX_BATCH_GROWTH)
            changes["batch_size"] = max(recipe.batch_size, int(recipe.batch_size * more))
    loss = recipe.loss
    if loss.foreground_weight == "auto":
        loss = loss.model_copy(update={"foreground_weight": foreground_weight(findings.labels.foreground_share)})
    if loss.consistency == "auto":
        loss = loss.model_copy(update={"consistency": _CONSISTENCY_WEIGHT if findings.is_mostly_unlabelled else 0.0})
    return recipe.model_copy(update={**changes, "network": network, "loss": loss})


def _with_hub_arguments(network: Json, findings: Findings) -> Json:
    name = str(network.get("encoder"))
    repository = hub_repository(name)
    if repository is None or pathology_encoder(name):
        return dict(network)
    published = findings.hub_arguments(repository)
    options = network.get("encoder_options", {})
    merged = published["encoder_options"] | options if isinstance(options, dict) else options
    return published | network | {"encoder": published["encoder"], "encoder_options": merged}


def working_scale(labels: LabelSurvey, working_diameter: float) -> int:
    """By how much images are shrunk to bring the objects to `working_diameter`, as long as enough of a case is left."""
    wanted = round(labels.object_diameter / working_diameter)
    return max(1, min(wanted, labels.case_side // _SMALLEST_WORKING_SIDE, _LARGEST_SCALE))


def patch_side(labels: LabelSurvey, working_patch: int, scale: int) -> int:
    """The side of an automatic patch, which fits inside a typical case."""
    step = _PATCH_STEP * scale
    return max(2 * step, min(working_patch * scale, labels.case_side // step * step))


def automatic_epochs(recipe: Recipe, working_pixels: float) -> int:
    """The number of epochs that suits so many labelled pixels, counted at the working scale."""
    if recipe.minutes or recipe.iterations_per_epoch == "pass":
        # The time or the data then sizes each epoch.
        return _MAX_EPOCHS
    steps = min(max(working_pixels / _PIXELS_A_STEP, _MIN_STEPS), _MAX_STEPS)
    return min(math.ceil(steps / recipe.iterations_per_epoch), _MAX_EPOCHS)


def foreground_weight(share: float) -> float:
    """The foreground's weight in the loss: from 1, where it is common, to HT-Net's 5 for rare tumour."""
    return round(min(max(math.sqrt((1 - share) / max(share, 1e-9)), 1.0), _PAPERS_WEIGHT), 2)
