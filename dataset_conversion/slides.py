"""`convert slides`: a user's own cohort."""

from pathlib import Path

from dataset_conversion.options import SlideOptions
from dataset_conversion.pipeline.slide_cohort import Estimate, convert_cohort
from dataset_conversion.pipeline.slide_inputs import Inventory, SlideEntry
from dataset_conversion.pipeline.writer import Converted
from nnunet_ext.errors import refuse_all
from nnunet_ext.slides.annotations.finding import find_annotations, find_cohort
from nnunet_ext.slides.annotations.loading import AnnotatedSlide


def convert_slides(options: SlideOptions) -> Converted | Estimate:
    return convert_cohort(take_inventory("slides", options.source, options.annotations), options)


def take_inventory(converter: str, source: Path, annotations: Path | None) -> Inventory:
    found, folder = find_cohort(source, annotations)
    paired = find_annotations(found.slides, folder)
    refuse_all("Nothing was converted:", paired.problems)
    failed = {Path(failure.path).resolve() for failure in found.failures}
    accounted = {path.resolve() for path in (*paired.of.values(), *paired.orphans)}
    return Inventory(
        converter,
        [SlideEntry(AnnotatedSlide(slide, paired.of.get(slide))) for slide in found.slides],
        problems=found.failures,
        skipped=[(path.name, "has no slide of its name") for path in paired.orphans if path.resolve() not in failed]
        + [(path.name, f"passed over {why}") for path, why in found.passed_over if path.resolve() not in accounted],
    )
