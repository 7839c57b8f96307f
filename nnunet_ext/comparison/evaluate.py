"""`nnunet-ext evaluate`: metrics for any two folders of masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from nnunet_ext.comparison.options import EvaluateOptions
from nnunet_ext.datasets.format import DESCRIPTION_FILE
from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError, refuse_all, some_of
from nnunet_ext.evaluation import overlap
from nnunet_ext.evaluation.bootstrap import class_intervals, intervals
from nnunet_ext.evaluation.detection_scores import detection_summary
from nnunet_ext.evaluation.rules import Prediction, Rules
from nnunet_ext.evaluation.scoring import score_models
from nnunet_ext.evaluation.summary import FORMAT_VERSION, Summary, dice_by, number, summarise
from nnunet_ext.imaging.images import IMAGE_SUFFIXES
from nnunet_ext.imaging.mask_reader import MaskReader, mask_reader
from nnunet_ext.imaging.mask_survey import survey_image
from nnunet_ext.imaging.mask_values import SMEARED_FROM
from nnunet_ext.options.shared import MaskOptions
from nnunet_ext.runtime.progress import track
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.storage.files import visible_files, write_json
from nnunet_ext.storage.outputs import claim_file, read_our_json
from nnunet_ext.storage.pairing import bare_stem, subfolder

_LABEL_FOLDERS = ("labelsTr", "labelsTs", "gt_segmentations")


@dataclass(frozen=True)
class Evaluation:
    """The scores of a folder of masks, as fractions of 1. A class in neither mask has None or NaN.

    `figures` is the whole JSON file.
    """

    figures: Summary

    @property
    def pooled_dice(self) -> float | None:
        return self.figures["pooled"]["dice"]

    @property
    def mean_dice(self) -> float | None:
        """The mean of the cases' foreground Dice."""
        return self.figures["per_case"]["dice"]["mean"]

    @property
    def cases(self) -> pd.DataFrame:
        """A row for each `case`, with its foreground `dice`."""
        return pd.DataFrame(self.figures["dice_by"]["case"].items(), columns=["case", "dice"]).astype({"dice": float})

    @property
    def classes(self) -> pd.DataFrame:
        """A row for background and each class, by name, with its pooled `dice`, `iou`, `recall` and `precision`."""
        pooled = {name: figures["pooled"] for name, figures in self.figures["classes"].items()}
        return pd.DataFrame.from_dict(pooled, orient="index", dtype=float)

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.figures["warnings"])
        if extra := self.figures["predictions_without_reference"]:
            warnings.append(f"These predictions have no reference and are not scored: {some_of(extra)}.")
        return warnings


def evaluate(options: EvaluateOptions) -> Evaluation:
    """Scores a folder of masks against a folder of reference masks with the same names.

    Without a resolution, distances and `tolerance` are in pixels.
    """
    if options.json_file:
        claim_file(options.json_file, lambda file: read_our_json(file, "cases", "patients"))
    figures = _figures(options)
    if options.json_file:
        write_json(options.json_file, figures)
    return Evaluation(figures)


def _figures(options: EvaluateOptions) -> Summary:
    """Where `reference` is a dataset's folder of labels, its classes, patients, resolutions and instances are used."""
    predicted, reference, mpp = options.predicted, options.reference, options.mpp
    folder = reference.resolve()
    dataset = _dataset_in(folder.parent) if folder.name in _LABEL_FOLDERS else None
    sampled = {case for case, row in dataset.manifest.items() if row["role"] != "grid"} if dataset else set()
    truths = {key: path for key, path in _masks_in(reference).items() if path.stem not in sampled}
    of_objects, of_types = _typed_folders(predicted)
    guesses, objects = _masks_in(of_types or predicted), _masks_in(of_objects) if of_objects else {}
    missing = [
        FileError(path, f"has no prediction in {place}")
        for place, found in ((of_types or predicted, guesses), (of_objects, objects))
        for key, path in truths.items()
        if place and key not in found
    ]
    refuse_all("A score without these cases would mislead. Predict them, or take them out of REF:", missing)

    known = {case.labels: case for case in dataset.references} if dataset and dataset.manifest else {}
    references = [
        known.get(folder / path.name) or Reference(path.stem, path, path.stem, path.stem) for path in truths.values()
    ]
    if mpp is not None:
        references = [replace(case, resolution=Resolution(mpp, mpp)) for case in references]
    if objects and (options.instances or not all(case.instances for case in references)):
        raise FileError(
            predicted,
            "holds objects with types. Give as REF the labelsTr or labelsTs of a dataset with instance masks, which "
            "`convert patches --instances` makes, and leave out --instances here.",
        )
    files = {
        case.name: Prediction(str(guesses[key]), instances=str(objects[key]) if objects else None)
        for case, key in zip(references, truths, strict=True)
    }

    described = dataset or _dataset_in(predicted)
    masks = _reader(list(truths.values()), [guesses[key] for key in truths], options, described)
    if options.instances:
        references = [replace(case, instances=case.labels) for case in references]
    has_borders = bool(described and described.has_borders and masks.labels == described.labels)
    rules = Rules.for_cases(masks.labels, references, options.tolerance, masks, has_borders, dataset if known else None)
    (scores,) = score_models(references, [files], rules)
    by_case = zip(files, map(number, overlap.foreground_dice(scores.counts)), strict=True)
    return {
        "format_version": FORMAT_VERSION,
        **summarise(scores, rules),
        "intervals": intervals(scores) | {"classes": class_intervals(scores, rules.class_names[1:])},
        **detection_summary(scores, rules),
        "dice_by": {"case": dict(by_case), "slide": dice_by("slide", scores), "patient": dice_by("patient", scores)},
        "predictions_without_reference": [path.name for key, path in guesses.items() if key not in truths],
        "warnings": masks.warnings,
    }


def _typed_folders(folder: Path) -> tuple[Path, Path] | tuple[None, None]:
    """The folders `masks` and `types`, if the prediction is of objects with types."""
    objects, types = subfolder(folder, "masks"), subfolder(folder, "types")
    return (objects, types) if objects and types else (None, None)


def _dataset_in(folder: Path) -> RawDataset | None:
    return RawDataset(folder) if (folder / DESCRIPTION_FILE).exists() else None


def _masks_in(folder: Path) -> dict[str, Path]:
    masks: dict[str, Path] = {}
    for path in visible_files(folder, IMAGE_SUFFIXES):
        if (first := masks.setdefault(bare_stem(path), path)) != path:
            raise FileError(path, f"is of the same case as {first.name}. Keep only one mask a case in the folder.")
    if not masks:
        raise FileError(folder, "holds no PNG, TIFF or BMP mask. Check the path.")
    return masks


def _reader(
    truths: Sequence[Path], guesses: Sequence[Path], options: MaskOptions, dataset: RawDataset | None
) -> MaskReader:
    surveys = {path: survey_image(path)[0] for path in track([*truths, *guesses], "Checking masks")}
    highest = max(value for survey in surveys.values() for value in survey.palette or survey.values)
    unnamed = {}
    if dataset:
        unnamed = {value: name for name, value in dataset.labels.items()}
    elif 1 < highest < SMEARED_FROM and not options.instances:
        unnamed = {value: f"class_{value}" for value in range(1, highest + 1)}
    # A binary prediction is scored by its connected areas.
    masks = mask_reader(options, surveys, unnamed, may_be_binary=set(guesses) - set(truths))
    refuse_all("These masks cannot be scored:", masks.problems)
    return masks
