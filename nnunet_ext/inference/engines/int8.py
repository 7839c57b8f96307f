"""Quantises a network's ONNX graph to 8 bits, with NNCF."""

import importlib.util
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnunet_ext.errors import UserError
from nnunet_ext.inference.engines.openvino_engine import has_openvino, import_openvino


def refuse_without_nncf() -> None:
    if not has_openvino() or importlib.util.find_spec("nncf") is None:
        raise UserError(
            "--int8 needs OpenVINO and NNCF. Install nnunet-ext again with the extra: pip install '.[int8]'"
        )


def write_int8_graph(graph: Path, windows: Sequence[NDArray[np.float32]], target: Path) -> None:
    """`windows` are normalised (3, height, width), and set each layer's range. The weights go beside `target`."""
    # First, since that also keeps NNCF from sending usage events.
    openvino = import_openvino()
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = openvino.Core().read_model(graph)
    model.reshape([1, *windows[0].shape])
    with redirect_stdout(StringIO()):
        calibration = nncf.Dataset([window[None] for window in windows])
        # Weights of 7 bits, since a processor without VNNI would overflow on a model that was checked on another.
        portable = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        quantised = nncf.quantize(
            model,
            calibration,
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(windows),
            advanced_parameters=portable,
        )
    openvino.save_model(quantised, target, compress_to_fp16=False)
