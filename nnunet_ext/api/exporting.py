"""`nnunet_ext.export` and `distill`."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.api import arguments
from nnunet_ext.api.arguments import Folds, Mpp, Pairs, PathLike, Paths
from nnunet_ext.inference.export import export_model
from nnunet_ext.models.model import load_model
from nnunet_ext.runtime.progress import Announce, silently
from nnunet_ext.training.distillation import distill as distilling
from nnunet_ext.training.distillation.quantisation import Int8Trial, export_with_int8


@dataclass(frozen=True)
class Exported:
    """`graph_difference` is the most by which the ONNX logits differ from torch's, as a share of their range."""

    folder: Path
    graph_difference: float
    int8: Int8Trial | None = None


def export(
    model: PathLike, output: PathLike, *, folds: Folds = None, model_mpp: Mpp | None = None, int8: bool = False
) -> Exported:
    """Writes `model` to the new folder `output` as safetensors and ONNX, with no pickle in it."""
    loaded = load_model(arguments.as_path(model), arguments.as_fold_names(folds))
    loaded.card.mpp = arguments.as_optional_resolution(model_mpp, "--model-mpp") or loaded.card.mpp
    folder = arguments.as_path(output)
    return (
        Exported(folder, *export_with_int8(loaded, folder)) if int8 else Exported(folder, export_model(loaded, folder))
    )


def distill(
    model: PathLike,
    output: PathLike,
    *,
    folds: Folds = None,
    slides: Paths | None = None,
    slide_mpp: Mpp | None = None,
    recipe: PathLike | None = None,
    settings: Pairs = None,
    int8: bool = False,
    device: str | None = None,
    announce: Announce = silently,
) -> distilling.Distilled:
    """Trains a small model on `model`'s labels of its training images and any `slides`, and exports it to `output`."""
    return distilling.distill(
        load_model(arguments.as_path(model), arguments.as_fold_names(folds)),
        arguments.as_path(output),
        slides=arguments.as_paths(slides) if slides else (),
        slide_mpp=arguments.as_optional_resolution(slide_mpp, "--slide-mpp"),
        recipe=str(recipe) if recipe else None,
        settings=arguments.as_settings(settings),
        int8=int8,
        device=device,
        announce=announce,
    )
