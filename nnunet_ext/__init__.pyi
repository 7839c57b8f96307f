# Written by `make docs` from the option models.

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, overload

from dataset_conversion.pipeline.slide_cohort import Estimate
from dataset_conversion.pipeline.writer import Converted
from nnunet_ext.classification.external import ExternalReport
from nnunet_ext.classification.prediction import Classified
from nnunet_ext.classification.report import ClassifierReport
from nnunet_ext.classification.study_report import StudyReport
from nnunet_ext.comparison.evaluate import Evaluation
from nnunet_ext.comparison.report import Report
from nnunet_ext.errors import FileError as FileError
from nnunet_ext.errors import UserError as UserError
from nnunet_ext.exporting.export import Exported
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.runtime.slurm import Slurm as Slurm
from nnunet_ext.segmentation.results import open_results as open_results
from nnunet_ext.segmentation.segment import Segmented
from nnunet_ext.training.distillation.distill import Distilled
from nnunet_ext.training.measure import Measured
from nnunet_ext.training.plan import Planned
from nnunet_ext.training.run import RunOutcome
from nnunet_ext.training.tuning.tune import Tuned
from nnunet_ext.viewer.view import Viewer

def classify(
    images: str | PathLike[str] | Iterable[str | PathLike[str]],
    model: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    mpp: float | tuple[float, float] | str | None = None,
    device: str | None = None,
    announce: Callable[[str], None] = ...,
) -> Classified:
    """Gives each image the class of most of its patches, and writes the table to the file `output`, if given."""

def compare_classifiers(
    source: str | PathLike[str],
    output: str | PathLike[str],
    recipes: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    *,
    table: int | None = None,
    repeats: int = 1,
    nuclei: str | PathLike[str] | int | None = None,
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    mpp: float | tuple[float, float] | str | None = None,
    folds: int | str | Iterable[int | str] | None = None,
    device: str | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    test: str | PathLike[str] | None = None,
    test_mpp: float | tuple[float, float] | str | None = None,
    distinct_patients: bool = False,
    announce: Callable[[str], None] = ...,
) -> StudyReport:
    """Trains each recipe `repeats` times on the same folds, and compares them with the first in one report.

    The first recipe's seed plus the repeat's number gives every recipe its folds and weights. `groups` and
    `patient_pattern` serve each source that names no patients itself.
    """

def convert(
    cohort: str,
    source: str | PathLike[str],
    dataset: int,
    *,
    mpp: float | None = None,
    label: Mapping[Any, Any] | str | Iterable[str] | None = None,
    annotations: str | PathLike[str] | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    keep_ink: bool = False,
    name: str | None = None,
    borders: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    negative: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    unlabelled: str | None = None,
    complete: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    line_width: float | None = None,
    objects: str | Iterable[str] | None = None,
    cells: str | None = None,
    annotation_frame: str | None = None,
    confirm_outlines: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    labels: Mapping[Any, Any] | str | Iterable[str] | None = None,
    instances: bool = False,
    slide_mpp: float | tuple[float, float] | str | None = None,
    override_mpp: float
    | tuple[float, float]
    | str
    | PathLike[str]
    | Mapping[str, float | tuple[float, float] | str]
    | None = None,
    tile: int | None = None,
    grid_tiles: int | None = None,
    sampled_tiles: int | None = None,
    skip: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    folds: int = 5,
    test_only: bool = False,
    protocol: str | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    extend: int | None = None,
    mine: str | PathLike[str] | int | None = None,
    masks: str | PathLike[str] | None = None,
    size: int | None = None,
) -> Converted | Estimate:
    """Turns the cohort in `source` into the nnU-Net dataset with the ID `dataset`, in `$nnUNet_raw`.

    Each cohort takes those of the options that its command has. A dry run returns an `Estimate`.
    """

def distill(
    model: str | PathLike[str] | int,
    output: str | PathLike[str],
    *,
    slides: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    slide_mpp: float | tuple[float, float] | str | None = None,
    recipe: str | PathLike[str] | None = None,
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    device: str | None = None,
    folds: int | str | Iterable[int | str] | None = None,
    announce: Callable[[str], None] = ...,
) -> Distilled:
    """Trains a small model on `model`'s labels of its training images and any `slides`, and exports it to `output`.

    An interrupted run goes on from a hidden folder beside `output`.
    """

def evaluate(
    predicted: str | PathLike[str],
    reference: str | PathLike[str],
    *,
    json_file: str | PathLike[str] | None = None,
    mpp: float | None = None,
    tolerance: float | None = None,
    label: Mapping[Any, Any] | str | Iterable[str] | None = None,
    labels: Mapping[Any, Any] | str | Iterable[str] | None = None,
    instances: bool = False,
) -> Evaluation:
    """Scores a folder of masks against a folder of reference masks with the same names.

    Without a resolution, distances and `tolerance` are in pixels.
    """

def export(
    model: str | PathLike[str] | int,
    output: str | PathLike[str],
    *,
    model_mpp: float | tuple[float, float] | str | None = None,
    model_profile: str | PathLike[str] | None = None,
    qupath: bool = False,
    licence: str | None = None,
    folds: int | str | Iterable[int | str] | None = None,
) -> Exported:
    """Writes `model` to the new folder `output` as safetensors and ONNX, with no pickle in it.

    With `qupath`, a folder in it has the model as TorchScript, for QuPath's bioimage.io extension.
    """

def load_model(
    path: str | PathLike[str] | int,
    *,
    folds: int | str | Iterable[int | str] | None = None,
    mpp: float | tuple[float, float] | str | None = None,
    device: str | None = None,
    exact: bool = False,
) -> Predictor:
    """Loads a model to predict images that are in memory. Its folds predict as an ensemble."""

def measure(
    recipes: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    *,
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    batch_size: int | None = None,
    passes: int | None = None,
    device: str | None = None,
) -> Measured:
    """The parameters, multiply-adds, latency and memory of each recipe's network.

    It needs no dataset. The weights are random, so nothing is downloaded.
    """

def plan(
    dataset: int,
    recipe: str | PathLike[str],
    *,
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    name: str | None = None,
    announce: Callable[[str], None] = ...,
) -> Planned:
    """Preprocesses `dataset` where needed, and writes plans that nnU-Net's own commands can train `recipe` from.

    Plans can hold one recipe for each trainer, and those of other trainers are kept.
    """

def report(
    dataset: int,
    output: str | PathLike[str] | None = None,
    *,
    baseline: str | None = None,
    predict_test: bool = False,
    case: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    external: int | None = None,
    match: Mapping[Any, Any] | str | Iterable[str] | None = None,
    same_resolution: bool = False,
    distinct_patients: bool = False,
    slides: str | PathLike[str] | None = None,
    annotations: str | PathLike[str] | None = None,
    slurm: Slurm | None = None,
    announce: Callable[[str], None] = ...,
) -> Report:
    """Compares every model trained on `dataset`, on its own cases or on those of the dataset `external`."""

def run(
    dataset: int,
    recipes: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    *,
    folds: int | str | Iterable[int | str] | None = None,
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    name: str | None = None,
    baseline: str | None = None,
    device: str | None = None,
    start_from: str | PathLike[str] | int | None = None,
    distinct_patients: bool = False,
    slurm: Slurm | None = None,
    announce: Callable[[str], None] = ...,
) -> RunOutcome:
    """Plans, trains and reports on one recipe or several. Finished folds are passed over, and interrupted ones resume.

    `settings` apply to every recipe, or to that of `start_from`. A fold that fails is listed in the result, and the
    others finish.
    """

def score_classifier(
    source: str | PathLike[str],
    model: str | PathLike[str],
    output: str | PathLike[str],
    *,
    mpp: float | tuple[float, float] | str | None = None,
    distinct_patients: bool = False,
    device: str | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
) -> ExternalReport:
    """Scores `model` on the labelled images of `source`, and writes a report to the folder `output`.

    Images whose file or patient the classifier was trained on are left out, and named in the warnings.
    """

@overload
def segment(
    slides: str | PathLike[str] | Iterable[str | PathLike[str]] | None,
    model: str | PathLike[str] | int | None,
    output: str | PathLike[str],
    *,
    outlines: str | PathLike[str] | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    regions: str | PathLike[str] | None = None,
    annotations: str | PathLike[str] | None = None,
    model_mpp: float | tuple[float, float] | str | None = None,
    at_model_mpp: bool = False,
    slide_mpp: float | tuple[float, float] | str | None = None,
    override_mpp: float
    | tuple[float, float]
    | str
    | PathLike[str]
    | Mapping[str, float | tuple[float, float] | str]
    | None = None,
    probabilities: bool = False,
    disagreement: bool = False,
    asap: bool = False,
    editable: bool = False,
    tumour: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    stroma: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    lymph_nodes: bool = False,
    camelyon16: bool = False,
    distinct_patients: bool = False,
    remove: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    forget: str | Iterable[str] | None = None,
    within: str | PathLike[str] | None = None,
    margin: float | None = None,
    tissue: str | PathLike[str] | None = None,
    keep_ink: bool | None = None,
    cleanup: bool | None = None,
    min_size: float | Mapping[Any, Any] | str | Iterable[str] | None = None,
    max_hole: float | Mapping[Any, Any] | str | Iterable[str] | None = None,
    threshold: float | Mapping[Any, Any] | str | Iterable[str] | None = None,
    negative: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    unlabelled: str | None = None,
    complete: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    line_width: float | None = None,
    objects: str | Iterable[str] | None = None,
    cells: str | None = None,
    annotation_frame: str | None = None,
    confirm_outlines: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    label: Mapping[Any, Any] | str | Iterable[str] | None = None,
    labels: Mapping[Any, Any] | str | Iterable[str] | None = None,
    instances: bool = False,
    folds: int | str | Iterable[int | str] | None = None,
    overlap: float | None = None,
    mirror: bool | None = None,
    exact: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
    block_size: int = 2048,
    workers: int | None = None,
    slurm: Slurm | None = None,
    announce: Callable[[str], None] = ...,
) -> Segmented:
    """Segments slides, images or folders of them into masks, outlines and areas, in a folder each under `output`.

    With `outlines` in place of a model, it measures the objects that another tool or a person drew.
    A slide that fails is listed in the result, and the others finish.
    """

@overload
def segment(
    slides: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    model: str | PathLike[str] | int | None = None,
    *,
    output: str | PathLike[str],
    outlines: str | PathLike[str] | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    regions: str | PathLike[str] | None = None,
    annotations: str | PathLike[str] | None = None,
    model_mpp: float | tuple[float, float] | str | None = None,
    at_model_mpp: bool = False,
    slide_mpp: float | tuple[float, float] | str | None = None,
    override_mpp: float
    | tuple[float, float]
    | str
    | PathLike[str]
    | Mapping[str, float | tuple[float, float] | str]
    | None = None,
    probabilities: bool = False,
    disagreement: bool = False,
    asap: bool = False,
    editable: bool = False,
    tumour: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    stroma: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    lymph_nodes: bool = False,
    camelyon16: bool = False,
    distinct_patients: bool = False,
    remove: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    forget: str | Iterable[str] | None = None,
    within: str | PathLike[str] | None = None,
    margin: float | None = None,
    tissue: str | PathLike[str] | None = None,
    keep_ink: bool | None = None,
    cleanup: bool | None = None,
    min_size: float | Mapping[Any, Any] | str | Iterable[str] | None = None,
    max_hole: float | Mapping[Any, Any] | str | Iterable[str] | None = None,
    threshold: float | Mapping[Any, Any] | str | Iterable[str] | None = None,
    negative: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    unlabelled: str | None = None,
    complete: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    line_width: float | None = None,
    objects: str | Iterable[str] | None = None,
    cells: str | None = None,
    annotation_frame: str | None = None,
    confirm_outlines: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    label: Mapping[Any, Any] | str | Iterable[str] | None = None,
    labels: Mapping[Any, Any] | str | Iterable[str] | None = None,
    instances: bool = False,
    folds: int | str | Iterable[int | str] | None = None,
    overlap: float | None = None,
    mirror: bool | None = None,
    exact: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
    block_size: int = 2048,
    workers: int | None = None,
    slurm: Slurm | None = None,
    announce: Callable[[str], None] = ...,
) -> Segmented:
    """Segments slides, images or folders of them into masks, outlines and areas, in a folder each under `output`.

    With `outlines` in place of a model, it measures the objects that another tool or a person drew.
    A slide that fails is listed in the result, and the others finish.
    """

@overload
def train_classifier(
    source: str | PathLike[str],
    nuclei: str | PathLike[str] | int | None,
    output: str | PathLike[str],
    *,
    recipe: str | PathLike[str] = "danet",
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    mpp: float | tuple[float, float] | str | None = None,
    folds: int | str | Iterable[int | str] | None = None,
    device: str | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    announce: Callable[[str], None] = ...,
) -> ClassifierReport:
    """Cross-validates DANet on the labelled images of `source`, and writes the model and its report to `output`.

    `nuclei` may be None for a recipe that sees only the whole image.
    """

@overload
def train_classifier(
    source: str | PathLike[str],
    nuclei: str | PathLike[str] | int | None = None,
    *,
    output: str | PathLike[str],
    recipe: str | PathLike[str] = "danet",
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    mpp: float | tuple[float, float] | str | None = None,
    folds: int | str | Iterable[int | str] | None = None,
    device: str | None = None,
    groups: str | PathLike[str] | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    announce: Callable[[str], None] = ...,
) -> ClassifierReport:
    """Cross-validates DANet on the labelled images of `source`, and writes the model and its report to `output`.

    `nuclei` may be None for a recipe that sees only the whole image.
    """

def tune(
    dataset: int,
    recipe: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    fold: int = 0,
    trials: int = 20,
    settings: Mapping[Any, Any] | str | Iterable[str] | None = None,
    workers: int | None = None,
    device: str | None = None,
    slurm: Slurm | None = None,
    announce: Callable[[str], None] = ...,
) -> Tuned:
    """Searches the learning rate and loss weights of `recipe`, and writes the best as the recipe file `output`.

    It sees only the training patients of `fold`. The trials are kept in a folder beside `output`, so that the same
    call resumes, or goes on to more `trials`.
    """

def view(
    folder: str | PathLike[str],
    *,
    slides: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    port: int | None = None,
    browser: bool = True,
) -> Viewer:
    """Starts a viewer of the results in `folder`, and returns at once. It serves until it is closed."""
