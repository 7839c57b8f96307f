"""`nnunet_ext.convert`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dataset_conversion.camelyon16 import convert_camelyon16
from dataset_conversion.ebhi import convert_ebhi
from dataset_conversion.glas import convert_glas
from dataset_conversion.monuseg import convert_monuseg
from dataset_conversion.options import COHORTS
from dataset_conversion.patches import PatchOptions, convert_patches
from dataset_conversion.pipeline.slide_cohort import Estimate
from dataset_conversion.pipeline.slide_inputs import Predict, SlideOptions
from dataset_conversion.pipeline.writer import Converted, Destination
from dataset_conversion.slides import convert_slides
from dataset_conversion.tiger import convert_tiger
from dataset_conversion.tumour_bulk import convert_tumour_bulk
from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import Mpp, Pairs, PathLike, Texts
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import UserError
from nnunet_ext.imaging.mask_options import MaskOptions
from nnunet_ext.slides.resolution import StatedResolution

_SLIDE_CONVERTERS: dict[str, Callable[[Path, Destination, SlideOptions], Converted | Estimate]] = {
    "slides": convert_slides,
    "camelyon16": convert_camelyon16,
    "chtn": partial(convert_tumour_bulk, "chtn"),
    "osu": partial(convert_tumour_bulk, "osu"),
    "tiger": convert_tiger,
    "monuseg": convert_monuseg,
}


def convert(
    cohort: str, source: PathLike, dataset: int, *, name: str | None = None, overwrite: bool = False, **options: Any
) -> Converted | Estimate:
    """Turns the cohort in `source` into the nnU-Net dataset with the ID `dataset`, in `$nnUNet_raw`.

    `cohort` and `options` are those of `nnunet-ext convert`, with _ for -. A dry run returns an `Estimate`.
    """
    cohort = arguments.as_choice(cohort, list(COHORTS), "The cohort")
    converters: dict[str, Callable[..., Converted]] = {"patches": _patches, "glas": convert_glas, "ebhi": convert_ebhi}
    converter = converters.get(cohort) or partial(_slides, cohort)
    known = list(inspect.signature(converter).parameters)[2:]
    if unknown := [option for option in options if option not in known]:
        raise UserError(f"The cohort {cohort} takes no {', '.join(unknown)}. Its options are: {', '.join(known)}.")
    if "protocol" in options:
        options["protocol"] = arguments.as_choice(options["protocol"], COHORTS[cohort].protocols, "--protocol")
    destination = Destination(dataset, name or COHORTS[cohort].dataset_name, overwrite)
    return converter(arguments.as_path(source), destination, **options)


def _patches(
    source: Path,
    destination: Destination,
    *,
    masks: PathLike | None = None,
    labels: Pairs = None,
    label: Pairs = None,
    instances: bool = False,
    groups: PathLike | Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    mpp: float | None = None,
    borders: bool = False,
    seed: int = 0,
) -> Converted:
    legend = MaskOptions(arguments.as_pairs(labels), arguments.as_pairs(label), instances)
    options = PatchOptions(
        arguments.as_optional_path(masks), legend, arguments.as_groups(groups), patient_pattern, mpp, seed, borders
    )
    return convert_patches(source, destination, options)


def _slides(
    cohort: str,
    source: Path,
    destination: Destination,
    *,
    slide_mpp: Mpp | None = None,
    override_mpp: Mpp | PathLike | Mapping[str, Mpp] | None = None,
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
    extend: int | None = None,
    mine: PathLike | None = None,
    skip: Texts = None,
    groups: PathLike | Mapping[str, str] | None = None,
    mpp: float | None = None,
    tile: int | None = None,
    grid_tiles: int | None = None,
    sampled_tiles: int | None = None,
    patient_pattern: str | None = None,
    protocol: Any = None,
    borders: bool = False,
    test_only: bool = False,
    folds: int = 5,
    seed: int = 0,
    workers: int | None = None,
    dry_run: bool = False,
) -> Converted | Estimate:
    if extend is not None and cohort != "slides":
        raise UserError("--extend is for your own slides. Use `convert slides`.")
    if extend == destination.dataset_id:
        raise UserError("--extend leaves its dataset as it is. Give the new one another ID with -d.")
    options = SlideOptions(
        mpp=mpp,
        resolution=StatedResolution(
            arguments.as_override(override_mpp), arguments.as_optional_resolution(slide_mpp, "--slide-mpp")
        ),
        annotations=arguments.as_optional_path(annotations),
        reading=arguments.annotation_options(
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
        ),
        tile=tile,
        grid_tiles=grid_tiles,
        sampled_tiles=sampled_tiles,
        skip=arguments.as_texts(skip),
        groups=arguments.as_groups(groups),
        patient_pattern=patient_pattern,
        protocol=protocol,
        borders=borders,
        test_only=test_only,
        folds=folds,
        seed=seed,
        workers=workers,
        dry_run=dry_run,
        extends=None if extend is None else RawDataset.with_id(extend),
        predict=None if mine is None else _held_out_predictor(arguments.as_path(mine)),
    )
    return _SLIDE_CONVERTERS[cohort](source, destination, options)


def _held_out_predictor(model: Path) -> Predict:
    # Only now, since converting otherwise needs no torch.
    from nnunet_ext.segmentation.held_out import HeldOutModel

    return HeldOutModel(model).results_to_mine
