"""H&E histology for stock nnU-Net v2. `docs/python.md` shows these functions at work.

Each is imported when it is first used, so that importing the package is quick and needs no torch.
`__init__.pyi` has their signatures, for editors.
"""

import importlib
import logging
import warnings
from typing import Any

from nnunet_ext.errors import FileError, UserError

# These take an option model, and are offered with a keyword for each of its options.
_FUNCTIONS = {
    "convert": "dataset_conversion.convert",
    "plan": "nnunet_ext.training.plan",
    "run": "nnunet_ext.training.run",
    "tune": "nnunet_ext.training.tuning.tune",
    "measure": "nnunet_ext.training.measure",
    "report": "nnunet_ext.comparison.report",
    "evaluate": "nnunet_ext.comparison.evaluate",
    "segment": "nnunet_ext.segmentation.segment",
    "view": "nnunet_ext.viewer.view",
    "export": "nnunet_ext.exporting.export",
    "distill": "nnunet_ext.training.distillation.distill",
    "load_model": "nnunet_ext.inference.predictor",
    "train_classifier": "nnunet_ext.classification.training",
    "classify": "nnunet_ext.classification.prediction",
    "score_classifier": "nnunet_ext.classification.external",
    "compare_classifiers": "nnunet_ext.classification.study",
}
_MODULES = _FUNCTIONS | {"open_results": "nnunet_ext.segmentation.results", "Slurm": "nnunet_ext.runtime.slurm"}
__all__ = ["FileError", "UserError"]
__all__ += _MODULES

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nnunet_ext' has no attribute '{name}'")
    from nnunet_ext.options.functions import public_function

    # Libraries tell each other of coming changes, about which a user can do nothing.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        found = getattr(importlib.import_module(_MODULES[name]), name)
    globals()[name] = public_function(found) if name in _FUNCTIONS else found
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
