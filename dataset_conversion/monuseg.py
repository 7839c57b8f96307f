"""`convert monuseg`: nuclei, at the images' own resolution."""

from contextlib import suppress
from dataclasses import replace

from dataset_conversion.options import SlideOptions
from dataset_conversion.pipeline.inventory import SlideEntry, take_inventory
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort
from dataset_conversion.pipeline.writer import Converted
from nnunet_ext.errors import FileError
from nnunet_ext.imaging.classes import ANY_OTHER
from nnunet_ext.slides.annotations.reading import read_outlines
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.storage.pairing import subfolder

_PUBLISHED_MPP = Resolution(0.25, 0.25)
_BARCODE_OF_PATIENT = len("TCGA-00-0000")
_CREDIT = "MoNuSeg: images and annotations by Kumar et al.; CC BY-NC-SA 4.0."


def convert_monuseg(options: SlideOptions) -> Converted | Estimate:
    """Converts MoNuSeg's images as slides, with every outline a nucleus and patients from the TCGA barcodes."""
    images = subfolder(options.source, "tissue images") or options.source
    inventory = take_inventory(images, options.annotations or subfolder(options.source, "annotations"))
    inventory.entries = [
        replace(entry, patient=_patient(entry.file.name), annotated_mpp=_annotated_mpp(entry))
        for entry in inventory.entries
    ]
    inventory.scan_mpp = _PUBLISHED_MPP
    inventory.meanings = {"nucleus": 1, ANY_OTHER: 1}
    inventory.credit = _CREDIT
    inventory.outlines_objects = True
    return convert_cohort(inventory, options)


def _patient(name: str) -> str | None:
    return name[:_BARCODE_OF_PATIENT].upper() if name.upper().startswith("TCGA-") else None


def _annotated_mpp(entry: SlideEntry) -> Resolution | None:
    """The images say 72 dpi, and the XML has the true value. A damaged file is named when it is converted."""
    with suppress(FileError):
        if entry.slide.annotation and (mpp := read_outlines(entry.slide.annotation).mpp):
            return Resolution(mpp, mpp)
    return None
