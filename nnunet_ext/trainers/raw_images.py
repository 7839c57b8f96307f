"""Whether the preprocessed cases still hold the pixels of the raw images.

nnU-Net keeps no record of that. A case is compared with its image once, and again when either file has changed.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.datasets.format import DESCRIPTION_FILE
from nnunet_ext.runtime.progress import track
from nnunet_ext.storage.files import read_json, reuse_key, write_json

# Not .json, which in that folder means plans.
_RECORD_FILE = ".raw-images"


def recorded_pixels(preprocessed: Path) -> str | None:
    """A hash of the pixels of all preprocessed cases, where they have been compared with the raw ones."""
    cases = _read_record(preprocessed)
    return reuse_key({name: case["pixels"] for name, case in sorted(cases.items())}) if cases else None


def _read_record(preprocessed: Path) -> dict[str, dict[str, Any]]:
    file = preprocessed / _RECORD_FILE
    return dict(read_json(file)["cases"]) if file.is_file() else {}


class RawImages:
    """Compares a dataset's raw images with its preprocessed cases."""

    def __init__(self, raw: Path, preprocessed: Path, plans: dict[str, Any], configuration: str) -> None:
        self._raw, self._preprocessed = raw, preprocessed
        self._description = read_json(raw / DESCRIPTION_FILE)
        self._plans = PlansManager(plans)
        self._configuration = self._plans.get_configuration(configuration)
        self._folder = preprocessed / self._configuration.data_identifier

    def first_changed(self) -> Path | None:
        """The first image that no longer gives its preprocessed case, if any."""
        return self._survey(compare=True)

    def record_as_fresh(self) -> None:
        """Records the cases as matching their images, when they have just been preprocessed."""
        self._survey(compare=False)

    def _survey(self, compare: bool) -> Path | None:
        earlier = _read_record(self._preprocessed)
        record = {}
        cases = infer_dataset_class(str(self._folder))(str(self._folder))
        images = self._images_by_case()
        for name in track([name for name in cases.identifiers if name in images], "Checking images"):
            statuses = [path.stat() for path in (*images[name], self._folder / f"{name}.pkl")]
            stamp = [[status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in statuses]
            if earlier.get(name, {}).get("files") == stamp:
                record[name] = earlier[name]
                continue
            stored = np.ascontiguousarray(cases.load_case(name)[0][:])
            if compare and not self._gives(name, images[name], stored):
                return images[name][0]
            record[name] = {"files": stamp, "pixels": hashlib.sha256(stored.data).hexdigest()}
        if record != earlier:
            # In a folder that cannot be written, the cases are compared every time.
            with suppress(OSError):
                write_json(self._preprocessed / _RECORD_FILE, {"format_version": 1, "cases": record})
        return None

    def _images_by_case(self) -> dict[str, list[Path]]:
        channel = re.compile(rf"(.+)_\d{{4}}{re.escape(self._description['file_ending'])}")
        images: dict[str, list[Path]] = {}
        for path in sorted((self._raw / "imagesTr").glob("[!.]*")):
            if found := channel.fullmatch(path.name):
                images.setdefault(found[1], []).append(path)
        return images

    def _gives(self, name: str, images: list[Path], stored: np.ndarray) -> bool:
        """Whether nnU-Net would preprocess these images to `stored`."""
        labels = self._raw / "labelsTr" / f"{name}{self._description['file_ending']}"
        # Labels cost time, and bear on the pixels only where black margins are left out of the normalisation.
        needed = str(labels) if any(self._configuration.use_mask_for_norm) else None
        preprocessor = self._configuration.preprocessor_class(verbose=False)
        pixels = preprocessor.run_case(
            list(map(str, images)), needed, self._plans, self._configuration, self._description
        )[0]
        return pixels.shape == stored.shape and np.allclose(pixels, stored, atol=1e-3)
