"""The validation after training, on the windows and the back end of `segment`, into nnU-Net's own files."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from torch import Tensor, nn

from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.engines.torch_engine import TorchEngine
from nnunet_ext.inference.windows import Blender, Canvas
from nnunet_ext.inference.working_scale import working_scale
from nnunet_ext.models.card import ModelCard, describe
from nnunet_ext.models.checkpoints import LOGITS_FOLDER, VALIDATION_FOLDER
from nnunet_ext.models.model import Model
from nnunet_ext.objects.stored_logits import write_logits
from nnunet_ext.runtime.workers import in_order
from nnunet_ext.slides.geometry import Box
from nnunet_ext.storage.files import atomic_path
from nnunet_ext.trainers.freshness import REFERENCE_FOLDER, raw_folder

_CERTAIN_LOGIT = 30.0
# Fewer are predicted in torch before a network has been converted for OpenVINO.
PIXELS_WORTH_CONVERTING = 2**25


def has_rgb_images(trainer: nnUNetTrainer) -> bool:
    """Whether `segment` could read the dataset's images. Other data is left to nnU-Net's own validation."""
    is_flat = trainer.plans_manager.plans["image_reader_writer"] == "NaturalImage2DIO"
    return is_flat and len(trainer.configuration_manager.normalization_schemes) == 3


def validate(trainer: nnUNetTrainer, network: nn.Module, checkpoint: Path | None, save_probabilities: bool) -> None:
    """Predicts and scores the fold's validation cases. Under DDP the processes share them.

    `checkpoint` holds the weights of `network`, if a file does.
    """
    for name in (VALIDATION_FOLDER, LOGITS_FOLDER):
        (Path(trainer.output_folder) / name).mkdir(exist_ok=True)
    trainer.set_deep_supervision_enabled(False)
    _predict(trainer, network.eval(), checkpoint, save_probabilities)
    trainer.set_deep_supervision_enabled(True)
    if trainer.is_ddp:
        dist.barrier()
    if trainer.local_rank == 0:
        _summarise(trainer)


def _predict(trainer: nnUNetTrainer, network: nn.Module, checkpoint: Path | None, save_probabilities: bool) -> None:
    card = describe(
        trainer.plans_manager,
        trainer.configuration_manager.configuration,
        trainer.dataset_json,
        trainer.inference_allowed_mirroring_axes,
        type(trainer).__name__,
    )
    processes = dist.get_world_size() if trainer.is_ddp else 1
    names = trainer.do_split()[1][trainer.local_rank :: processes]
    cases = trainer.dataset_class(trainer.preprocessed_dataset_folder, names)
    if checkpoint and trainer.device.type == "cpu" and _is_worth_converting(trainer, cases, card):
        backend = Backend.for_model(Model(checkpoint.parent, card, [checkpoint]), trainer.device)
    else:
        engine = TorchEngine(network, trainer.device, scale=working_scale(card))
        backend = Backend.for_engines([engine], card.patch_size, trainer.device)
    blender = Blender(card, backend, card.prediction.mirror)
    trainer.print_to_log_file(f"Validating {len(names)} cases in {backend.engines[0].name}.")
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for (name, properties), logits in blender.each_logits(_prepared(blender, cases, name) for name in names):
            if writing:
                writing.result()
            writing = writer.submit(_write, trainer, name, logits.cpu(), properties, save_probabilities)
    if writing:
        writing.result()


def _is_worth_converting(trainer: nnUNetTrainer, cases: Any, card: ModelCard) -> bool:
    """Where there is a test set, the report needs the conversion anyway, and finds it done."""
    raw = raw_folder(trainer.plans_manager.dataset_name)
    return bool(raw and any(raw.glob("imagesTs/[!.]*"))) or _pixels_to_predict(cases, card) > PIXELS_WORTH_CONVERTING


def _pixels_to_predict(cases: Any, card: ModelCard) -> float:
    """Roughly, from the first case."""
    pixels = math.prod(cases.load_case(cases.identifiers[0])[0].shape[1:]) if cases.identifiers else 0
    passes = 2 ** len(card.mirror_axes) if card.prediction.mirror else 1
    return len(cases.identifiers) * pixels * passes / (1 - card.prediction.overlap) ** 2


def _prepared(blender: Blender, cases: Any, name: str) -> tuple[tuple[str, Any], Canvas]:
    data, _, _, properties = cases.load_case(name)
    channels = data[:][:, 0]
    whole = Box(0, 0, channels.shape[2], channels.shape[1])
    overlap = blender.card.prediction.overlap
    return (name, properties), blender.canvas(whole, whole, lambda box: channels[:, *box.within(whole)], overlap)


def _write(trainer: nnUNetTrainer, case: str, logits: Tensor, properties: Any, save_probabilities: bool) -> None:
    fold = Path(trainer.output_folder)
    export_prediction_from_logits(
        logits[:, None],
        properties,
        trainer.configuration_manager,
        trainer.plans_manager,
        trainer.dataset_json,
        str(fold / VALIDATION_FOLDER / case),
        save_probabilities,
        torch.get_num_threads(),
    )
    # Preprocessing cuts off black margins, which are background.
    whole = np.zeros((len(logits), *properties["shape_before_cropping"][1:]), np.float32)
    whole[0] = _CERTAIN_LOGIT
    _, rows, columns = properties["bbox_used_for_cropping"]
    whole[:, slice(*rows), slice(*columns)] = logits.numpy()
    write_logits(fold / LOGITS_FOLDER / f"{case}.png", whole)


def _summarise(trainer: nnUNetTrainer) -> None:
    """Writes nnU-Net's `summary.json`. Its own function for a folder starts processes, which take far longer."""
    folder = Path(trainer.output_folder) / VALIDATION_FOLDER
    references = Path(trainer.preprocessed_dataset_folder_base) / REFERENCE_FOLDER
    reader = trainer.plans_manager.image_reader_writer_class()
    labels, ignored = trainer.label_manager.foreground_labels, trainer.label_manager.ignore_label

    def of_case(file: Path) -> Any:
        return compute_metrics(str(references / file.name), str(file), reader, labels, ignored)

    cases = list(in_order(of_case, sorted(folder.glob(f"*{trainer.dataset_json['file_ending']}"))))
    keys = cases[0]["metrics"][labels[0]]
    means = {
        label: {key: np.nanmean([case["metrics"][label][key] for case in cases]) for key in keys} for label in labels
    }
    foreground = {key: np.mean([means[label][key] for label in labels]) for key in keys}
    for part in (*cases, means, foreground):
        recursive_fix_for_json_export(part)
    with atomic_path(folder / "summary.json") as partial:
        save_summary_json({"metric_per_case": cases, "mean": means, "foreground_mean": foreground}, str(partial))
    dice = foreground["Dice"]
    trainer.logger.log_summary("final_val/foreground_dice", dice)
    trainer.print_to_log_file("Mean Validation Dice: ", dice)
