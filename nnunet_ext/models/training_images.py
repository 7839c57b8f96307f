"""`fold_N/appearance.json`: what the images that a fold trained on look like."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import FileError
from nnunet_ext.imaging.images import IMAGE_SUFFIXES, read_rgb
from nnunet_ext.models.carried import holder_of, read_fold_json
from nnunet_ext.models.checkpoints import APPEARANCE_FILE
from nnunet_ext.slides.appearance import UsualAppearance, appearance_of, evenly, patches_of
from nnunet_ext.slides.geometry import Box
from nnunet_ext.storage.files import write_json

_MAX_SAMPLES = 100
_PATCHES_A_SAMPLE = 6
# With fewer slides, their tiles say more about the spread than they do.
_MIN_SLIDES = 10


class TrainingImage(NamedTuple):
    """An RGB image that was trained on. One that was not cut from a slide is its own `slide`."""

    file: Path
    patient: str
    slide: str


def training_images(dataset: RawDataset, cases: Sequence[str]) -> list[TrainingImage]:
    """The images of these `cases`. There are none if they are not at hand, or not one RGB file each."""
    files, ending = dataset.training_images, dataset.description["file_ending"]
    if ending.lower() not in IMAGE_SUFFIXES or any(dataset.folder.glob(f"imagesTr/*_0001{ending}")):
        return []
    rows = {case: dataset.manifest.get(case, {}) for case in sorted(cases) if case in files}
    return [
        TrainingImage(files[case], row.get("patient", case), row["slide"] if dataset.is_tiled else case)
        for case, row in rows.items()
    ]


def describe_training_images(fold: Path, dataset: RawDataset, cases: Sequence[str]) -> None:
    """Writes a fold's `appearance.json`, if there are `training_images`."""
    if samples := _samples(training_images(dataset, cases)):
        found = [appearance_of(_patches(sample)) for sample in evenly(samples, _MAX_SAMPLES)]
        write_json(fold / APPEARANCE_FILE, UsualAppearance.of(list(filter(None, found))).model_dump())


def _samples(images: Sequence[TrainingImage]) -> list[list[Path]]:
    """Groups the files by slide, or leaves each alone where there are few slides."""
    by_slide = defaultdict(list)
    for image in images:
        by_slide[image.slide].append(image.file)
    return list(by_slide.values()) if len(by_slide) >= _MIN_SLIDES else [[image.file] for image in images]


def _patches(files: Sequence[Path]) -> Iterator[NDArray[np.uint8]]:
    chosen = evenly(files, _PATCHES_A_SAMPLE)
    for image in map(read_rgb, chosen):
        whole = Box(0, 0, image.shape[1], image.shape[0])
        yield from (image[box.within(whole)] for box in evenly(patches_of(whole), _PATCHES_A_SAMPLE // len(chosen)))


def read_usual_appearance(folds: Sequence[Path]) -> UsualAppearance | None:
    """The joint appearance of those `folds` that record one."""
    found = []
    for file in (fold / APPEARANCE_FILE for fold in folds):
        try:
            if (content := read_fold_json(file)) is not None:
                found.append(UsualAppearance.model_validate(content))
        except ValidationError as error:
            raise FileError(
                holder_of(file), f"is damaged, or from a newer nnunet-ext. Delete it and `run` again. {error}"
            ) from error
    return UsualAppearance.of_ensemble(found)
