"""`convert chtn` and `convert osu`: the Dino-NestedUNet paper's cohorts, which have no published layout."""

from pathlib import Path

from dataset_conversion.options import PatchOptions, SlideOptions
from dataset_conversion.patches import write_patches
from dataset_conversion.pipeline.inventory import take_inventory
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort, split_cohort
from dataset_conversion.pipeline.writer import Converted, drafting
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.imaging.images import IMAGE_SUFFIXES
from nnunet_ext.imaging.mask_values import parse_value
from nnunet_ext.slides.inputs import SLIDE_SUFFIXES
from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.pairing import subfolder

_SCAN_MPP = {"chtn": 0.5, "osu": 0.25}
_LARGEST_PATCH = 4096
_ONLY_FOR_SLIDES = (
    "tile",
    "grid_tiles",
    "sampled_tiles",
    "slide_mpp",
    "override_mpp",
    "negative",
    "skip",
    "dry_run",
    "test_only",
)


def convert_tumour_bulk(options: SlideOptions) -> Converted | Estimate:
    """Converts CHTN or OSU, from annotated slides or from patches, whichever the folder holds."""
    source = options.source
    masks = options.annotations or subfolder(source, "masks")
    if masks and visible_files(masks, IMAGE_SUFFIXES) and _holds_patches(subfolder(source, "images") or source):
        return _convert_patches(masks, options)
    inventory = take_inventory(source, options.annotations)
    inventory.meanings = {"tumor": 1, "tumour": 1}
    inventory.mpp = _SCAN_MPP[options.cohort]
    return convert_cohort(inventory, options)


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


def _convert_patches(masks: Path, options: SlideOptions) -> Converted:
    if any(getattr(options, name) for name in _ONLY_FOR_SLIDES):
        raise UserError(
            f"{options.source} holds patches that are already cut. Leave out the options that are for slides."
        )
    shared = {name: value for name, value in options if name in PatchOptions.model_fields}
    patch_options = PatchOptions(**shared, masks=masks)
    # Here `--label` also takes tumor=255, for a class and its value in the masks.
    if all(parse_value(label.rpartition("=")[0].strip()) is None for label in options.labels):
        patch_options = patch_options.but(mask_labels=options.labels + options.mask_labels, labels=())
    with drafting(options, options.source, masks) as draft:
        cohort = write_patches(draft, patch_options, options.paper.image_side() if options.paper else None)
        cohort.labels = {"tumor" if label == "foreground" else label: value for label, value in cohort.labels.items()}
        split_cohort(cohort, options)
        return draft.publish(cohort)
