"""Writes objects, some at a time, as QuPath GeoJSON, ASAP XML and tables."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.imaging.classes import EXCLUSION_NAME
from nnunet_ext.imaging.colours import Colour
from nnunet_ext.objects.rings import Geometries
from nnunet_ext.objects.tracing import TracedObjects
from nnunet_ext.slides.annotations import stamps
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY
from nnunet_ext.slides.geometry import Frame
from nnunet_ext.slides.regions import Region
from nnunet_ext.storage.files import write_text
from nnunet_ext.storage.tables import as_cell, table_writer

OBJECT_COLUMNS = (
    *("id", "class", "area_um2", "perimeter_um", "long_axis_um", "x", "y", "probability", "region"),
    *("major_axis_um", "minor_axis_um", "circularity", "solidity", "touches_edge"),
)
_IN_QUPATH = {
    "id": stamps.OBJECT_ID,
    **{column: column for column in OBJECT_COLUMNS if column not in ("id", "class", "region")},
}
# A class becomes QuPath's detections if it has this many objects, and most of its area is in those under this size.
_MANY = 100
_SMALL_UM2 = 500
_REGION_COLOUR = (0, 0, 180)
_OPENING = f'{{"type":"FeatureCollection","format_version":2,"notice":"{RESEARCH_ONLY}","features":[\n'


@dataclass(frozen=True)
class Objects:
    """Some objects, ready to be written.

    `outlines` are simplified, in level-0 pixels. `columns` are those of `objects.csv`, but for the class.
    """

    traced: TracedObjects
    outlines: Geometries
    columns: Mapping[str, NDArray[Any]]


Write = Callable[[Objects], None]


def _as_geojson(geometries: Any, origin: tuple[int, int]) -> list[str]:
    return list(shapely.to_geojson(shapely.transform(geometries, lambda points: (points - origin).round(3))))


@contextmanager
def geojson_writer(
    path: Path,
    names: Mapping[int, str],
    colours: Mapping[int, Colour],
    origin: tuple[int, int],
    run: str,
    editable: bool,
) -> Iterator[Write]:
    """Writes `outlines.geojson` for QuPath.

    Many small objects become QuPath's detections, unless they must be `editable`. `run` goes into their stamps. Only at
    the end is it known which classes those are, so the features wait in a file until then.
    """
    counts, small_minus_large = Counter[int](), np.zeros(256)
    measurements = ",".join(
        f'"{name}":%r' for name in (*_IN_QUPATH.values(), stamps.PEAK, stamps.DRAFT_AREA, stamps.DRAFT_CLASS)
    )
    codes = {label: stamps.class_code(name) for label, name in names.items()}
    line = f'%d "name":"%d {stamps.stamp_for_qupath(run)}",%s"measurements":{{{measurements}}}}},"geometry":%s}}\n'

    def write(objects: Objects) -> None:
        labels, areas = objects.traced.labels, objects.columns["area_um2"]
        counts.update(labels.tolist())
        np.add.at(small_minus_large, labels, np.where(areas < _SMALL_UM2, areas, -areas))
        regions = [f'"metadata":{{"region":{json.dumps(name)}}},' if name else "" for name in objects.columns["region"]]
        numbers = [objects.columns[column].tolist() for column in _IN_QUPATH]
        numbers.append(objects.traced.peak_probability.round(7).tolist())
        numbers += [shapely.area(objects.outlines).round(2).tolist(), [codes[label] for label in labels.tolist()]]
        rows = zip(labels.tolist(), numbers[0], regions, *numbers, _as_geojson(objects.outlines, origin), strict=True)
        waiting.writelines(line % row for row in rows)

    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=path.parent) as waiting:
        yield write
        starts = {}
        for label, name in names.items():
            is_many_and_small = counts[label] >= _MANY and small_minus_large[label] > 0
            kind = "detection" if is_many_and_small and not editable else "annotation"
            classification = json.dumps({"name": name, "color": colours[label]}, separators=(",", ":"))
            starts[str(label)] = (
                f'{{"type":"Feature","properties":{{"objectType":"{kind}","classification":{classification},'
            )
        waiting.seek(0)
        with path.open("w", encoding="utf-8") as file:
            file.write(_OPENING)
            for number, text in enumerate(waiting):
                label_text, _, rest = text.rstrip().partition(" ")
                file.write((",\n" if number else "") + starts[label_text] + rest)
            file.write("\n]}\n")


def write_regions(path: Path, regions: Sequence[Region], origin: tuple[int, int]) -> None:
    """Writes regions as QuPath's annotations. QuPath refuses a class without a colour."""
    geometries = _as_geojson(np.array([region.geometry for region in regions], dtype=object), origin)
    features = []
    for region, geometry in zip(regions, geometries, strict=True):
        classification = {"name": region.kind, "color": _REGION_COLOUR}
        properties = {"objectType": "annotation", "name": region.name, "classification": classification}
        features.append(f'{{"type":"Feature","properties":{json.dumps(properties)},"geometry":{geometry}}}')
    write_text(path, _OPENING + ",\n".join(features) + "\n]}\n")


@contextmanager
def asap_writer(path: Path, names: Mapping[int, str], colours: Mapping[int, Colour], run: str) -> Iterator[Write]:
    """Writes `outlines.xml` for ASAP. That has no holes, so they are outlines of a group of their own."""
    groups = {name: colours[label] for label, name in names.items()} | {EXCLUSION_NAME: (0, 0, 0)}
    attributes = {name: f'{quoteattr(name)} Color="#{bytes(colour).hex()}"' for name, colour in groups.items()}

    def write(objects: Objects) -> None:
        for number, label, outline in zip(objects.columns["id"], objects.traced.labels, objects.outlines, strict=True):
            for hole, ring in enumerate(shapely.get_rings(outline)):
                name, group = (f"{number}, hole {hole}", EXCLUSION_NAME) if hole else (number, names[label])
                corners = shapely.get_coordinates(ring)[:-1].round(3).tolist()
                points = "".join(f'<Coordinate Order="{at}" X="{x}" Y="{y}"/>' for at, (x, y) in enumerate(corners))
                stamp = stamps.stamp_for_asap(run, group, shapely.polygons(ring).area)
                file.write(f'<Annotation Name="{name} {stamp}" Type="Polygon" PartOfGroup={attributes[group]}>')
                file.write(f"<Coordinates>{points}</Coordinates></Annotation>\n")

    with path.open("w", encoding="utf-8") as file:
        file.write(f'<?xml version="1.0"?>\n<!-- {RESEARCH_ONLY} -->\n<ASAP_Annotations><Annotations>\n')
        yield write
        ending = "".join(
            f'<Group PartOfGroup="None" Name={each}><Attributes/></Group>\n' for each in attributes.values()
        )
        file.write(f"</Annotations><AnnotationGroups>\n{ending}</AnnotationGroups></ASAP_Annotations>\n")


@contextmanager
def objects_writer(path: Path, names: Mapping[int, str]) -> Iterator[Write]:
    """Writes `objects.csv`."""
    cells = {label: as_cell(name) for label, name in names.items()}

    def write(objects: Objects) -> None:
        columns = {name: values.tolist() for name, values in objects.columns.items()}
        columns["class"] = [cells[label] for label in objects.traced.labels.tolist()]
        columns["region"] = list(map(as_cell, columns["region"]))
        write_rows(zip(*(columns[name] for name in OBJECT_COLUMNS), strict=True))

    with table_writer(path, OBJECT_COLUMNS) as write_rows:
        yield write


@contextmanager
def detections_writer(path: Path, frame: Frame) -> Iterator[Write]:
    """Writes each object's surest point, in level-0 pixels."""

    def write(objects: Objects) -> None:
        traced = objects.traced
        x, y = frame.to_level0(traced.peaks).astype(int).T.tolist()
        write_rows(zip(traced.peak_probability.round(7).tolist(), x, y, traced.labels.tolist(), strict=True))

    with table_writer(path, ("probability", "x", "y", "label")) as write_rows:
        yield write
