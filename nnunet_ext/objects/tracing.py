"""Traces a stored mask into polygons, holding in memory only those that are not yet complete."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.special import expit

from nnunet_ext.objects.rings import Geometries, Indices, Walks
from nnunet_ext.objects.simplification import corners_to_keep
from nnunet_ext.objects.sizes import connected_areas, labels_by_number, runs_of
from nnunet_ext.runtime.workers import Map, in_order
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.raster import trace
from nnunet_ext.slides.tile_store import LOG_ODDS_STEP, TileStore

_BLOCK = 1024
_PROBABILITY_OF_LEVEL = expit((np.arange(256) - 128) * LOG_ODDS_STEP)
# `probability` is summed over the `pixels` that the network gave a part's class, and
# (`x`, `y`) is where its `peak` lies.
_FACTS = np.dtype([("label", int), ("pixels", int), ("probability", float), ("peak", float), ("x", int), ("y", int)])


@dataclass(frozen=True)
class TracedObjects:
    """Some whole 4-connected parts of one label each, as `polygons` along the edges of the mask's pixels.

    `kept` has the keys of the corners that their simplified outlines keep.
    """

    polygons: Geometries
    facts: NDArray[np.void]
    kept: Indices

    @property
    def labels(self) -> Indices:
        return self.facts["label"]

    @property
    def mean_probability(self) -> NDArray[np.float64]:
        return self.facts["probability"] / np.maximum(self.facts["pixels"], 1)

    @property
    def peak_probability(self) -> NDArray[np.float64]:
        return self.facts["peak"]

    @property
    def peaks(self) -> NDArray[np.float64]:
        return np.column_stack([self.facts["x"], self.facts["y"]]) + 0.5


@dataclass(frozen=True)
class _Piece:
    """The holes are kept apart from the `filled` outline, so that joining pieces need not go over them again."""

    filled: shapely.Polygon
    holes: list[shapely.LinearRing]
    facts: np.void
    kept: list[Indices]


def trace_objects(labels: TileStore, confidence: TileStore, each: Map = in_order) -> Iterator[TracedObjects]:
    """The objects of a mask, some at a time."""
    unfinished: list[_Piece] = []
    traced = each(partial(_parts_in, labels, confidence), list(filter(labels.holds_any, labels.box.tiles(_BLOCK))))
    for _, row in itertools.groupby(labels.box.tiles(_BLOCK), key=lambda block: block.top):
        for block in row:
            if labels.holds_any(block):
                inner, at_edge = next(traced)
                unfinished += at_edge
                if len(inner.polygons):
                    yield inner
        unfinished.sort(key=_label_of)
        joined = [piece for _, pieces in itertools.groupby(unfinished, _label_of) for piece in _joined(list(pieces))]
        unfinished = []
        finished: list[_Piece] = []
        for piece in joined:
            reaches_next_row = block.bottom < labels.box.bottom and piece.filled.bounds[3] == block.bottom
            (unfinished if reaches_next_row else finished).append(piece)
        if finished:
            yield TracedObjects(
                np.array([shapely.polygons(piece.filled.exterior, piece.holes or None) for piece in finished]),
                np.array([piece.facts for piece in finished], _FACTS),
                np.concatenate([keys for piece in finished for keys in piece.kept]),
            )


def _label_of(piece: _Piece) -> int:
    return int(piece.facts["label"])


def _parts_in(labels: TileStore, confidence: TileStore, block: Box) -> tuple[TracedObjects, list[_Piece]]:
    """Those that lie wholly inside the block, and those that reach its edge."""
    around = block.grown(1)
    with_rim = labels.pixels(around)
    mask = with_rim[block.within(around)]
    parts = connected_areas(mask)
    polygons, numbers = trace(parts, Frame(block.right, block.bottom, 1, 1), block)
    facts = _facts_of(parts, mask, confidence.pixels(block), block)[numbers]

    rings, owners = shapely.get_rings(polygons, return_index=True)
    walks = Walks.along(rings)
    stays = corners_to_keep(walks, facts["label"][owners], with_rim, around)
    kept = walks.keys[stays]
    first_kept = np.searchsorted(owners[walks.ring_of[stays]], np.arange(len(polygons) + 1))

    at_edge = (shapely.bounds(polygons) == (block.left, block.top, block.right, block.bottom)).any(axis=1)
    pieces = [
        # Copies, since a view would keep the whole block's arrays in memory.
        _Piece(*_filled(polygons[index]), facts[index].copy(), [kept[first_kept[index] : first_kept[index + 1]].copy()])
        for index in np.flatnonzero(at_edge)
    ]
    return TracedObjects(polygons[~at_edge], facts[~at_edge], kept), pieces


def _facts_of(
    parts: NDArray[np.int32], mask: NDArray[np.uint8], confidence: NDArray[np.uint8], block: Box
) -> NDArray[np.void]:
    """By the number of the part."""
    # Runs of one part and one level of confidence.
    starts, lengths = runs_of(parts << 8 | confidence)
    is_inside = parts.take(starts) > 0
    starts, lengths = starts[is_inside], lengths[is_inside]
    owners, levels = parts.take(starts), confidence.take(starts)
    facts = np.zeros(owners.max() + 1, _FACTS)
    facts["label"] = labels_by_number(owners, mask.take(starts))
    # The pixels of a filled hole have no confidence, since they were background.
    predicted = lengths * (levels > 0)
    facts["pixels"] = np.bincount(owners, predicted)
    facts["probability"] = np.bincount(owners, predicted * _PROBABILITY_OF_LEVEL[levels])
    highest = np.zeros(len(facts), np.uint8)
    np.maximum.at(highest, owners, levels)
    facts["peak"] = _PROBABILITY_OF_LEVEL[highest]
    is_peak = levels == highest[owners]
    positions = np.zeros(len(facts), np.intp)
    positions[owners[is_peak]] = (starts + lengths - 1)[is_peak]
    facts["x"], facts["y"] = block.left + positions % block.width, block.top + positions // block.width
    return facts


def _filled(polygon: shapely.Polygon) -> tuple[shapely.Polygon, list[shapely.LinearRing]]:
    outer, *holes = shapely.get_rings(polygon)
    return shapely.polygons(outer) if holes else polygon, holes


def _joined(pieces: Sequence[_Piece]) -> Iterator[_Piece]:
    peaks = shapely.STRtree(shapely.points([(piece.facts["x"] + 0.5, piece.facts["y"] + 0.5) for piece in pieces]))
    for polygon in shapely.get_parts(shapely.disjoint_subset_union_all([piece.filled for piece in pieces])):
        members = [pieces[index] for index in sorted(peaks.query(polygon, predicate="contains"))]
        filled, holes = _filled(polygon)
        holes += itertools.chain.from_iterable(piece.holes for piece in members)
        surest = max(members, key=lambda piece: piece.facts["peak"])
        facts = surest.facts.copy()
        for summed in ("pixels", "probability"):
            facts[summed] = sum(piece.facts[summed] for piece in members)
        yield _Piece(filled, holes, facts, [keys for piece in members for keys in piece.kept])
