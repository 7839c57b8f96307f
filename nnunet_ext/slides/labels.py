"""From one slide's annotations to its lesions, and to the labels of any region."""

from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations, area_of, cut_out
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.raster import burn, pixels_inside
from nnunet_ext.slides.tissue import Tissue


class SlideLabels:
    """Where shapes overlap, background and ignored ones cut all but their islands, and then the smaller wins.

    What no shape covers is background or, unless the slide is `exhaustive`, ignored. With a region of interest, all
    outside it is ignored. Given the `tissue` of a slide that is only partly marked, every shape counts wherever it
    lies, and glass and the rest of the region are background.
    """

    def __init__(
        self, annotations: Annotations, classes: ClassMap, exhaustive: bool = True, tissue: Tissue | None = None
    ) -> None:
        self._tissue = tissue
        meanings = classes.resolve(annotations.names, annotations.from_mask)
        self.ignore_label = classes.ignore_label
        self.unannotated = 0 if exhaustive else self.ignore_label
        drawn: list[tuple[BaseGeometry, int, int | None]] = []
        regions = []
        for shape in annotations.shapes:
            meaning = meanings[shape.name]
            if meaning == "roi":
                regions.append(shape.geometry)
            elif meaning == "ignore":
                drawn.append((shape.geometry, self.ignore_label, None))
            elif isinstance(meaning, int):
                drawn.append((shape.geometry, meaning, shape.instance))
        if regions and annotations.from_mask:
            # A mask's values cannot overlap, so its classes lie beside its region and not in it.
            regions += [geometry for geometry, *_ in drawn]
        self.region: BaseGeometry | None = shapely.union_all(regions) if regions else None
        shapely.prepare(self.region)

        drawn.sort(key=lambda shape: (-area_of(shape[0]), shape[1]))
        self._instances = [instance for *_, instance in drawn]
        self.tells_objects_apart = not annotations.from_mask or all(
            instance is not None for _, label, instance in drawn if self._is_class(label)
        )
        exclusions = [
            geometry for geometry, label, _ in drawn if not self._is_class(label) and not annotations.from_mask
        ]
        remains = iter(cut_out([geometry for geometry, label, _ in drawn if self._is_class(label)], exclusions))
        self._shapes = [(next(remains) if self._is_class(label) else geometry, label) for geometry, label, _ in drawn]
        self._index = shapely.STRtree([geometry for geometry, _ in self._shapes])

    def _is_class(self, label: int) -> bool:
        return 0 < label < self.ignore_label

    @property
    def is_partial(self) -> bool:
        return self._tissue is not None

    @property
    def drawn_background(self) -> list[BaseGeometry]:
        return [geometry for geometry, label in self._shapes if label == 0]

    @cached_property
    def background_marks(self) -> list[shapely.Polygon]:
        """What a partly marked slide has, besides its lesions, to learn from."""
        marks = [*self.drawn_background, self.region]
        return [part for part in shapely.get_parts(marks) if part.area > 0] if self.is_partial else []

    @cached_property
    def lesions(self) -> list[shapely.Polygon]:
        """Each connected area of one class inside the region of interest, however many shapes it was stored as."""
        areas = []
        for label in range(1, self.ignore_label):
            areas += _joined([geometry for geometry, own in self._shapes if own == label])
        if (region := self.region) is not None and not self.is_partial:
            reached = [area for area in areas if region.intersects(area)]
            areas = [area if region.contains_properly(area) else area.intersection(region) for area in reached]
        return [part for area in areas for part in shapely.get_parts(area) if part.area > 0]

    def rasterize(self, frame: Frame, box: Box) -> NDArray[np.uint8]:
        labels = np.full((box.height, box.width), self.unannotated, np.uint8)
        if self._tissue:
            labels[self._tissue.within(frame, box, with_margin=True)] = self.ignore_label
            burn(labels, [] if self.region is None else [(self.region, 0)], frame, box)
        hits = np.sort(self._index.query(shapely.box(*frame.extent(box))))
        burn(labels, [self._shapes[hit] for hit in hits], frame, box)
        if self.region is not None and not self.is_partial:
            labels[~pixels_inside(self.region, frame, box)] = self.ignore_label
        return labels

    def rasterize_objects(self, frame: Frame, box: Box) -> NDArray[np.int32]:
        """Numbers each outline, or each value of a mask of objects. Parts of an outline that lie apart count apart."""
        numbers: dict[object, int] = {}
        painted = []
        for hit in np.sort(self._index.query(shapely.box(*frame.extent(box)))).tolist():
            (geometry, label), instance = self._shapes[hit], self._instances[hit]
            if self._is_class(label):
                for index, part in enumerate(_apart(geometry)):
                    identity = (hit, index) if instance is None else instance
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
