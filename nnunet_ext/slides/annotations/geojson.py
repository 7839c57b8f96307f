"""GeoJSON from QuPath and HALO."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

from nnunet_ext.files import read_json
from nnunet_ext.slides.annotations.shapes import NO_AREA, Annotations, outline
from nnunet_ext.slides.annotations.xml_formats import DEEPEST_NESTING


def read_geojson(path: Path, origin: tuple[int, int]) -> Annotations:
    """`origin` is the level-0 position from which QuPath counts."""
    root = read_json(path)
    annotations = Annotations()
    for feature in root if isinstance(root, list) else root.get("features", [root]):
        if "geometry" not in feature and "coordinates" not in feature:
            raise ValueError("it is JSON, but not GeoJSON features")
        name = _class_name(feature.get("properties") or {})
        for part in _parts(feature.get("geometry", feature), depth=0):
            annotations.add(name, shapely.transform(part, lambda points: points + origin) if any(origin) else part)
    return annotations


def _class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification") or {}
    if isinstance(classification, str):
        # Files that have been through GIS tools hold this object as text.
        classification = json.loads(classification) if classification.startswith("{") else {"name": classification}
    return str(classification.get("name") or ": ".join(classification.get("names", [])) or properties.get("name") or "")


def _parts(geometry: dict[str, Any] | None, depth: int) -> Iterator[BaseGeometry]:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"it nests deeper than {DEEPEST_NESTING} levels")
    match geometry and geometry["type"].lower(), geometry:
        case "geometrycollection", {"geometries": members}:
            for member in members:
                yield from _parts(member, depth + 1)
        case "polygon", {"coordinates": rings}:
            yield _polygon(rings)
        case "multipolygon", {"coordinates": polygons}:
            yield from map(_polygon, polygons)
        case "linestring", {"coordinates": points}:
            yield _closed_line(points)
        case "multilinestring", {"coordinates": lines}:
            yield from map(_closed_line, lines)
        case (("point" | "multipoint" | None), _):
            yield NO_AREA
        case kind, _:
            raise ValueError(f"it has an unknown or incomplete geometry, '{kind}'")


def _polygon(rings: list[Any]) -> BaseGeometry:
    shell, *holes = [outline(ring) for ring in rings] or [NO_AREA]
    return shell.difference(shapely.union_all(holes)) if holes else shell


def _closed_line(points: list[Any]) -> BaseGeometry:
    return outline(points) if points[:1] == points[-1:] else NO_AREA
