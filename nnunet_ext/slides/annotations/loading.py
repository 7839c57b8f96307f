"""The one way from annotation files to labels, with every check, for converting and for scoring."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from nnunet_ext.errors import FileError, UserError, refuse_all, some_of
from nnunet_ext.imaging.classes import ANY_OTHER, ClassMap, Meaning, is_class
from nnunet_ext.imaging.mask_legend import Legend, fit_legend
from nnunet_ext.imaging.mask_survey import MaskSurvey
from nnunet_ext.imaging.mask_values import parse_value, spell_value
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.slides.annotations.drafts import is_review_region, settle_drafts
from nnunet_ext.slides.annotations.masks import read_mask, survey_mask
from nnunet_ext.slides.annotations.reading import is_mask, place_on_slide, read_outlines
from nnunet_ext.slides.annotations.shapes import Annotations, Origin
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.raster import burn
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import Tissue
from nnunet_ext.storage.names import match_key, matches_any

# From all the values in a cohort's masks to what they mean.
MaskConvention = Callable[[Collection[int]], Mapping[int, Meaning]]
Unlabelled = Literal["background", "ignore"]
_LEAST_SHARE_ON_TISSUE = 0.1
_FOR_LINES = "Lines count with --line-width."
# In micrometres, about that of a nucleus.
_LINE_WIDTH = 8.0


@dataclass(frozen=True)
class AnnotationOptions:
    """How the user says that a cohort's annotation files are to be read. `negative` and `confirmed` are name patterns.

    `labels` are `NAME=LABEL` texts, and `mask_labels` are `CLASS=VALUE` texts. `origin` replaces each format's own.
    `unlabelled` is what tissue outside all outlines means, except on the slides that fit a pattern of `complete`.
    """

    labels: Sequence[str] = ()
    mask_labels: Sequence[str] = ()
    negative: Sequence[str] = ()
    confirmed: Sequence[str] = ()
    origin: Origin | None = None
    objects: Sequence[str] = ()
    instances: bool = False
    unlabelled: Unlabelled | None = None
    complete: Sequence[str] = ()
    line_width: float | None = None


@dataclass(frozen=True)
class AnnotatedSlide:
    """Without `annotation` a slide is negative. The rest is what its cohort's own description says of it."""

    file: SlideFile
    annotation: Path | None
    exhaustive: bool = True
    known_negative: bool = False
    known_positive: bool = False


@dataclass(frozen=True)
class LoadedLabels:
    """`drafted` is where a model had a hand in the labels, so that they may train but not score."""

    annotations: Annotations
    labels: SlideLabels
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    drafted: list[BaseGeometry] = field(default_factory=list)

    def as_reference(self, labels: NDArray[np.uint8], frame: Frame, box: Box) -> NDArray[np.uint8]:
        """The `labels` of `box`, with what was drafted ignored."""
        reference = labels.copy()
        burn(reference, [(geometry, self.labels.ignore_label) for geometry in self.drafted], frame, box)
        return reference


@dataclass(frozen=True)
class LabelSource:
    """All that decides one slide's labels."""

    slide: AnnotatedSlide
    classes: ClassMap
    legend: Legend | None
    origin: Origin | None
    objects: Sequence[str]
    confirmed: bool
    unlabelled: Unlabelled | None = None
    is_complete: bool = False
    line_width: float | None = None

    def load(self, slide: Slide, tissue: Tissue) -> LoadedLabels:
        path = self.slide.annotation
        if path is None:
            nothing = Annotations()
            return LoadedLabels(nothing, SlideLabels(nothing, self.classes, self.slide.exhaustive), ["negative"])
        annotations = self._read(path, slide)
        if self.line_width:
            _widen_lines(annotations, self.classes, self.line_width * tissue.frame.scale_x / tissue.mpp)
        try:
            loaded = self._interpreted(path, annotations, slide, tissue)
        except UserError as error:
            raise FileError(path, str(error)) from error
        needs_region = self.unlabelled is None and not (self.is_complete or loaded.labels.is_partial)
        if needs_region and "roi" in self.classes.meanings.values() and loaded.labels.region is None:
            raise FileError(
                path,
                "has no region of interest, so it is unknown what was annotated. Draw one, or say what its unmarked "
                "tissue is with --unlabelled background or ignore.",
            )
        if not self.slide.exhaustive:
            loaded.notes.append("partly annotated, so unannotated tissue is ignored")
        self._check_what_is_unused(path, annotations, loaded)
        if loaded.labels.lesions:
            self._check_placement(path, slide, tissue, loaded)
        return loaded

    def _interpreted(self, path: Path, annotations: Annotations, slide: Slide, tissue: Tissue) -> LoadedLabels:
        # Whoever marks regions as reviewed has not checked the whole slide, unless they say so.
        was_reviewed = any(
            is_review_region(each) and self.classes.meaning_of(each.name) == "roi" for each in annotations.shapes
        )
        is_partial = not self.is_complete and (self.unlabelled == "ignore" or was_reviewed)
        counted = annotations
        if self.is_complete and was_reviewed:
            counted = replace(annotations, shapes=[each for each in annotations.shapes if not is_review_region(each)])
        settled = settle_drafts(counted, self.classes, is_partial, shapely.box(0, 0, slide.box.width, slide.box.height))
        labels = SlideLabels(
            settled.annotations, self.classes, self.slide.exhaustive or is_partial, tissue if is_partial else None
        )
        loaded = LoadedLabels(annotations, labels, drafted=settled.drafted)
        if is_partial:
            loaded.notes.append("partly marked, so unmarked tissue is ignored")
        if settled.unchanged_outlines:
            loaded.notes.append(f"{settled.unchanged_outlines} outlines are a model's, unchanged, and are not scored")
        return loaded

    def _read(self, path: Path, slide: Slide) -> Annotations:
        if not is_mask(path):
            annotations = read_outlines(path, self.objects)
            place_on_slide(annotations, path, slide, self.origin)
            return annotations
        if self.legend is None:
            survey_mask(path)
            raise FileError(path, "has changed since this run began. Run again.")
        return read_mask(
            path, slide.box, self.legend, with_background=self.unlabelled == "ignore" and not self.is_complete
        )

    def _check_what_is_unused(self, path: Path, annotations: Annotations, loaded: LoadedLabels) -> None:
        """A file whose foreground could not be used must not pass for a negative slide."""
        lines = [name for name in annotations.without_area if is_class(self.classes.meaning_of(name))]
        objects = [name for name in annotations.passed_over if is_class(self.classes.meaning_of(name))]
        if annotations.without_area:
            loaded.notes.append(f"{len(annotations.without_area)} shapes without area")
        if annotations.passed_over:
            loaded.notes.append(f"{len(annotations.passed_over)} objects of other kinds passed over")
        if loaded.labels.lesions or loaded.labels.background_marks:
            if lines:
                names = some_of(sorted(set(lines)))
                loaded.warnings.append(
                    f"{path.name} has {len(lines)} unused points or open lines of {names}. {_FOR_LINES}"
                )
            return
        if objects or (annotations.passed_over and not annotations.shapes):
            raise FileError(
                path,
                f"outlines no foreground, but has {len(annotations.passed_over)} objects of kinds that do not count. "
                "Name the kinds with --objects, as in --objects annotation --objects cell.",
            )
        if lines or self.slide.known_positive or (annotations.without_area and not annotations.shapes):
            found = ", ".join(sorted(annotations.names)) or "no shape with an area"
            found += ", and points or open lines" if annotations.without_area else ""
            raise FileError(
                path,
                f"outlines no foreground: it has {found}. Check it and --label, or remove it and give --negative.",
            )
        outcome = "adds nothing" if loaded.labels.is_partial else "counts as negative"
        loaded.warnings.append(f"{path.name} outlines no foreground, so {self.slide.file.name} {outcome}.")

    def _check_placement(self, path: Path, slide: Slide, tissue: Tissue, loaded: LoadedLabels) -> None:
        lesions, whole = loaded.labels.lesions, shapely.box(0, 0, slide.box.width, slide.box.height)
        inside = shapely.area(shapely.intersection(lesions, whole))
        outside = int((inside == 0).sum())
        if outside:
            loaded.warnings.append(f"{outside} outlines of {path.name} lie outside their slide.")
        if self.confirmed:
            return
        if outside > len(lesions) / 2 or inside.sum() < shapely.area(lesions).sum() / 2:
            problem = f"lies outside {slide.path.name}."
        elif _share_on_tissue(loaded.labels, tissue) < _LEAST_SHARE_ON_TISSUE:
            problem = f"lies almost wholly on the glass of {slide.path.name}."
        else:
            return
        causes = "Is it of another slide, or at another scale than level 0?"
        if any(slide.origin):
            causes += (
                f" This slide's scanned area starts at {slide.origin}: say what the coordinates count from with "
                "--annotation-frame level0 or bounds."
            )
        raise FileError(path, f"{problem} {causes} If it is right, give --confirm-outlines {self.slide.file.name}.")


def _widen_lines(annotations: Annotations, classes: ClassMap, width: float) -> None:
    """`width` is in level-0 pixels. Lines of no class that was named, such as rulers, stay unused."""
    strokes = [line for line in annotations.lines if match_key(line.name) in classes.meanings]
    annotations.shapes += [replace(line, geometry=line.geometry.buffer(width / 2, quad_segs=4)) for line in strokes]
    annotations.without_area = list(
        (Counter(annotations.without_area) - Counter(line.name for line in strokes)).elements()
    )


def _share_on_tissue(labels: SlideLabels, tissue: Tissue) -> float:
    frame = tissue.frame
    numbers = labels.rasterize(frame, frame.box)
    marked = (numbers > 0) & (numbers < labels.ignore_label)
    # An outline that is smaller than the thumbnail's pixels counts as one.
    points = shapely.get_coordinates(shapely.point_on_surface(labels.lesions)) / (frame.scale_x, frame.scale_y)
    columns, rows = np.clip(points.astype(int), 0, (frame.width - 1, frame.height - 1)).T
    marked[rows, columns] = True
    return float(tissue.mask[marked].mean())


def label_sources(
    slides: Sequence[AnnotatedSlide],
    classes: ClassMap,
    options: AnnotationOptions,
    heading: str,
    convention: MaskConvention | None = None,
) -> tuple[list[LabelSource], list[str]]:
    """A source for each slide, and warnings. It reads every file, so that a wrong option shows before the long work.

    A damaged file is named only when its slide is loaded, so that the other slides can finish.
    """
    refuse_all(heading, filter(None, (_pairing_problem(slide, options) for slide in slides)))
    files = [slide.annotation for slide in slides if slide.annotation]
    with ThreadPoolExecutor(usable_cores()) as pool:
        surveys = track(pool.map(lambda path: _survey(path, options), files), "Reading annotations", len(files))
        surveyed = dict(zip(files, surveys, strict=True))
    outlines = [found for found in surveyed.values() if isinstance(found, _OutlineSurvey)]
    names = {name for found in outlines for name in found.used}
    masks = {path: found for path, found in surveyed.items() if isinstance(found, MaskSurvey)}
    try:
        classes.resolve(names, from_mask=False)
    except UserError as error:
        raise FileError(files[0].parent, str(error)) from error

    values = {value for mask in masks.values() for value in mask.palette or mask.values}
    mask_meanings = classes.mask_meanings or (convention(values) if convention else {})
    fitted = fit_legend(masks, classes.legend_names(mask_meanings), options.instances and bool(masks))
    refuse_all(heading, fitted.problems)
    if files and None not in surveyed.values():
        in_masks = {name for path, mask in masks.items() for name in fitted.legend.names_in(path, mask)}
        _refuse_unmatched_labels(classes, names.union(*(found.unused for found in outlines)), in_masks, values)
    sources = [
        LabelSource(
            slide,
            classes,
            fitted.legend.for_file(slide.annotation) if slide.annotation and slide.annotation in masks else None,
            options.origin,
            options.objects,
            matches_any(slide.file.names, options.confirmed),
            options.unlabelled,
            matches_any(slide.file.names, options.complete),
            options.line_width or (_LINE_WIDTH if options.unlabelled == "ignore" else None),
        )
        for slide in slides
    ]
    return sources, fitted.warnings


def _pairing_problem(slide: AnnotatedSlide, options: AnnotationOptions) -> FileError | None:
    is_declared = matches_any(slide.file.names, options.negative)
    if slide.annotation and is_declared:
        return slide.file.failure(f"is declared --negative but has {slide.annotation.name}. Drop one.")
    if slide.annotation or is_declared or slide.known_negative:
        return None
    return slide.file.failure(
        f"has no annotation file. Add one named {slide.file.name}, leave the slide out or, if there is nothing to "
        "annotate on it, give --negative NAME."
    )


@dataclass(frozen=True)
class _OutlineSurvey:
    """The classes of a file's areas, and those of its other shapes."""

    used: set[str]
    unused: set[str]


def _survey(path: Path, options: AnnotationOptions) -> _OutlineSurvey | MaskSurvey | None:
    """None for a damaged file."""
    with suppress(FileError):
        if is_mask(path):
            return survey_mask(path)
        found = read_outlines(path, options.objects)
        return _OutlineSurvey(found.names, {*found.without_area, *found.passed_over})
    return None


def _refuse_unmatched_labels(classes: ClassMap, outlined: set[str], in_masks: set[str], values: set[int]) -> None:
    """A class for which no name of the user's is found anywhere is most likely mistyped."""
    keys = set(map(match_key, outlined))
    for number, class_name in enumerate(classes.class_names, start=1):
        stated = [name for name, meaning in classes.stated.items() if meaning == number]
        is_outlined = any(match_key(name) in keys or (name == ANY_OTHER and keys) for name in stated)
        if stated and not is_outlined and class_name not in in_masks:
            found = [*map(repr, sorted(outlined)), *map(spell_value, sorted(values))]
            kind = "value" if parse_value(stated[0]) is not None else "class"
            raise UserError(
                f"--label {stated[0]}={number} matches nothing: no annotation file has that {kind}. "
                f"They have {some_of(found, 50) or 'none'}. Correct it, or leave it out."
            )
