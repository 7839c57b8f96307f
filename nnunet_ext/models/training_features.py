"""`fold_N/features.safetensors`: what a fold's encoder makes of its training images, and how much patients differ.

It holds sums over all images, and no image, name or hash of one.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat
from scipy import special

from nnunet_ext.errors import FileError
from nnunet_ext.models.carried import CARRIER_FILE, carried_bytes
from nnunet_ext.models.checkpoints import FEATURES_FILE, checkpoint_stamp
from nnunet_ext.storage.files import atomic_path

Floats = NDArray[np.float32]
_ARRAYS = ("mean", "whitening", "magnification")
_Variance = Annotated[FiniteFloat, Field(ge=0)]


class Spread(BaseModel, frozen=True):
    """How a window's figure varies in patients who were left out: variances `between` slides and `within` one."""

    mean: FiniteFloat
    between: _Variance
    within: _Variance
    patients: Annotated[int, Field(ge=2)]

    @classmethod
    def of(cls, values: NDArray[np.float64], slides: NDArray[np.intp], patients: int) -> Self:
        """From each window's value and the number of its slide."""
        by_slide = [values[slides == slide] for slide in np.unique(slides)]
        variances = [own.var(ddof=1) for own in by_slide if len(own) > 1]
        within = float(np.mean(variances)) if variances else 0.0
        middles = np.array([np.median(own) for own in by_slide])
        by_chance = within * np.mean([1 / len(own) for own in by_slide])
        between = max(middles.var(ddof=1) - by_chance, 0)
        return cls(mean=middles.mean(), between=between, within=within, patients=patients)

    @classmethod
    def of_ensemble(cls, folds: Sequence[Self]) -> Self:
        """The mean of the folds', as a window's figure is the mean of theirs."""
        means = {key: np.mean([getattr(fold, key) for fold in folds]) for key in ("mean", "between", "within")}
        return cls.model_validate(means | {"patients": min(fold.patients for fold in folds)})

    def reach(self, windows: int, confidence: float) -> float:
        """How far above the mean the middle of so many windows of a further patient lies at most, by Student's t."""
        deviation = math.sqrt((self.between + self.within / windows) * (1 + 1 / self.patients))
        return float(special.stdtrit(self.patients - 1, confidence)) * deviation


class UsualFeatures(BaseModel, frozen=True):
    """How the logarithms of a window's `distance` and `magnification` vary. `digest` is a hash of the folds' files."""

    distance: Spread
    magnification: Spread
    digest: str = ""


class _Header(BaseModel):
    format_version: Literal[1] = 1
    checkpoint: str
    share_power: Annotated[FiniteFloat, Field(ge=0)]
    usual: UsualFeatures


@dataclass(frozen=True)
class TrainingFeatures:
    """What a window's features are compared with, once their `mean` is subtracted.

    The first of them, times `whitening`, have a length that is their Mahalanobis distance. All of them, times
    `magnification`, give the logarithm of how much larger the tissue looks than in training.
    The distance of a window that is only partly stained is multiplied by that share to the `share_power`.
    `checkpoint` is the `checkpoint_stamp` of the weights that gave the features.
    """

    mean: Floats
    whitening: Floats
    magnification: Floats
    share_power: float
    usual: UsualFeatures
    checkpoint: str

    def save(self, file: Path) -> None:
        """Writes the file, whole or not at all."""
        arrays = {name: np.ascontiguousarray(getattr(self, name), np.float32) for name in _ARRAYS}
        header = _Header(checkpoint=self.checkpoint, share_power=self.share_power, usual=self.usual)
        text = header.model_dump_json(exclude={"usual": {"digest"}})
        with atomic_path(file) as partial:
            partial.write_bytes(safetensors.numpy.save(arrays, {"nnunet_ext": text}))

    @classmethod
    def read(cls, file: Path) -> Self:
        """Reads a file that `save` wrote."""
        return cls.from_bytes(file.read_bytes(), file)

    @classmethod
    def from_bytes(cls, content: bytes, file: Path) -> Self:
        """Reads the `content` of such a file. An error names the `file` that held it."""
        try:
            stored = safetensors.numpy.load(content)
            mean, whitening, magnification = (stored[name].astype(np.float32) for name in _ARRAYS)
            # The library gives the metadata only of a file. It lies in the JSON whose length the first bytes give.
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
            header = _Header.model_validate_json(metadata["nnunet_ext"])
            fit = mean.ndim == 1 and magnification.shape == mean.shape and whitening.ndim == 2
            if not (fit and 0 < len(whitening) <= len(mean)):
                raise ValueError("Its arrays do not fit each other.")
            if not all(np.isfinite(array).all() for array in (mean, whitening, magnification)):
                raise ValueError("It holds numbers that are not finite.")
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FileError(
                file, f"is damaged, or from a newer nnunet-ext. Copy it again, or delete it and `run` again. {error}"
            ) from error
        usual = header.usual.model_copy(update={"digest": hashlib.sha256(content).hexdigest()})
        return cls(mean, whitening, magnification, header.share_power, usual, header.checkpoint)


def features_file(weights: Path) -> Path:
    """Where the features lie that belong to a fold's checkpoint, or to its exported weights."""
    is_exported = weights.suffix == ".safetensors"
    return weights.with_name(f"{weights.stem}.{FEATURES_FILE}" if is_exported else FEATURES_FILE)


def read_training_features(weights: Path) -> TrainingFeatures | None:
    """The features of a fold's `weights`. None if there are none, or only those of an earlier training."""
    file = features_file(weights)
    own = TrainingFeatures.read(file) if file.is_file() else None
    if weights.suffix == ".safetensors" or (own and own.checkpoint == checkpoint_stamp(weights)):
        return own
    content = carried_bytes(file)
    copy = TrainingFeatures.from_bytes(content, file.with_name(CARRIER_FILE)) if content else None
    return copy if copy and copy.checkpoint == checkpoint_stamp(weights) else None


def read_usual_features(folds: Sequence[Path]) -> UsualFeatures | None:
    """The joint spreads of those `folds`, given by their weights, that have features."""
    found = [features.usual for weights in folds if (features := read_training_features(weights))]
    if not found:
        return None
    return UsualFeatures(
        distance=Spread.of_ensemble([usual.distance for usual in found]),
        magnification=Spread.of_ensemble([usual.magnification for usual in found]),
        digest=hashlib.sha256(bytes.fromhex("".join(usual.digest for usual in found))).hexdigest(),
    )
