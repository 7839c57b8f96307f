"""A network as an ONNX graph."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.inference.engines.openvino_engine import OpenVinoEngine, has_openvino
from nnunet_ext.inference.features import WithFeatures
from nnunet_ext.inference.normalizing import normalized
from nnunet_ext.models.card import ModelCard

_TOLERANCE = 1e-3


def is_faithful(difference: float) -> bool:
    """Whether a graph whose logits differ by this much from torch's can be used. With NaN it cannot."""
    return difference <= _TOLERANCE


def write_graph(network: nn.Module, card: ModelCard, path: Path, with_features: bool = False) -> float:
    """Writes a network as ONNX. Returns how far its logits are from torch's at most, as a share of their range.

    `with_features`, a second output has the cells of its encoder.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # Which of its overloads is in the graph depends on the release of torch.
    resize = torch.ops.aten._upsample_bicubic2d_aa
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            WithFeatures(network) if with_features else network,
            (random_windows(card, 2),),
            input_names=["windows"],
            output_names=["logits", "cells"] if with_features else ["logits"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            dynamo=True,
            custom_translation_table=dict.fromkeys((resize.default, resize.vec), _antialiased_bicubic),
            verbose=False,
        )
    assert program is not None
    # Each node would otherwise carry a stack trace with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)
    # Another batch size than the traced one, to show that it is free.
    window = random_windows(card, 1)
    if has_openvino():
        logits = OpenVinoEngine(path, card.patch_size, exact=True)(window).numpy()
    else:
        # Slow to import.
        from onnx.reference import ReferenceEvaluator

        logits = np.concatenate(list(ReferenceEvaluator(str(path)).run(["logits"], {"windows": window.numpy()})))
    return relative_difference(logits, network(window).numpy())


def relative_difference(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """How far a graph's output is from torch's at most, as a share of its range."""
    return float(np.abs(found - expected).max() / max(np.ptp(expected), 1))


def _antialiased_bicubic(maps: Any, output_size: Sequence[int], align_corners: bool, *_: object) -> Any:
    """As two matrix products. A ViT's position embedding is resized so, and OpenVINO's Resize would not antialias."""
    # Slow to import, and needed only when a graph is made.
    from onnxscript import ir, opset18

    # Its type hints are those of scripted functions, not of an export.
    op: Any = opset18

    def weights(before: int, after: int) -> Tensor:
        rows = torch.eye(before)[None, None]
        return functional.interpolate(rows, (after, before), None, "bicubic", align_corners, antialias=True)[0, 0]

    down, across = map(weights, maps.shape[2:], output_size)
    left, right = (op.Constant(value=ir.tensor(matrix.contiguous().numpy())) for matrix in (down, across.T))
    return op.MatMul(op.MatMul(left, maps), right)


def random_windows(card: ModelCard, count: int) -> Tensor:
    """Normalised windows of noise, with which a network is traced and checked."""
    pixels = np.random.default_rng(count).integers(60, 256, (count, *card.patch_size, 3), dtype=np.uint8)
    return torch.from_numpy(np.stack([normalized(each, card) for each in pixels]))
