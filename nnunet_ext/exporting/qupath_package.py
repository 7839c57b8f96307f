"""`export --qupath`: a model in bioimage.io's format 0.5, as QuPath's extension for that reads it."""

import hashlib
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from torch import nn

from nnunet_ext.errors import FileError
from nnunet_ext.exporting.tile_model import tile_mpp, write_tile_model
from nnunet_ext.methods.model_card import README_FILE, model_card
from nnunet_ext.methods.provenance import Provenance
from nnunet_ext.methods.wording import listed
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.model import Model
from nnunet_ext.storage.files import write_text

PACKAGE_FOLDER = "qupath"
LIMITS = (
    "QuPath gets each pixel's class under the model's thresholds. The split of touching objects and the rest of the "
    "clean-up do not run there, so its counts and areas are not those of nnunet-ext's segment. This package follows "
    "the source of QuPath's bioimage.io extension, and has not been opened in QuPath."
)
_WEIGHTS, _TEST_INPUT, _TEST_OUTPUT = "weights.pt", "test_input.npy", "test_output.npy"
# Glass, eosin and haematoxylin.
_COLOURS = np.array([(242, 240, 243), (232, 160, 200), (90, 50, 140)], np.float32)
_SQUARE = 16


def refuse_unfit_for_qupath(model: Model) -> None:
    """Refuses a model that QuPath would run at a wrong resolution."""
    if model.card.mpp is None:
        raise FileError(
            model.folder, "does not record its resolution, which QuPath needs. Give it with --model-mpp, as 0.5."
        )


def write_qupath_package(
    model: Model, networks: Sequence[nn.Module], provenance: Provenance, folder: Path, licence: str
) -> None:
    """Makes `folder`, with `rdf.yaml`, the TorchScript of all the `networks` as one, and a synthetic test tile."""
    folder.mkdir()
    tile = _synthetic_tile(*model.card.patch_size)
    np.save(folder / _TEST_INPUT, tile)
    np.save(folder / _TEST_OUTPUT, write_tile_model(model, networks, folder / _WEIGHTS, torch.from_numpy(tile)).numpy())
    write_text(folder / README_FILE, model_card(model.card, provenance, _usage(model.card, licence)))
    write_text(folder / "rdf.yaml", yaml.safe_dump(_description(model.card, folder, licence), sort_keys=False))


def _usage(card: ModelCard, licence: str) -> list[str]:
    """What the package's model card says of running it."""
    classes = listed(f"{channel} is {name}" for channel, name in enumerate(card.classes))
    facts = f"This package takes tiles at {tile_mpp(card):g} µm per pixel. Of its classes, {classes}."
    return [f"{facts} Its licence is {licence}.", LIMITS, "The scores below are with the split and the clean-up."]


def _synthetic_tile(height: int, width: int) -> NDArray[np.float32]:
    """Noisy squares in the colours of H&E, as (1, 3, height, width). No patient's pixels leave with a model."""
    random = np.random.default_rng(0)
    squares = random.integers(len(_COLOURS), size=(height // _SQUARE + 1, width // _SQUARE + 1))
    pixels = _COLOURS[squares.repeat(_SQUARE, 0).repeat(_SQUARE, 1)[:height, :width]]
    pixels += random.integers(-10, 11, pixels.shape)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def _name(card: ModelCard) -> str:
    """In the characters that the format allows."""
    return re.sub(r"[^A-Za-z0-9_+() -]", " ", f"nnunet-ext {card.dataset}")[:64]


def _description(card: ModelCard, folder: Path, licence: str) -> dict[str, Any]:
    """What `rdf.yaml` holds. QuPath refuses one without `authors`, `license` or `documentation`."""

    def file(name: str) -> dict[str, str]:
        with (folder / name).open("rb") as opened:
            return {"source": name, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}

    def tensor(name: str, channels: list[str], sizes: dict[str, dict[str, Any]], test_file: str) -> dict[str, Any]:
        # Readers multiply a size by this scale, divide it again and round down, which is exact only with few digits.
        space = {"type": "space", "unit": "micrometer", "scale": float(np.float32(tile_mpp(card)))}
        axes = [{"type": "batch", "id": "batch"}, {"type": "channel", "id": "channel", "channel_names": channels}]
        axes += [{"id": axis, **space, **size} for axis, size in sizes.items()]
        return {"id": name, "axes": axes, "data": {"type": "float32"}, "test_tensor": file(test_file)}

    sides = dict(zip("yx", card.patch_size, strict=True))
    taken = {axis: {"size": {"min": side, "step": side}} for axis, side in sides.items()}
    # QuPath takes only a halo that is the same on both axes. Its tiles then overlap by a quarter of a window.
    halo = max(1, min(card.patch_size) // 8)
    given = {axis: {"size": {"tensor_id": "image", "axis_id": axis}, "halo": halo} for axis in sides}
    # QuPath numbers the classes, and does not read their names.
    classes = ", ".join(f"{channel} {name}" for channel, name in enumerate(card.classes))
    return {
        "type": "model",
        # The last in which `documentation` is a plain text, as QuPath reads it, is 0.5.10.
        "format_version": "0.5.4",
        "name": _name(card),
        "description": f"Segments H&E, for research only. {LIMITS} Classes: {classes}."[:1024],
        "authors": [{"name": f"Exported by nnunet-ext {version('nnunet-ext')}"}],
        "license": licence,
        "cite": [{"text": "Isensee et al. (2021), nnU-Net", "doi": "10.1038/s41592-020-01008-z"}],
        "documentation": README_FILE,
        "inputs": [tensor("image", ["red", "green", "blue"], taken, _TEST_INPUT)],
        "outputs": [tensor("probabilities", list(card.classes), given, _TEST_OUTPUT)],
        "weights": {"torchscript": file(_WEIGHTS) | {"pytorch_version": str(torch.__version__).partition("+")[0]}},
    }
