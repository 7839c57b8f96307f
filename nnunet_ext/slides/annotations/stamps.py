"""The marks that `segment` leaves on its outlines: one in the name, and one that tells whether they were changed.

QuPath clears an object's measurements on every edit and keeps its name, and ASAP keeps nothing but the name.
Editors round coordinates and may start an outline at another vertex, so a stamp holds its area and class, not a hash.
"""

import math
import re
import zlib
from collections.abc import Container, Mapping
from typing import Any

from shapely.geometry.base import BaseGeometry

from nnunet_ext.slides.annotations.shapes import Draft
from nnunet_ext.storage.names import match_key

RESEARCH_ONLY = "For research, not for diagnosis."
OBJECT_ID, DRAFT_AREA, DRAFT_CLASS, PEAK = "nnunet-ext ID", "Draft area px", "Draft class", "Peak probability"
RUN_DIGITS = 4
# Release 0.2.0 named no run, and only ASAP's names have the class and the area.
_IN_NAME = re.compile(rf"\(draft(?: (?P<run>[0-9a-f]{{{RUN_DIGITS}}}))?(?: (?P<code>\d+) (?P<area>\d+\.\d))?\)")


def class_code(name: str) -> int:
    """A number for a class's name, small enough for the 32-bit floats of QuPath's measurements."""
    return zlib.crc32(match_key(name).encode()) % 2**20


def stamp_for_qupath(run: str) -> str:
    """The stamp that follows an outline's number in its name. `run` tells the results of one slide apart."""
    return f"(draft {run})"


def stamp_for_asap(run: str, name: str, area: float) -> str:
    """The stamp in the name of an outline for ASAP, which also holds its class and area."""
    return f"(draft {run} {class_code(name)} {area:.1f})"


def run_of(title: str) -> str:
    """The run of `segment` that an outline's name tells of, or nothing."""
    stamp = _IN_NAME.search(title)
    return (stamp and stamp["run"]) or ""


def state_in_geojson(measurements: Any, title: str, name: str, geometry: BaseGeometry) -> Draft | None:
    """Whether a feature is an unchanged or a changed draft, by its measurements or else its name. None if neither."""
    if isinstance(measurements, list):
        measurements = {entry.get("name"): entry.get("value") for entry in measurements if isinstance(entry, dict)}
    if not isinstance(measurements, Mapping) or not is_measured_by_us(measurements):
        return state_in_name(title, name, geometry)
    if DRAFT_AREA not in measurements:
        # Release 0.1.0 stored no area.
        return "unchanged"
    # QuPath rounds coordinates to 0.01 pixels, and measurements to 32 bits.
    tolerance = max(math.sqrt(geometry.length) / 2, geometry.length / 100)
    has_same_area = math.isclose(geometry.area, measurements[DRAFT_AREA], rel_tol=1e-6, abs_tol=tolerance)
    return "unchanged" if has_same_area and measurements.get(DRAFT_CLASS) == class_code(name) else "changed"


def is_measured_by_us(measurements: Container[str]) -> bool:
    """Whether a feature has any of the measurements that `segment` writes."""
    return any(key in measurements for key in (OBJECT_ID, DRAFT_AREA, PEAK))


def state_in_name(title: str, name: str, geometry: BaseGeometry) -> Draft | None:
    """Whether an outline is an unchanged or a changed draft, by the stamp in its `title`. None without a stamp."""
    stamp = _IN_NAME.search(title)
    if not stamp or not (stamp["run"] or stamp["area"]):
        return None
    if not stamp["area"]:
        return "changed"
    # ASAP saves only six digits of a coordinate.
    has_same_area = math.isclose(geometry.area, float(stamp["area"]), abs_tol=geometry.length / 3)
    return "unchanged" if has_same_area and int(stamp["code"]) == class_code(name) else "changed"
