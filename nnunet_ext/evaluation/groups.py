"""What a set's cases are grouped into for its intervals, and so what a report may call those groups."""

from collections.abc import Sequence
from typing import Literal

from nnunet_ext.datasets.raw import RawDataset, Reference

Group = Literal["patient", "slide", "image"]


def group_of_cases(cases: Sequence[Reference]) -> Group:
    """Where nobody named a case's patient, its slide stands in, and where it has no slide, the case itself."""
    if any(case.patient != case.slide for case in cases):
        return "patient"
    return "slide" if len({case.slide for case in cases}) < len(cases) else "image"


def group_of_dataset(dataset: RawDataset) -> Group:
    """A paper's protocol splits by case even where the patients are known, as GlaS's always are."""
    if dataset.section.get("grouped_by") == "patient" or dataset.settings.get("converter") == "glas":
        return "patient"
    group = group_of_cases(dataset.references)
    return "slide" if group == "image" and dataset.is_tiled else group
