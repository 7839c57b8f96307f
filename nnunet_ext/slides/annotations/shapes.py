"""The geometry that every annotation format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.colours import Colour

Draft = Literal["unchanged", "changed"]
UNCLASSIFIED = "unclassified"
MAX_CROSSINGS = 20_000
_MAX_COORDINATE = 1e9
MAX_NESTING = 64
# A hand-drawn island may stray a little over the outline of its exclusion.
_ISLAND_SHARE = 0.9


@dataclass(frozen=True)
class Shape:
    """One area or open line of an annotation file. An area is a valid polygon or multipolygon.

    `instance` is its value in a mask of objects.
    `name` is its class and `title` its own name. The parts of one GeoJSON feature share its number, `feature`.
    `draft` is set on what `segment` wrote, and says whether a person may have changed it since.
    `layer` is the name of its layer, which need not be its class. A stroke is an open line that was widened.
    A core is one of a tissue microarray, which QuPath marks as missing where it is lost or unfit.
    """

    name: str
    geometry: BaseGeometry
    instance: int | None = None
    title: str = ""
    feature: int | None = None
    draft: Draft | None = None
    layer: str = ""
    is_stroke: bool = False
    is_core: bool = False
    is_missing: bool = False


# What a file's coordinates count from: the image's corner, the scanned area's, or the glass's centre in nanometres.
Origin = Literal["level0", "bounds", "glass"]


@dataclass
class Annotations:
    """The shapes of one file. Those `from_mask` never overlap, and are named as the legend names their value.

    `without_area` has the class of each point, ruler or open line, and `passed_over` that of each cell, tile or core
    that does not count. `lines` are the open ones among the former, and `colours` are by class. `cells_with_nuclei`
    is the number of cells that count and have an outline of the nucleus as well, and `cells_without_nuclei` that of
    those left out for lack of one. `frames` are the areas of QuPath's annotations where only other kinds count.
    """

    shapes: list[Shape] = field(default_factory=list)
    origin: Origin = "level0"
    without_area: list[str] = field(default_factory=list)
    lines: list[Shape] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    mpp: float | None = None
    from_mask: bool = False
    colours: dict[str, Colour] = field(default_factory=dict)
    cells_with_nuclei: int = 0
    cells_without_nuclei: int = 0
    frames: list[Shape] = field(default_factory=list)

    def add(self, name: str, geometry: BaseGeometry, **details: Any) -> None:
        """Adds a shape, or notes that it has no area. `details` are further fields of its `Shape`."""
        shape = Shape(name.strip() or UNCLASSIFIED, geometry, **details)
        if geometry.area > 0:
            self.shapes.append(shape)
            return
        self.without_area.append(shape.name)
        if isinstance(geometry, shapely.LineString):
            self.lines.append(shape)

    def note_colour(self, name: str, colour: Colour | None) -> None:
        """Keeps the first colour that the file gives a class."""
        if colour:
            self.colours.setdefault(name.strip() or UNCLASSIFIED, colour)

    def move(self, scale: tuple[float, float], offset: tuple[float, float]) -> None:
        """Multiplies every (x, y) by `scale`, then adds `offset`."""
        for shapes in (self.shapes, self.lines, self.frames):
            geometries = np.array([shape.geometry for shape in shapes], dtype=object)
            moved = shapely.transform(geometries, lambda points: points * scale + offset)
            shapes[:] = [replace(shape, geometry=geometry) for shape, geometry in zip(shapes, moved, strict=True)]

    @property
    def names(self) -> set[str]:
        return {shape.name for shape in self.shapes}


NO_AREA = shapely.Polygon()


def outline(points: ArrayLike) -> BaseGeometry:
    """Everything that a line of (x, y) points winds around, whether or not it is closed or crosses itself."""
    vertices = np.asarray(points, dtype=float)
    if len(vertices) < 3:
        return NO_AREA
    if vertices.ndim != 2 or vertices.shape[1] < 2 or not (np.abs(vertices) < _MAX_COORDINATE).all():
        raise ValueError("an outline has coordinates that are not pixel positions")
    polygon = shapely.Polygon(np.vstack([vertices, vertices[:1]])[:, :2])
    if polygon.is_valid:
        return polygon
    _refuse_tangle(vertices[:, :2])
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def open_line(points: ArrayLike) -> BaseGeometry:
    """A line through (x, y) points, or `NO_AREA` if they make none."""
    vertices = np.asarray(points, dtype=float)
    is_line = vertices.ndim == 2 and len(vertices) > 1 and (np.abs(vertices) < _MAX_COORDINATE).all()
    return shapely.LineString(vertices[:, :2]) if is_line else NO_AREA


def _refuse_tangle(vertices: NDArray[np.float64]) -> None:
    """Repair takes time with the number of crossings, which can be the square of the number of points."""
    if len(vertices) ** 2 / 2 <= MAX_CROSSINGS:
        return
    edges = shapely.linestrings(np.stack([vertices[:-1], vertices[1:]], axis=1))
    index = shapely.STRtree(edges)
    crossings = 0
    for start in range(0, len(edges), 16):
        crossings += index.query(edges[start : start + 16], predicate="crosses").shape[1]
        if crossings > 2 * MAX_CROSSINGS:
            raise ValueError(f"an outline crosses itself more than {MAX_CROSSINGS:,} times")


def rectangle(points: Sequence[tuple[float, float]]) -> BaseGeometry:
    """A rectangle from two opposite corners. With more points it is an ordinary outline."""
    if len(points) != 2:
        return outline(points)
    (left, top), (right, bottom) = points
    return outline([(left, top), (right, top), (right, bottom), (left, bottom)])


def ellipse(points: Sequence[tuple[float, float]]) -> BaseGeometry:
    """An ellipse from two opposite corners of its bounding box. With more points it is an ordinary outline."""
    if len(points) != 2:
        return outline(points)
    first, second = np.array(points)
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    return outline((first + second) / 2 + (second - first) / 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1))


def cut_out(geometries: Sequence[BaseGeometry], exclusions: Sequence[BaseGeometry]) -> list[BaseGeometry]:
    """Each geometry without the exclusions, in whatever order they were drawn. An island inside one survives it."""
    if not len(geometries) or not len(exclusions):
        return list(geometries)
    # Whichever of a pair is the larger is prepared, and its area is worked out once.
    shapely.prepare(exclusions)
    index = shapely.STRtree(exclusions)
    areas = list(map(area_of, exclusions))
    results = []
    for geometry in geometries:
        shapely.prepare(geometry)
        area = area_of(geometry)
        cutting = []
        for hit in index.query(geometry):
            # An island can fill its exclusion exactly, as where one class lies in the hole of another.
            if areas[hit] < area:
                cuts = geometry.intersects(exclusions[hit])
            else:
                cuts = exclusions[hit].intersects(geometry) and not _lies_in(geometry, exclusions[hit])
            if cuts:
                cutting.append(exclusions[hit])
        results.append(geometry.difference(shapely.disjoint_subset_union_all(cutting)) if cutting else geometry)
    return results


def is_island(geometry: BaseGeometry, exclusion: BaseGeometry) -> bool:
    """Whether `geometry` lies in `exclusion` and is no larger, so that it is not cut by it."""
    return area_of(exclusion) >= area_of(geometry) and _lies_in(geometry, exclusion)


def _lies_in(geometry: BaseGeometry, exclusion: BaseGeometry) -> bool:
    return bool(exclusion.covers(geometry) or geometry.intersection(exclusion).area >= _ISLAND_SHARE * geometry.area)


def area_of(geometry: BaseGeometry) -> float:
    """An outline's area, the same to the last bit wherever it starts and whichever way it runs."""
    return float(geometry.normalize().area)
