"""The second stage: from a slide's raw labels to its mask, objects and outlines, in a folder that appears whole."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

import numpy as np

from nnunet_ext.imaging.colours import label_colours
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.streaming import Planes
from nnunet_ext.objects import outline_files
from nnunet_ext.objects.census import ObjectCensus
from nnunet_ext.objects.cleanup import clean_plane
from nnunet_ext.objects.region_membership import RegionPlaces
from nnunet_ext.objects.tracing import trace_objects
from nnunet_ext.runtime.workers import Map, in_order, in_processes
from nnunet_ext.segmentation import result_folders as files
from nnunet_ext.segmentation.areas import measure_areas
from nnunet_ext.segmentation.prediction import Prediction, Survey, predict
from nnunet_ext.segmentation.preview import write_preview
from nnunet_ext.segmentation.summary import (
    MaskFacts,
    ModelFacts,
    SlideFacts,
    SlideSummary,
    hashes_of_result,
    read_summary,
    stamp_of,
)
from nnunet_ext.segmentation.tasks import SlideTask
from nnunet_ext.slides.annotations.stamps import RESEARCH_ONLY, RUN_DIGITS
from nnunet_ext.slides.appearance import Appearance, appearance_of, evenly, patches_of
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tile_store import TileStore, write_ome_tiff
from nnunet_ext.storage.files import reuse_key
from nnunet_ext.storage.work import dated_folder, work_folder

_APPEARANCE_PATCHES = 48
# Pixels of tissue. Fewer are cleaned up and traced in the time that processes take to start.
_WORTH_PROCESSES = 2**25


def segment_slide(task: SlideTask, backend: Callable[[], Backend]) -> SlideSummary:
    """Predicts and extracts one slide, as far as those stages are out of date. A killed run goes on where it was."""
    folder = task.folder
    with task.locked():
        if (finished := read_summary(folder)) and task.is_done_by(finished):
            return finished
        with task.file.open() as slide:
            started = time.perf_counter()
            survey = Survey.of(task, slide)
            seconds = time.perf_counter() - started
            key = reuse_key(survey.key, task.outputs.probabilities, task.outputs.disagreement, task.block_size)
            with work_folder(folder.parent / files.UNFINISHED / folder.name, key) as work:
                draft = work / "result"
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                # The processes start while the network runs.
                with _map_for(survey) as map_blocks:
                    planes, prediction = predict(task, slide, survey, backend, work)
                    summary = _extract(task, slide, survey, planes, prediction, map_blocks, draft, seconds)
                summary.save(draft)
                set_aside(folder)
                draft.rename(folder)
    return summary


def set_aside(folder: Path) -> None:
    """Moves a result to `replaced`. It is never deleted, since its outlines may have been corrected by hand."""
    if folder.exists():
        folder.replace(dated_folder(folder.parent / files.REPLACED, folder.name))


def _map_for(survey: Survey) -> AbstractContextManager[Map]:
    if survey.tissue.mask.mean() * survey.frame.width * survey.frame.height < _WORTH_PROCESSES:
        return nullcontext(in_order)
    return in_processes([clean_plane.__module__, trace_objects.__module__])


def _extract(
    task: SlideTask,
    slide: Slide,
    survey: Survey,
    planes: Planes,
    prediction: Prediction,
    map_blocks: Map,
    result: Path,
    tissue_seconds: float,
) -> SlideSummary:
    started, method, card, level0 = time.perf_counter(), task.method, task.method.card, task.level0
    frame, tissue, regions = survey.frame, survey.tissue, survey.regions
    resolution = frame.resolution(level0)
    labels = clean_plane(
        planes.labels, card.cleanup_in_pixels(method.cleanup, resolution), card.has_borders, map_blocks
    )
    places = None
    if regions:
        places = RegionPlaces(regions, frame, level0, trace_objects(labels, planes.confidence, map_blocks))
        outline_files.write_regions(result / files.REGIONS_FILE, regions.members, slide.origin)
    labels = _within_regions(labels, survey)
    pyramid = labels.pyramid(are_labels=True)
    _write_images(result, task, survey, planes, pyramid)

    names = {label: name for name, label in card.classes.items() if label}
    colours, census = label_colours(card.classes, card.colours), ObjectCensus(frame, level0, slide.scanned, places)
    # An outline's stamp does not change with the optional files.
    run = reuse_key(survey.key, method.cleanup)[:RUN_DIGITS]
    editable = task.outputs.editable
    writers = [
        outline_files.geojson_writer(result / files.OUTLINES_FILE, names, colours, slide.origin, run, editable),
        outline_files.objects_writer(result / files.OBJECTS_FILE, names),
        outline_files.detections_writer(result / files.DETECTIONS_FILE, frame),
        *([outline_files.asap_writer(result / files.ASAP_FILE, names, colours, run)] if task.outputs.asap else []),
    ]
    # Pictures are mostly handled outside the interpreter, so they can use a second core while outlines are traced.
    with ThreadPoolExecutor(1) as painter, ExitStack() as stack:
        preview = painter.submit(
            write_preview, result / files.PREVIEW_FILE, slide, tissue, pyramid, card.classes, colours, level0, regions
        )
        appearance = painter.submit(_appearance, slide, survey)
        writes = [stack.enter_context(writer) for writer in writers]
        for objects in census.objects(trace_objects(labels, planes.confidence, map_blocks)):
            for write in writes:
                write(objects)
    preview.result()
    whole, by_region = measure_areas(labels, frame, level0, tissue, regions, names, census)
    seconds = {"output_seconds": time.perf_counter() - started, "tissue_seconds": tissue_seconds}
    return SlideSummary(
        slide=SlideFacts(
            **stamp_of(task.file),
            content=task.content,
            sha256=prediction.sha256,
            width=slide.box.width,
            height=slide.box.height,
            mpp=level0,
            origin=slide.origin,
        ),
        model=ModelFacts(
            name=card.name,
            dataset=card.dataset,
            folds=card.folds,
            labels=card.classes,
            colours=card.colours,
            digest=method.digest,
        ),
        settings=task.settings,
        key=task.extraction_key,
        mask=MaskFacts(width=frame.width, height=frame.height, mpp=resolution),
        tissue_area_mm2=whole.tissue_area_mm2,
        classes=whole.classes,
        regions=by_region,
        warnings=survey.warnings,
        peak_probability=prediction.peak_probability,
        appearance=appearance.result(),
        fold_disagreement=prediction.fold_disagreement,
        timings=prediction.timings.model_copy(update=seconds),
        files=hashes_of_result(result),
    )


def _within_regions(plane: TileStore, survey: Survey, outside: int = 0) -> TileStore:
    """With the value `outside` for what was predicted only in order to see whole objects."""
    if survey.regions is None:
        return plane
    inside = plane.blank(np.uint8)
    for block in plane.blocks():
        inside.write(block, np.where(survey.regions.within(survey.frame, block), plane.pixels(block), outside))
    return inside


def _write_images(result: Path, task: SlideTask, survey: Survey, planes: Planes, cleaned: list[TileStore]) -> None:
    method, card, resolution = task.method, task.method.card, survey.frame.resolution(task.level0)

    def pyramid(plane: TileStore, are_labels: bool = False, outside: int = 0) -> list[TileStore]:
        return _within_regions(plane, survey, outside).pyramid(are_labels)

    keeps_borders = method.as_nnunet and card.has_borders and method.cleanup.is_off
    mask, values = (pyramid(planes.labels, are_labels=True), card.labels) if keeps_borders else (cleaned, card.classes)
    legend = ", ".join(f"{label} {name}" for name, label in values.items())
    write_ome_tiff(result / files.MASK_FILE, {"label": mask}, resolution, f"Labels: {legend}. {RESEARCH_ONLY}")
    if planes.probabilities:
        names = {label: name for name, label in card.classes.items()}
        stores = zip(card.class_outputs, planes.probabilities, strict=True)
        channels = {names[label]: pyramid(store, outside=0 if label else 255) for label, store in stores}
        write_ome_tiff(result / files.PROBABILITIES_FILE, channels, resolution, f"Probability x 255. {RESEARCH_ONLY}")
    if planes.disagreement:
        channels = {"disagreement": pyramid(planes.disagreement)}
        description = f"Share of folds that give another label x 255. {RESEARCH_ONLY}"
        write_ome_tiff(result / files.DISAGREEMENT_FILE, channels, resolution, description)


def _appearance(slide: Slide, survey: Survey) -> Appearance | None:
    """Of patches spread over the tissue that was segmented."""
    frame, regions = survey.frame, survey.regions
    boxes = [box for box in patches_of(frame.box) if not regions or regions.meeting(frame, box)]
    shares = [survey.tissue.share_of(frame.extent(box)) for box in boxes]
    least = max(shares, default=0) / 2
    on_tissue = [box for box, share in zip(boxes, shares, strict=True) if share > least]
    return appearance_of(slide.read(frame, box) for box in evenly(on_tissue, _APPEARANCE_PATCHES))
