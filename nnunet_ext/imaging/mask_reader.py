"""From what a user says of a folder of whole-image masks to their labels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import FileError, UserError, some_of
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.imaging.images import decode_mask
from nnunet_ext.imaging.label_names import BACKGROUND_NAME, IGNORE_NAME, MAX_CLASSES
from nnunet_ext.imaging.mask_legend import Legend, classes_in_order, fit_legend, split_labels
from nnunet_ext.imaging.mask_objects import binary_mask, may_be_one_large_object, pieces_by_value, refuse_shared_values
from nnunet_ext.imaging.mask_survey import MaskSurvey
from nnunet_ext.imaging.mask_values import parse_value
from nnunet_ext.options.shared import MaskOptions
from nnunet_ext.runtime.progress import track
from nnunet_ext.storage.names import class_key


@dataclass(frozen=True)
class MaskReader:
    """Reads a cohort's masks as labels. `labels` is nnU-Net's mapping, and `problems` are the masks it cannot read."""

    legend: Legend
    labels: dict[str, int]
    problems: list[FileError]
    warnings: list[str]

    def read(self, path: Path) -> NDArray[np.uint8]:
        """One mask's labels, as (height, width)."""
        return self._labels_of(self.legend.values(path, *decode_mask(path)))

    def _labels_of(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        return self.legend.numbered(values, {"skip": 0, **self.labels})

    def with_objects_checked(self, paths: Collection[Path], may_be_binary: Collection[Path]) -> "MaskReader":
        """Adds a problem for each mask whose values are not one an object, and names those with objects in pieces."""
        problems = list(self.problems)
        in_pieces, doubtful = [], []
        numbered = 0
        for path in track(paths, "Checking objects"):
            values = self.legend.values(path, *decode_mask(path))
            pieces = pieces_by_value(values, self._labels_of(values) == 1)
            if len(pieces) == 1 and path in may_be_binary:
                continue
            numbered += len(pieces) > 1 and path not in may_be_binary
            in_pieces += [path.name for own in pieces.values() if len(own) > 1]
            height, width = values.shape
            if may_be_one_large_object(pieces, width, height):
                doubtful.append(binary_mask(path, pieces))
                continue
            try:
                refuse_shared_values(path, pieces, width, height)
            except FileError as problem:
                problems.append(problem)
        # Only the other masks can tell whether those are binary.
        if len(doubtful) >= numbered:
            problems += doubtful
        warning = (
            f"{len(in_pieces)} objects are in several pieces of one value, and count once each: "
            f"see {some_of(dict.fromkeys(in_pieces))}."
        )
        return replace(self, problems=problems, warnings=[*self.warnings, warning] if in_pieces else self.warnings)


def mask_reader(
    options: MaskOptions,
    surveys: Mapping[Path, MaskSurvey],
    unnamed: Mapping[int, str] | None = None,
    may_be_binary: Collection[Path] = (),
) -> MaskReader:
    """Checks the masks against the options, and returns their reader. `unnamed` names the values if the user did not.

    With `instances`, only the masks in `may_be_binary` can have a single value for all their objects.
    """
    labelled, names = split_labels(options.labels, options.mask_labels)
    classes = ClassMap.parse(options.labels, mask_options=options.mask_labels) if labelled else None
    if classes:
        _refuse_idle_labels(classes, names.values())
        names = classes.legend_names(classes.mask_meanings)
    elif not names:
        names = dict(unnamed or {})
    if "roi" in names.values():
        raise UserError("A region of interest is for slides. Mark what lies outside it as ignore.")
    fitted = fit_legend(surveys, names, options.instances)
    labels = (classes or _classes_of(fitted.legend)).labels(with_ignore=IGNORE_NAME in names.values())
    reader = MaskReader(fitted.legend, labels, fitted.problems, fitted.warnings)
    if not options.instances:
        return reader
    refused = {problem.path for problem in fitted.problems}
    return reader.with_objects_checked([path for path in surveys if path not in refused], may_be_binary)


def _classes_of(legend: Legend) -> ClassMap:
    names = [legend.others] if legend.others else classes_in_order(legend.names)
    if not 1 <= len(names) <= MAX_CLASSES:
        raise UserError(f"--label names {len(names)} classes besides background and ignore. Name 1 to {MAX_CLASSES}.")
    return ClassMap({}, tuple(names))


def _refuse_idle_labels(classes: ClassMap, value_names: Collection[str]) -> None:
    """Masks have no outlines, so a `--label` does nothing unless it names a value or a class."""
    known = set(map(class_key, [*classes.class_names, *value_names]))
    for name, meaning in classes.stated.items():
        means_itself = class_key(name) == (meaning or BACKGROUND_NAME)
        if parse_value(name) is None and class_key(name) not in known and not means_itself:
            raise UserError(
                f"--label {name}={meaning} would do nothing: '{name}' is no value of a mask. "
                "Write a whole number (255 or -1) or a colour (#ff0000) in its place, or leave it out."
            )
