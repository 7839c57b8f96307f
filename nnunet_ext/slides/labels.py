"""From one slide's labelling to its objects, and to the labels of any region."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.labelling import Labelling, Mark, geometries_of
from nnunet_ext.slides.raster import burn, pixels_inside
from nnunet_ext.slides.tissue import Tissue


class SlideLabels:
    """Paints a slide's `labelling` at any resolution. A partly marked slide needs its `tissue`, to tell the glass.

    `region` is the region of interest, with the boxes that were `reviewed`.
    """

    def __init__(self, labelling: Labelling, tissue: Tissue | None = None) -> None:
        self.labelling = labelling
        self._tissue = tissue
        self.ignore_label, self.is_partial = labelling.ignore_label, labelling.is_partial
        self.reviewed: BaseGeometry = shapely.union_all([review.box for review in labelling.reviews])
        self.region = labelling.region
        if labelling.reviews and self.region is not None:
            self.region = self.region.union(self.reviewed)
        shapely.prepare(self.region)
        self._marks = labelling.visible_marks()
        self._index = shapely.STRtree(geometries_of(self._marks))

    @cached_property
    def reference(self) -> "SlideLabels":
        """The labels that may be scored."""
        return SlideLabels(self.labelling.as_reference(), self._tissue) if self.labelling.has_drafts else self

    @property
    def can_be_scored(self) -> bool:
        """Whether a person labelled any of its tissue without a model's help."""
        if self.labelling.is_drafted:
            return False
        if not self.is_partial:
            return True
        has_region = self.region is not None and not self.reviewed.covers(self.region)
        return has_region or bool(self.reference.objects or self.reference.drawn_background)

    @property
    def drawn_background(self) -> list[BaseGeometry]:
        return [mark.geometry for mark in self._marks if mark.label == 0]

    @cached_property
    def background_marks(self) -> list[shapely.Polygon]:
        """The areas of a partly marked slide that are known to be background, or were checked in full."""
        if not self.is_partial:
            return []
        marks = [*self.drawn_background, self.reviewed if self.region is None else self.region]
        return [part for part in shapely.get_parts(marks) if part.area > 0]

    @cached_property
    def objects(self) -> list[shapely.Polygon]:
        """The objects: each connected area of one class in the region of interest, however many shapes it is."""
        areas = []
        for label in range(1, self.ignore_label):
            areas += _joined([mark.geometry for mark in self._marks if mark.label == label])
        region = self.region
        if region is not None and not self.is_partial:
            reached = [area for area in areas if region.intersects(area)]
            areas = [area if region.contains_properly(area) else area.intersection(region) for area in reached]
        return [part for area in areas for part in shapely.get_parts(area) if part.area > 0]

    def objects_of(self, label: int, apart: bool) -> NDArray[np.object_]:
        """A class's connected areas or, `apart`, its outlines one by one, where the annotations tell them apart."""
        marks = [mark for mark in self._marks if mark.label == label and mark.geometry.area]
        if not (apart and self.labelling.tells_objects_apart):
            return np.asarray(shapely.get_parts(_joined([mark.geometry for mark in marks])))
        pieces = defaultdict(list)
        for position, mark in enumerate(marks):
            pieces[("own", position) if mark.instance is None else mark.instance].append(mark.geometry)
        return np.array([own[0] if len(own) == 1 else shapely.union_all(own) for own in pieces.values()], dtype=object)

    def _marks_in(self, frame: Frame, box: Box) -> dict[int, Mark]:
        hits = np.sort(self._index.query(shapely.box(*frame.extent(box))))
        return {hit: self._marks[hit] for hit in hits.tolist()}

    def rasterize(self, frame: Frame, box: Box) -> NDArray[np.uint8]:
        """The label of each pixel of `box`."""
        labels = np.full((box.height, box.width), 0 if self.labelling.is_exhaustive else self.ignore_label, np.uint8)
        if self.is_partial:
            assert self._tissue
            labels[self._tissue.within(frame, box, with_margin=True)] = self.ignore_label
            if self.region is not None:
                burn(labels, [(self.region, 0)], frame, box)
        painted = [(self.reviewed, 0)] if self.labelling.reviews else []
        painted += [(mark.geometry, mark.label) for mark in self._marks_in(frame, box).values()]
        burn(labels, painted, frame, box)
        if self.region is not None and not self.is_partial:
            labels[~pixels_inside(self.region, frame, box)] = self.ignore_label
        return labels

    def rasterize_objects(self, frame: Frame, box: Box) -> NDArray[np.int32]:
        """Numbers each outline, or each value of a mask of objects. Parts of an outline that lie apart count apart."""
        numbers: dict[object, int] = {}
        painted = []
        for hit, mark in self._marks_in(frame, box).items():
            if self.labelling.is_of_a_class(mark):
                for index, part in enumerate(_apart(mark.geometry)):
                    identity = (hit, index) if mark.instance is None else mark.instance
                    painted.append((part, numbers.setdefault(identity, len(numbers) + 1)))
        objects = np.zeros((box.height, box.width), np.int32)
        burn(objects, painted, frame, box)
        return objects


def _apart(geometry: BaseGeometry) -> list[BaseGeometry]:
    """The loops of an outline that crosses itself meet in a point, and stay together."""
    return list(shapely.get_parts(geometry.buffer(1e-3))) if shapely.get_num_geometries(geometry) > 1 else [geometry]


def _joined(geometries: list[BaseGeometry]) -> list[BaseGeometry]:
    """Only those that meet another are united, which spares most of a slide's nuclei."""
    if not geometries:
        return []
    first, second = shapely.STRtree(geometries).query(geometries, predicate="intersects")
    meeting = set(first[first != second].tolist())
    alone = [geometry for number, geometry in enumerate(geometries) if number not in meeting]
    return [*alone, shapely.union_all([geometries[number] for number in sorted(meeting)])]
