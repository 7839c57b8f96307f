"""Converts one slide. A record of the result lets an interrupted run pass over it."""

import hashlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
from PIL import ImageDraw
from pydantic import TypeAdapter, ValidationError

from dataset_conversion.cases import Case, Split, case_files, content_of, write_case
from dataset_conversion.quality import quality_fault
from dataset_conversion.tiling import Tiler, TileRules
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.files import write_text
from nnunet_ext.images import encode_png
from nnunet_ext.pictures import data_url, label_colours, outline_onto, overlay
from nnunet_ext.slides.annotations.reading import read_annotations
from nnunet_ext.slides.annotations.shapes import Annotations
from nnunet_ext.slides.geometry import Box, Extent, Frame, Resolution
from nnunet_ext.slides.labels import ClassMap, SlideLabels
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import find_tissue

TILE_COLOURS = {"grid": (0, 114, 178), "sampled": (213, 94, 0)}
_TISSUE_COLOUR = (30, 30, 30)
_PICTURE_SIDE = 520
_SIZE_SAMPLES = 4


@dataclass(frozen=True)
class SlideEntry:
    """A slide of a cohort. Without `annotation` it is negative. `mpp` stands in for a resolution that it lacks."""

    name: str
    path: Path
    annotation: Path | None
    split: Split = "train"
    exhaustive: bool = True
    patient: str | None = None
    mpp: float | None = None
    known_positive: bool = False


@dataclass(frozen=True)
class SlideJob:
    """With no `mpp` the slide keeps its own resolution. With no `dataset` nothing is written."""

    entry: SlideEntry
    safe_name: str
    classes: ClassMap
    rules: TileRules
    mpp: float | None
    quality_filter: bool
    seed: int
    dataset: Path | None
    threads: int


@dataclass
class SlideResult:
    """`cases` have the slide as their patient. `png_bytes` is what a pixel takes on disk, measured in dry runs."""

    key: str
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    picture: str = ""
    png_bytes: float = 0.0


_RECORD = TypeAdapter(SlideResult)


def convert_slide(job: SlideJob) -> SlideResult:
    with Slide(job.entry.path) as slide:
        level0 = slide.resolution(job.entry.mpp)
        key = _key(job, level0)
        if job.dataset is None:
            return _convert(job, slide, level0, key)
        record = job.dataset.parent / f"{job.safe_name}.json"
        earlier = _finished(record, key, job.dataset)
        if earlier is not None:
            return earlier
        record.unlink(missing_ok=True)
        result = _convert(job, slide, level0, key)
    write_text(record, _RECORD.dump_json(result).decode())
    return result


def _key(job: SlideJob, level0: Resolution) -> str:
    """Changes with anything that could change the slide's tiles."""
    entry = job.entry
    files = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in (entry.path, entry.annotation) if path
    ]
    settings = [asdict(job.classes), asdict(job.rules), job.mpp, job.quality_filter, job.seed, version("nnunet-ext")]
    return hashlib.sha256(json.dumps([files, entry.split, entry.exhaustive, level0, settings]).encode()).hexdigest()


def _finished(record: Path, key: str, dataset: Path) -> SlideResult | None:
    try:
        result = _RECORD.validate_json(record.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    is_whole = all(path.is_file() for case in result.cases for path in case_files(dataset, case.name))
    return result if result.key == key and is_whole else None


def _convert(job: SlideJob, slide: Slide, level0: Resolution, key: str) -> SlideResult:
    entry, result = job.entry, SlideResult(key)
    frame = slide.frame_at(Resolution(job.mpp, job.mpp) if job.mpp else level0, level0)
    labels = _read_labels(job, slide, frame, result)
    tiler = Tiler(frame, find_tissue(slide, level0), labels, job.rules)
    generator = np.random.default_rng([job.seed, *entry.name.encode()])
    full_grid = tiler.full_grid()
    grid = tiler.thinned(full_grid, generator)
    sampled = tiler.sampled(grid, generator) if entry.split == "train" else []
    resolution = frame.resolution(level0)

    def cut(role: Literal["grid", "sampled"], box: Box) -> Case | str:
        """The case, or why the tile is dropped."""
        mask = labels.rasterize(frame, box)
        if mask.min() == labels.ignore_label:
            return "nothing annotated"
        image = slide.read(frame, box) if job.dataset or job.quality_filter else np.empty(0, np.uint8)
        is_spared = not job.quality_filter or ((mask > 0) & (mask < labels.ignore_label)).any()
        if not is_spared and (fault := quality_fault(image)):
            return fault
        name, corner = f"{job.safe_name}_x{box.left}_y{box.top}", frame.extent(box)
        content = write_case(job.dataset, name, image, mask) if job.dataset else content_of(image, mask)
        return Case(
            name, content, entry.name, entry.name, entry.split, role, round(corner.left), round(corner.top), *resolution
        )

    boxes = [*grid, *sampled]
    with ThreadPoolExecutor(job.threads) as pool:
        outcomes = list(pool.map(cut, ["grid"] * len(grid) + ["sampled"] * len(sampled), boxes))
    kept = [(outcome, box) for outcome, box in zip(outcomes, boxes, strict=True) if isinstance(outcome, Case)]
    result.cases = [case for case, _ in kept]
    roles = Counter(case.role for case in result.cases)
    result.notes.insert(0, f"{roles['grid']} of {len(full_grid)} grid tiles, {roles['sampled']} sampled")
    result.notes += [
        f"{count} dropped: {why}" for why, count in Counter(o for o in outcomes if isinstance(o, str)).items()
    ]
    if not full_grid:
        result.notes.append("no tile holds enough tissue" if tiler.tissue.mask.any() else "no tissue was found")
    if len(sampled) > job.rules.sampled_limit:
        result.notes.append("the limit on sampled tiles was passed to keep every lesion")
    if job.dataset:
        result.picture = _picture(slide, tiler, job.classes, kept)
    elif kept:
        samples = [slide.read(frame, box) for _, box in kept[:: -(-len(kept) // _SIZE_SAMPLES)]]
        result.png_bytes = 3 * sum(len(encode_png(each)) for each in samples) / sum(each.size for each in samples)
    return result


def _read_labels(job: SlideJob, slide: Slide, frame: Frame, result: SlideResult) -> SlideLabels:
    entry = job.entry
    annotations = read_annotations(entry.annotation, slide) if entry.annotation else Annotations()
    try:
        labels = SlideLabels(annotations, job.classes, entry.exhaustive)
    except UserError as error:
        raise FileError(entry.annotation or entry.path, str(error)) from error
    if entry.annotation is None:
        result.notes.append("negative")
        return labels
    if "roi" in job.classes.meanings.values() and labels.region is None:
        raise FileError(entry.annotation, "has no region of interest, so it is unknown what was annotated. Draw one.")
    if not entry.exhaustive:
        result.notes.append("partly annotated, so unannotated tissue is ignored")
    if annotations.without_area:
        result.notes.append(f"{annotations.without_area} shapes without area")
    lesions = [lesion for lesion, _ in labels.lesions()]
    if not lesions and (entry.known_positive or (annotations.without_area and not annotations.shapes)):
        found = ", ".join(sorted(annotations.names)) or "no shape with an area"
        raise FileError(
            entry.annotation,
            f"outlines no foreground: it has {found}. Check --label and the file, or remove it and give --negative.",
        )
    if not lesions:
        result.warnings.append(f"{entry.annotation.name} outlines no foreground, so {entry.name} counts as negative.")
        return labels
    outside = int(shapely.disjoint(lesions, shapely.box(*frame.extent(frame.box))).sum())
    if outside > len(lesions) / 2:
        raise FileError(
            entry.annotation, f"lies outside {entry.path.name}. Is it of another slide, or not in level-0 pixels?"
        )
    if outside:
        result.warnings.append(f"{outside} outlines of {entry.annotation.name} lie outside their slide.")
    if tiny := int((shapely.area(lesions) < frame.scale_x * frame.scale_y).sum()):
        result.notes.append(f"{tiny} outlines are smaller than a pixel")
    return labels


def _picture(slide: Slide, tiler: Tiler, classes: ClassMap, tiles: list[tuple[Case, Box]]) -> str:
    frame, thumbnail = tiler.tissue.sharp_view(slide, _PICTURE_SIDE)
    labels = tiler.labels.rasterize(frame, frame.box)
    picture = overlay(thumbnail, labels, label_colours(classes.labels(with_ignore=True)), _PICTURE_SIDE)
    outline_onto(picture, tiler.tissue.mask, _TISSUE_COLOUR)
    whole, draw = tiler.frame.extent(tiler.frame.box), ImageDraw.Draw(picture)
    for case, box in tiles:
        corners = Extent(*(side * picture.width / whole.right for side in tiler.frame.extent(box)))
        draw.rectangle(corners, outline=TILE_COLOURS[case.role], width=2)
    return data_url(picture)
