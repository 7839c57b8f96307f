"""`nnunet-ext export`: a self-contained model with no pickle in it."""

import logging
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from types import ModuleType

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from nnunet_ext.errors import FileError
from nnunet_ext.files import write_json
from nnunet_ext.inference.model import CARD_FILE, Model, ModelCard
from nnunet_ext.inference.windows import normalized

_TOLERANCE = 1e-3


def import_openvino() -> ModuleType:
    """Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def export_model(model: Model, folder: Path) -> float:
    """Returns the greatest difference between the ONNX graphs' logits and torch's, as a share of their range."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(folder, "exists already. Choose a new folder with -o.")
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=f".partial-{folder.name}-", dir=folder.absolute().parent))
    try:
        written, card, differences = partial / "model", model.card.model_copy(deep=True), []
        written.mkdir()
        for fold, network in zip(card.folds, model.networks(), strict=True):
            safetensors.torch.save_model(network, str(written / f"fold_{fold}.safetensors"))
            differences.append(_export_onnx(network, card, written / f"fold_{fold}.onnx"))
        if not all(difference <= _TOLERANCE for difference in differences):
            raise FileError(
                model.folder, f"was not exported: its ONNX graph differs from torch by {np.max(differences):.2g}."
            )
        # The path means nothing on another machine, and may say more about this one than its owner likes.
        card.architecture["arch_kwargs"].pop("encoder_weights", None)
        write_json(written / CARD_FILE, card.model_dump(mode="json"))
        written.replace(folder)
    finally:
        shutil.rmtree(partial)
    return max(differences)


def _windows(card: ModelCard, count: int) -> Tensor:
    pixels = np.random.default_rng(count).integers(60, 256, (count, *card.patch_size, 3), dtype=np.uint8)
    return torch.from_numpy(np.stack([normalized(each, card) for each in pixels]))


def _export_onnx(network: nn.Module, card: ModelCard, path: Path) -> float:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (_windows(card, 2),),
            input_names=["windows"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # Each node would otherwise carry a stack trace with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)
    # Another batch size than the traced one, to show that it is free.
    windows = _windows(card, 1)
    compiled = import_openvino().Core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = network(windows).numpy()
    return float(np.abs(compiled(windows.numpy())[0] - expected).max() / max(np.ptp(expected), 1))
