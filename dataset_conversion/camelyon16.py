"""`convert camelyon16`: lymph node metastases, in either of the cohort's folder layouts."""

from dataclasses import replace
from pathlib import Path

from dataset_conversion.options import SlideOptions
from dataset_conversion.pipeline.cases import Split
from dataset_conversion.pipeline.inventory import Inventory, SlideEntry
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort
from dataset_conversion.pipeline.writer import Converted
from nnunet_ext.errors import FileError
from nnunet_ext.slides.camelyon16 import (
    MEANINGS,
    WITHDRAWN,
    annotated,
    mask_convention,
    normal_test_slides,
    official_name,
)
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.pairing import has_mask_suffix

_DEFAULT_MPP = 0.97
_SCAN_MPP = 0.243
_TIFF = frozenset({".tif", ".tiff"})
_CREDIT = "Camelyon16: slides and annotations by Radboud UMC and UMC Utrecht; CC0."


def convert_camelyon16(options: SlideOptions) -> Converted | Estimate:
    """Converts the slides that were downloaded, with the official test set unless a paper's protocol makes its own."""
    slides = _by_name(options.source, _TIFF)
    if not slides:
        raise FileError(options.source, "holds no slide such as tumor_001.tif. Give the folder of the download.")
    annotations = options.annotations or options.source
    partners = _by_name(annotations, _TIFF, ending="_mask") | _by_name(annotations, frozenset({".xml"}))
    normal = normal_test_slides(visible_files(options.source, frozenset({".csv"}), recursive=True))
    paper = options.paper
    mpp = _SCAN_MPP if paper and paper.keeps_scan_resolution else _DEFAULT_MPP
    inventory = Inventory([], MEANINGS, mask_convention, mpp, credit=_CREDIT)
    for name, path in slides.items():
        if name in WITHDRAWN:
            inventory.skipped.append((name, WITHDRAWN[name]))
        elif paper and paper.uses_only_tumour_slides and not name.startswith("tumor"):
            inventory.skipped.append((name, f"--protocol {paper.name} uses only the training set's tumour slides"))
        else:
            split: Split = "test" if name.startswith("test") else "train"
            slide = annotated(SlideFile(path, name), partners.get(name), normal)
            if paper and paper.takes_unmarked_for_background:
                slide = replace(slide, exhaustive=True)
            inventory.entries.append(SlideEntry(slide, split, name))
    others = set(visible_files(options.source, _TIFF, recursive=True)) - set(slides.values())
    inventory.skipped += [
        (path.name, "not named like a Camelyon16 slide") for path in sorted(others) if not has_mask_suffix(path)
    ]
    return convert_cohort(inventory, options)


def _by_name(folder: Path, suffixes: frozenset[str], ending: str = "") -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in visible_files(folder, suffixes, recursive=True):
        stem = path.stem.lower()
        name = official_name(stem.removesuffix(ending)) if stem.endswith(ending) else None
        if name and found.setdefault(name, path) != path:
            raise FileError(path, f"is a second copy of {found[name]}. Remove one.")
    return found
