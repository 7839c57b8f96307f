"""Chooses a slide's tiles: a weighted sample of a grid to score, and further ones to train on."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from nnunet_ext.datasets.protocols import TileRules
from nnunet_ext.slides.geometry import Box, Extent, Frame
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.tissue import Tissue

_Point = NDArray[np.float64]
_MIN_TILE_SIDE = 32
_TRIES_PER_TILE = 20
# As many as an object of any size can touch, at a corner.
_SMALL_OBJECT_TILES = 4


@dataclass(frozen=True)
class Tiler:
    """Places the tiles of one slide, in the pixels of `frame`."""

    frame: Frame
    tissue: Tissue
    labels: SlideLabels
    rules: TileRules

    def full_grid(self) -> list[Box]:
        """Tiles with tissue inside the region of interest and, unless `whole_only`, all those with an object.

        Of a partly marked slide, they are those with a mark.
        """
        if self.labels.is_partial:
            marked = set().union(*self._tiles_of_objects, *self._tiles_of(self.labels.background_marks))
            return [tile for tile in self.frame.box.tiles(self.rules.side) if tile in marked]
        with_objects = set() if self.rules.whole_only else set().union(*self._tiles_of_objects)
        return [tile for tile in self.frame.box.tiles(self.rules.side) if tile in with_objects or self._is_usable(tile)]

    def _is_usable(self, tile: Box) -> bool:
        min_side = self.rules.side if self.rules.whole_only else _MIN_TILE_SIDE
        extent, region = self.frame.extent(tile), self.labels.region
        return (
            min(tile.width, tile.height) >= min_side
            and self.tissue.share_of(extent) >= self.rules.least_tissue
            and (region is None or region.intersects(shapely.box(*extent)))
        )

    @cached_property
    def _tiles_of_objects(self) -> list[list[Box]]:
        return self._tiles_of(self.labels.objects)

    def on_boxes(self) -> list[Box]:
        """The tiles of the grid that hold part of a box that was reviewed."""
        return sorted(set().union(*self._tiles_of(list(shapely.get_parts(self.labels.reviewed)))))

    def _tiles_of(self, areas: Sequence[shapely.Polygon]) -> list[list[Box]]:
        """For each of them that is on the slide, the tiles of the grid that hold part of it."""
        tiles = list(self.frame.box.tiles(self.rules.side))
        # Half a pixel inside, since an object that stops short of a tile's first pixel centres has no pixel there.
        inset = np.array([1, 1, -1, -1]) * min(self.frame.scale_x, self.frame.scale_y) / 2
        index = shapely.STRtree([shapely.box(*(self.frame.extent(tile) + inset)) for tile in tiles])
        hits = (index.query(area, predicate="intersects") for area in areas)
        return [[tiles[number] for number in sorted(numbers)] for numbers in hits if len(numbers)]

    def scored(self, grid: list[Box], generator: np.random.Generator) -> dict[Box, float]:
        """A sample of `grid`, with the number of its tiles that each stands for, so that weighted sums have no bias.

        Every object is in it, even past the limit: a small one whole, and a large one with a tile at least. The other
        tiles with an object, and those without, are two strata that share what is left of the limit.
        """
        if not 0 < self.rules.grid_limit < len(grid):
            return dict.fromkeys(grid, 1.0)
        certain: set[Box] = set()
        for tiles in sorted(self._tiles_of_objects, key=len):
            if len(tiles) <= _SMALL_OBJECT_TILES:
                certain.update(tiles)
            elif certain.isdisjoint(tiles):
                certain.add(tiles[len(tiles) // 2])
        with_objects = set().union(*self._tiles_of_objects)
        others = [tile for tile in grid if tile not in certain]
        strata = [
            [tile for tile in others if tile in with_objects],
            [tile for tile in others if tile not in with_objects],
        ]
        # False positives lie in the other tiles, so those are never crowded out altogether.
        left = max(self.rules.grid_limit - len(certain), self.rules.grid_limit // 4, len(strata))
        weights = dict.fromkeys(certain, 1.0)
        for position, stratum in enumerate(sorted(strata, key=len)):
            count = min(len(stratum), left // (len(strata) - position))
            left -= count
            chosen = generator.permutation(len(stratum))[:count]
            weights |= {stratum[number]: len(stratum) / count for number in chosen}
        return {tile: weights[tile] for tile in grid if tile in weights}

    def sampled(self, grid: Sequence[Box], generator: np.random.Generator, errors: Sequence[Box] = ()) -> list[Box]:
        """Tiles to train on, beyond those of `grid`.

        Every object gets one, even past the limit. The rest go in thirds to borders, objects and normal tissue.
        `errors` are places at which a model is wrong, the worst first. They get up to half of what the objects leave.
        """
        if not self.rules.sampled_limit:
            return []
        slide = shapely.box(*self.frame.extent(self.frame.box))
        objects, marks = (_inside_of(slide, areas) for areas in (self.labels.objects, self.labels.background_marks))
        tiles = self._covering([*objects, *marks], generator)
        for error in errors[: max(self.rules.sampled_limit - len(tiles) + 1, 0) // 2]:
            tiles.append(self._around(self.frame.extent(error), generator))
        # One tile to a cell of half a tile's side, so that a small slide gives no near-copies.
        taken = {self._cell(tile) for tile in tiles}
        sources = [self._in_normal_tissue(generator)]
        if self.labels.is_partial and (objects or marks):
            tiles += self._on_glass(generator)
        if objects:
            sources += [_on_borders(objects, generator), _inside(objects, generator)]
        spare = max(self.rules.sampled_limit - len(tiles), 0)
        for position, points in enumerate(sources):
            wanted = len(tiles) + (spare + position) // 3
            for _ in range((wanted - len(tiles)) * _TRIES_PER_TILE):
                if (point := next(points)) is None:
                    continue
                tile = self._around(Extent(*point, *point), generator)
                if self._cell(tile) not in taken:
                    taken.add(self._cell(tile))
                    tiles.append(tile)
                if len(tiles) == wanted:
                    break
        return sorted(set(tiles) - set(grid))

    def _cell(self, tile: Box) -> tuple[int, int]:
        return 2 * tile.left // self.rules.side, 2 * tile.top // self.rules.side

    def _covering(self, objects: Sequence[shapely.Polygon], generator: np.random.Generator) -> list[Box]:
        """Each object lies whole in one of these or, if it is larger than half a tile, has a point in one."""
        targets = []
        for polygon in sorted(objects, key=lambda polygon: polygon.area):
            box = self.frame.covering(Extent(*polygon.bounds))
            is_small = max(box.width, box.height) <= self.rules.side // 2
            targets.append(polygon.envelope if is_small else polygon.representative_point())
        index = shapely.STRtree(targets)
        is_covered = np.zeros(len(targets), bool)
        tiles = []
        for number, target in enumerate(targets):
            if not is_covered[number]:
                tiles.append(self._around(Extent(*target.bounds), generator))
                is_covered[index.query(shapely.box(*self.frame.extent(tiles[-1])), predicate="covers")] = True
        return tiles

    def _around(self, extent: Extent, generator: np.random.Generator) -> Box:
        """A tile on the slide that holds `extent` somewhere off its rim."""
        box, side = self.frame.covering(extent), self.rules.side
        rim = side // 8
        left, top = (
            int(np.clip(generator.integers(end + rim - side, start - rim + 1), 0, max(length - side, 0)))
            for start, end, length in (
                (box.left, box.right, self.frame.width),
                (box.top, box.bottom, self.frame.height),
            )
        )
        return Box(left, top, side, side).overlap(self.frame.box)

    def _in_normal_tissue(self, generator: np.random.Generator) -> Iterator[_Point | None]:
        coarse = self.tissue.frame
        return self._points_in(self.tissue.mask & (self.labels.rasterize(coarse, coarse.box) == 0), generator)

    def _on_glass(self, generator: np.random.Generator) -> list[Box]:
        """Marks may all lie deep in the tissue, and the model must still learn what glass is."""
        coarse = self.tissue.frame
        point = next(self._points_in(~self.tissue.within(coarse, coarse.box, with_margin=True), generator))
        return [] if point is None else [self._around(Extent(*point, *point), generator)]

    def _points_in(self, mask: NDArray[np.bool_], generator: np.random.Generator) -> Iterator[_Point | None]:
        """In level-0 pixels. `mask` is on the tissue's thumbnail."""
        running = np.cumsum(mask.sum(axis=1))
        while running[-1]:
            row = int(np.searchsorted(running, generator.integers(running[-1]), side="right"))
            column = int(generator.choice(np.flatnonzero(mask[row])))
            yield np.array(self.tissue.frame.extent(Box(column, row, 1, 1))).reshape(2, 2).mean(axis=0)
        yield from itertools.repeat(None)


def _inside_of(slide: shapely.Polygon, areas: Sequence[shapely.Polygon]) -> list[shapely.Polygon]:
    clipped = [area if slide.covers(area) else area.intersection(slide) for area in areas]
    return [polygon for polygon in shapely.get_parts(clipped) if polygon.area > 0]


def _weighted(
    objects: Sequence[shapely.Polygon], weights: NDArray[np.float64], generator: np.random.Generator
) -> Iterator[shapely.Polygon]:
    running = np.cumsum(weights)
    while True:
        yield objects[int(np.searchsorted(running, generator.random() * running[-1]))]


def _on_borders(objects: Sequence[shapely.Polygon], generator: np.random.Generator) -> Iterator[_Point | None]:
    rings = list(shapely.get_rings(objects))
    for ring in _weighted(rings, shapely.length(rings), generator):
        yield shapely.get_coordinates(ring.interpolate(generator.random(), normalized=True))[0]


def _inside(objects: Sequence[shapely.Polygon], generator: np.random.Generator) -> Iterator[_Point | None]:
    for polygon in _weighted(objects, shapely.area(objects), generator):
        shapely.prepare(polygon)
        point = generator.uniform(polygon.bounds[:2], polygon.bounds[2:])
        yield point if shapely.contains_xy(polygon, *point) else None
