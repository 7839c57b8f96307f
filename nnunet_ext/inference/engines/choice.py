"""Chooses the fastest way to run a model's networks. The choice depends on the model and the machine, not the job."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from nnunet_ext.inference.engines.graphs import is_faithful, write_graph
from nnunet_ext.inference.engines.openvino_engine import OpenVinoEngine, has_openvino
from nnunet_ext.inference.engines.torch_engine import TorchEngine
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.model import Model
from nnunet_ext.storage.cache import cache_entry
from nnunet_ext.storage.files import digest_of, reuse_key
from nnunet_ext.storage.work import atomic_folder, locked

_log = logging.getLogger(__name__)


class Engine(Protocol):
    """One network, ready to run."""

    name: str

    def __call__(self, windows: Tensor) -> Tensor:
        """fp32 logits for (windows, 3, height, width), on the same device."""


def engines_for(model: Model, device: torch.device, exact: bool) -> list[Engine]:
    """An engine for each fold. `exact` means torch in fp32."""
    networks = model.networks()
    if device.type == "cpu" and not exact and has_openvino():
        try:
            return [_converted(*pair, model.card) for pair in zip(networks, model.weights, strict=True)]
        except (RuntimeError, OSError) as error:
            _log.warning("%s runs in torch, which is slower: OpenVINO failed (%s).", model.card.name, str(error)[:200])
    return [TorchEngine(network, device, exact) for network in networks]


def _converted(network: nn.Module, weights: Path, card: ModelCard) -> OpenVinoEngine:
    """The graph is made here even for an exported model, whose own could differ from the weights that are named."""
    versions = [version(package) for package in ("nnunet-ext", "torch", "timm")]
    entry = cache_entry("networks", reuse_key(digest_of([weights]), card.architecture, card.patch_size, versions))
    graph = entry / "graph" / "network.onnx"
    with locked(entry / "lock"):
        if not graph.exists():
            _log.warning("Converting %s for OpenVINO. This is done once for each fold.", card.name)
            # A folder, since the weights of a large graph are a second file.
            with atomic_folder(graph.parent) as written:
                difference = write_graph(network, card, written / graph.name)
                if not is_faithful(difference):
                    raise RuntimeError(f"its logits differ by {difference:.2g} of their range")
        return OpenVinoEngine(graph, card.patch_size, cache=entry / "compiled")
