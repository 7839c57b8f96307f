"""`convert monuseg`: nuclei, at the images' own resolution."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dataset_conversion.slide_cohort import Estimate, SlideOptions, convert_cohort
from dataset_conversion.slide_tiles import SlideEntry
from dataset_conversion.slides import find_slides
from dataset_conversion.writer import Converted, Destination
from nnunet_ext.errors import FileError
from nnunet_ext.pairing import subfolder
from nnunet_ext.slides.annotations.reading import holds_outlines, read_outlines
from nnunet_ext.slides.labels import ANY_OTHER

_PUBLISHED_MPP = 0.25
_BARCODE_OF_PATIENT = len("TCGA-00-0000")
_CREDIT = "MoNuSeg: images and annotations by Kumar et al.; CC BY-NC-SA 4.0."


def convert_monuseg(source: Path, destination: Destination, options: SlideOptions) -> Converted | Estimate:
    images = subfolder(source, "tissue images") or source
    inventory = find_slides("monuseg", images, options.annotations or subfolder(source, "annotations"))
    for position, entry in enumerate(inventory.entries):
        mpp = _annotated_mpp(entry)
        if mpp is None and options.slide_mpp is None:
            inventory.warnings.append(
                f"{entry.name} records no resolution and takes the cohort's, {_PUBLISHED_MPP} um/px."
            )
        patient = entry.name[:_BARCODE_OF_PATIENT].upper() if entry.name.upper().startswith("TCGA-") else None
        inventory.entries[position] = replace(entry, patient=patient, mpp=mpp or options.slide_mpp or _PUBLISHED_MPP)
    inventory.meanings, inventory.credit = {"nucleus": 1, ANY_OTHER: 1}, _CREDIT
    return convert_cohort(inventory, destination, options)


def _annotated_mpp(entry: SlideEntry) -> float | None:
    """The images say 72 dpi, and the XML has the true value. A damaged file is named when it is converted."""
    with suppress(FileError):
        return read_outlines(entry.annotation).mpp if entry.annotation and holds_outlines(entry.annotation) else None
    return None
