"""Adds what one annotation file may give to a slide's labelling, and names what it may not.

A model's outline counts only inside a `Reviewed` box that is new in this file, or on a slide that is called complete.
Nothing but another new box changes what an earlier box holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from nnunet_ext.errors import some_of
from nnunet_ext.imaging.classes import EXCLUSION_NAME, REVIEWED_NAME
from nnunet_ext.slides.annotations.drafts import is_rectangle
from nnunet_ext.slides.labelling import (
    Labelling,
    Mark,
    Review,
    alike,
    as_one_object,
    chained,
    geometries_of,
    inside,
    outside,
)

# Intersection over union. A box may have been nudged since, and real neighbours hardly overlap at all.
_SAME_BOX, _SAME_OBJECT, _COPY_OF_A_DRAFT = 0.8, 0.5, 0.8
# A box is among those that were traced from tiles if this share of its edge lies within so many pixels of theirs.
_SHARE_OF_EDGE, _TRACING_ERROR = 0.1, 4
# In level-0 pixels: how far an edge may move without anybody's doing, by rounding or by being traced from a tile.
_DRIFT = 0.25


@dataclass
class Round:
    """One file's part in a slide's labelling. `warnings` and `notes` say what became of it.

    `drawn` is the file without its `boxes`, read as if nobody but the user had made it, and `undrafted` is the same
    without the drafts, whose holes then cut nothing. Unless `all_drafts_are_found`, an outline without a stamp may be
    a model's. `origin` is the level-0 pixel that messages count from, as QuPath does.
    """

    drawn: Labelling
    undrafted: Labelling
    boxes: Sequence[BaseGeometry]
    earlier: Labelling | None
    is_complete: bool
    all_drafts_are_found: bool
    origin: tuple[int, int] = (0, 0)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_drafts(self) -> bool:
        return bool(self.boxes) or any(mark.draft for mark in self.drawn.marks)

    def settled(self) -> Labelling:
        """The slide's labelling after this round."""
        own = self._with_doubles_joined(self.undrafted.marks, warn=True)
        marks = own if self.drawn is self.undrafted else self._with_doubles_joined(self.drawn.marks, warn=False)
        self.drawn, self.undrafted = replace(self.drawn, marks=marks), replace(self.undrafted, marks=own)
        reviews = list(self.earlier.reviews) if self.earlier else []
        self._name_changes_in_old_boxes(reviews)
        index = shapely.STRtree(geometries_of(self.drawn.marks))
        reviews += [Review(box, inside(self.drawn.marks, box, index)) for box in self.new_boxes]
        if self.has_drafts and self.is_complete:
            base = replace(self.drawn, is_drafted=True)
            self.notes.append("complete, but drafted by a model, so it is not scored")
        elif self.has_drafts:
            base = self._with_own_marks([review.box for review in reviews])
            self.notes.append(f"{len(self.new_boxes)} new {REVIEWED_NAME} boxes, which train and are not scored")
        elif self.earlier and self.earlier.is_drafted and not self.is_complete:
            base = self.earlier
            self.warnings.append(
                "is passed over: its slide has been corrected in full. To replace that, give --complete."
            )
        else:
            base = self.drawn
        return replace(base, reviews=reviews, runs=self.drawn.runs | (self.earlier.runs if self.earlier else set()))

    @cached_property
    def new_boxes(self) -> list[BaseGeometry]:
        """The file's `Reviewed` boxes that no earlier round had."""
        reviews = self.earlier.reviews if self.earlier else []
        boxes = np.array(self.boxes, dtype=object)
        old = np.array([review.box for review in reviews], dtype=object)
        traced = shapely.union_all([review.box for review in reviews if review.is_traced])
        shared_edges = shapely.intersection(
            shapely.boundary(boxes), shapely.buffer(shapely.boundary(traced), _TRACING_ERROR)
        )
        is_old = shapely.length(shared_edges) >= _SHARE_OF_EDGE * shapely.length(boxes)
        is_old &= shapely.area(shapely.intersection(boxes, traced)) >= _SHARE_OF_EDGE * shapely.area(boxes)
        is_old[alike(boxes, old, _SAME_BOX)[:, 0]] = True
        return list(boxes[~is_old])

    def _with_doubles_joined(self, marks: Sequence[Mark], warn: bool) -> list[Mark]:
        """Two outlines of one object would be learnt and scored as two, of which one is a thin crescent."""
        positions = np.flatnonzero([self.drawn.is_of_a_class(mark) and mark.instance is None for mark in marks])
        geometries = geometries_of(marks)[positions]
        pairs = positions[alike(geometries, geometries, _SAME_OBJECT)]
        agree = np.array([marks[first].label == marks[second].label for first, second in pairs], bool)
        for doubles, outcome in ((pairs[agree], "Each pair is one object"), (pairs[~agree], "Their classes differ")):
            named = [marks[second] for _, second in doubles]
            if named and warn:
                self.warnings.append(
                    f"has {len(named)} outlines that double another, {self._places(named)}. {outcome}."
                )
        return as_one_object(marks, pairs[agree])

    def _name_changes_in_old_boxes(self, reviews: Sequence[Review]) -> None:
        """What the file adds there and, where it shows that the user has seen such a box, what it lacks."""
        if not reviews or not self.earlier:
            return
        marks, checked = self.drawn.marks, self.earlier.visible_marks()
        old = shapely.union_all([review.box for review in reviews]).difference(shapely.union_all(self.new_boxes))
        there = inside(marks, old, shapely.STRtree(geometries_of(marks)))
        # Marks that a box has covered may well still be in the file.
        added = _beyond(there, [*self.earlier.marks, *checked])
        says_it_all = self.is_complete or not (self.has_drafts or self.drawn.is_partial)
        in_view = old if says_it_all else old.intersection(shapely.union_all(self.boxes))
        outlines = [mark for mark in checked if self.drawn.is_of_a_class(mark)]
        deleted = _beyond(inside(outlines, in_view, shapely.STRtree(geometries_of(outlines))), marks)
        for changed, how in ((added, "has {} outlines that were not"), (deleted, "lacks {} outlines that are")):
            if changed:
                self.warnings.append(
                    f"{how.format(len(changed))} in the {REVIEWED_NAME} boxes of earlier rounds, "
                    f"{self._places(changed)}. Those boxes stay as they were checked. To change one, draw a smaller "
                    "box in it, clear of its edges."
                )

    def _with_own_marks(self, boxes: Sequence[BaseGeometry]) -> Labelling:
        """The earlier marks, and those of this file that a person drew away from all `boxes`."""
        marks = self.undrafted.marks
        base = self.earlier or Labelling(self.drawn.ignore_label, is_partial=True)
        drafts = [mark for mark in self.drawn.marks if mark.draft]
        covered = shapely.union_all([*boxes, *self.boxes])
        shapely.prepare(covered)
        geometries = geometries_of(mark.shape or mark for mark in marks)
        is_cut = shapely.intersects(covered, geometries) & ~shapely.touches(covered, geometries)
        # Growing or simplifying a draft makes a new object, with none of its vertices.
        is_cut[alike(geometries, geometries_of(drafts), _COPY_OF_A_DRAFT)[:, 0]] = True
        cut = [mark for mark in drafts if mark.draft != "unchanged"]
        own, doubtful = [], []
        for mark, is_to_be_cut, is_plain in zip(marks, is_cut, is_rectangle(geometries), strict=True):
            if is_to_be_cut:
                cut.append(mark)
            elif self._is_surely_drawn(mark, is_plain):
                own.append(mark)
            else:
                doubtful.append(mark)
        self._name_what_is_left_out(_beyond(outside(cut, boxes), base.marks), _beyond(doubtful, base.marks))
        added = _beyond(own, base.marks, whole=True)
        has_earlier_marks = len(_beyond(marks, base.marks, whole=True)) < len(marks)
        if has_earlier_marks and (lacking := _beyond(outside(base.marks, boxes), [*marks, *cut])):
            self.warnings.append(
                f"lacks all or part of {len(lacking)} earlier marks, {self._places(lacking)}, and they stay. To change "
                "one, draw a box over it."
            )
        doubles = alike(geometries_of(base.marks), geometries_of(added), _SAME_OBJECT)
        doubles[:, 1] += len(base.marks)
        region = self._region_of(base, [*drafts, *cut, *doubtful])
        return replace(base, marks=as_one_object(chained([base.marks, added]), doubles), region=region)

    def _is_surely_drawn(self, mark: Mark, is_rectangular: bool) -> bool:
        """A model draws only its classes and holes, and no lines or rectangles. Release 0.2.0 numbered them."""
        assert mark.shape
        if mark.shape.is_stroke:
            return True
        is_ours = self.drawn.is_of_a_class(mark) or mark.shape.name == EXCLUSION_NAME
        return not mark.shape.title.isdecimal() and (self.all_drafts_are_found or is_rectangular or not is_ours)

    def _region_of(self, base: Labelling, left_out: Sequence[Mark]) -> BaseGeometry | None:
        """In a region of interest, an outline that is left out would be taught as background."""
        if self.drawn.region is None or (base.region is None and not base.is_partial):
            return base.region
        index = shapely.STRtree(geometries_of(left_out))
        new = [part for part in shapely.get_parts(self.drawn.region) if not shapely.covers(base.region, part)]
        usable = [part for part in new if not len(index.query(part, predicate="intersects"))]
        if len(usable) < len(new):
            self.warnings.append(
                f"has {len(new) - len(usable)} regions of interest with a model's outlines in them, which are not "
                f"used. If you checked them, give them the class {REVIEWED_NAME}."
            )
        return shapely.union_all([base.region, *usable]) if usable else base.region

    def _name_what_is_left_out(self, cut: Sequence[Mark], doubtful: Sequence[Mark]) -> None:
        if unchanged := sum(mark.draft == "unchanged" for mark in self.drawn.marks):
            self.notes.append(f"{unchanged} outlines are a model's, and count only inside new boxes")
        if cut:
            self.warnings.append(
                f"has {len(cut)} outlines that you drew or may have changed, of which {_area(cut)} lie outside the "
                f"{REVIEWED_NAME} boxes and are cut off, {self._places(cut)}. To keep more of them, draw a box there."
            )
        if doubtful:
            self.warnings.append(
                f"has {len(doubtful)} outlines outside the {REVIEWED_NAME} boxes that cannot be told from a model's, "
                f"for their names or for lack of the folder that `segment` wrote. Their {_area(doubtful)} are not "
                f"used, {self._places(doubtful)}. Draw boxes around them, or give them in a file without drafts."
            )
        if not self.boxes:
            self.warnings.append(
                f"has outlines that were drafted by a model, and no {REVIEWED_NAME} box, so they are not used. Draw "
                "boxes where you checked them or, if you checked the whole slide, name it with --complete."
            )

    def _places(self, marks: Sequence[Mark]) -> str:
        """The largest first."""
        largest = sorted(marks, key=lambda mark: -mark.geometry.area)
        points = shapely.get_coordinates(shapely.point_on_surface(geometries_of(largest))) - self.origin
        return "at " + some_of((f"({x:.0f}, {y:.0f})" for x, y in points), 4)


def _area(marks: Sequence[Mark]) -> str:
    return f"{sum(mark.geometry.area for mark in marks):,.0f} px"


def _beyond(marks: Sequence[Mark], known: Sequence[Mark], whole: bool = False) -> list[Mark]:
    """What each of `marks` covers that `known` ones of its label do not or, with `whole`, all of each such mark."""
    geometries = geometries_of(known)
    index = shapely.STRtree(geometries)
    identical = {(mark.label, mark.geometry.wkb) for mark in known}
    found = []
    for mark in marks:
        if (mark.label, mark.geometry.wkb) in identical:
            continue
        near = [geometries[hit] for hit in index.query(mark.geometry) if known[hit].label == mark.label]
        rest = mark.geometry.difference(shapely.union_all(near)) if near else mark.geometry
        if rest.area > min(_DRIFT * mark.geometry.length, mark.geometry.area / 2):
            found.append(mark if whole else replace(mark, geometry=rest))
    return found
