"""nnU-Net's fingerprinting, planning and preprocessing, as a program: `python -m ... DATASET_ID CONFIGURATION`.

Its workers are spawned, and would run the script of a Python caller again.
"""

import shutil
import sys
from typing import Any

from nnunetv2.experiment_planning import plan_and_preprocess_api as steps
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import DESCRIPTION_FILE
from nnunet_ext.runtime.programs import nnunet_processes
from nnunet_ext.storage.files import read_json
from nnunet_ext.storage.work import atomic_folder
from nnunet_ext.trainers.freshness import REFERENCE_FOLDER
from nnunet_ext.trainers.preprocessor import HistologyPreprocessor


class HistologyFingerprintExtractor(DatasetFingerprintExtractor):
    """nnU-Net's fingerprint from 1 million intensities, not 100 million. Only its CT normalisation uses them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.num_foreground_voxels_for_intensitystats = 1_000_000


def preprocess(dataset_id: int, configuration: str) -> None:
    """Runs nnU-Net's three steps for one configuration."""
    processes = nnunet_processes()
    steps.extract_fingerprint_dataset(
        dataset_id, HistologyFingerprintExtractor, processes, verbose=False, show_progress_bar=False
    )
    plans_name = steps.plan_experiments([dataset_id])
    preprocessor = HistologyPreprocessor(verbose=False)
    preprocessor.show_progress_bar = False
    preprocessor.run(dataset_id, configuration, plans_name, processes)
    _copy_references(folders.dataset_name(dataset_id))


def _copy_references(dataset_name: str) -> None:
    """The labels that validation scores against. They come last, so their folder marks the work as done."""
    raw, target = folders.root(folders.RAW) / dataset_name, folders.root(folders.PREPROCESSED) / dataset_name
    description = read_json(raw / DESCRIPTION_FILE)
    shutil.rmtree(target / REFERENCE_FOLDER, ignore_errors=True)
    with atomic_folder(target / REFERENCE_FOLDER) as draft:
        for case, files in get_filenames_of_train_images_and_targets(str(raw), description).items():
            shutil.copyfile(files["label"], draft / f"{case}{description['file_ending']}")


if __name__ == "__main__":
    preprocess(int(sys.argv[1]), sys.argv[2])
