"""`convert chtn` and `convert osu`: the Dino-NestedUNet paper's cohorts, which have no published layout."""

from pathlib import Path
from typing import Literal

from dataset_conversion.patches import PatchOptions, write_patches
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort, split_cohort
from dataset_conversion.pipeline.slide_inputs import SlideOptions
from dataset_conversion.pipeline.tiling import TileRules
from dataset_conversion.pipeline.writer import Converted, Destination, drafting
from dataset_conversion.slides import take_inventory
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.imaging.images import IMAGE_SUFFIXES
from nnunet_ext.imaging.mask_options import MaskOptions
from nnunet_ext.imaging.mask_values import parse_value
from nnunet_ext.slides.annotations.loading import AnnotationOptions
from nnunet_ext.slides.inputs import SLIDE_SUFFIXES
from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.pairing import subfolder

_SCAN_MPP = {"chtn": 0.5, "osu": 0.25}
_LARGEST_PATCH = 4096


def convert_tumour_bulk(
    cohort: Literal["chtn", "osu"], source: Path, destination: Destination, options: SlideOptions
) -> Converted | Estimate:
    masks = options.annotations or subfolder(source, "masks")
    if masks and visible_files(masks, IMAGE_SUFFIXES) and _holds_patches(subfolder(source, "images") or source):
        return _convert_patches(cohort, source, masks, destination, options)
    inventory = take_inventory(cohort, source, options.annotations)
    inventory.meanings, inventory.mpp = {"tumor": 1, "tumour": 1}, _SCAN_MPP[cohort]
    return convert_cohort(inventory, destination, options)


def _holds_patches(folder: Path) -> bool:
    """Judged by the first file that can be read: a patch is a small, ordinary image."""
    for path in visible_files(folder, SLIDE_SUFFIXES):
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            return False
        try:
            with Slide(path) as slide:
                return slide.is_plain_image and max(slide.box.width, slide.box.height) <= _LARGEST_PATCH
        except FileError:
            continue
    return False


def _convert_patches(
    name: str, source: Path, masks: Path, destination: Destination, options: SlideOptions
) -> Converted:
    for_slides = (
        options.tile,
        options.grid_tiles,
        options.sampled_tiles,
        options.resolution.fill,
        options.resolution.override,
        options.reading.negative,
        options.skip,
    )
    if options.dry_run or options.test_only or any(for_slides):
        raise UserError(f"{source} holds patches that are already cut. Leave out the options that are for slides.")
    side = TileRules.side if options.protocol else None
    with drafting(destination, source, masks) as draft:
        patch_options = PatchOptions(
            masks,
            _mask_options(options.reading),
            options.groups,
            options.patient_pattern,
            options.mpp,
            options.seed,
            options.borders,
        )
        cohort = write_patches(draft, source, patch_options, side)
        cohort.labels = {"tumor" if label == "foreground" else label: value for label, value in cohort.labels.items()}
        cohort.settings |= {"converter": name, "protocol": options.protocol}
        split_cohort(cohort, options)
        return draft.publish(cohort)


def _mask_options(reading: AnnotationOptions) -> MaskOptions:
    """Here `--label` takes both spellings: tumor=255, and 255=1 as for slides."""
    if any(parse_value(label.rpartition("=")[0].strip()) is not None for label in reading.labels):
        return MaskOptions(reading.mask_labels, reading.labels, reading.instances)
    return MaskOptions([*reading.labels, *reading.mask_labels], instances=reading.instances)
