"""GeoJSON from QuPath, HALO and other tools."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.colours import Colour, as_colour
from nnunet_ext.options.shared import CellPart, ObjectKind
from nnunet_ext.slides.annotations.shapes import (
    MAX_NESTING,
    NO_AREA,
    UNCLASSIFIED,
    Annotations,
    Shape,
    is_island,
    open_line,
    outline,
)
from nnunet_ext.slides.annotations.stamps import is_measured_by_us, run_of, state_in_geojson

_KINDS = (*get_args(ObjectKind), "root")
# QuPath's names for them, since version 0.3 and before.
_KIND_NAMES = {kind: kind for kind in _KINDS} | {"tmacore": "core", "tma_core": "core"}
_KIND_NAMES |= {f"path{kind}object": kind for kind in _KINDS} | {"tmacoreobject": "core"}
_CLASS_KEYS = ("classification", "label", "class", "class_name", "classname", "category", "name")
BOOKKEEPING_KEY = re.compile(r"id$|color|colour|date|time|created|modified|user|author|descr|comment|object_?type")


@dataclass(frozen=True)
class _Part:
    """One polygon or line of a feature. `winding` is 1 or -1 for a closed line, and 0 for anything else."""

    name: str
    geometry: BaseGeometry
    winding: int = 0
    feature: int = 0


def read_geojson(text: str, kinds: Collection[str] = (), cells: CellPart | None = None) -> Annotations:
    """Reads the features of the `kinds` that count: by default annotations or, in a file without any, all others.

    The small objects that `segment` wrote as detections count wherever annotations do. A cell is read whole, unless
    `cells` asks for nuclei.
    """
    root = json.loads(text)
    members = root if isinstance(root, list) else [root]
    features = [feature for feature in _features(members, depth=0) if kind_of_feature(feature) != "root"]
    kind_of = list(map(kind_of_feature, features))
    counted = set(kinds) or ({"annotation"} if "annotation" in kind_of else set(kind_of))
    annotations = Annotations(origin="bounds")
    parts: list[_Part] = []
    for number, (feature, name) in enumerate(zip(features, _class_names(features), strict=True)):
        if kind_of[number] in counted or ("annotation" in counted and is_ours(feature)):
            geometry = feature.get("geometry", feature)
            if nucleus := feature.get("nucleusGeometry"):
                annotations.cells_with_nuclei += 1
                geometry = nucleus if cells == "nuclei" else geometry
            elif cells == "nuclei" and kind_of[number] == "cell":
                annotations.cells_without_nuclei += 1
                annotations.passed_over.append(name or UNCLASSIFIED)
                continue
            parts += (replace(part, feature=number) for part in parts_of(name, geometry, depth=0))
            annotations.note_colour(name, class_colour(feature))
        else:
            annotations.passed_over.append(name or UNCLASSIFIED)
            if kind_of[number] == "annotation":
                areas = parts_of(name, feature.get("geometry", feature), depth=0)
                annotations.frames += (Shape(name, part.geometry) for part in areas if part.geometry.area)
    for part in _with_holes(parts):
        properties = properties_of(features[part.feature])
        title = as_name(properties.get("name"))
        draft = state_in_geojson(properties.get("measurements"), title, part.name, part.geometry)
        annotations.add(
            part.name,
            part.geometry,
            title=title,
            feature=part.feature,
            draft=draft,
            is_core=kind_of[part.feature] == "core",
            is_missing=_is_missing(properties),
        )
    return annotations


def properties_of(feature: dict[str, Any]) -> dict[str, Any]:
    """With their keys in lower case."""
    return {key.lower(): value for key, value in (feature.get("properties") or {}).items()}


def _features(members: list[Any], depth: int) -> Iterator[dict[str, Any]]:
    """With the children that QuPath nests in them."""
    _refuse_depth(depth)
    for member in members:
        if "features" in member:
            yield from _features(member["features"], depth + 1)
        elif {"geometry", "coordinates", "geometries"} & set(member):
            yield member
            properties = properties_of(member)
            children = properties.get("childobjects") or properties.get("children")
            yield from _features(children if isinstance(children, list) else [], depth + 1)
        else:
            raise ValueError("it is JSON, but not GeoJSON features")


def _refuse_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels")


def kind_of_feature(feature: dict[str, Any], default: str = "annotation") -> str:
    """Its kind among QuPath's objects, or the `default` if it does not say."""
    properties = properties_of(feature)
    stated = properties.get("objecttype") or properties.get("object_type") or feature.get("id")
    return _KIND_NAMES.get(str(stated).lower(), "cell" if feature.get("nucleusGeometry") else default)


def _is_missing(properties: dict[str, Any]) -> bool:
    """QuPath writes true or false, which GIS tools may turn into text or a number."""
    stated = properties.get("ismissing") or False
    text = str(stated).lower()
    if text not in ("true", "1", "1.0", "false", "0"):
        raise ValueError(f"a core's isMissing is {stated!r}, and not true or false")
    return text not in ("false", "0")


def is_ours(feature: dict[str, Any]) -> bool:
    """Whether `segment` wrote it."""
    properties = properties_of(feature)
    return is_measured_by_us(properties.get("measurements") or ()) or bool(run_of(as_name(properties.get("name"))))


def class_colour(feature: dict[str, Any]) -> Colour | None:
    """The colour of its class in QuPath."""
    stated = properties_of(feature).get("classification")
    return as_colour(stated.get("color", stated.get("colorRGB"))) if isinstance(stated, dict) else None


def _class_names(features: Sequence[dict[str, Any]]) -> list[str]:
    """Each feature's class. Features without one go by any other text that differs, so as not to merge unseen."""
    every = list(map(properties_of, features))
    names = [next(filter(None, (as_name(properties.get(key)) for key in _CLASS_KEYS)), "") for properties in every]
    texts: dict[str, set[str]] = {}
    for properties, name in zip(every, names, strict=True):
        for key, value in properties.items():
            if not name and isinstance(value, str) and not BOOKKEEPING_KEY.search(key):
                texts.setdefault(key, set()).add(value)
    telling = min((key for key in texts if len(texts[key]) > 1), key=lambda key: len(texts[key]), default="")
    return [name or as_name(properties.get(telling)) for properties, name in zip(every, names, strict=True)]


def as_name(value: Any) -> str:
    """A property's value as the name of a class, which may be empty."""
    if isinstance(value, str) and value.startswith("{"):
        # Files that have been through GIS tools hold an object as text.
        value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("name") or value.get("names") or value.get("value")
    if isinstance(value, list):
        return ": ".join(map(str, value))
    return "" if value is None else str(value).strip()


def parts_of(name: str, geometry: dict[str, Any] | None, depth: int) -> Iterator[_Part]:
    """A geometry's polygons and lines."""
    _refuse_depth(depth)
    plane = (geometry or {}).get("plane") or {}
    if plane.get("z") or plane.get("t"):
        raise ValueError(
            f"it has an outline on another plane (z {plane.get('z', 0)}, t {plane.get('t', 0)}), and only the first "
            "plane of a slide is read"
        )
    match geometry and geometry["type"].lower(), geometry:
        case "geometrycollection", {"geometries": members}:
            for member in members:
                yield from parts_of(name, member, depth + 1)
        case "polygon", {"coordinates": rings}:
            yield _Part(name, _polygon(rings))
        case "multipolygon", {"coordinates": polygons}:
            yield from (_Part(name, _polygon(rings)) for rings in polygons)
        case "linestring", {"coordinates": points}:
            yield _line(name, points)
        case "multilinestring", {"coordinates": lines}:
            yield from (_line(name, points) for points in lines)
        case (("point" | "multipoint" | None), _):
            yield _Part(name, NO_AREA)
        case kind, _:
            raise ValueError(f"it has an unknown or incomplete geometry, '{kind}'")


def _polygon(rings: list[Any]) -> BaseGeometry:
    shell, *holes = [outline(ring) for ring in rings] or [NO_AREA]
    if not holes:
        return shell
    if all(isinstance(ring, shapely.Polygon) and not ring.interiors and ring.area for ring in (shell, *holes)):
        # Subtracting is slow, and sound holes need none.
        whole = shapely.Polygon(shell.exterior, [hole.exterior for hole in holes])
        if whole.is_valid:
            return whole
    return shell.difference(shapely.union_all(holes))


def _line(name: str, points: list[Any]) -> _Part:
    enclosed = outline(points) if points[:1] == points[-1:] else NO_AREA
    if not enclosed.area:
        return _Part(name, open_line(points))
    x, y = np.asarray(points, dtype=float)[:, :2].T
    return _Part(name, enclosed, 1 if x[:-1] @ y[1:] > y[:-1] @ x[1:] else -1)


def _with_holes(parts: Sequence[_Part]) -> list[_Part]:
    """HALO writes a hole as a closed line inside one of its class, wound the other way."""
    lines = sorted((part for part in parts if part.winding), key=lambda part: -part.geometry.area)
    index = shapely.STRtree([line.geometry for line in lines])
    holes_of: dict[int, list[BaseGeometry]] = {}
    for number, line in enumerate(lines):
        around = [
            other
            for other in index.query(line.geometry).tolist()
            if other < number and lines[other].name == line.name and is_island(line.geometry, lines[other].geometry)
        ]
        nearest = max(around, default=None)
        if nearest is not None and nearest in holes_of and lines[nearest].winding != line.winding:
            holes_of[nearest].append(line.geometry)
        else:
            holes_of[number] = []
    for number, holes in holes_of.items():
        if holes:
            lines[number] = replace(lines[number], geometry=lines[number].geometry.difference(shapely.union_all(holes)))
    return [part for part in parts if not part.winding] + [lines[number] for number in holes_of]
