"""`--int8`: gives an exported model 8-bit graphs, and keeps them only if they are as good and faster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from nnunet_ext.datasets.raw import RawDataset, Reference
from nnunet_ext.errors import FileError
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.imaging.images import read_rgb
from nnunet_ext.inference.engines.int8 import refuse_without_nncf, write_int8_graph
from nnunet_ext.inference.export import export_model, refuse_occupied
from nnunet_ext.inference.normalizing import normalized
from nnunet_ext.inference.options import ExportOptions
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.model import CARD_FILE, Model, int8_files, load_model
from nnunet_ext.models.seen import Seen, read_seen
from nnunet_ext.slides.appearance import evenly
from nnunet_ext.storage.files import write_json
from nnunet_ext.storage.work import atomic_folder
from nnunet_ext.training.distillation.scores import counts_of, dataset_of, speeds_of, training_images, unseen_cases

MAX_DICE_CHANGE = 0.003
# Less than this is within the noise of a timing.
_MIN_GAIN = 1.1
_CALIBRATION_WINDOWS, _MAX_CASES_A_FOLD = 64, 500
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Int8Trial:
    """`dice_change` is that of the class which changed most. `speed_up` is on this machine's processor."""

    dice_change: float
    speed_up: float

    @property
    def is_kept(self) -> bool:
        return abs(self.dice_change) <= MAX_DICE_CHANGE and self.speed_up >= _MIN_GAIN

    def __str__(self) -> str:
        return (
            f"int8 is {'kept' if self.is_kept else 'not kept'}: held-out Dice changes by {self.dice_change:+.4f}, "
            f"and it runs at {self.speed_up:.2f} times the speed."
        )


@dataclass(frozen=True)
class Exported:
    """`graph_difference` is the most by which the ONNX logits differ from torch's, as a share of their range."""

    folder: Path
    graph_difference: float
    int8: Int8Trial | None = None


def export(options: ExportOptions) -> Exported:
    """Writes `model` to the new folder `output` as safetensors and ONNX, with no pickle in it."""
    model = load_model(options.model, options.folds)
    model.card.mpp = options.model_mpp or model.card.mpp
    if options.int8:
        return Exported(options.output, *export_with_int8(model, options.output))
    return Exported(options.output, export_model(model, options.output))


def export_with_int8(model: Model, folder: Path) -> tuple[float, Int8Trial]:
    """As `export_model`. Each fold is judged on the cases that it held out."""
    refuse_without_nncf()
    refuse_occupied(folder)
    if (dataset := dataset_of(model)) is None:
        raise FileError(
            model.folder, "has no dataset at hand to check int8 on. Give a results folder whose dataset is."
        )
    seen = {fold: read_seen(model.folder, fold) for fold in model.card.folds}
    refuse_without_held_out_cases(model, dataset, seen)
    with atomic_folder(folder) as draft:
        return export_model(model, draft), try_int8(draft, dataset, seen)


def refuse_without_held_out_cases(model: Model, dataset: RawDataset | None, seen: Mapping[str, Seen]) -> None:
    if dataset is None or not all(unseen_cases(dataset, each, "train") for each in seen.values()):
        raise FileError(
            model.folder,
            "leaves no held-out patient to check int8 on, and a test set must not decide. Choose one fold with "
            "--folds, or leave out --int8.",
        )


def try_int8(folder: Path, dataset: RawDataset, seen: Mapping[str, Seen]) -> Int8Trial:
    """`seen` has what each fold of the exported model in `folder` was trained on."""
    counts = []
    for fold, own in seen.items():
        plain = load_model(folder, [fold])
        windows = [_window_of(path, plain.card) for path in evenly(training_images(dataset, own), _CALIBRATION_WINDOWS)]
        write_int8_graph(folder / f"fold_{fold}.onnx", windows, int8_files(plain.weights[0])[0])
        pair = [plain, Model(folder, plain.card.model_copy(update={"int8": True}), plain.weights)]
        cases: Sequence[Reference] = evenly(unseen_cases(dataset, own, "train"), _MAX_CASES_A_FOLD)
        counts.append([counts_of(each, dataset, cases, _CPU) for each in pair])
    (before, after), (slow, fast) = np.nan_to_num(dice(np.sum(counts, axis=0))[:, 1:]), speeds_of(pair, _CPU)
    trial, whole = Int8Trial(float(max(after - before, key=abs)), fast / slow), load_model(folder)
    if trial.is_kept:
        write_json(folder / CARD_FILE, whole.card.model_dump(mode="json") | {"int8": True})
    else:
        for file in (file for weights in whole.weights for file in int8_files(weights)):
            file.unlink()
    return trial


def _window_of(image: Path, card: ModelCard) -> NDArray[np.float32]:
    """From its middle. A small image is mirrored outwards."""
    channels, (height, width) = normalized(read_rgb(image), card), card.patch_size
    margins = [(0, max(wanted - side, 0)) for wanted, side in zip((3, height, width), channels.shape, strict=True)]
    channels = np.pad(channels, margins, mode="symmetric")
    top, left = (channels.shape[1] - height) // 2, (channels.shape[2] - width) // 2
    return np.ascontiguousarray(channels[:, top : top + height, left : left + width])
