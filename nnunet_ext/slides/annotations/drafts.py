"""Decides what counts in a file that holds a model's outlines, and where it cannot serve as a reference."""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.classes import REVIEWED_NAME, ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations, Shape
from nnunet_ext.storage.names import match_key


@dataclass(frozen=True)
class Settled:
    """`drafted` is where the labels are still partly the model's."""

    annotations: Annotations
    drafted: list[BaseGeometry]
    unchanged_outlines: int


def is_review_region(shape: Shape) -> bool:
    return match_key(shape.name) == REVIEWED_NAME.lower()


def settle_drafts(annotations: Annotations, classes: ClassMap, is_partial: bool, slide: BaseGeometry) -> Settled:
    """On a slide that `is_partial`, a draft counts only where a person has looked: in a region, or by changing it."""
    if annotations.from_mask:
        unchanged = sum(shape.draft is not None for shape in annotations.shapes)
        return Settled(annotations, [slide] if unchanged else [], unchanged)
    meanings = classes.resolve(annotations.names, from_mask=False)
    regions = [shape for shape in annotations.shapes if meanings[shape.name] == "roi"]
    others = [shape for shape in annotations.shapes if meanings[shape.name] not in ("roi", "skip")]
    if is_partial:
        others = _where_checked(others, regions)
    drafts = [shape.geometry for shape in others if shape.draft == "unchanged"]
    index = shapely.STRtree(drafts)
    drafted = [
        region.geometry
        for region in regions
        if is_review_region(region) or len(index.query(region.geometry, predicate="intersects"))
    ]
    if drafts and not regions:
        drafted = [slide]
    return Settled(replace(annotations, shapes=regions + others), drafted, len(drafts))


def _where_checked(shapes: list[Shape], regions: list[Shape]) -> list[Shape]:
    """A draft that reaches a region is cut off at its edge, changed or not, since nobody checked the rest of it."""
    checked = shapely.union_all([region.geometry for region in regions])
    shapely.prepare(checked)
    kept = []
    for shape in shapes:
        if shape.draft and checked.intersects(shape.geometry):
            parts = shapely.get_parts(shape.geometry.intersection(checked))
            kept += [replace(shape, geometry=part) for part in parts[np.flatnonzero(shapely.area(parts))]]
        elif shape.draft != "unchanged":
            kept.append(shape)
    return kept
