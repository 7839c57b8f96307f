"""`nnunet_ext.evaluate`."""

from dataclasses import dataclass

import pandas as pd

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import Pairs, PathLike
from nnunet_ext.comparison.evaluate import evaluate_folders
from nnunet_ext.errors import some_of
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.mask_options import MaskOptions
from nnunet_ext.storage.files import write_json
from nnunet_ext.storage.outputs import claim_file, json_signature


@dataclass(frozen=True)
class Evaluation:
    """Scores are fractions of 1, and None or NaN for a class in neither mask. `figures` is the whole JSON file."""

    figures: Summary

    @property
    def pooled_dice(self) -> float | None:
        return self.figures["pooled"]["dice"]

    @property
    def mean_dice(self) -> float | None:
        """Over cases."""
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


def evaluate(
    predicted: PathLike,
    reference: PathLike,
    *,
    json_file: PathLike | None = None,
    labels: Pairs = None,
    label: Pairs = None,
    instances: bool = False,
    mpp: float | None = None,
    tolerance: float | None = None,
) -> Evaluation:
    """Scores a folder of masks against a folder of reference masks with the same names.

    `mpp` is their resolution in micrometres per pixel. Without one, distances and `tolerance` are in pixels.
    """
    file = arguments.as_optional_path(json_file)
    if file:
        claim_file(file, json_signature("cases", "patients"))
    legend = MaskOptions(arguments.as_pairs(labels), arguments.as_pairs(label), instances)
    figures = evaluate_folders(arguments.as_path(predicted), arguments.as_path(reference), legend, mpp, tolerance)
    if file:
        write_json(file, figures)
    return Evaluation(figures)
