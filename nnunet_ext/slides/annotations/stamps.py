"""The marks that `segment` leaves on its outlines, by which one that nobody has changed is known again.

Editors round coordinates and may start an outline at another vertex, so a stamp holds its area and class, not a hash.
"""

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from nnunet_ext.slides.annotations.shapes import Draft
from nnunet_ext.storage.names import match_key

RESEARCH_ONLY = "For research, not for diagnosis."
# Measurements, since QuPath keeps those of every kind of object.
OBJECT_ID, DRAFT_AREA, DRAFT_CLASS, PEAK = "nnunet-ext ID", "Draft area px", "Draft class", "Peak probability"


def class_code(name: str) -> int:
    """Small enough for the 32-bit floats in which QuPath keeps a detection's measurements."""
    return zlib.crc32(match_key(name).encode()) % 2**20


def state_in_geojson(measurements: Any, name: str, geometry: BaseGeometry) -> Draft | None:
    if isinstance(measurements, list):
        measurements = {each.get("name"): each.get("value") for each in measurements if isinstance(each, dict)}
    if not isinstance(measurements, Mapping):
        return None
    if DRAFT_AREA in measurements:
        has_same_area = math.isclose(geometry.area, measurements[DRAFT_AREA], abs_tol=math.sqrt(geometry.length) / 2)
        return "unchanged" if has_same_area and measurements.get(DRAFT_CLASS) == class_code(name) else "changed"
    if PEAK in measurements:
        # Release 0.1.0 left no stamp, but its outlines ran along pixel edges.
        corners, ring_of = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(geometry)), return_index=True)
        is_slanted = (np.diff(corners, axis=0) != 0).all(axis=1) & (np.diff(ring_of) == 0)
        return "changed" if is_slanted.any() else "unchanged"
    return None


def stamp_for_asap(name: str, area: float) -> str:
    """ASAP keeps nothing but an outline's name, which this goes after."""
    return f"(draft {class_code(name)} {area:.1f})"


def state_in_asap(title: str, name: str, geometry: BaseGeometry) -> Draft | None:
    if not (stamp := re.search(r"\(draft (\d+) (\d+\.\d)\)$", title)):
        return None
    # ASAP saves only six digits of a coordinate.
    has_same_area = math.isclose(geometry.area, float(stamp[2]), abs_tol=geometry.length / 3)
    return "unchanged" if has_same_area and int(stamp[1]) == class_code(name) else "changed"
