"""nnU-Net's fingerprinting, planning and preprocessing, as a program: `python -m ... DATASET_ID CONFIGURATION`.

Its workers are spawned, and would run the script of a Python caller again.
"""

import sys
from typing import Any

from nnunetv2.experiment_planning import plan_and_preprocess_api as steps
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

from nnunet_ext.runtime.programs import nnunet_processes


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
    steps.preprocess([dataset_id], plans_name, [configuration], [processes], show_progress_bar=False)


if __name__ == "__main__":
    preprocess(int(sys.argv[1]), sys.argv[2])
