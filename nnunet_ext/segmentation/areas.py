"""The area of each class, on the whole slide and in each region.

Tissue is what was found on the thumbnail, and whatever a class covers beside that, so that no share exceeds one.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.objects.census import ObjectCensus
from nnunet_ext.objects.sizes import runs_of
from nnunet_ext.segmentation.summary import ClassMeasures, RegionMeasures
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.raster import pixels_inside
from nnunet_ext.slides.regions import Regions
from nnunet_ext.slides.tile_store import TiledPlane
from nnunet_ext.slides.tissue import Tissue

_BLOCK = 1024
_LABELS = 256


def measure_areas(
    labels: TiledPlane,
    frame: Frame,
    level0: Resolution,
    tissue: Tissue,
    regions: Regions | None,
    names: Mapping[int, str],
    census: ObjectCensus,
) -> tuple[RegionMeasures, dict[str, RegionMeasures]]:
    """Measures the classes in all that was segmented, and in each region by its name."""
    pixel = frame.resolution(level0).pixel_mm2
    # Pixels by row of the census, by whether they are on the thumbnail's tissue, and by label.
    counts = np.zeros((len(census.counts), 2, _LABELS), np.int64)
    blocks = [box for box in frame.box.tiles(_BLOCK) if regions.meeting(frame, box)] if regions else labels.blocks()
    for block in blocks:
        values = labels.pixels(block) + tissue.within(frame, block) * np.uint16(_LABELS)
        for row, inside in _rows(values, frame, block, regions):
            starts, lengths = runs_of(inside)
            counts[row] += np.bincount(inside.take(starts), lengths, 2 * _LABELS).astype(np.int64).reshape(2, _LABELS)
    found = counts[:, 1].sum(axis=1) if regions else np.array([_tissue_pixels(tissue, frame)])
    tissue_pixels = found + counts[:, 0, 1:].sum(axis=1)

    def measures(row: int, kind: str) -> RegionMeasures:
        classes = {}
        for label, name in names.items():
            covered = int(counts[row, :, label].sum())
            classes[name] = ClassMeasures(
                area_mm2=covered * pixel,
                lesions=int(census.counts[row, label]),
                longest_axis_mm=float(census.longest[row, label]) / 1000 if covered else None,
                share_of_tissue=covered / tissue_pixels[row] if tissue_pixels[row] else None,
                largest_long_axis_mm=float(census.axis_of_largest[label]) / 1000 if covered and not row else None,
            )
        areas = {"area_mm2": counts[row].sum() * pixel, "tissue_area_mm2": tissue_pixels[row] * pixel}
        return RegionMeasures.model_validate({"class": kind, "classes": classes} | areas)

    members = regions.members if regions else []
    return measures(0, ""), {region.name: measures(row, region.kind) for row, region in enumerate(members, start=1)}


def _tissue_pixels(tissue: Tissue, frame: Frame) -> int:
    """How many of the frame's pixels lie on tissue, without going through them."""
    rows, columns = tissue.frame.rows_under(frame, frame.box), tissue.frame.columns_under(frame, frame.box)
    weights = np.bincount(columns, minlength=tissue.frame.width)
    return int(np.array([weights[row].sum() for row in tissue.mask])[rows].sum())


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
