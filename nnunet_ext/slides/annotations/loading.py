"""The one way from annotation files to labels, with every check, for converting and for scoring."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely

from nnunet_ext.errors import FileError, UserError, refuse_all, some_of
from nnunet_ext.imaging.classes import ANY_OTHER, REVIEWED_NAME, ClassMap, Meaning, is_class
from nnunet_ext.imaging.mask_legend import Legend, fit_legend
from nnunet_ext.imaging.mask_survey import MaskSurvey
from nnunet_ext.imaging.mask_values import parse_value, spell_value
from nnunet_ext.options.shared import AnnotationOptions, CellPart, Unlabelled
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.slides.annotations.drafts import find_drafts
from nnunet_ext.slides.annotations.masks import read_mask, survey_mask
from nnunet_ext.slides.annotations.reading import is_mask, place_on_slide, read_outlines
from nnunet_ext.slides.annotations.reviews import Round
from nnunet_ext.slides.annotations.shapes import Annotations, Origin, Shape
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.labelling import Labelling, geometries_of
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.raster import pixels_inside
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import Tissue
from nnunet_ext.storage.names import match_key, matches_any

# From all the values in a cohort's masks to what they mean.
MaskConvention = Callable[[Collection[int]], Mapping[int, Meaning]]
_MIN_SHARE_ON_TISSUE = 0.1
# An outline of the whole tissue misses some of what is found here, such as fat.
_MAX_SHARE_NOT_ANALYSED = 0.2
_FOR_LINES = "Lines count with --line-width."
# In micrometres, about that of a nucleus.
_LINE_WIDTH = 8.0


@dataclass(frozen=True)
class AnnotatedSlide:
    """A slide with its `annotation`, without which it is negative, and what its cohort's description says of it."""

    file: SlideFile
    annotation: Path | None
    exhaustive: bool = True
    known_negative: bool = False
    known_positive: bool = False


@dataclass(frozen=True)
class LoadedLabels:
    """A slide's `labels`, with the shapes of its file and what there is to say of it."""

    annotations: Annotations
    labels: SlideLabels
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LabelSource:
    """All that decides what one file adds to a slide's labels. `outline_files` are what `segment` wrote for the slide.

    `marked` are the labels of the classes that a person drew in it. Unless it `is_read`, the slide keeps what it had.
    """

    slide: AnnotatedSlide
    classes: ClassMap
    legend: Legend | None
    origin: Origin | None
    objects: Sequence[str]
    confirmed: bool
    unlabelled: Unlabelled | None = None
    is_complete: bool = False
    line_width: float | None = None
    marked: frozenset[int] = frozenset()
    outline_files: Sequence[Path] = ()
    is_read: bool = True
    cells: CellPart | None = None

    @property
    def _is_partial(self) -> bool:
        return self.unlabelled == "ignore" and not self.is_complete

    def load(self, slide: Slide, tissue: Tissue, earlier: Labelling | None = None) -> LoadedLabels:
        """Reads and checks the slide's annotation, and adds it to the `earlier` labelling, if there is one."""
        if earlier and not self.is_read:
            return LoadedLabels(Annotations(), SlideLabels(earlier, tissue), ["labelled as before"])
        path = self.slide.annotation
        if path is None:
            negative = Labelling(self.classes.ignore_label, is_exhaustive=self.slide.exhaustive)
            this_round = Round(negative, negative, [], earlier, self.is_complete, all_drafts_are_found=True)
            labels = SlideLabels(this_round.settled(), tissue)
            warnings = [f"--negative {self.slide.file.name} {warning}" for warning in this_round.warnings]
            return LoadedLabels(Annotations(), labels, ["negative"], warnings)
        annotations = self.read(path, slide)
        about_cells = self._about_cells(path, annotations)
        if self.line_width:
            _widen_lines(annotations, self.classes, self.line_width, tissue.level0)
        try:
            this_round = self._round_of(annotations, slide, earlier)
        except UserError as error:
            raise FileError(path, str(error)) from error
        labels = SlideLabels(this_round.settled(), tissue)
        warnings = [f"{path.name} {warning}" for warning in (*about_cells, *this_round.warnings)]
        loaded = LoadedLabels(annotations, labels, this_round.notes, warnings)
        needs_region = self.unlabelled is None and not (self.is_complete or labels.is_partial)
        if needs_region and "roi" in self.classes.meanings.values() and labels.region is None:
            raise FileError(
                path,
                "has no region of interest, so it is unknown what was annotated. Draw one, or say what its unmarked "
                "tissue is with --unlabelled background or ignore.",
            )
        if needs_region and labels.region is None and self.slide.exhaustive:
            _refuse_partly_analysed(path, annotations, tissue)
        if labels.is_partial:
            loaded.notes.append("partly marked, so unmarked tissue is ignored")
        if not self.slide.exhaustive:
            loaded.notes.append("partly annotated, so unannotated tissue is ignored")
        own = SlideLabels(this_round.drawn, tissue) if this_round.has_drafts or earlier else labels
        self._check_what_is_unused(path, own, loaded, bool(this_round.boxes))
        if own.objects:
            loaded.warnings.extend(self.check_placement(path, slide, tissue, own))
        return loaded

    def _about_cells(self, path: Path, annotations: Annotations) -> list[str]:
        """Warns of a choice between nuclei and whole cells that was not made, or that leaves cells out."""
        complete, lacking = annotations.cells_with_nuclei, annotations.cells_without_nuclei
        if lacking > complete:
            raise FileError(
                path,
                f"has {lacking} cells without an outline of the nucleus, and {complete} with one. Export them again "
                "with their nuclei, or give --cells whole.",
            )
        if lacking:
            return [f"has {lacking} cells without an outline of the nucleus, which are left out."]
        if complete and self.cells is None:
            return [f"has {complete} cells with nuclei, which were read whole. Give --cells nuclei or --cells whole."]
        return []

    def _round_of(self, annotations: Annotations, slide: Slide, earlier: Labelling | None) -> Round:
        boxes = [shape.geometry for shape in annotations.shapes if self._is_review_box(shape)]
        others = replace(annotations, shapes=[shape for shape in annotations.shapes if not self._is_review_box(shape)])
        drafts = find_drafts(others, self.outline_files, slide.origin, bool(boxes))
        is_exhaustive = self.slide.exhaustive or self._is_partial
        rules = {"is_exhaustive": is_exhaustive, "is_partial": self._is_partial, "runs": drafts.runs}
        drawn = undrafted = Labelling.drawn(drafts.annotations, self.classes, **rules)
        own = [shape for shape in drafts.annotations.shapes if not shape.draft]
        if len(own) < len(others.shapes):
            undrafted = Labelling.drawn(replace(others, shapes=own), self.classes, **rules)
        return Round(drawn, undrafted, boxes, earlier, self.is_complete, drafts.are_all_found, slide.origin)

    def _is_review_box(self, shape: Shape) -> bool:
        return match_key(shape.name) == REVIEWED_NAME.lower() and self.classes.meaning_of(shape.name) == "roi"

    def read(self, path: Path, slide: Slide) -> Annotations:
        """The shapes of the file, in level-0 pixels."""
        if not is_mask(path):
            annotations = _read_named(path, self.objects, self.cells, self.classes)
            place_on_slide(annotations, path, slide, self.origin)
            return annotations
        if self.legend is None:
            survey_mask(path)
            raise FileError(path, "has changed since this run began. Run again.")
        return read_mask(path, slide.box, self.legend, with_background=self._is_partial)

    def _check_what_is_unused(self, path: Path, own: SlideLabels, loaded: LoadedLabels, has_boxes: bool) -> None:
        """Names unused shapes. A file of unusable foreground must not pass for negative, nor a box for an empty one."""
        annotations = loaded.annotations
        meanings = {name: self.classes.meaning_of(name) for name in annotations.without_area}
        lines = [name for name in annotations.without_area if is_class(meanings[name])]
        if open_regions := sorted({line.name for line in annotations.lines if meanings.get(line.name) == "roi"}):
            loaded.warnings.append(f"{path.name} has open lines of {some_of(open_regions)}, which enclose nothing.")
        objects = [name for name in annotations.passed_over if is_class(self.classes.meaning_of(name))]
        if annotations.without_area:
            loaded.notes.append(f"{len(annotations.without_area)} shapes without area")
        if annotations.passed_over:
            loaded.notes.append(f"{len(annotations.passed_over)} objects of other kinds passed over")
        if has_boxes and objects and not self.objects:
            raise FileError(
                path,
                f"has {REVIEWED_NAME} boxes, and {len(objects)} detections or cells that would not count in them. Say "
                "whether they do, with --objects annotation, and --objects detection or --objects cell.",
            )
        if own.objects or own.background_marks or has_boxes:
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
        outcome = "adds nothing" if own.is_partial else "counts as negative"
        loaded.warnings.append(f"{path.name} outlines no foreground, so {self.slide.file.name} {outcome}.")

    def check_placement(self, path: Path, slide: Slide, tissue: Tissue, labels: SlideLabels) -> list[str]:
        """Refuses outlines that mostly miss the slide or its tissue. Returns a warning of any that lie outside it."""
        objects = labels.objects
        inside = shapely.area(shapely.intersection(objects, shapely.box(0, 0, slide.box.width, slide.box.height)))
        outside = int((inside == 0).sum())
        warnings = [f"{outside} outlines of {path.name} lie outside their slide."] if outside else []
        if self.confirmed:
            return warnings
        if outside > len(objects) / 2 or inside.sum() < shapely.area(objects).sum() / 2:
            problem = f"lies outside {slide.path.name}."
        elif _share_on_tissue(labels, tissue) < _MIN_SHARE_ON_TISSUE:
            problem = f"lies almost wholly on the glass of {slide.path.name}."
        else:
            return warnings
        causes = "Is it of another slide, or at another scale than level 0?"
        if any(slide.origin):
            causes += (
                f" This slide's scanned area starts at {slide.origin}: say what the coordinates count from with "
                "--annotation-frame level0 or bounds."
            )
        raise FileError(path, f"{problem} {causes} If it is right, give --confirm-outlines {self.slide.file.name}.")


def _read_named(path: Path, objects: Sequence[str], cells: CellPart | None, classes: ClassMap) -> Annotations:
    """A shape goes by its layer where the user named that layer, and not the shape's own class."""
    annotations = read_outlines(path, objects, cells)
    for shapes in (annotations.shapes, annotations.lines):
        for position, shape in enumerate(shapes):
            if match_key(shape.layer) in classes.meanings and match_key(shape.name) not in classes.meanings:
                shapes[position] = replace(shape, name=shape.layer)
    return annotations


def _widen_lines(annotations: Annotations, classes: ClassMap, width: float, level0: Resolution) -> None:
    """Makes a stroke of each open line. `width` is in micrometres, along both axes of pixels that are not square."""
    strokes = [line for line in annotations.lines if classes.meaning_of(line.name) != "roi"]
    in_micrometres = shapely.transform(geometries_of(strokes), lambda points: points * level0)
    bands = shapely.transform(shapely.buffer(in_micrometres, width / 2, quad_segs=4), lambda points: points / level0)
    annotations.shapes += [
        replace(line, geometry=band, is_stroke=True) for line, band in zip(strokes, bands, strict=True)
    ]
    remaining = Counter(annotations.without_area) - Counter(line.name for line in strokes)
    annotations.without_area = list(remaining.elements())


def _refuse_partly_analysed(path: Path, annotations: Annotations, tissue: Tissue) -> None:
    """Refuses cells that were detected in a part of the tissue, since all cells elsewhere would become background."""
    if not (annotations.frames and annotations.shapes and tissue.mask.any()):
        return
    analysed = shapely.union_all(geometries_of(annotations.frames))
    shapely.prepare(analysed)
    if not shapely.intersects(analysed, geometries_of(annotations.shapes)).all():
        return
    outside = 1 - pixels_inside(analysed, tissue.frame, tissue.frame.box)[tissue.mask].mean()
    if outside > _MAX_SHARE_NOT_ANALYSED:
        raise FileError(
            path,
            f"has cells only within its annotations, which leave out {outside:.0%} of the tissue. If that was not "
            "analysed, give those annotations a class such as Region* in QuPath, and add --objects annotation "
            "--label 'Region*=roi'. If it holds no cell to find, give --unlabelled background.",
        )


def _share_on_tissue(labels: SlideLabels, tissue: Tissue) -> float:
    frame = tissue.frame
    numbers = labels.rasterize(frame, frame.box)
    marked = (numbers > 0) & (numbers < labels.ignore_label)
    # An outline that is smaller than the thumbnail's pixels counts as one.
    points = shapely.get_coordinates(shapely.point_on_surface(labels.objects)) / (frame.scale_x, frame.scale_y)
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
    line_width = options.line_width or (_LINE_WIDTH if options.unlabelled == "ignore" else None)
    with ThreadPoolExecutor(usable_cores()) as pool:
        surveys = pool.map(lambda path: _survey(path, options, classes, bool(line_width)), files)
        surveyed = dict(zip(files, track(surveys, "Reading annotations", len(files)), strict=True))
    outlines = {path: found for path, found in surveyed.items() if isinstance(found, _OutlineSurvey)}
    names = {name for found in outlines.values() for name in found.used}
    masks = {path: found for path, found in surveyed.items() if isinstance(found, MaskSurvey)}
    try:
        classes.resolve(names, from_mask=False)
    except UserError as error:
        raise FileError(files[0].parent, str(error)) from error

    values = {value for mask in masks.values() for value in mask.palette or mask.values}
    mask_meanings = classes.mask_meanings or (convention(values) if convention else {})
    fitted = fit_legend(masks, classes.legend_names(mask_meanings), options.instances and bool(masks))
    refuse_all(heading, fitted.problems)
    names_in = {path: fitted.legend.names_in(path, mask) for path, mask in masks.items()}
    marked = {path: classes.resolve(own, from_mask=True) for path, own in names_in.items()}
    marked |= {path: classes.resolve(found.drawn, from_mask=False) for path, found in outlines.items()}
    if files and None not in surveyed.values():
        in_masks = set().union(*names_in.values())
        unused = (found.unused for found in outlines.values())
        _refuse_unmatched_labels(classes, names.union(*unused), in_masks, values)
    sources = [
        LabelSource(
            slide,
            classes,
            fitted.legend.for_file(slide.annotation) if slide.annotation and slide.annotation in masks else None,
            options.origin,
            _counted_kinds(options),
            matches_any(slide.file.names, options.confirmed),
            options.unlabelled,
            matches_any(slide.file.names, options.complete),
            line_width,
            _classes_among(marked.get(slide.annotation, {}).values()) if slide.annotation else frozenset(),
            cells=options.cells,
        )
        for slide in slides
    ]
    return sources, fitted.warnings


def classes_in_files(files: Sequence[Path], classes: ClassMap, options: AnnotationOptions) -> set[int]:
    """The labels of the classes that any of these files has, as far as it can be read."""
    found: set[int] = set()
    for path in files:
        with suppress(UserError):
            slide = AnnotatedSlide(SlideFile.at(path), path)
            (source,), _ = label_sources([slide], replace(classes, stated={}), options.but(negative=()), heading="")
            found |= source.marked
    return found


def _counted_kinds(options: AnnotationOptions) -> tuple[str, ...]:
    """QuPath exports cells with the annotation that they were found in, which `--cells` alone passes over."""
    return (*options.objects, "cell") if options.cells and "cell" not in options.objects else options.objects


def _classes_among(meanings: Iterable[Meaning]) -> frozenset[int]:
    return frozenset(meaning for meaning in meanings if isinstance(meaning, int) and meaning)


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
    """The classes of a file's shapes that count, of its other shapes, and of those that a person drew."""

    used: set[str]
    unused: set[str]
    drawn: set[str]


def _survey(
    path: Path, options: AnnotationOptions, classes: ClassMap, with_lines: bool
) -> _OutlineSurvey | MaskSurvey | None:
    """None for a damaged file."""
    with suppress(FileError):
        if is_mask(path):
            return survey_mask(path)
        found = _read_named(path, _counted_kinds(options), options.cells, classes)
        lines = {line.name for line in found.lines if with_lines}
        drawn = {shape.name for shape in found.shapes if not shape.draft}
        return _OutlineSurvey(found.names | lines, {*found.without_area, *found.passed_over}, drawn | lines)
    return None


def _refuse_unmatched_labels(classes: ClassMap, outlined: set[str], in_masks: set[str], values: set[int]) -> None:
    """A class for which no name of the user's is found anywhere is most likely mistyped."""
    keys = set(map(match_key, outlined))
    for number, class_name in enumerate(classes.class_names, start=1):
        stated = [name for name, meaning in classes.stated.items() if meaning == number]
        is_outlined = any(match_key(name) in keys or (name == ANY_OTHER and keys) for name in stated)
        if stated and not is_outlined and class_name not in in_masks:
            found = [*map(repr, sorted(outlined)), *map(spell_value, sorted(values))]
            kind, target = ("class", number) if parse_value(stated[0]) is None else ("value", class_name)
            raise UserError(
                f"--label {stated[0]}={target} matches nothing: no annotation file has that {kind}. "
                f"They have {some_of(found, 50) or 'none'}. Correct it, or leave it out."
            )
