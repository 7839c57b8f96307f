"""`--borders`: marks the rim of every object, once all cases are written and the objects' sizes are known."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dataset_conversion.pipeline.cases import Case, case_files, instances_file, pixel_counts, write_instances
from dataset_conversion.pipeline.cohort import Cohort
from nnunet_ext.imaging.images import read_labels, resized_labels, write_png
from nnunet_ext.objects import borders, sizes
from nnunet_ext.runtime.progress import track
from nnunet_ext.runtime.workers import usable_cores

_FROM_PLAIN_MASKS = (
    "Plain masks do not tell touching objects apart, so each connected area was taken for one object. "
    "For masks with one value an object, give --instances."
)


def add_borders(dataset: Path, cohort: Cohort, originals: Path) -> None:
    """Gives the rim of every object a border label, in the cases' files and in `cohort`.

    The labels as they were go to `originals`, for a run that resumes.
    """
    labels = borders.labels_with_borders(cohort.labels)
    classes = len(cohort.foreground_labels)

    def read(case: Case) -> tuple[borders.Mask, NDArray[np.uint16]]:
        mask = read_labels(case_files(dataset, case.name)[1])
        if not instances_file(dataset, case.name).exists():
            write_instances(dataset, case.name, sizes.connected_areas(mask * (mask <= classes)))
        return mask, resized_labels(read_labels(instances_file(dataset, case.name)), mask.shape)

    def mark(width: int, case: Case) -> Case:
        marked = borders.with_borders(*read(case), classes, width)
        _, file = case_files(dataset, case.name)
        file.replace(originals / file.name)
        write_png(file, marked)
        digest = hashlib.sha256(case.content.digest.encode() + marked.tobytes()).hexdigest()
        return replace(case, content=replace(case.content, digest=digest, pixel_counts=pixel_counts(marked)))

    with_foreground = [case for case in cohort.cases if any(map(case.content.count, cohort.foreground_labels))]
    if not all(instances_file(dataset, case.name).exists() for case in with_foreground):
        cohort.warnings.append(_FROM_PLAIN_MASKS)
    training = [case for case in with_foreground if case.split == "train"] or with_foreground or cohort.cases
    # A dataset that extends another keeps its width.
    width = cohort.settings.get("border_pixels")
    if not isinstance(width, int):
        areas = np.concatenate([sizes.areas_of(read(case)[1]) for case in sizes.surveyed(training)])
        width = borders.border_width(sizes.typical_diameter(areas))
    originals.mkdir(exist_ok=True)
    with ThreadPoolExecutor(usable_cores()) as threads:
        marked = threads.map(partial(mark, width), cohort.cases)
        cohort.cases = list(track(marked, "Marking borders", len(cohort.cases)))
    cohort.labels = labels
    cohort.settings["border_pixels"] = width
