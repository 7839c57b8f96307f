"""`convert glas`: the Warwick gland segmentation challenge, as it ships."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dataset_conversion.options import GlasOptions
from dataset_conversion.pipeline.cases import Case, Split, write_case, write_instances
from dataset_conversion.pipeline.cohort import Cohort
from dataset_conversion.pipeline.writer import Converted, drafting
from nnunet_ext.datasets.glas import CREDIT, FILE_NAME, MPP, grade_table, read_grades
from nnunet_ext.datasets.patients import refuse_false_patients
from nnunet_ext.errors import FileError, refuse_all
from nnunet_ext.imaging.images import IMAGE_SUFFIXES, decode_mask, read_rgb, resized, split_alpha
from nnunet_ext.imaging.mask_objects import pieces_by_value
from nnunet_ext.runtime.progress import track
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.names import match_key
from nnunet_ext.storage.pairing import pair_by_stem

_PARTS = {"train": "train", "testa": "testA", "testb": "testB"}


def convert_glas(options: GlasOptions) -> Converted:
    """Converts GlaS, with folds by patient, and keeps each gland's own mask for the object metrics."""
    source, paper = options.source, options.paper
    size = paper.image_side(options.size) if paper else options.size
    files = visible_files(source, IMAGE_SUFFIXES, recursive=True)
    ours = {path: found for path in files if (found := FILE_NAME.fullmatch(path.stem))}
    if not ours:
        raise FileError(source, "holds no GlaS image such as train_1.bmp. Give the folder of the unpacked release.")
    pairing = pair_by_stem(
        [path for path in ours if not ours[path]["mask"]], [path for path in ours if ours[path]["mask"]]
    )
    grades = read_grades(source)
    problems = [
        *pairing.problems,
        *(FileError(mask, "has no image. Unpack the release again.") for mask in pairing.orphans),
    ]

    with drafting(options, source) as draft:
        cases = []
        for stem, path in track(pairing.images.items(), "Writing cases"):
            try:
                if stem not in pairing.partners:
                    raise FileError(path, f"has no {stem}_anno file. Unpack the release again.")
                if match_key(stem) not in grades:
                    raise FileError(path, "has no row in Grade.csv, so its patient is unknown. Use the release's file.")
                case = _write(draft.folder, path, pairing.partners[stem], grades[match_key(stem)], size)
                cases.append(replace(case, split="train") if options.pool else case)
            except FileError as problem:
                problems.append(problem)
        refuse_all("Nothing was converted. Put these files right and run again:", problems)
        refuse_false_patients(grade_table(source) or source, {case.name: case.patient for case in cases})
        _refuse_binary_copy(source, pairing.partners.values())
        cohort = Cohort(
            labels={"background": 0, "gland": 1},
            cases=cases,
            settings={"size": size, "pool": options.pool},
            grouped_by="case" if paper and paper.splits_by_case else "patient",
            credit=CREDIT,
            skipped=[(path.name, "not named like a GlaS image") for path in files if path not in ours],
        )
        cohort.cross_validate(options.seed)
        return draft.publish(cohort)


def _write(dataset: Path, image_path: Path, mask_path: Path, grade: dict[str, str], size: int | None) -> Case:
    prefix, number = image_path.stem.lower().split("_")
    part = _PARTS[prefix]
    name = f"{part}_{number}"
    image, instances = read_rgb(image_path), _read_instances(mask_path)
    height, width = instances.shape
    if image.shape[:2] != instances.shape:
        raise FileError(mask_path, "is not the size of its image. Unpack the release again.")
    split: Split = "train" if part == "train" else "test"
    write_instances(dataset, name, instances)
    if size:
        image, instances = resized(image, instances, size)
    labels = (instances > 0).astype(np.uint8)
    return Case(
        name,
        write_case(dataset, name, image, labels),
        patient=grade["patient id"],
        # The release has one slide for each patient.
        slide=grade["patient id"],
        split=split,
        mpp_x=MPP * width / labels.shape[1],
        mpp_y=MPP * height / labels.shape[0],
        extra={"part": part, "grade": grade.get("grade (glas)", "").lower()},
    )


def _read_instances(path: Path) -> NDArray[np.uint16]:
    values, _ = decode_mask(path)
    instances = values[..., 0].astype(np.uint16)
    # Colours differ from the first channel, and so do fractions and values that 16 bits cannot hold.
    if path.suffix.lower() in (".jpg", ".jpeg") or (split_alpha(values)[0] != instances[..., None]).any():
        raise FileError(path, "does not hold one grey value for each gland. Use the release's own file.")
    return instances


def _refuse_binary_copy(source: Path, masks: Iterable[Path]) -> None:
    """Judges all masks together, since a few of the release's own hold a single gland in several pieces."""
    has_separate_areas = False
    for path in masks:
        instances = _read_instances(path)
        pieces = pieces_by_value(instances, instances > 0)
        if len(pieces) > 1:
            return
        has_separate_areas |= any(len(own) > 1 for own in pieces.values())
    if has_separate_areas:
        raise FileError(source, "has binary masks, which do not tell the glands apart. Use the release's own files.")
