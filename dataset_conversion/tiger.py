"""`convert tiger`: the tumour bulk of TIGER's WSIBULK set."""

from dataclasses import replace

from dataset_conversion.options import SlideOptions
from dataset_conversion.pipeline.inventory import take_inventory
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort
from dataset_conversion.pipeline.writer import Converted
from nnunet_ext.errors import FileError
from nnunet_ext.imaging.classes import ANY_OTHER
from nnunet_ext.storage.pairing import subfolder

_SCAN_MPP = 0.5
_CREDIT = "TIGER WSIBULK: slides and annotations by the TIGER challenge's organisers."


def convert_tiger(options: SlideOptions) -> Converted | Estimate:
    """Converts WSIBULK's slides, with their tumour bulk as the one class."""
    root = subfolder(options.source, "wsibulk") or options.source
    bulk = subfolder(root, "annotations-tumor-bulk") or root
    folders = [options.annotations] if options.annotations else [subfolder(bulk, "masks"), subfolder(bulk, "xmls")]
    found = [take_inventory(root, folder) for folder in folders if folder]
    if not found:
        raise FileError(root, "has no annotations-tumor-bulk/masks or xmls. Download one of them.")
    # A mask where there is one, and else the outlines, all of which are tumour bulk.
    inventory = found[0]
    inventory.entries = [
        entry if entry.slide.annotation else other
        for entry, other in zip(inventory.entries, found[-1].entries, strict=True)
    ]
    inventory = replace(inventory, meanings={"tumor": 1, ANY_OTHER: 1}, mpp=_SCAN_MPP, credit=_CREDIT)
    return convert_cohort(inventory, options)
