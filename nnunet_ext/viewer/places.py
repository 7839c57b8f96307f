"""The places that the page outlines on a slide, with their figures: regions, the bed, the margin and hotspots."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import shapely

from nnunet_ext.segmentation import result_folders as files
from nnunet_ext.segmentation.compartment_counts import Counted
from nnunet_ext.segmentation.hotspots import SIDE_UM
from nnunet_ext.segmentation.slide_result import StoredResult
from nnunet_ext.slides.regions import Region

# Figures go by the names of the tables' columns.
Figures = dict[str, str | float | None]


@dataclass(frozen=True)
class Place:
    """An outline of some `kind`, the `figures` of the whole, and `tables` with a row of figures for each part."""

    kind: str
    region: Region
    figures: Figures
    tables: list[list[Figures]] = field(default_factory=list)


def places_of(result: StoredResult) -> list[Place]:
    """Everything that is outlined on that slide. Its figures are those of the cohort's tables."""
    return [*_regions(result), *_derived_bed(result), *_margins(result), *_hotspots(result)]


def _regions(result: StoredResult) -> Iterator[Place]:
    summary = result.summary
    for region in result.outlines(files.REGIONS_FILE):
        if (measured := summary.regions.get(region.name)) is None:
            continue
        tissue = measured.tissue_area_mm2
        by_class: list[Figures] = [
            {
                "class": name,
                "area_mm2": own.area_mm2,
                "share_of_tissue": own.share_of_tissue,
                **_count(own.objects, tissue),
            }
            for name, own in measured.classes.items()
        ]
        counts = summary.compartments.regions.get(region.name) if summary.compartments else None
        tables = [by_class, _by_compartment(counts.compartments)] if counts else [by_class]
        yield Place("region", region, {"area_mm2": measured.area_mm2, "tissue_area_mm2": tissue}, tables)


def _by_compartment(compartments: Mapping[str, Counted]) -> list[Figures]:
    return [
        {"compartment": compartment, "class": name} | _count(objects, counted.area_mm2)
        for compartment, counted in compartments.items()
        if counted.area_mm2
        for name, objects in counted.objects.items()
    ]


def _count(objects: int, area_mm2: float) -> Figures:
    return {"objects": objects, "objects_per_mm2": objects / area_mm2 if area_mm2 else None}


def _derived_bed(result: StoredResult) -> Iterator[Place]:
    """A bed that was drawn is among the regions."""
    bed = result.summary.tumour_bed
    if bed and bed.source == "derived":
        areas: Figures = {"area_mm2": bed.area_mm2, "tumour_mm2": bed.tumour_mm2, "stroma_mm2": bed.stroma_mm2}
        yield from (Place("bed", region, areas | bed.ratios) for region in result.outlines(files.BED_FILE))


def _margins(result: StoredResult) -> Iterator[Place]:
    counts = result.summary.compartments
    zones = counts.whole.compartments if counts else {}
    for region in result.outlines(files.MARGIN_FILE):
        if zone := zones.get(region.name.lower().replace(" ", "_")):
            by_class = [{"class": name} | _count(objects, zone.area_mm2) for name, objects in zone.objects.items()]
            yield Place("margin", region, {"tissue_area_mm2": zone.area_mm2}, [by_class])


def _hotspots(result: StoredResult) -> Iterator[Place]:
    counts = result.summary.compartments
    for name, hotspot in counts.whole.densest.items() if counts else ():
        centre, reach = np.add((hotspot.x, hotspot.y), result.origin), SIDE_UM / 2 / np.array(result.level0)
        square = Region(f"Densest mm² of {name}", "", shapely.box(*centre - reach, *centre + reach))
        yield Place("hotspot", square, {"class": name, "objects": hotspot.objects})
