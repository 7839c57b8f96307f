"""`convert slides`: a user's own cohort."""

from pathlib import Path

from dataset_conversion.slide_cohort import Estimate, Inventory, SlideOptions, convert_cohort
from dataset_conversion.slide_tiles import SlideEntry
from dataset_conversion.writer import Converted, Destination
from nnunet_ext.errors import FileError, UserError, refuse_all
from nnunet_ext.files import visible_files
from nnunet_ext.pairing import has_mask_suffix, pair_by_stem, subfolder
from nnunet_ext.slides.annotations.reading import ANNOTATION_SUFFIXES, OUTLINE_SUFFIXES
from nnunet_ext.slides.sources import SLIDE_SUFFIXES


def convert_slides(source: Path, destination: Destination, options: SlideOptions) -> Converted | Estimate:
    if options.mpp is None:
        raise UserError("Give the resolution to train at with --mpp, in micrometres per pixel: 0.5 is about 20x.")
    return convert_cohort(find_slides("slides", source, options.annotations), destination, options)


def find_slides(converter: str, source: Path, annotations: Path | None) -> Inventory:
    """Slides in `source` or its `images` or `slides`; annotations beside them, or in `annotations` or `masks`."""
    slide_folder = subfolder(source, "images", "slides") or source
    folder = annotations or subfolder(source, "annotations", "masks") or slide_folder
    slides, partners = visible_files(slide_folder, SLIDE_SUFFIXES), visible_files(folder, ANNOTATION_SUFFIXES)
    if folder.resolve() == slide_folder.resolve():
        partners = [path for path in partners if path.suffix.lower() in OUTLINE_SUFFIXES or has_mask_suffix(path)]
        slides = [path for path in slides if path.name not in {partner.name for partner in partners}]
    if not slides:
        raise FileError(slide_folder, f"holds no slide. Slides end in {', '.join(sorted(SLIDE_SUFFIXES))}.")
    pairing = pair_by_stem(slides, partners)
    refuse_all("Nothing was converted:", pairing.problems)
    others = sorted(set(slide_folder.glob("[!.]*")) - {*slides, *partners, folder})
    return Inventory(
        converter,
        [SlideEntry(name, path, pairing.partners.get(name)) for name, path in pairing.images.items()],
        skipped=[(path.name, "has no slide of its name") for path in pairing.orphans]
        + [(path.name, "not a slide or an annotation file") for path in others],
    )
