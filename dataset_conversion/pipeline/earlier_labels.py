"""What an earlier dataset gave a slide, and what a new round changes of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.datasets.known_slides import KnownSlide, StoredTile
from nnunet_ext.datasets.labelling_files import read_labelling
from nnunet_ext.imaging.images import read_labels
from nnunet_ext.objects.borders import without_borders
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.labelling import Labelling, Mark, Review, geometries_of, inside, joined_at_seams, outside
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.raster import pixels_inside, trace
from nnunet_ext.slides.tissue import Tissue

_BLOCK = 2048


@dataclass(frozen=True)
class EarlierLabels:
    """A slide of the dataset that is being extended, whose hash is `data`.

    Where no `file` holds its labelling, as in releases up to 0.2.0, that is traced from its tiles.
    """

    slide: KnownSlide
    data: str
    file: Path | None
    has_borders: bool

    def labelling(self, size: Box, tissue: Tissue, ignore_label: int) -> Labelling:
        """The slide's marks and boxes as that dataset left them. `size` is the slide's, in level-0 pixels."""
        if self.file:
            return read_labelling(self.file)
        # Such a release cut a scored tile that held a model's outlines twice, and ignored those in the first.
        grid = [tile for tile in self.slide.tiles if tile.role == "grid"]
        sampled = [tile for tile in self.slide.tiles if tile.role != "grid"]
        record = self.slide.record
        # The resolution that its tiles were placed by.
        level0 = Resolution(*record.mpp) if record else tissue.level0
        tracer = _Tracer(size, tissue, level0, ignore_label, self.has_borders)
        marks = tracer.marks_of([*sampled, *grid])
        drafted = shapely.Polygon()
        if record and record.has_drafts:
            drafted = tracer.labelled_in(sampled).difference(tracer.labelled_in(grid))
        index = shapely.STRtree(geometries_of(marks))
        boxes = [box for box in shapely.get_parts(drafted) if box.area]
        return Labelling(
            ignore_label,
            outside(marks, boxes),
            is_partial=True,
            tells_objects_apart=all(tile.file("instances").is_file() for tile in self.slide.tiles),
            keeps_grid=not (record and record.is_partial),
            reviews=[Review(box, inside(marks, box, index), is_traced=True) for box in boxes],
        )

    def grid(self, frame: Frame, side: int) -> dict[Box, float]:
        """The tiles that it was scored on, with their weights."""
        grid = (tile for tile in self.slide.tiles if tile.role == "grid")
        scale = frame.scale_x, frame.scale_y
        return {Box.at_level0(tile.corner, scale, side, side).overlap(frame.box): tile.weight for tile in grid}


@dataclass(frozen=True)
class _Tracer:
    """Turns the stored tiles of a slide of that `size` back into shapes, in level-0 pixels."""

    size: Box
    tissue: Tissue
    level0: Resolution
    ignore_label: int
    has_borders: bool

    def labelled_in(self, tiles: Sequence[StoredTile]) -> BaseGeometry:
        areas: list[BaseGeometry] = []
        for labels, frame, box in map(self._labels, tiles):
            areas += list(trace((labels != self.ignore_label).astype(np.int32), frame, box)[0])
        return shapely.union_all(areas)

    def marks_of(self, tiles: Sequence[StoredTile]) -> list[Mark]:
        """Each place is taken from the first tile that holds it. Glass needs no mark."""
        layers = []
        covered = shapely.Polygon()
        for tile in tiles:
            labels, frame, box = self._labels(tile)
            is_glass = (labels == 0) & ~self.tissue.within(frame, box, with_margin=True)
            is_marked = (labels != self.ignore_label) & ~is_glass & ~pixels_inside(covered, frame, box)
            polygons, values = trace((self._objects(tile) * 256 + labels + 1) * is_marked, frame, box)
            traced = zip(polygons, values.tolist(), strict=True)
            layers.append([Mark(polygon, value % 256 - 1, value // 256 or None) for polygon, value in traced])
            covered = covered.union(shapely.box(*frame.extent(box)))
        return joined_at_seams(layers)

    def _labels(self, tile: StoredTile) -> tuple[NDArray[np.uint8], Frame, Box]:
        labels = stored_labels(tile, self.ignore_label - 1, self.has_borders)
        return labels, *tile.placed(self.size, self.level0, labels.shape)

    @staticmethod
    def _objects(tile: StoredTile) -> NDArray[np.int32]:
        file = tile.file("instances")
        return read_labels(file).astype(np.int32) if file.is_file() else np.zeros((1, 1), np.int32)


def stored_labels(tile: StoredTile, classes: int, has_borders: bool) -> NDArray[np.uint8]:
    """A stored tile's labels without borders, which are marked anew in each dataset."""
    labels = read_labels(tile.existing_file("labels"))
    return without_borders(labels, classes) if has_borders else labels


def replaced_pixels(before: SlideLabels, after: SlideLabels, frame: Frame) -> int:
    """How many level-0 pixels had a label, and now have another or none."""
    old, new = before.labelling, after.labelling
    blocks = list(frame.box.tiles(_BLOCK))
    has_same_rules = (old.is_partial, old.is_exhaustive, old.region) == (new.is_partial, new.is_exhaustive, new.region)
    if has_same_rules:
        differing = {(mark.label, mark.geometry) for mark in old.marks}
        differing ^= {(mark.label, mark.geometry) for mark in new.marks}
        boxes = [review.box for review in new.reviews[len(old.reviews) :]]
        changes = shapely.STRtree([*(geometry for _, geometry in differing), *boxes])
        blocks = [block for block in blocks if len(changes.query(shapely.box(*frame.extent(block))))]
    count = 0
    for block in blocks:
        labels = before.rasterize(frame, block)
        is_replaced = (labels != before.ignore_label) & (labels != after.rasterize(frame, block))
        count += int(np.count_nonzero(is_replaced))
    return round(count * frame.scale_x * frame.scale_y)
