"""The area of each class, on the whole slide and in each region."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.inference.tile_store import TiledPlane
from nnunet_ext.objects.sizes import runs_of
from nnunet_ext.results.objects import ObjectCensus
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.raster import pixels_inside
from nnunet_ext.slides.regions import Regions
from nnunet_ext.slides.tissue import Tissue

_BLOCK = 1024


def measure_areas(
    labels: TiledPlane,
    frame: Frame,
    level0: Resolution,
    tissue: Tissue,
    regions: Regions | None,
    names: Mapping[int, str],
    census: ObjectCensus,
) -> Summary:
    """A summary's `tissue_area_mm2` and `classes` and, if it has any, its `regions`."""
    pixel = frame.resolution(level0).pixel_mm2
    # Pixels by row of the census, by whether they are on tissue, and by label.
    counts = np.zeros((len(census.counts), 2, 256), np.int64)
    blocks = [box for box in frame.box.tiles(_BLOCK) if regions.meeting(frame, box)] if regions else labels.blocks()
    for block in blocks:
        values = labels.pixels(block) + tissue.within(frame, block) * np.uint16(256)
        for row, inside in _rows(values, frame, block, regions):
            starts, lengths = runs_of(inside)
            counts[row] += np.bincount(inside.take(starts), lengths, 512).astype(np.int64).reshape(2, 256)
    tissue_areas = counts[:, 1].sum(axis=1) * pixel
    if not regions:
        tissue_areas[0] = tissue.mask.sum() * tissue.frame.resolution(level0).pixel_mm2

    def measures(row: int) -> Summary:
        tissue_area = float(tissue_areas[row])
        classes = {
            name: {
                "area_mm2": float(counts[row, :, label].sum() * pixel),
                "lesions": int(census.counts[row, label]),
                "longest_axis_mm": float(census.longest[row, label]) / 1000 or None,
                # The thumbnail's last row and column can fall short of the slide's edge.
                "share_of_tissue": min(float(counts[row, 1, label] * pixel) / tissue_area, 1.0)
                if tissue_area
                else None,
            }
            for label, name in names.items()
        }
        return {"tissue_area_mm2": tissue_area, "classes": classes}

    summary = measures(0)
    for label, name in names.items():
        summary["classes"][name]["largest_long_axis_mm"] = float(census.axis_of_largest[label]) / 1000 or None
    if regions:
        summary["regions"] = {
            region.name: {"class": region.kind, "area_mm2": float(counts[row].sum() * pixel), **measures(row)}
            for row, region in enumerate(regions.members, start=1)
        }
    return summary


def _rows(
    values: NDArray[np.uint16], frame: Frame, block: Box, regions: Regions | None
) -> Iterator[tuple[int, NDArray[np.uint16]]]:
    """The values of the block that count for each region, and for the slide, whose row is 0."""
    if not regions:
        yield 0, values
        return
    in_any = np.zeros(values.shape, bool)
    for number in regions.meeting(frame, block):
        inside = pixels_inside(regions.geometries[number], frame, block)
        in_any |= inside
        yield number + 1, values[inside]
    yield 0, values[in_any]
