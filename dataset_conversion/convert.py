"""`convert`: turns a cohort into an nnU-Net dataset."""

from collections.abc import Callable
from typing import Any

from dataset_conversion.camelyon16 import convert_camelyon16
from dataset_conversion.ebhi import convert_ebhi
from dataset_conversion.glas import convert_glas
from dataset_conversion.monuseg import convert_monuseg
from dataset_conversion.options import AnyCohortsOptions
from dataset_conversion.patches import convert_patches
from dataset_conversion.pipeline.inventory import take_inventory
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort
from dataset_conversion.pipeline.writer import Converted
from dataset_conversion.tiger import convert_tiger
from dataset_conversion.tumour_bulk import convert_tumour_bulk

_CONVERTERS: dict[str, Callable[[Any], Converted | Estimate]] = {
    "slides": lambda options: convert_cohort(take_inventory(options.source, options.annotations), options),
    "patches": convert_patches,
    "glas": convert_glas,
    "ebhi": convert_ebhi,
    "monuseg": convert_monuseg,
    "camelyon16": convert_camelyon16,
    "chtn": convert_tumour_bulk,
    "osu": convert_tumour_bulk,
    "tiger": convert_tiger,
}


def convert(options: AnyCohortsOptions) -> Converted | Estimate:
    """Turns the cohort in `source` into the nnU-Net dataset with the ID `dataset`, in `$nnUNet_raw`.

    Each cohort takes those of the options that its command has. A dry run returns an `Estimate`.
    """
    return _CONVERTERS[options.cohort](options)
