"""Decides what counts in a file that holds a model's outlines, and where it cannot serve as a reference."""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.classes import REVIEW_NAME, REVIEWED_NAME, ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations, Shape
from nnunet_ext.storage.names import match_key


@dataclass(frozen=True)
class Settled:
    """`drafted` is where the labels are still partly the model's, or where it chose to have them checked."""

    annotations: Annotations
    drafted: list[BaseGeometry]
    unchecked_regions: int
    unchanged_outlines: int


def is_review_region(shape: Shape) -> bool:
    return match_key(shape.name) in (REVIEW_NAME.lower(), REVIEWED_NAME.lower())


def settle_drafts(annotations: Annotations, classes: ClassMap, is_partial: bool, slide: BaseGeometry) -> Settled:
    """On a slide that `is_partial`, a draft counts only where a person has looked: in a region, or by changing it."""
    if annotations.from_mask:
        unchanged = sum(shape.draft is not None for shape in annotations.shapes)
        return Settled(annotations, [slide] if unchanged else [], 0, unchanged)
    meanings = classes.resolve(annotations.names, from_mask=False)
    changed = shapely.STRtree([shape.geometry for shape in annotations.shapes if _is_outline(shape, "changed")])
    regions, others, unchecked = [], [], 0
    for shape in annotations.shapes:
        if meanings[shape.name] == "roi":
            regions.append(shape)
        elif meanings[shape.name] != "skip":
            others.append(shape)
        elif is_review_region(shape) and match_key(shape.name) not in classes.meanings:
            if len(changed.query(shape.geometry, predicate="intersects")):
                regions.append(replace(shape, name=REVIEWED_NAME))
            else:
                unchecked += 1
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
    return Settled(replace(annotations, shapes=regions + others), drafted, unchecked, len(drafts))


def _is_outline(shape: Shape, state: str) -> bool:
    return shape.draft == state and not is_review_region(shape)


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
