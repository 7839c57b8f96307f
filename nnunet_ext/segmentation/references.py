"""`segment --annotations`: finds what each slide is scored against."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nnunet_ext.errors import refuse_all
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.segmentation.remembered_options import ReferenceOptions
from nnunet_ext.slides import camelyon16
from nnunet_ext.slides.annotations.finding import find_annotations
from nnunet_ext.slides.annotations.loading import AnnotatedSlide, LabelSource, classes_in_files, label_sources
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.storage.names import matches_any

_NOTHING_DONE = "Nothing was segmented:"


@dataclass(frozen=True)
class References:
    """What some slides are scored against. `marked` are the labels of the classes that any file in the folder has.

    `withdrawn` are the slides that Camelyon16's organisers took out.
    """

    sources: dict[SlideFile, LabelSource]
    marked: set[int]
    warnings: list[str]
    withdrawn: set[SlideFile]


def annotated_slides(
    options: ReferenceOptions, slides: Sequence[SlideFile], as_camelyon16: bool
) -> list[AnnotatedSlide]:
    """Each slide with its file, if the folder has one."""
    found = find_annotations(slides, options.folder)
    refuse_all(_NOTHING_DONE, found.problems)
    if not as_camelyon16:
        return [AnnotatedSlide(slide, found.of.get(slide)) for slide in slides]
    places = {options.folder, *(slide.path.parent for slide in slides)}
    nearby = places | {place.parent for place in places}
    normal = camelyon16.normal_test_slides(path for folder in nearby for path in folder.glob("*.*"))
    return [camelyon16.annotated(slide, found.of.get(slide), normal) for slide in slides]


def has_reference(slide: AnnotatedSlide, options: ReferenceOptions) -> bool:
    """Whether a slide can be scored: it has an annotation, or is known or said to be negative."""
    return bool(slide.annotation or slide.known_negative or matches_any(slide.file.names, options.reading.negative))


def find_references(
    options: ReferenceOptions,
    slides: Sequence[SlideFile],
    required: Collection[SlideFile],
    labels: Mapping[str, int],
    as_camelyon16: bool,
) -> References:
    """Finds what slides are scored against, for a model's `labels`. One without it is refused only if `required`."""
    reading = options.reading
    preset = camelyon16.MEANINGS if as_camelyon16 else {}
    classes = ClassMap.for_model(labels, reading.labels, preset, reading.mask_labels)
    annotated = [
        slide
        for slide in annotated_slides(options, slides, as_camelyon16)
        if slide.file in required or has_reference(slide, options)
    ]
    convention = camelyon16.mask_convention if as_camelyon16 else None
    sources, warnings = label_sources(annotated, classes, reading, _NOTHING_DONE, convention)
    marked = set[int]().union(*(source.marked for source in sources))
    if len(marked) < len(classes.class_names):
        # These slides may lack a class that the folder's other files have.
        marked |= classes_in_files(find_annotations(slides, options.folder).orphans, classes, reading)
    names = camelyon16.WITHDRAWN if as_camelyon16 else ()
    withdrawn = {slide for slide in slides if camelyon16.official_name(slide.name) in names}
    kept = {source.slide.file: source for source in sources if source.slide.file not in withdrawn}
    return References(kept, marked, warnings, withdrawn)
