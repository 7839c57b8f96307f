"""The one `segment` command that would give a folder's results, however many runs made them."""

import shlex
from pathlib import Path

from nnunet_ext.objects.cleanup import ClassCleanup
from nnunet_ext.options.shared import CleanupOverrides
from nnunet_ext.segmentation.options import SegmentOptions
from nnunet_ext.segmentation.record import Record
from nnunet_ext.segmentation.tasks import Method

_AS_REMEMBERED = ("patient_pattern", "tumour", "stroma", "lymph_nodes", "camelyon16", "keep_ink", "margin")
_PLACEHOLDERS = {
    "groups": "PATIENTS",
    "regions": "REGIONS",
    "tissue": "TISSUE",
    "within": "COMPARTMENTS",
    "annotations": "ANNOTATIONS",
}


def equivalent_command(record: Record, method: Method) -> str:
    """Words in capitals stand for the paths. Options that only add files or change the speed are left out."""
    tables = record.tables
    values: dict[str, object] = {"output": "RESULTS"} | {name: getattr(tables, name) for name in _AS_REMEMBERED}
    values |= {name: word for name, word in _PLACEHOLDERS.items() if getattr(tables, name)}
    for files in (tables.tissue, tables.regions, tables.annotations):
        values |= files.reading.model_dump(exclude_defaults=True) if files else {}
    if tables.annotations:
        values["distinct_patients"] = tables.annotations.distinct_patients
    if outlines := next((entry.outlines for entry in record.slides if entry.outlines), None):
        reading = {name: getattr(outlines, name) for name in ("objects", "cells", "origin", "confirmed")}
        values |= {"outlines": "OUTLINES"} | {name: value for name, value in reading.items() if value}
    else:
        values |= {"model": "MODEL"} | _prediction(method) | _cleanup(method)
    return shlex.join(["nnunet-ext", "segment", "SLIDES", *SegmentOptions.flags_for(values)])


def differences_between_runs(record: Record) -> list[str]:
    """What some slides keep from an earlier run, or lack, so that no one command says it of them all."""
    tables, slides = record.tables, [entry for entry in record.slides if entry.state == "done"]
    # A run refuses a slide that it is given without a reference, unless Camelyon16 has withdrawn it.
    lacks_one = bool(tables.annotations) and not tables.camelyon16 and not all(each.has_reference for each in slides)
    table = tables.groups if isinstance(tables.groups, Path) else None
    drawn = [files for files in (tables.tissue, tables.regions, tables.annotations) if files]
    differs = {
        "patients": any(entry.patients and entry.groups != table for entry in slides),
        "regions": any(entry.regions != tables.regions for entry in slides),
        "tissue outlines": any(entry.tissue not in (None, tables.tissue) for entry in slides),
        "outlines": len({entry.outlines for entry in slides if entry.outlines}) > 1,
        "annotations": lacks_one or any(entry.annotations != tables.annotations for entry in slides),
        "annotation frames": len({files.reading.origin for files in drawn}) > 1,
    }
    return [name for name, is_so in differs.items() if is_so]


def _prediction(method: Method) -> dict[str, object]:
    card = method.card
    values: dict[str, object] = {"folds": ",".join(card.folds), "exact": method.exact}
    if method.mpp != card.resolution:
        values["model_mpp"] = f"{method.mpp.x:.10g}x{method.mpp.y:.10g}"
    # Spelling out what the model has anyway could add up to nnU-Net's own settings, which turn the clean-up off.
    for name in ("overlap", "mirror"):
        if method.as_nnunet or getattr(method, name) != getattr(card.prediction, name):
            values[name] = getattr(method, name)
    return values


def _cleanup(method: Method) -> dict[str, object]:
    """Only what differs from the clean-up that the other options give."""
    default = method.card.cleanup_as_asked(not method.as_nnunet, CleanupOverrides(), method.mpp)
    if method.cleanup.is_off and not default.is_off:
        return {"cleanup": False}
    return {
        key: tuple(
            f"{name}={getattr(settings, key):.10g}"
            for name, settings in method.cleanup.classes.items()
            if getattr(settings, key) != getattr(default.classes[name], key)
        )
        for key in ClassCleanup.model_fields
    }
