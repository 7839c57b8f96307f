"""`convert glas`: the Warwick gland segmentation challenge, as it ships."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dataset_conversion.pipeline.cases import Case, Split, write_case, write_instances
from dataset_conversion.pipeline.cohort import Cohort
from dataset_conversion.pipeline.writer import Converted, Destination, drafting
from nnunet_ext.datasets.glas import CREDIT, FILE_NAME, MPP, read_grades
from nnunet_ext.errors import FileError, UserError, refuse_all
from nnunet_ext.imaging.images import IMAGE_SUFFIXES, decode, read_rgb, resized
from nnunet_ext.runtime.progress import track
from nnunet_ext.storage.files import visible_files
from nnunet_ext.storage.names import match_key
from nnunet_ext.storage.pairing import pair_by_stem

_PAPER_SIZE = 256
_PARTS = {"train": "train", "testa": "testA", "testb": "testB"}


def convert_glas(
    source: Path,
    destination: Destination,
    *,
    size: int | None = None,
    protocol: Literal["htnet"] | None = None,
    borders: bool = False,
    seed: int = 0,
) -> Converted:
    """`size` makes every image a square of that many pixels. The HT-Net protocol does so and folds by image."""
    if protocol and size not in (None, _PAPER_SIZE):
        raise UserError(f"--protocol htnet resizes to {_PAPER_SIZE} pixels. Leave out --size or --protocol.")
    size = _PAPER_SIZE if protocol else size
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

    with drafting(destination, source) as draft:
        cases = []
        for stem, path in track(pairing.images.items(), "Writing cases"):
            try:
                if stem not in pairing.partners:
                    raise FileError(path, f"has no {stem}_anno file. Unpack the release again.")
                if match_key(stem) not in grades:
                    raise FileError(path, "has no row in Grade.csv, so its patient is unknown. Use the release's file.")
                part = _PARTS[ours[path]["part"].lower()]
                name = f"{part}_{ours[path]['number']}"
                cases.append(
                    _write(draft.folder, name, part, path, pairing.partners[stem], grades[match_key(stem)], size)
                )
            except FileError as problem:
                problems.append(problem)
        refuse_all("Nothing was converted. Put these files right and run again:", problems)
        cohort = Cohort(
            labels={"background": 0, "gland": 1},
            cases=cases,
            settings={"converter": "glas", "size": size, "protocol": protocol, "borders": borders, "seed": seed},
            grouped_by="case" if protocol else "patient",
            credit=CREDIT,
            skipped=[(path.name, "not named like a GlaS image") for path in files if path not in ours],
        )
        cohort.cross_validate(seed)
        return draft.publish(cohort)


def _write(
    dataset: Path,
    name: str,
    part: str,
    image_path: Path,
    mask_path: Path,
    grade: dict[str, str],
    size: int | None,
) -> Case:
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
    values, _ = decode(path)
    if path.suffix.lower() in (".jpg", ".jpeg") or (values[..., :3] != values[..., :1]).any():
        raise FileError(path, "does not hold one grey value for each gland. Use the release's own file.")
    return values[..., 0].astype(np.uint16)
