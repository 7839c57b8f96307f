"""`review.geojson`: the few places on a slide that are most worth a person's correction."""

import numpy as np
import shapely

from nnunet_ext.imaging.classes import REVIEW_NAME
from nnunet_ext.inference.doubts import Doubts
from nnunet_ext.slides.geometry import Frame
from nnunet_ext.slides.regions import Region, Regions
from nnunet_ext.slides.tissue import Tissue

_MOST_PLACES = 5
_MOST_SHARE_OF_TISSUE = 0.1
_LEAST_DOUBT = 0.005
_CANDIDATES = 200
# Two windows look alike if their colours, in 0 to 1, and their classes' shares differ by about this much.
_LIKENESS = 0.1


def places_to_review(doubts: Doubts, frame: Frame, tissue: Tissue, regions: Regions | None) -> list[Region]:
    """The windows of most doubt that do not meet. Once one is chosen, those that look like it count for half."""
    candidates = np.argsort(-doubts.doubt, kind="stable")[:_CANDIDATES]
    extents = [frame.extent(doubts.box(number)) for number in candidates]
    if not extents:
        return []
    boxes = shapely.box(*np.transpose(extents))
    scores = doubts.doubt[candidates] * [tissue.share_of(extent) for extent in extents]
    tissue_area = tissue.mask.sum() * tissue.frame.scale_x * tissue.frame.scale_y
    if regions:
        whole, boxes = shapely.area(boxes), shapely.intersection(boxes, regions.union)
        scores *= shapely.area(boxes) / whole
    colours = [
        tissue.thumbnail[tissue.frame.covering(each).within(tissue.frame.box)].mean(axis=(0, 1)) for each in extents
    ]
    looks = np.column_stack([np.divide(colours, 255), doubts.class_shares[candidates]])
    places: list[Region] = []
    while len(places) < _MOST_PLACES and scores.max() >= _LEAST_DOUBT:
        best = int(scores.argmax())
        if (
            places
            and sum(place.geometry.area for place in places) + boxes[best].area > _MOST_SHARE_OF_TISSUE * tissue_area
        ):
            break
        parts = [part for part in shapely.get_parts(boxes[best]) if part.area]
        places.append(Region(f"{REVIEW_NAME} {len(places) + 1}", REVIEW_NAME, shapely.union_all(parts)))
        scores *= 1 - np.exp(-np.square((looks - looks[best]) / _LIKENESS).sum(axis=1)) / 2
        scores[shapely.intersects(boxes, boxes[best])] = 0
    return places
