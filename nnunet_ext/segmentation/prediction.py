"""The first stage: runs the network over a slide, and keeps its raw labels so that it need not run again."""

import zipfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.disagreement import disagreement
from nnunet_ext.inference.sharing import SharedBackend, network_turn
from nnunet_ext.inference.streaming import Planes, SlideStream
from nnunet_ext.inference.windows import Blender
from nnunet_ext.runtime.devices import hardware_name
from nnunet_ext.runtime.versions import versions_of
from nnunet_ext.segmentation.result_folders import prediction_file
from nnunet_ext.segmentation.summary import Timings
from nnunet_ext.segmentation.tasks import SlideTask
from nnunet_ext.segmentation.window_figures import WindowFigures
from nnunet_ext.slides.geometry import Frame
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.regions import Region, Regions, load_regions
from nnunet_ext.slides.tissue import Tissue
from nnunet_ext.storage.files import atomic_path

# In micrometres: how far beyond its regions a slide is predicted, to see the whole of an object that their edge cuts.
MARGIN = 200
_MAX_PIXELS_OF_SMALL_IMAGE = 2**20
_RECORD_FILE = "prediction.json"
_NO_TISSUE = "No tissue was found, so nothing was segmented. Check the preview and the resolution."


@dataclass(frozen=True)
class Survey:
    """What is known of a slide before it is predicted. `frame` has the model's resolution.

    `where` is the area to predict, if that is not the whole slide, and `key` the prediction's.
    """

    frame: Frame
    tissue: Tissue
    regions: Regions | None
    where: Regions | None
    key: str
    warnings: list[str]
    is_small_image: bool

    @classmethod
    def of(cls, task: SlideTask, slide: Slide) -> "Survey":
        """Finds the tissue and reads the regions."""
        frame = slide.frame_at(task.method.mpp, task.level0)
        tissue, warnings = task.tissue.apply(slide, task.level0)
        warnings += [] if tissue.mask.any() or tissue.is_crop else [_NO_TISSUE]
        is_small = slide.is_plain_image and frame.width * frame.height <= _MAX_PIXELS_OF_SMALL_IMAGE
        if task.regions is None:
            return cls(frame, tissue, None, None, task.prediction_key(None), warnings, is_small)
        regions, about_regions = load_regions(task.regions, slide, tissue)
        area = regions.union.normalize().buffer(MARGIN / min(task.level0), quad_segs=2)
        where = Regions([Region("", "", area)])
        return cls(frame, tissue, regions, where, task.prediction_key(area.wkb_hex), warnings + about_regions, is_small)


class Prediction(BaseModel):
    """What is known of a prediction beside its planes. `sha256` is the slide's.

    It has `windows` if the model has the features of its training images.
    """

    format_version: int = 2
    key: str
    has_probabilities: bool
    has_disagreement: bool
    sha256: str
    peak_probability: float
    fold_disagreement: float | None
    timings: Timings
    windows: list[WindowFigures] = []


def new_planes(task: SlideTask, frame: Frame, work: Path) -> Planes:
    """The empty planes that a task needs, in its folder of work."""
    probability_planes = len(task.method.card.class_outputs) if task.outputs.probabilities else 0
    return Planes.inside(work, frame.box, probability_planes, task.outputs.disagreement)


def predict(
    task: SlideTask,
    slide: Slide,
    survey: Survey,
    backend: Callable[[], Backend],
    sha256: Callable[[], str],
    work: Path,
    rows_done: Callable[[int], None],
) -> Prediction:
    """Fills the slide's planes in `work`: with those that were kept, if they still hold, or else by predicting.

    `backend` and `sha256`, the slide's hash, are asked for only in order to predict.
    """
    method, outputs, card = task.method, task.outputs, task.method.card
    planes = new_planes(task, survey.frame, work)
    file = prediction_file(task.folder.parent, task.content)
    if kept := _unpacked(file, survey.key, task, work):
        return kept

    is_small = survey.is_small_image
    blender = Blender(card, SharedBackend(backend()) if is_small else backend(), method.mirror, outputs.disagreement)
    thresholds = card.cleanup_in_pixels(method.cleanup, survey.frame.resolution(task.level0))
    windows = (method.overlap, task.block_size, method.as_nnunet)
    # Slides that took turns by the batch would end together, and leave the network idle while their files are written.
    with nullcontext() if is_small else network_turn:
        stream = SlideStream(
            slide, survey.frame, survey.tissue, blender, planes, work, *windows, thresholds, survey.where
        )
        progress = stream.run(task.show_progress and not is_small, rows_done)
    dissent = disagreement(progress.marked, progress.dissenting, progress.windows)
    engine = blender.backend.engines[0].name
    prediction = Prediction(
        key=survey.key,
        has_probabilities=outputs.probabilities,
        has_disagreement=outputs.disagreement,
        sha256=sha256(),
        peak_probability=progress.peak_probability,
        fold_disagreement=dissent if len(card.folds) > 1 else None,
        timings=Timings(
            device=blender.backend.device.type,
            hardware=hardware_name(blender.backend.device),
            engine=engine,
            versions=versions_of("openvino" if engine.startswith("OpenVINO") else "torch"),
            windows=progress.windows,
            prediction_seconds=progress.seconds,
        ),
        windows=stream.window_figures(),
    )
    _pack(file, prediction, planes, work)
    return prediction


def _pack(file: Path, prediction: Prediction, planes: Planes, work: Path) -> None:
    """One file a slide, since clusters limit their number. The tiles are compressed already."""
    file.parent.mkdir(exist_ok=True)
    with atomic_path(file) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr(_RECORD_FILE, prediction.model_dump_json())
        for store in filter(None, (planes.labels, planes.confidence, *planes.probabilities, planes.disagreement)):
            for tile in filter(Path.is_file, store.folder.glob("*")):
                archive.write(tile, tile.relative_to(work))


def _unpacked(file: Path, key: str, task: SlideTask, work: Path) -> Prediction | None:
    """None if it is missing, damaged or of other settings, or lacks a plane that the task needs."""
    with suppress(FileNotFoundError, zipfile.BadZipFile, KeyError, ValidationError), zipfile.ZipFile(file) as archive:
        kept, outputs = Prediction.model_validate_json(archive.read(_RECORD_FILE)), task.outputs
        has_planes = kept.has_probabilities >= outputs.probabilities and kept.has_disagreement >= outputs.disagreement
        if kept.key == key and has_planes and archive.testzip() is None:
            archive.extractall(work)
            return kept
    return None
