"""The outlines inside which a slide is segmented and measured."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.errors import UserError, refuse_all, some_of
from nnunet_ext.imaging.classes import ANY_OTHER, REVIEWED_NAME, ClassMap
from nnunet_ext.imaging.mask_legend import FOREGROUND_NAME
from nnunet_ext.slides.annotations.finding import find_annotations
from nnunet_ext.slides.annotations.loading import AnnotatedSlide, AnnotationOptions, LabelSource, label_sources
from nnunet_ext.slides.annotations.shapes import UNCLASSIFIED, Annotations, Shape, cut_out
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.raster import pixels_inside

# QuPath's classes for what is not to be measured.
_HOLES = ("ignore*", "artefact*", "artifact*", "background*")


class _RegionClasses(ClassMap):
    """The classes of regions, to which no `--label` applies."""

    def about_unmapped(self, unmapped: Sequence[str], found: Sequence[str]) -> str:
        return (
            f"has outlines of {some_of(map(repr, unmapped))}, which QuPath ignores, so they may be regions or holes. "
            "Give regions the class Region* or one without an asterisk, and holes the class Ignore*."
        )


# Every outline is a region, except those of the classes that stand for holes.
REGION_CLASSES = _RegionClasses(
    {ANY_OTHER: 1, REVIEWED_NAME.lower(): 1, "region*": 1, **dict.fromkeys(_HOLES, 0)}, (FOREGROUND_NAME,)
)


@dataclass(frozen=True)
class RegionFiles:
    """The annotation files in `folder`."""

    folder: Path
    reading: AnnotationOptions = AnnotationOptions()

    def for_slides(self, slides: Sequence[SlideFile]) -> dict[SlideFile, LabelSource]:
        found, heading = find_annotations(slides, self.folder), "Nothing was segmented:"
        lacking = f"has no regions in {self.folder}. Add a file of its name, or leave the slide out."
        refuse_all(heading, found.problems or [slide.failure(lacking) for slide in slides if slide not in found.of])
        annotated = [AnnotatedSlide(slide, found.of[slide]) for slide in slides]
        try:
            sources, _ = label_sources(annotated, REGION_CLASSES, self.reading, heading)
        except UserError:
            # Masks that are not black and white have a value for each region.
            sources, _ = label_sources(annotated, REGION_CLASSES, replace(self.reading, instances=True), heading)
            sources = [
                replace(each, legend=each.legend and replace(each.legend, shares_values=True)) for each in sources
            ]
        return dict(zip(slides, sources, strict=True))


@dataclass(frozen=True)
class Region:
    """`name` is its slide's only one of that name, and `kind` is the class of its outline. It is in level-0 pixels."""

    name: str
    kind: str
    geometry: BaseGeometry

    @property
    def is_tumour_bed(self) -> bool:
        return bool(re.search(r"(?<![a-z])(tumou?r)?(bed|bulk)(?![a-z])", f"{self.kind} {self.name}".lower()))


class Regions:
    """They may overlap."""

    def __init__(self, members: Sequence[Region]) -> None:
        self.members = list(members)
        self.geometries = np.array([each.geometry for each in members], dtype=object)
        self._index = shapely.STRtree(self.geometries)

    @classmethod
    def drawn_as(cls, annotations: Annotations) -> "Regions":
        shapes = _in_mask(annotations) if annotations.from_mask else _outlined(annotations)
        titles = [shape.title or ("region" if shape.name == UNCLASSIFIED else shape.name) for shape in shapes]
        uses, last_number, taken, members = Counter(titles), Counter[str](), set(titles), []
        for shape, title in zip(shapes, titles, strict=True):
            name = title
            while uses[title] > 1 and name in taken:
                last_number[title] += 1
                name = f"{title} {last_number[title]}"
            taken.add(name)
            members.append(Region(name, shape.name, shape.geometry))
        return cls(members)

    @cached_property
    def union(self) -> BaseGeometry:
        return shapely.union_all(self.geometries)

    @cached_property
    def edge(self) -> BaseGeometry:
        """Of all together, ready for many questions."""
        edge = self.union.boundary
        shapely.prepare(edge)
        return edge

    def meeting(self, frame: Frame, box: Box) -> list[int]:
        """The numbers of those that `box` may reach."""
        return sorted(self._index.query(shapely.box(*frame.extent(box)), predicate="intersects").tolist())

    def within(self, frame: Frame, box: Box) -> NDArray[np.bool_]:
        """Which pixels of `box` lie in any."""
        inside = np.zeros((box.height, box.width), bool)
        for number in self.meeting(frame, box):
            inside |= pixels_inside(self.geometries[number], frame, box)
        return inside


def _outlined(annotations: Annotations) -> list[Shape]:
    by_feature: dict[object, list[Shape]] = {}
    holes = []
    for number, shape in enumerate(annotations.shapes):
        if REGION_CLASSES.meaning_of(shape.name):
            by_feature.setdefault(("shape", number) if shape.feature is None else shape.feature, []).append(shape)
        else:
            holes.append(shape.geometry)
    whole = [shapely.union_all([part.geometry for part in parts]) for parts in by_feature.values()]
    return [
        Shape(first.name, geometry, title=first.title)
        for (first, *_), geometry in zip(by_feature.values(), cut_out(whole, holes), strict=True)
        if geometry.area > 0
    ]


def _in_mask(annotations: Annotations) -> list[Shape]:
    """Each connected area of one value, from the top down."""
    by_value: dict[int | None, list[BaseGeometry]] = {}
    for shape in annotations.shapes:
        by_value.setdefault(shape.instance, []).append(shape.geometry)
    return [
        Shape(UNCLASSIFIED if value is None or len(by_value) == 1 else f"value {value}", part)
        for value, pieces in sorted(by_value.items())
        for part in sorted(shapely.get_parts(shapely.union_all(pieces)), key=lambda part: part.bounds[1::-1])
    ]
