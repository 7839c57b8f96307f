"""Segments one slide into a folder of results, which appears only when it is whole."""

import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.streaming import BLOCK_SIZE, Planes, SlideStream
from nnunet_ext.inference.tile_store import TileStore, write_ome_tiff
from nnunet_ext.inference.windows import DEFAULT_OVERLAP, Blender
from nnunet_ext.models.card import ModelCard
from nnunet_ext.objects.cleanup import Cleanup, clean_plane
from nnunet_ext.results import outline_files
from nnunet_ext.results.lesions import Lesion, find_lesions
from nnunet_ext.results.outline_files import RESEARCH_ONLY
from nnunet_ext.results.preview import write_preview
from nnunet_ext.results.result_folders import (
    DETECTIONS_FILE,
    MASK_FILE,
    OUTLINES_FILE,
    PREVIEW_FILE,
    REPLACED,
    SUMMARY_FILE,
    UNFINISHED,
    SlideIdentity,
    read_summary,
)
from nnunet_ext.slides.geometry import Frame, Resolution
from nnunet_ext.slides.inputs import SlideFile
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.tissue import Tissue, find_tissue
from nnunet_ext.storage.files import reuse_key, write_json
from nnunet_ext.storage.names import class_key
from nnunet_ext.storage.work import dated_folder, locked, work_folder

FORMAT_VERSION = 1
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
    as_nnunet: bool = False

    def record(self) -> Summary:
        return asdict(self) | {"cleanup": self.cleanup.model_dump()["classes"]}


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


def segment_slide(task: SlideTask, backend: Backend) -> Summary:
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
        with work_folder(work, key=reuse_key(summary["key"], task.block_size)):
            # Says whose the unfinished work is.
            write_json(work / SUMMARY_FILE, summary)
            if folder.exists():
                # Its outlines may have been corrected by hand.
                folder.replace(dated_folder(folder.parent / REPLACED, folder.name))
            draft = work / "result"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            blender = Blender(task.card, backend, task.settings.mirror, keeps_folds=task.settings.disagreement)
            summary |= _segment(task, slide, blender, work, draft)
            write_json(draft / SUMMARY_FILE, summary)
            draft.rename(folder)
    return summary


def _heading(task: SlideTask, slide: Slide, earlier: list[Summary]) -> Summary:
    source, card = SlideIdentity(task.file).record(earlier), task.card
    inputs = (
        source["sha256"],
        task.file.scene,
        task.level0,
        task.digest,
        task.model_mpp,
        task.settings,
        version("nnunet-ext"),
    )
    return {
        "format_version": FORMAT_VERSION,
        "notice": RESEARCH_ONLY,
        "slide": source | {"width": slide.box.width, "height": slide.box.height, "mpp": list(task.level0)},
        "model": {
            "name": card.name,
            "dataset": card.dataset,
            "folds": card.folds,
            "labels": card.classes,
            "digest": task.digest,
        },
        "settings": task.settings.record() | {"model_mpp": list(task.model_mpp)},
        "key": reuse_key(*inputs),
    }


def _segment(task: SlideTask, slide: Slide, blender: Blender, work: Path, result: Path) -> Summary:
    level0, settings = task.level0, task.settings
    card, started = blender.card, time.perf_counter()
    frame, tissue = slide.frame_at(task.model_mpp, level0), find_tissue(slide, level0)
    probability_planes = len(card.class_outputs) if settings.probabilities else 0
    planes = Planes.inside(work, frame.box, probability_planes, settings.disagreement)
    surveyed = time.perf_counter()
    resolution = frame.resolution(level0)
    cleanup = card.cleanup_in_pixels(settings.cleanup, resolution)
    stream = SlideStream(
        slide, frame, tissue, blender, planes, work, settings.overlap, task.block_size, settings.as_nnunet, cleanup
    )
    progress = stream.run(task.show_progress)
    predicted = time.perf_counter()

    names = {label: name for name, label in card.classes.items()}
    raw, planes = planes.labels, replace(planes, labels=clean_plane(planes.labels, cleanup, card.has_borders))
    pyramid = planes.labels.pyramid(are_labels=True)
    keeps_borders = settings.as_nnunet and card.has_borders and settings.cleanup.is_off
    mask, values = (raw.pyramid(are_labels=True), card.labels) if keeps_borders else (pyramid, card.classes)
    legend = ", ".join(f"{label} {name}" for name, label in values.items())
    write_ome_tiff(result / MASK_FILE, {"label": mask}, resolution, f"Labels: {legend}. {RESEARCH_ONLY}")
    if planes.probabilities:
        channels = {
            names[label]: store.pyramid(are_labels=False)
            for label, store in zip(card.class_outputs, planes.probabilities, strict=True)
        }
        write_ome_tiff(result / "probabilities.ome.tif", channels, resolution, f"Probability x 255. {RESEARCH_ONLY}")
    if planes.disagreement:
        description = f"Share of folds that give another label x 255. {RESEARCH_ONLY}"
        write_ome_tiff(
            result / "disagreement.ome.tif",
            {"disagreement": planes.disagreement.pyramid(are_labels=False)},
            resolution,
            description,
        )
    del names[0]
    # Drawing is mostly done outside the interpreter, so it can use a second core while outlines are traced.
    with ThreadPoolExecutor(1) as painter:
        preview = painter.submit(write_preview, result / PREVIEW_FILE, slide, tissue, pyramid, card.classes, level0)
        measures = _outline_and_measure(planes, names, frame, resolution, slide.origin, result, settings.asap)
    preview.result()
    counts = _pixels_on_tissue(planes.labels, frame, tissue)
    on_tissue = {name: int(counts[label]) * resolution.pixel_mm2 for label, name in names.items()}
    return {
        "mask": {"width": frame.width, "height": frame.height, "mpp": list(resolution)},
        **_with_ratios(measures, on_tissue, tissue, level0),
        "warnings": [] if tissue.mask.any() else [_NO_TISSUE],
        "peak_probability": progress.peak_probability,
        "timings": {
            "device": blender.backend.device.type,
            "engine": blender.backend.engines[0].name,
            "windows": progress.windows,
            "tissue_seconds": surveyed - started,
            "prediction_seconds": progress.seconds,
            "output_seconds": time.perf_counter() - predicted,
        },
    }


def _pixels_on_tissue(labels: TileStore, frame: Frame, tissue: Tissue) -> NDArray[np.int64]:
    """By label. That of background is not complete."""
    counts = np.zeros(256, np.int64)
    for block in labels.blocks():
        counts += np.bincount(labels.pixels(block)[tissue.within(frame, block)], minlength=len(counts))
    return counts


def _outline_and_measure(
    planes: Planes,
    names: dict[int, str],
    frame: Frame,
    resolution: Resolution,
    origin: tuple[int, int],
    result: Path,
    asap: bool,
) -> dict[str, Summary]:
    counts, pixels = Counter[int](), dict.fromkeys(names, 0.0)
    largest: dict[int, Lesion] = {}
    with ExitStack() as files:
        writers = [
            outline_files.geojson_writer(result / OUTLINES_FILE, names, frame, origin),
            outline_files.detections_writer(result / DETECTIONS_FILE, frame),
        ]
        if asap:
            writers.append(outline_files.asap_writer(result / "outlines.xml", names, frame))
        writes = [files.enter_context(writer) for writer in writers]
        for lesion in find_lesions(planes, list(names)):
            for write in writes:
                write(lesion)
            counts[lesion.label] += 1
            pixels[lesion.label] += lesion.area
            largest[lesion.label] = max(largest.get(lesion.label, lesion), lesion, key=lambda each: each.area)
    return {
        name: {
            "area_mm2": pixels[label] * resolution.pixel_mm2,
            "lesions": counts[label],
            "largest_long_axis_mm": largest[label].long_axis(resolution) / 1000 if label in largest else None,
        }
        for label, name in names.items()
    }


def _with_ratios(
    classes: dict[str, Summary], on_tissue: dict[str, float], tissue: Tissue, level0: Resolution
) -> Summary:
    tissue_area = int(tissue.mask.sum()) * tissue.frame.resolution(level0).pixel_mm2
    for name, measures in classes.items():
        # The thumbnail's last row and column can fall short of the slide's edge.
        measures["share_of_tissue"] = min(on_tissue[name] / tissue_area, 1.0) if tissue_area else None
    areas = {class_key(name): measures["area_mm2"] for name, measures in classes.items()}
    ratios = {}
    if {"tumor", "stroma"} <= areas.keys():
        tumour, stroma = areas["tumor"], areas["stroma"]
        ratios["tumour_to_stroma"] = tumour / stroma if stroma else None
        ratios["tumour_share_of_tumour_and_stroma"] = tumour / (tumour + stroma) if tumour + stroma else None
    return {"tissue_area_mm2": tissue_area, "classes": classes, "ratios": ratios}
