"""What a slide's annotations mean once their classes and holes are resolved, over all rounds of correction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations, Draft, Shape, area_of, cut_out

# Rows of two positions in a list of marks.
Pairs = NDArray[np.intp]


@dataclass(frozen=True)
class Mark:
    """An area with one label, in level-0 pixels. Marks of one `instance` are pieces of one object.

    `shape` is what it was drawn as, before anything was cut out of it. A stored mark has none.
    """

    geometry: BaseGeometry
    label: int
    instance: int | None = None
    shape: Shape | None = None

    @property
    def draft(self) -> Draft | None:
        return self.shape.draft if self.shape else None


@dataclass(frozen=True)
class Review:
    """A box in which a person corrected a model's outlines, with the marks that they left in it.

    One that `is_traced` from an older dataset's tiles may be several boxes that overlapped.
    """

    box: BaseGeometry
    marks: Sequence[Mark]
    is_traced: bool = False


@dataclass(frozen=True)
class Labelling:
    """All that decides a slide's labels. `marks` are painted in order, and each of `reviews` covers what came before.

    What no mark covers is background or, unless it `is_exhaustive`, ignored. With a `region` of interest, all outside
    that is ignored. On a slide that `is_partial`, only glass and the region are background, and marks count anywhere.
    It `is_drafted` if the marks started as a model's outlines. `runs` are those of `segment` that it has met.
    One that `keeps_grid` has only the weighted sample of a full annotation, and must be scored on the same tiles.
    """

    ignore_label: int
    marks: Sequence[Mark] = ()
    region: BaseGeometry | None = None
    is_exhaustive: bool = True
    is_partial: bool = False
    is_drafted: bool = False
    tells_objects_apart: bool = True
    keeps_grid: bool = False
    reviews: Sequence[Review] = ()
    runs: frozenset[str] = frozenset()

    @classmethod
    def drawn(cls, annotations: Annotations, classes: ClassMap, **fields: Any) -> "Labelling":
        """The labelling that one file's shapes give. `fields` are further fields of it.

        Where shapes overlap, background and ignored ones cut all but their islands, and then the smaller wins.
        """
        meanings = classes.resolve(annotations.names, annotations.from_mask)
        ignore_label = classes.ignore_label
        marks, regions = [], []
        for shape in annotations.shapes:
            meaning = meanings[shape.name]
            if meaning == "roi":
                regions.append(shape.geometry)
            elif meaning != "skip":
                label = ignore_label if meaning == "ignore" else meaning
                marks.append(Mark(shape.geometry, label, shape.instance, shape))
        marks.sort(key=lambda mark: (-area_of(mark.geometry), mark.label))
        of_classes = [position for position, mark in enumerate(marks) if 0 < mark.label < ignore_label]
        if annotations.from_mask:
            # A mask's values cannot overlap, so its classes lie beside its region and not in it.
            if regions:
                regions += [mark.geometry for mark in marks]
            has_objects = all(marks[position].instance is not None for position in of_classes)
        else:
            exclusions = [mark.geometry for mark in marks if mark.label in (0, ignore_label)]
            remains = cut_out([marks[position].geometry for position in of_classes], exclusions)
            for position, geometry in zip(of_classes, remains, strict=True):
                marks[position] = replace(marks[position], geometry=geometry)
            has_objects = True
        region = shapely.union_all(regions) if regions else None
        return cls(ignore_label, marks, region, tells_objects_apart=has_objects, **fields)

    @property
    def has_drafts(self) -> bool:
        return self.is_drafted or bool(self.reviews)

    def is_of_a_class(self, mark: Mark) -> bool:
        """Whether `mark` is neither background nor ignored."""
        return 0 < mark.label < self.ignore_label

    def as_reference(self) -> "Labelling":
        """The labelling that may be scored, which ignores all that a model had a hand in."""
        if self.is_drafted:
            return Labelling(self.ignore_label, is_exhaustive=False)
        ignored = [Review(review.box, [Mark(review.box, self.ignore_label)]) for review in self.reviews]
        return replace(self, reviews=ignored)

    def visible_marks(self) -> list[Mark]:
        """The marks of all rounds in the order of painting, each without what later boxes cover."""
        if not self.reviews:
            return list(self.marks)
        boxes = [review.box for review in self.reviews]
        layers = [self.marks, *(review.marks for review in self.reviews)]
        return joined_at_seams([outside(marks, boxes[depth:]) for depth, marks in enumerate(layers)])


def geometries_of(marks: Iterable[Mark | Shape]) -> NDArray[np.object_]:
    """The geometries of marks or shapes, as an array for shapely's functions."""
    return np.array([mark.geometry for mark in marks], dtype=object)


def polygons_of(geometry: BaseGeometry) -> BaseGeometry:
    """`geometry` without the lines and points that cutting can leave."""
    if not isinstance(geometry, shapely.GeometryCollection):
        return geometry if geometry.area else shapely.Polygon()
    return shapely.union_all([part for part in geometry.geoms if part.area])


def inside(marks: Sequence[Mark], box: BaseGeometry, index: shapely.STRtree) -> list[Mark]:
    """The marks, cut off at the edge of `box`. `index` holds their geometries."""
    reached = (marks[position] for position in np.sort(index.query(box, predicate="intersects")))
    pieces = (replace(mark, geometry=polygons_of(mark.geometry.intersection(box))) for mark in reached)
    return [piece for piece in pieces if piece.geometry.area]


def outside(marks: Sequence[Mark], boxes: Sequence[BaseGeometry]) -> list[Mark]:
    """The marks, without what lies in any of `boxes`."""
    kept = list(marks)
    covered = shapely.union_all(boxes)
    for position in shapely.STRtree(geometries_of(marks)).query(covered, predicate="intersects"):
        kept[position] = replace(kept[position], geometry=polygons_of(kept[position].geometry.difference(covered)))
    return [mark for mark in kept if mark.geometry.area]


def chained(layers: Iterable[Iterable[Mark]]) -> list[Mark]:
    """The marks of several sources in one list, in which no two sources use the same instance."""
    numbers: dict[tuple[int, int], int] = {}
    return [
        mark
        if mark.instance is None
        else replace(mark, instance=numbers.setdefault((source, mark.instance), len(numbers)))
        for source, layer in enumerate(layers)
        for mark in layer
    ]


def joined_at_seams(layers: Sequence[Sequence[Mark]]) -> list[Mark]:
    """Joins the marks of areas that lie side by side, so that an object that crosses a seam stays one."""
    marks = chained(layers)
    layer_of = np.repeat(np.arange(len(layers)), [len(layer) for layer in layers])
    labels, geometries = np.array([mark.label for mark in marks]), geometries_of(marks)
    first, second = shapely.STRtree(geometries).query(geometries)
    is_across = (layer_of[first] < layer_of[second]) & (labels[first] == labels[second])
    pairs = np.column_stack([first, second])[is_across]
    # Two objects that merely touch each other's piece share far less of the seam than each does with its own.
    by_size = np.take_along_axis(pairs, shapely.get_num_coordinates(geometries)[pairs].argsort(axis=1), axis=1)
    shared = np.array([_seam_between(*geometries[pair]) for pair in by_size], float)
    return as_one_object(marks, _best_partners(pairs[shared > 0], shared[shared > 0], layer_of))


def _seam_between(simpler: BaseGeometry, other: BaseGeometry) -> float:
    """In proportion to the length along which two pieces touch. The other may have thousands of holes."""
    grown = simpler.buffer(1e-3, quad_segs=1)
    shapely.prepare(other)
    if not other.intersects(grown):
        return 0.0
    return float(shapely.make_valid(shapely.clip_by_rect(other, *grown.bounds)).intersection(grown).area)


def _best_partners(pairs: Pairs, shared: NDArray[np.float64], layer_of: NDArray[np.intp]) -> Pairs:
    """Those of `pairs` in which one mark shares more with the other than with any else of that one's layer."""
    taken: set[tuple[int, int]] = set()
    best = []
    for first, second in pairs[np.argsort(-shared, kind="stable")].tolist():
        claims = {(first, int(layer_of[second])), (second, int(layer_of[first]))}
        if not claims <= taken:
            best.append((first, second))
        taken |= claims
    return np.array(best, np.intp).reshape(-1, 2)


def as_one_object(marks: Sequence[Mark], pairs: Pairs) -> list[Mark]:
    """Gives the two marks of each pair one instance."""
    if not len(pairs):
        return list(marks)
    firsts: dict[int, int] = {}
    pieces = [
        (firsts.setdefault(mark.instance, position), position)
        for position, mark in enumerate(marks)
        if mark.instance is not None
    ]
    links = np.concatenate([pairs, np.array(pieces, np.intp).reshape(-1, 2)])
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(marks), len(marks)))
    objects = connected_components(graph, directed=False)[1]
    joined = list(marks)
    for position in np.unique(links):
        joined[position] = replace(marks[position], instance=int(objects[position]))
    return joined


def alike(first: NDArray[np.object_], second: NDArray[np.object_], min_iou: float) -> Pairs:
    """The pairs of positions in `first` and `second` whose intersection over union is at least `min_iou`."""
    pairs = shapely.STRtree(second).query(first).T
    areas = np.column_stack([shapely.area(first)[pairs[:, 0]], shapely.area(second)[pairs[:, 1]]])
    # The overlap of their bounds rules out most neighbours at little cost.
    bounds = shapely.bounds(first)[pairs[:, 0]], shapely.bounds(second)[pairs[:, 1]]
    sides = np.minimum(*bounds)[:, 2:] - np.maximum(*bounds)[:, :2]
    is_possible = np.minimum(sides.prod(axis=1), areas.min(axis=1)) >= min_iou * areas.max(axis=1)
    if first is second:
        is_possible &= pairs[:, 0] < pairs[:, 1]
    pairs, areas = pairs[is_possible], areas[is_possible]
    shared = shapely.area(shapely.intersection(first[pairs[:, 0]], second[pairs[:, 1]]))
    return np.asarray(pairs[shared >= min_iou * (areas.sum(axis=1) - shared)])
