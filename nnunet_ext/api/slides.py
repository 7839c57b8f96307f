"""`nnunet_ext.segment`."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import ByClass, Folds, Mpp, Pairs, PathLike, Paths, Texts
from nnunet_ext.errors import UserError
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.runtime.slurm import Slurm
from nnunet_ext.segmentation import segment as segmenting
from nnunet_ext.segmentation.options import SegmentOptions
from nnunet_ext.slides.annotations.loading import AnnotationOptions
from nnunet_ext.slides.regions import RegionFiles


def segment(
    slides: Paths | None,
    model: PathLike,
    output: PathLike,
    *,
    folds: Folds = None,
    model_mpp: Mpp | None = None,
    slide_mpp: Mpp | None = None,
    override_mpp: Mpp | PathLike | Mapping[str, Mpp] | None = None,
    at_model_mpp: bool = False,
    overlap: float | None = None,
    mirror: bool | None = None,
    exact: bool = False,
    cleanup: bool | None = None,
    min_size: ByClass = None,
    max_hole: ByClass = None,
    threshold: ByClass = None,
    probabilities: bool = False,
    disagreement: bool = False,
    asap: bool = False,
    editable: bool = False,
    regions: PathLike | None = None,
    groups: PathLike | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    tumour: Texts = None,
    stroma: Texts = None,
    lymph_nodes: bool = False,
    annotations: PathLike | None = None,
    label: Pairs = None,
    labels: Pairs = None,
    instances: bool = False,
    objects: Texts = None,
    annotation_frame: str | None = None,
    confirm_outlines: Texts = None,
    negative: Texts = None,
    unlabelled: str | None = None,
    complete: Texts = None,
    line_width: float | None = None,
    distinct_patients: bool = False,
    camelyon16: bool = False,
    remove: Texts = None,
    forget: Texts = None,
    device: str | None = None,
    batch_size: int | None = None,
    block_size: int | None = None,
    workers: int | None = None,
    slurm: Slurm | None = None,
    announce: Announce = silently,
) -> segmenting.Segmented:
    """Segments slides, images or folders of them into masks, outlines and areas, in a folder each under `output`.

    The options are those of `nnunet-ext segment`. A slide that fails is listed in the result, and the others finish.
    """
    reading = arguments.annotation_options(
        label,
        labels,
        negative,
        confirm_outlines,
        annotation_frame,
        objects,
        instances,
        unlabelled,
        complete,
        line_width,
    )
    # These two say where outlines lie, and so apply to regions as well.
    for_regions = AnnotationOptions(confirmed=reading.confirmed, origin=reading.origin)
    describes_annotations = distinct_patients or reading != (AnnotationOptions() if regions is None else for_regions)
    if annotations is None and describes_annotations:
        raise UserError(
            "--label, --negative, --distinct-patients and their like describe annotations. "
            "Add --annotations DIR, or leave them out."
        )
    folder = None if annotations is None else arguments.as_path(annotations).absolute()
    table = arguments.as_groups(groups)
    reference = {"folder": folder, "reading": reading, "distinct_patients": distinct_patients}
    given = {
        "resolution": {
            "model_mpp": arguments.as_optional_resolution(model_mpp, "--model-mpp"),
            "slide_mpp": arguments.as_optional_resolution(slide_mpp, "--slide-mpp"),
            "override_mpp": arguments.as_override(override_mpp),
            "at_model_mpp": at_model_mpp,
        },
        "prediction": {"folds": arguments.as_fold_names(folds), "overlap": overlap, "mirror": mirror, "exact": exact},
        "cleanup": {"cleanup": cleanup, "overrides": arguments.as_overrides(min_size, max_hole, threshold)},
        "outputs": {"probabilities": probabilities, "disagreement": disagreement, "asap": asap, "editable": editable},
        "tables": {
            "groups": table.absolute() if isinstance(table, Path) else table,
            "patient_pattern": patient_pattern,
            "regions": None if regions is None else RegionFiles(arguments.as_path(regions).absolute(), for_regions),
            "annotations": reference if folder else None,
            "tumour": arguments.as_texts(tumour),
            "stroma": arguments.as_texts(stroma),
            "lymph_nodes": lymph_nodes,
            "camelyon16": camelyon16,
        },
        "cohort": {"remove": arguments.as_texts(remove), "forget": arguments.as_texts(forget)},
        "run": {
            "device": device,
            "batch_size": batch_size,
            "block_size": block_size,
            "workers": workers,
            "slurm": slurm,
        },
    }
    try:
        options = SegmentOptions.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][1]).replace('_', '-')} {first['input']}: {first['msg']}.") from error
    paths = arguments.as_paths(slides or ())
    return segmenting.segment(paths, arguments.as_path(model), arguments.as_path(output), options, announce)
