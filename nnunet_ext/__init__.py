"""H&E histology for stock nnU-Net v2. `docs/python.md` shows these functions at work.

Each is imported when it is first used, so that importing the package is quick and needs no torch.
"""

import importlib
import logging
import warnings
from typing import TYPE_CHECKING, Any

from nnunet_ext.errors import FileError, UserError

if TYPE_CHECKING:
    from dataset_conversion.convert import convert
    from nnunet_ext.api.classifying import classify, compare_classifiers, score_classifier, train_classifier
    from nnunet_ext.api.evaluating import evaluate
    from nnunet_ext.api.exporting import distill, export
    from nnunet_ext.api.measuring import measure
    from nnunet_ext.api.slides import segment
    from nnunet_ext.api.training import plan, report, run, tune
    from nnunet_ext.inference.predictor import load_model
    from nnunet_ext.runtime.slurm import Slurm
    from nnunet_ext.segmentation.results import open_results
    from nnunet_ext.viewer.view import view

_MODULES = {
    "Slurm": "runtime.slurm",
    "classify": "api.classifying",
    "compare_classifiers": "api.classifying",
    "convert": "dataset_conversion.convert",
    "distill": "api.exporting",
    "evaluate": "api.evaluating",
    "export": "api.exporting",
    "load_model": "inference.predictor",
    "measure": "api.measuring",
    "open_results": "segmentation.results",
    "plan": "api.training",
    "report": "api.training",
    "run": "api.training",
    "score_classifier": "api.classifying",
    "segment": "api.slides",
    "train_classifier": "api.classifying",
    "tune": "api.training",
    "view": "viewer.view",
}
__all__ = [
    "FileError",
    "Slurm",
    "UserError",
    "classify",
    "compare_classifiers",
    "convert",
    "distill",
    "evaluate",
    "export",
    "load_model",
    "measure",
    "open_results",
    "plan",
    "report",
    "run",
    "score_classifier",
    "segment",
    "train_classifier",
    "tune",
    "view",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nnunet_ext' has no attribute '{name}'")
    # Libraries tell each other of coming changes, about which a user can do nothing.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return getattr(
            importlib.import_module(_MODULES[name] if name == "convert" else f"nnunet_ext.{_MODULES[name]}"), name
        )


def __dir__() -> list[str]:
    return __all__
