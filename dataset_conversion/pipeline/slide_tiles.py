"""Converts one slide. A record of the result lets an interrupted run pass over it."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dataset_conversion.pipeline.cases import (
    Case,
    Role,
    Split,
    case_files,
    content_of,
    instances_file,
    write_case,
    write_instances,
)
from dataset_conversion.pipeline.earlier_labels import EarlierLabels, replaced_pixels
from dataset_conversion.pipeline.mining import worst_places
from dataset_conversion.pipeline.quality import quality_fault
from dataset_conversion.pipeline.slide_pictures import thumbnail_of
from dataset_conversion.pipeline.tiling import Tiler
from nnunet_ext.datasets.colour_profiles import profile_cells
from nnunet_ext.datasets.labelling_files import LABELLINGS_FOLDER, write_labelling
from nnunet_ext.datasets.protocols import TileRules
from nnunet_ext.datasets.slide_records import Reading, RoundRecord, SlideRecord, TissueUse
from nnunet_ext.errors import FileError
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.imaging.colours import Colour
from nnunet_ext.imaging.images import encode_png
from nnunet_ext.imaging.profile_use import ProfileUse
from nnunet_ext.imaging.profiles import ColourProfile
from nnunet_ext.segmentation.result_folders import MASK_FILE
from nnunet_ext.slides.annotations.loading import LabelSource, LoadedLabels
from nnunet_ext.slides.annotations.shapes import Annotations
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.glass_map import GlassMap
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.labels import SlideLabels
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import Tissue, find_tissue
from nnunet_ext.storage.files import digest_of, file_stamps, reuse_key, write_text

_SIZE_SAMPLES = 4
_MAX_SHARE_UNDER_INK = 0.01


@dataclass(frozen=True)
class SlideJob:
    """All that a worker needs to convert one slide.

    With no `mpp` the slide keeps its own resolution, `level0`. With no `dataset` nothing is written. `content` is the
    slide's hash. `round_name` is the dataset that is being made, which keeps the slide's labelling if it is
    `extendable`. `predicted` is the folder of a model's result for the slide, whose errors get sampled tiles. `earlier`
    is what the slide has from earlier rounds. `colour_profile` is the dataset's.
    """

    source: LabelSource
    content: str
    level0: Resolution
    split: Split
    safe_name: str
    rules: TileRules
    mpp: float | None
    quality_filter: bool
    seed: int
    threads: int
    keeps_objects: bool
    reading: Reading
    round_name: str
    extendable: bool
    keep_ink: bool = False
    dataset: Path | None = None
    predicted: Path | None = None
    earlier: EarlierLabels | None = None
    colour_profile: ColourProfile | None = None

    @property
    def file(self) -> SlideFile:
        return self.source.slide.file


@dataclass
class SlideResult:
    """What converting one slide gave. Its `cases` have the slide as their patient.

    `png_bytes` is what a pixel takes on disk, measured in dry runs. `colours` are those its labels were drawn in.
    """

    key: str
    record: SlideRecord
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    png_bytes: float = 0.0
    colours: dict[int, Colour] = field(default_factory=dict)


_RECORD = TypeAdapter(SlideResult)


def convert_slide(job: SlideJob) -> SlideResult:
    """Cuts a slide into cases, unless an interrupted run has done so from the same inputs."""
    prediction = job.predicted and job.predicted / MASK_FILE
    files = [*job.file.files, job.source.slide.annotation, prediction, *job.source.outline_files]
    stamps = file_stamps([file for file in files if file])
    key = reuse_key(replace(job, dataset=None, threads=0), stamps, version("nnunet-ext"))
    with job.file.open() as slide:
        if job.dataset is None:
            return _convert(job, slide, key)
        record = job.dataset.parent / f"{job.safe_name}.json"
        if finished := _finished(record, key, job.dataset):
            return finished
        record.unlink(missing_ok=True)
        result = _convert(job, slide, key)
    write_text(record, _RECORD.dump_json(result).decode())
    return result


def _finished(record: Path, key: str, dataset: Path) -> SlideResult | None:
    try:
        result = _RECORD.validate_json(record.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    files = [path for case in result.cases for path in case_files(dataset, case.name)]
    files += [dataset / LABELLINGS_FOLDER / result.record.labelling] if result.record.labelling else []
    return result if result.key == key and all(map(Path.is_file, files)) else None


def survey_slide(job: SlideJob) -> SlideRecord:
    """What converting a slide would record, without cutting its tiles."""
    with job.file.open() as slide:
        tissue = find_tissue(slide, job.level0, job.keep_ink)
        return _record_of(job, slide, tissue, _loaded(job, slide, tissue))


def _loaded(job: SlideJob, slide: Slide, tissue: Tissue) -> LoadedLabels:
    """The slide's labels after this round, with a warning for what they replace."""
    source = job.source
    earlier = job.earlier.labelling(slide.box, tissue, source.classes.ignore_label) if job.earlier else None
    loaded = source.load(slide, tissue, earlier)
    labelling = loaded.labels.labelling
    old_runs = earlier.runs if earlier else frozenset()
    old_boxes = len(earlier.reviews) if earlier else 0
    # A dataset of 0.2.0 does not say how many runs its corrections have met.
    are_runs_known = not (old_boxes and job.earlier and job.earlier.file is None)
    if len(labelling.runs - old_runs) > 1 and len(labelling.reviews) > old_boxes and are_runs_known:
        raise FileError(
            str(source.slide.annotation),
            "has the outlines of several runs of `segment`, so it is unknown which of them each Reviewed box was drawn "
            "for. Give --extend the dataset that has the earlier corrections, or delete the earlier run's outlines "
            "and boxes.",
        )
    if earlier and (replaced := replaced_pixels(SlideLabels(earlier, tissue), loaded.labels, _frame_of(job, slide))):
        loaded.warnings.append(
            f"{source.slide.file.name}: {replaced:,} px that earlier rounds labelled now have another label or none."
        )
    return loaded


def _frame_of(job: SlideJob, slide: Slide) -> Frame:
    return slide.frame_at(Resolution(job.mpp, job.mpp) if job.mpp else job.level0, job.level0)


def _record_of(job: SlideJob, slide: Slide, tissue: Tissue, loaded: LoadedLabels) -> SlideRecord:
    annotated, labels, frame = job.source.slide, loaded.labels, tissue.frame
    on_tissue = labels.rasterize(frame, frame.box)[tissue.mask]
    pixel = frame.resolution(job.level0).pixel_mm2
    background, ignored = (np.count_nonzero(on_tissue == label) * pixel for label in (0, labels.ignore_label))
    is_declared = (
        annotated.annotation is None or labels.region is not None or labels.is_partial or job.source.is_complete
    )
    drawn = sum(mark.area for mark in labels.drawn_background) * job.level0.pixel_mm2
    before = job.earlier.slide.record if job.earlier else None
    rounds = list(before.rounds) if before else []
    if job.source.is_read or not rounds:
        annotation = annotated.annotation and digest_of([annotated.annotation])
        summary = " ".join(["; ".join(loaded.notes) + ".", *loaded.warnings]).lstrip(". ")
        rounds.append(RoundRecord(dataset=job.round_name, annotation=annotation, summary=summary))
    return SlideRecord(
        annotation=rounds[-1].annotation,
        pixels="" if tissue.is_blank else tissue.digest(),
        content=job.content,
        size=(slide.box.width, slide.box.height),
        rounds=rounds,
        mpp=job.level0,
        glass=GlassMap.of(tissue),
        profile=ProfileUse.of(slide.profile, job.colour_profile),
        converted_from=slide.profile if slide.profile.needs_converting_to(job.colour_profile) else None,
        reading=job.reading,
        is_complete=job.source.is_complete,
        is_exhaustive=annotated.exhaustive,
        is_partial=labels.is_partial,
        has_drafts=labels.labelling.has_drafts,
        can_be_scored=labels.can_be_scored,
        tissue=TissueUse(
            total=len(on_tissue) * pixel,
            # A thin stroke can fall between the thumbnail's pixels.
            background=background or drawn,
            unmarked=0 if is_declared else max(background - drawn, 0),
            ignored=ignored,
        ),
    )


def _convert(job: SlideJob, slide: Slide, key: str) -> SlideResult:
    slide_name = job.file.name
    frame = _frame_of(job, slide)
    tissue = find_tissue(slide, job.level0, job.keep_ink)
    loaded = _loaded(job, slide, tissue)
    labels = loaded.labels
    result = SlideResult(key, _record_of(job, slide, tissue, loaded), notes=loaded.notes, warnings=loaded.warnings)
    result.colours = _colours_by_label(loaded.annotations, job.source.classes)
    if not tissue.mask.any():
        result.warnings.append(f"No tissue was found on {slide_name}.")
    if tissue.covered is not None:
        result.notes.append(f"{np.count_nonzero(tissue.covered) * (tissue.mpp / 1000) ** 2:.3g} mm2 of ink or edges")
        result.warnings += _about_marks_under_ink(slide_name, tissue, labels)
    if tiny := sum(polygon.area < frame.scale_x * frame.scale_y for polygon in labels.objects):
        result.notes.append(f"{tiny} outlines are smaller than a pixel")
    if job.dataset and job.extendable:
        result.record.labelling = f"{job.safe_name}.json.gz"
        write_labelling(job.dataset / LABELLINGS_FOLDER / result.record.labelling, labels.labelling)
    if not labels.can_be_scored and job.split == "test":
        result.warnings.append(f"The test slide {slide_name} has no tissue that can be scored.")
    tiler = Tiler(frame, tissue, labels, job.rules)
    generator = np.random.default_rng([job.seed, *slide_name.encode()])
    full_grid = tiler.full_grid()
    is_guided = job.rules.guided
    weights = dict.fromkeys(tiler.sampled([], generator), 1.0) if is_guided else tiler.scored(full_grid, generator)
    if job.earlier and labels.labelling.keeps_grid:
        weights = job.earlier.grid(frame, job.rules.side)
    grid = list(weights)
    errors = worst_places(job.predicted, labels, frame, job.rules.side) if job.predicted else []
    sampled = tiler.sampled(grid, generator, errors) if job.split == "train" and not is_guided else []

    recoloured = slide.in_profile(job.colour_profile)

    def cut(box: Box, role: Role) -> Case | str:
        """The case, or why the tile is dropped."""
        name = f"{job.safe_name}_x{box.left}_y{box.top}"
        mask = labels.rasterize(frame, box)
        if mask.min() == labels.ignore_label:
            return "nothing annotated"
        if role == "grid" and labels.labelling.has_drafts:
            mask = labels.reference.rasterize(frame, box)
            # Its glass alone would keep a patient's corrections from one fold.
            if mask.min() == labels.ignore_label or (job.split == "train" and not labels.can_be_scored):
                return "drafted by a model, so not to be scored"
        if role == "sampled" and box in weights:
            name += "_draft"
        image = recoloured.read(frame, box) if job.dataset or job.quality_filter else np.empty(0, np.uint8)
        is_class = (mask > 0) & (mask < labels.ignore_label)
        if job.quality_filter and not is_class.any() and (fault := quality_fault(image)):
            return fault
        content = write_case(job.dataset, name, image, mask) if job.dataset else content_of(image, mask)
        if job.dataset and job.keeps_objects and labels.labelling.tells_objects_apart:
            write_instances(job.dataset, name, labels.rasterize_objects(frame, box) * is_class)
        elif job.dataset:
            # An interrupted run with other options may have left one.
            instances_file(job.dataset, name).unlink(missing_ok=True)
        corner = frame.extent(box)
        return Case(
            name,
            content,
            slide_name,
            slide_name,
            job.split,
            role,
            round(corner.left),
            round(corner.top),
            *frame.resolution(job.level0),
            weight=weights[box] if role == "grid" else 1.0,
            extra={"slide_pixels": result.record.pixels, "slide_content": result.record.content or ""}
            | profile_cells(slide.profile),
        )

    # A scored tile leaves out what a model drafted, so a second one, which only trains, has that too.
    drafted = []
    if job.split == "train":
        drafted = tiler.on_boxes() + (grid if labels.labelling.is_drafted else [])
    tiles: list[tuple[Box, Role]] = [(box, "grid") for box in grid]
    tiles += [(box, "sampled") for box in dict.fromkeys([*sampled, *drafted])]
    with ThreadPoolExecutor(job.threads) as pool:
        outcomes = list(pool.map(lambda tile: cut(*tile), tiles))
    kept = [(outcome, box) for outcome, (box, _) in zip(outcomes, tiles, strict=True) if isinstance(outcome, Case)]
    result.cases = [case for case, _ in kept]
    roles = Counter(case.role for case in result.cases)
    on_grid = f"{roles['grid']} of {len(full_grid)} grid tiles, {roles['sampled']} sampled"
    result.notes.insert(0, f"{roles['grid']} tiles guided by the outlines" if is_guided else on_grid)
    dropped = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    result.notes += [f"{count} dropped: {why}" for why, count in dropped.items()]
    if not full_grid:
        result.notes.append("no tile holds enough tissue" if tiler.tissue.mask.any() else "no tissue was found")
    if len(sampled) > job.rules.sampled_limit:
        result.notes.append("the limit on sampled tiles was passed to keep every object")
    if job.predicted:
        result.notes.append(f"the model errs at {len(errors)} places")
    result.record.caption = f"{slide_name}: {'; '.join(result.notes)}"
    if job.dataset:
        result.record.thumbnail = thumbnail_of(slide, tissue, labels)
    elif kept:
        step = math.ceil(len(kept) / _SIZE_SAMPLES)
        samples = [slide.read(frame, box) for _, box in kept[::step]]
        result.png_bytes = 3 * sum(len(encode_png(tile)) for tile in samples) / sum(tile.size for tile in samples)
    return result


def _about_marks_under_ink(slide_name: str, tissue: Tissue, labels: SlideLabels) -> list[str]:
    """Outlines keep their labels under ink, but `segment` gives no class there."""
    values = labels.rasterize(tissue.frame, tissue.frame.box)
    is_class = (values > 0) & (values < labels.ignore_label)
    share = np.count_nonzero(is_class[tissue.covered]) / max(int(is_class.sum()), 1)
    if share < _MAX_SHARE_UNDER_INK:
        return []
    return [
        f"{share:.0%} of what is outlined on {slide_name} lies under ink, where it will be scored as missed. "
        "If that is a stain, give --keep-ink."
    ]


def _colours_by_label(annotations: Annotations, classes: ClassMap) -> dict[int, Colour]:
    colours: dict[int, Colour] = {}
    outlined = annotations.names
    for name, colour in annotations.colours.items():
        if name in outlined and isinstance(label := classes.meaning_of(name), int) and label:
            colours.setdefault(label, colour)
    return colours
