"""Segments one slide into a folder of results, which appears only when it is whole."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from nnunet_ext.errors import FileError
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.colours import label_colours
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.dissent import disagreement
from nnunet_ext.inference.streaming import BLOCK_SIZE, Planes, SlideStream
from nnunet_ext.inference.tile_store import TileStore, write_ome_tiff
from nnunet_ext.inference.windows import DEFAULT_OVERLAP, Blender
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.cleanup import Cleanup, clean_plane
from nnunet_ext.results import outline_files
from nnunet_ext.results.areas import measure_areas
from nnunet_ext.results.lesions import find_lesions
from nnunet_ext.results.objects import ObjectCensus
from nnunet_ext.results.preview import write_preview
from nnunet_ext.results.result_folders import (
    DETECTIONS_FILE,
    DISAGREEMENT_FILE,
    MASK_FILE,
    OBJECTS_FILE,
    OUTLINES_FILE,
    PREVIEW_FILE,
    PROBABILITIES_FILE,
    REGIONS_FILE,
    REPLACED,
    SUMMARY_FILE,
    UNFINISHED,
    SlideIdentity,
    read_summary,
)
from nnunet_ext.runtime.workers import Map, in_order, in_processes
from nnunet_ext.slides.annotations.loading import LabelSource
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY, RUN_DIGITS
from nnunet_ext.slides.appearance import Appearance, appearance_of, evenly, patches_of
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.regions import Regions
from nnunet_ext.slides.tissue import Tissue, find_tissue
from nnunet_ext.storage.files import digest_of, reuse_key, write_json
from nnunet_ext.storage.work import dated_folder, locked, work_folder

FORMAT_VERSION = 2
_APPEARANCE_PATCHES = 48
# Pixels of tissue. Fewer are cleaned up and traced in the time that processes take to start.
_WORTH_PROCESSES = 2**25
_NO_TISSUE = "No tissue was found, so nothing was segmented. Check the preview and the resolution."


@dataclass(frozen=True, kw_only=True)
class SlideSettings:
    """How a slide is segmented, and into which files. Results are reused only where all of it agrees.

    `cleanup` is in square micrometres. `as_nnunet` leaves a plain image's glass to the model.
    """

    cleanup: Cleanup
    overlap: float = DEFAULT_OVERLAP
    mirror: bool = False
    exact: bool = False
    probabilities: bool = False
    disagreement: bool = False
    asap: bool = False
    editable: bool = False
    as_nnunet: bool = False

    def record(self) -> Summary:
        """What slides must share to be listed together, which the kind of their outlines is not."""
        recorded = {key: value for key, value in asdict(self).items() if key != "editable"}
        return recorded | {"cleanup": self.cleanup.model_dump()["classes"]}


@dataclass(frozen=True)
class SlideTask:
    """`level0` is the slide's resolution, `folder` gets its result, and `digest` identifies the model."""

    file: SlideFile
    level0: Resolution
    folder: Path
    card: ModelCard
    digest: str
    model_mpp: Resolution
    settings: SlideSettings
    block_size: int = BLOCK_SIZE
    show_progress: bool = False
    regions: LabelSource | None = None


def segment_slide(task: SlideTask, backend: Callable[[], Backend]) -> Summary:
    """Finished or unfinished work is used again only for the same slide, model and settings."""
    folder = task.folder
    work = folder.parent / UNFINISHED / folder.name
    busy = task.file.failure(f"is being segmented into {folder} by another process. Wait for it.")
    with locked(Path(f"{work}.lock"), busy), task.file.open() as slide:
        finished, begun = read_summary(folder), read_summary(work)
        summary = _heading(task, slide, [each["slide"] for each in (finished, begun) if each])
        if finished and finished["key"] == summary["key"]:
            shutil.rmtree(work, ignore_errors=True)
            if finished["slide"] != summary["slide"]:
                finished["slide"] = summary["slide"]
                write_json(folder / SUMMARY_FILE, finished)
            return finished
        # Both before an earlier result is set aside, since the model or the regions may be refused.
        blender = Blender(task.card, backend(), task.settings.mirror, keeps_folds=task.settings.disagreement)
        started = time.perf_counter()
        survey = _survey(task, slide)
        surveyed = time.perf_counter()
        with work_folder(work, key=reuse_key(summary["key"], task.block_size)):
            # Says whose the unfinished work is.
            write_json(work / SUMMARY_FILE, summary)
            if folder.exists():
                # Its outlines may have been corrected by hand.
                folder.replace(dated_folder(folder.parent / REPLACED, folder.name))
            draft = work / "result"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            with _map_for(survey) as each:
                summary |= _segment(task, slide, survey, blender, each, work, draft, summary["key"][:RUN_DIGITS])
            summary["timings"]["tissue_seconds"] = surveyed - started
            write_json(draft / SUMMARY_FILE, summary)
            draft.rename(folder)
    return summary


def is_finished(task: SlideTask) -> bool:
    """Without hashing the slide: one that has been touched since counts as unfinished."""
    finished = read_summary(task.folder)
    if finished is None or not SlideIdentity(task.file).is_unchanged_since(finished["slide"]):
        return False
    return bool(finished["key"] == _key(task, finished["slide"].get("sha256", "")))


def _key(task: SlideTask, slide_digest: str) -> str:
    drawn = task.regions and task.regions.slide.annotation
    return reuse_key(
        slide_digest,
        task.file.scene,
        task.level0,
        task.digest,
        task.model_mpp,
        task.settings,
        drawn and (digest_of([drawn]), task.regions and task.regions.origin),
        version("nnunet-ext"),
    )


def _heading(task: SlideTask, slide: Slide, earlier: list[Summary]) -> Summary:
    source, card = SlideIdentity(task.file).record(earlier), task.card
    return {
        "format_version": FORMAT_VERSION,
        "notice": RESEARCH_ONLY,
        "slide": source
        | {
            "width": slide.box.width,
            "height": slide.box.height,
            "mpp": list(task.level0),
            "origin": list(slide.origin),
        },
        "model": {
            "name": card.name,
            "dataset": card.dataset,
            "folds": card.folds,
            "labels": card.classes,
            "colours": {name: list(colour) for name, colour in card.colours.items()},
            "digest": task.digest,
        },
        "settings": task.settings.record() | {"model_mpp": list(task.model_mpp)},
        "key": _key(task, source["sha256"]),
    }


@dataclass(frozen=True)
class _Survey:
    """What is known of a slide before it is predicted. `frame` has the model's resolution."""

    frame: Frame
    tissue: Tissue
    regions: Regions | None
    warnings: list[str]


def _survey(task: SlideTask, slide: Slide) -> _Survey:
    frame, tissue = slide.frame_at(task.model_mpp, task.level0), find_tissue(slide, task.level0)
    warnings = [] if tissue.mask.any() else [_NO_TISSUE]
    if task.regions is None:
        return _Survey(frame, tissue, None, warnings)
    # A model's outlines may well be another one's regions.
    loaded = replace(task.regions, is_complete=True).load(slide, tissue)
    regions = Regions.drawn_as(loaded.annotations)
    if not regions.members:
        raise FileError(str(task.regions.slide.annotation), "has no region. Draw one, or leave its slide out.")
    return _Survey(frame, tissue, regions, warnings + loaded.warnings)


def _map_for(survey: _Survey) -> AbstractContextManager[Map]:
    if survey.tissue.mask.mean() * survey.frame.width * survey.frame.height < _WORTH_PROCESSES:
        return nullcontext(in_order)
    return in_processes([clean_plane.__module__, find_lesions.__module__])


def _segment(
    task: SlideTask, slide: Slide, survey: _Survey, blender: Blender, each: Map, work: Path, result: Path, run: str
) -> Summary:
    card, settings, level0 = blender.card, task.settings, task.level0
    frame, tissue, regions = survey.frame, survey.tissue, survey.regions
    probability_planes = len(card.class_outputs) if settings.probabilities else 0
    planes = Planes.inside(work, frame.box, probability_planes, settings.disagreement)
    resolution = frame.resolution(level0)
    cleanup = card.cleanup_in_pixels(settings.cleanup, resolution)
    stream = SlideStream(
        slide,
        frame,
        tissue,
        blender,
        planes,
        work,
        settings.overlap,
        task.block_size,
        settings.as_nnunet,
        cleanup,
        regions,
    )
    progress = stream.run(task.show_progress)
    predicted = time.perf_counter()

    labels = clean_plane(planes.labels, cleanup, card.has_borders, each)
    pyramid = labels.pyramid(are_labels=True)
    _write_images(result, task, planes, pyramid, resolution)
    if regions:
        outline_files.write_regions(result / REGIONS_FILE, regions.members, slide.origin)
    dissent = disagreement(progress.marked, progress.dissenting, progress.windows)
    names = {label: name for name, label in card.classes.items() if label}
    colours, census = label_colours(card.classes, card.colours), ObjectCensus(frame, level0, slide.origin, regions)
    writers = [
        outline_files.geojson_writer(result / OUTLINES_FILE, names, colours, slide.origin, run, settings.editable),
        outline_files.objects_writer(result / OBJECTS_FILE, names),
        outline_files.detections_writer(result / DETECTIONS_FILE, frame),
        *([outline_files.asap_writer(result / "outlines.xml", names, colours, run)] if settings.asap else []),
    ]
    # Pictures are mostly handled outside the interpreter, so they can use a second core while outlines are traced.
    with ThreadPoolExecutor(1) as painter, ExitStack() as files:
        preview = painter.submit(
            write_preview, result / PREVIEW_FILE, slide, tissue, pyramid, card.classes, colours, level0, regions
        )
        appearance = painter.submit(_appearance, slide, survey)
        writes = [files.enter_context(writer) for writer in writers]
        for objects in census.objects(find_lesions(labels, planes.confidence, each)):
            for write in writes:
                write(objects)
    preview.result()
    return {
        "mask": {"width": frame.width, "height": frame.height, "mpp": list(resolution)},
        **measure_areas(labels, frame, level0, tissue, regions, names, census),
        "warnings": survey.warnings,
        "peak_probability": progress.peak_probability,
        "appearance": appearance.result(),
        "fold_disagreement": dissent if len(card.folds) > 1 else None,
        "timings": {
            "device": blender.backend.device.type,
            "engine": blender.backend.engines[0].name,
            "windows": progress.windows,
            "prediction_seconds": progress.seconds,
            "output_seconds": time.perf_counter() - predicted,
        },
    }


def _write_images(
    result: Path, task: SlideTask, planes: Planes, cleaned: list[TileStore], resolution: Resolution
) -> None:
    card, settings = task.card, task.settings
    keeps_borders = settings.as_nnunet and card.has_borders and settings.cleanup.is_off
    mask, values = (planes.labels.pyramid(are_labels=True), card.labels) if keeps_borders else (cleaned, card.classes)
    legend = ", ".join(f"{label} {name}" for name, label in values.items())
    write_ome_tiff(result / MASK_FILE, {"label": mask}, resolution, f"Labels: {legend}. {RESEARCH_ONLY}")
    if planes.probabilities:
        names = {label: name for name, label in card.classes.items()}
        channels = {
            names[label]: store.pyramid(are_labels=False)
            for label, store in zip(card.class_outputs, planes.probabilities, strict=True)
        }
        write_ome_tiff(result / PROBABILITIES_FILE, channels, resolution, f"Probability x 255. {RESEARCH_ONLY}")
    if planes.disagreement:
        channels = {"disagreement": planes.disagreement.pyramid(are_labels=False)}
        description = f"Share of folds that give another label x 255. {RESEARCH_ONLY}"
        write_ome_tiff(result / DISAGREEMENT_FILE, channels, resolution, description)


def _appearance(slide: Slide, survey: _Survey) -> Appearance | None:
    """Of patches spread over the tissue that was segmented."""
    frame, regions = survey.frame, survey.regions
    boxes = [box for box in patches_of(frame.box) if not regions or regions.meeting(frame, box)]
    shares = [survey.tissue.share_of(frame.extent(box)) for box in boxes]
    least = max(shares, default=0) / 2
    on_tissue = [box for box, share in zip(boxes, shares, strict=True) if share > least]
    return appearance_of(slide.read(frame, box) for box in evenly(on_tissue, _APPEARANCE_PATCHES))
