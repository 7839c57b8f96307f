"""Finds a model's outlines among a file's shapes, also those that have lost their stamp."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from nnunet_ext.imaging.classes import EXCLUSION_NAME
from nnunet_ext.slides.annotations.shapes import Annotations, Shape
from nnunet_ext.slides.annotations.stamps import run_of
from nnunet_ext.slides.labelling import geometries_of

Geometries = NDArray[np.object_]
# In level-0 pixels: as far as rounding to whole pixels moves a vertex.
_ROUNDING = 0.51
# People meet one or two of a good model's edges by chance.
_MIN_EDGES, _MIN_SHARE = 5, 1 / 3
_MIN_SHARE_OF_A_PIECE = 0.1
_OUTLINES_AT_A_TIME = 50_000


class Likeness(IntEnum):
    """How much of a model's outline a shape is."""

    NONE = 0
    PIECE = 1
    EDITED = 2
    WHOLE = 3


@dataclass(frozen=True)
class Drafts:
    """A file's `annotations` with every draft marked that could be found, and the `runs` of `segment` behind them.

    They `are_all_found` if the outlines that `segment` wrote in those runs were at hand, as some matches show.
    """

    annotations: Annotations
    runs: frozenset[str]
    are_all_found: bool


def find_drafts(
    annotations: Annotations, outline_files: Sequence[Path], origin: tuple[int, int], has_boxes: bool
) -> Drafts:
    """Marks the shapes that a model drew. `outline_files` are what `segment` wrote for the slide, from `origin`.

    In a file that `has_boxes` or plain drafts, a piece of a model's outline is a draft too.
    """
    shapes = annotations.shapes
    if annotations.from_mask or not shapes:
        return Drafts(annotations, frozenset(), are_all_found=True)
    geometries = geometries_of(shapes)
    likeness = np.zeros(len(shapes), int)
    index = shapely.STRtree(geometries)
    for outlines in _stored_outlines(outline_files, origin):
        near_outlines, near = map(np.unique, index.query(outlines))
        if len(near):
            likeness[near] = np.maximum(likeness[near], _likeness(geometries[near], outlines[near_outlines]))

    stamped_runs = {run_of(shape.title) for shape in shapes if shape.draft}
    compared_runs = {run_of(shapes[position].title) for position in np.flatnonzero(likeness >= Likeness.EDITED)}
    min_likeness = Likeness.PIECE if has_boxes or stamped_runs or compared_runs else Likeness.EDITED
    is_draft = (likeness >= min_likeness) | [bool(shape.draft) for shape in shapes]
    # In ASAP's files, a draft's holes are outlines of their own.
    holes = np.flatnonzero([shape.name == EXCLUSION_NAME for shape in shapes])
    in_a_draft, _ = shapely.STRtree(geometries[is_draft]).query(geometries[holes], predicate="within")
    is_draft[holes[in_a_draft]] = True
    # The parts of one object share its history.
    drafted_features = {shapes[position].feature for position in np.flatnonzero(is_draft)} - {None}
    found = list(shapes)
    for position, shape in enumerate(shapes):
        if likeness[position] == Likeness.WHOLE:
            found[position] = replace(shape, draft="unchanged")
        elif is_draft[position] or shape.feature in drafted_features:
            found[position] = replace(shape, draft=shape.draft or "changed")
    are_all_found = bool(compared_runs) and stamped_runs <= compared_runs
    return Drafts(replace(annotations, shapes=found), _runs_among(shapes), are_all_found)


def _runs_among(shapes: Sequence[Shape]) -> frozenset[str]:
    """Release 0.2.0 named no run, but numbered each one's outlines from 1, so that a number twice shows two runs."""
    named = {run_of(shape.title) for shape in shapes} - {""}
    unnamed = {
        (shape.title.partition(" (")[0], position if shape.feature is None else shape.feature)
        for position, shape in enumerate(shapes)
        if shape.draft == "unchanged" and shape.title and not run_of(shape.title)
    }
    count = max(Counter(number for number, _ in unnamed).values(), default=0)
    return frozenset(named | {f"unnamed {number + 1}" for number in range(count)})


def _stored_outlines(files: Sequence[Path], origin: tuple[int, int]) -> Iterator[Geometries]:
    """In level-0 pixels, and some at a time, since a slide can have millions. `segment` writes one to a line."""
    for path in files:
        with path.open(encoding="utf-8", errors="replace") as file:
            features = (line.rstrip(",\n") for line in file if line.startswith('{"type":"Feature",'))
            while portion := list(itertools.islice(features, _OUTLINES_AT_A_TIME)):
                outlines = shapely.from_geojson(np.array(portion, object), on_invalid="ignore")
                yield np.asarray(shapely.transform(outlines, lambda points: points + origin))


def _likeness(shapes: Geometries, outlines: Geometries) -> NDArray[np.int_]:
    """Of each of `shapes` to a model's `outlines`, by the edges that they share."""
    corners, starts, outline_of = _edges(outlines)
    known, numbers = np.unique(corners, axis=0, return_inverse=True)
    points, own_starts, shape_of = _edges(shapes)
    # A vertex with no match gets a number that no edge has.
    matches = KDTree(known).query(points, p=np.inf, distance_upper_bound=_ROUNDING)[1]
    theirs = np.column_stack([numbers.ravel()[starts], numbers.ravel()[starts + 1]])
    own = np.column_stack([matches[own_starts], matches[own_starts + 1]])

    keys, own_keys = (np.sort(edges, axis=1) @ (len(known) + 1, 1) for edges in (theirs, own))
    order = np.argsort(keys)
    nearest = order[np.searchsorted(keys, own_keys, sorter=order).clip(max=len(keys) - 1)]
    is_shared = keys[nearest] == own_keys
    edge_counts, their_edge_counts = np.bincount(shape_of), np.bincount(outline_of)
    shared_counts = np.bincount(shape_of[is_shared], minlength=len(edge_counts))
    # Of the outline that each has the most edges of.
    pairs, counts = np.unique(np.column_stack([shape_of, outline_of[nearest]])[is_shared], axis=0, return_counts=True)
    their_share = np.zeros(len(edge_counts))
    np.maximum.at(their_share, pairs[:, 0], counts / their_edge_counts[pairs[:, 1]])

    is_whole = shared_counts == edge_counts
    has_many = (shared_counts >= _MIN_EDGES) & (np.maximum(shared_counts / edge_counts, their_share) >= _MIN_SHARE)
    # A rectangle that is simply right can equal the model's. Only one that also starts and runs like it is a copy.
    first_edges = np.searchsorted(shape_of, np.arange(len(edge_counts)))
    their_first_edges = np.searchsorted(outline_of, outline_of[nearest[first_edges]])
    starts_alike = (own[first_edges] == theirs[their_first_edges]).all(axis=1)
    is_plain = is_rectangle(shapes)
    lengths = np.hypot(*(points[own_starts + 1] - points[own_starts]).T)
    shared_lengths = np.bincount(shape_of, lengths * is_shared)
    is_piece = ~is_plain & (shared_lengths >= _MIN_SHARE_OF_A_PIECE * shapely.length(shapes))
    is_copy = is_whole & (starts_alike | ~is_plain)
    return np.select([is_copy, has_many, is_piece], [Likeness.WHOLE, Likeness.EDITED, Likeness.PIECE], Likeness.NONE)


def _edges(geometries: Geometries) -> tuple[NDArray[np.float64], NDArray[np.intp], NDArray[np.intp]]:
    """All vertices, the position of each edge's first one among them, and the geometry that each edge belongs to."""
    parts, owners = shapely.get_parts(geometries, return_index=True)
    rings, part_of = shapely.get_rings(parts, return_index=True)
    points, ring_of = shapely.get_coordinates(rings, return_index=True)
    starts = np.flatnonzero((np.diff(ring_of) == 0) & np.diff(points, axis=0).any(axis=1))
    return points, starts, owners[part_of[ring_of[starts]]]


def is_rectangle(geometries: Geometries) -> NDArray[np.bool_]:
    """Which geometries are rectangles along the axes."""
    return np.asarray(np.isclose(shapely.area(geometries), shapely.area(shapely.envelope(geometries))))
