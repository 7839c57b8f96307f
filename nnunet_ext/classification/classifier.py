"""A saved classifier: its description, its networks, and their vote on an image."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, ValidationError

from nnunet_ext.classification.nuclei import NucleiMasks
from nnunet_ext.classification.patches import Layers, cut, patch_grid
from nnunet_ext.errors import FileError, UserError
from nnunet_ext.models.model import Model
from nnunet_ext.models.weights import load_weights
from nnunet_ext.networks.danet.network import DANet
from nnunet_ext.recipes.schema import ClassifierRecipe
from nnunet_ext.runtime.devices import memory_layout, mixed_precision
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.storage.files import read_json

CARD_FILE = "classifier.json"
NUCLEI_FOLDER = "nuclei"
Floats = NDArray[np.float64]


class ClassifierCard(BaseModel):
    """What `classifier.json` says of a classifier.

    `mpp` is that of the training images, and `data` identifies them with their labels and folds. `nuclei_digest` is
    empty for a network that sees only the whole image. Version 1 learnt from nuclei that were not cleaned up.
    """

    format_version: Literal[1, 2] = 2
    classes: list[str]
    mpp: tuple[PositiveFloat, PositiveFloat]
    recipe: ClassifierRecipe
    nuclei_digest: str
    data: str
    folds: list[NonNegativeInt] = []

    @property
    def input_resolution(self) -> Resolution:
        return Resolution(*(each * self.recipe.patch_size / self.recipe.input_size for each in self.mpp))

    def nuclei_masks(self, model: Model, device: torch.device) -> NucleiMasks:
        """The source of nuclei masks of the kind that this classifier learns from."""
        return NucleiMasks(model, self.nuclei_digest, device, from_raw_labels=self.format_version == 1)


def new_network(recipe: ClassifierRecipe, classes: int) -> DANet:
    """An untrained network as the recipe describes it."""
    settings = recipe.network.model_dump(exclude={"pretrained", "backbone_weights"})
    try:
        return DANet(classes, input_size=recipe.input_size, **settings)
    except ValueError as error:
        raise UserError(f"The recipe's [network] keys are wrong: {error}.") from error


def read_card(folder: Path) -> ClassifierCard:
    """Reads the card in a classifier's folder."""
    if not (folder / CARD_FILE).is_file():
        raise FileError(folder, f"has no {CARD_FILE}. Give the folder that `nnunet-ext classify train -o` wrote.")
    try:
        return ClassifierCard.model_validate(read_json(folder / CARD_FILE))
    except ValidationError as error:
        raise FileError(folder / CARD_FILE, f"is damaged, or from a newer nnunet-ext: {error}") from error


def weights_file(folder: Path, fold: int) -> Path:
    """The file with a finished fold's weights."""
    return folder / f"fold_{fold}.safetensors"


def load_network(folder: Path, card: ClassifierCard, fold: int, device: torch.device) -> DANet:
    """A finished fold's network, ready to predict on `device`."""
    network = new_network(card.recipe, len(card.classes))
    file = weights_file(folder, fold)
    try:
        load_weights(network, file)
    except (FileNotFoundError, RuntimeError, safetensors.SafetensorError) as error:
        raise FileError(file, f"is missing or damaged ({str(error)[:200]}). Copy the model again.") from error
    network.to(device, memory_format=memory_layout(device))  # type: ignore[call-overload]
    return network.eval()


@dataclass(frozen=True)
class ImagePrediction:
    """One image's probabilities, as (patches, classes), and each branch's mean `attention`, if it has any."""

    patches: Floats
    attention: dict[str, float]

    @property
    def probabilities(self) -> Floats:
        return np.asarray(self.patches.mean(0))

    @property
    def vote_shares(self) -> Floats:
        return np.bincount(self.patches.argmax(1), minlength=self.patches.shape[1]) / len(self.patches)

    @property
    def winner(self) -> int:
        """The class of most patches. Among tied classes, the most probable on average."""
        return int(np.lexsort((self.probabilities, self.vote_shares))[-1])

    def columns(self, classes: Sequence[str]) -> dict[str, float]:
        """The cells of a CSV row: the number of patches, and each class's probability and share of the votes."""
        return {"patches": len(self.patches)} | {
            f"{kind}_{name}": round(float(value), 6)
            for kind, values in (("probability", self.probabilities), ("votes", self.vote_shares))
            for name, value in zip(classes, values, strict=True)
        }


@torch.inference_mode()
def classify_image(networks: Sequence[DANet], layers: Layers, recipe: ClassifierRecipe) -> ImagePrediction:
    """Predicts each patch of an image, as the mean probabilities of the `networks`."""
    device = networks[0].classifier.weight.device
    grid = patch_grid(layers.shape, recipe.input_size)
    probabilities, weights = [], []
    for start in range(0, len(grid), recipe.batch_size):
        patches = [cut(layers, box) for box in grid[start : start + recipe.batch_size]]
        image, mask = (
            torch.stack(each).to(device, memory_format=memory_layout(device)) for each in zip(*patches, strict=True)
        )
        with mixed_precision(device) if device.type == "cuda" else nullcontext():
            outputs = [network(image, mask) for network in networks]
        probabilities.append(torch.stack([output.logits.float().softmax(1) for output in outputs]).mean(0))
        weights += [output.attention for output in outputs if output.attention is not None]
    if not (joined := torch.cat(probabilities)).isfinite().all():
        raise UserError("The classifier gave numbers that are not finite. Train it again with a lower learning rate.")
    attention = dict(zip(outputs[0].vectors, torch.cat(weights).mean(0).tolist(), strict=True)) if weights else {}
    return ImagePrediction(joined.cpu().double().numpy(), attention)
