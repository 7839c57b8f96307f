"""Results folders as stock nnU-Net leaves them, with weights whose output is known."""

import json

import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from PIL import Image

from tests.pyramids import GLASS, NORMAL, TUMOUR

STROMA = (200, 60, 60)


def architecture(norm):
    arguments = {
        "n_stages": 2,
        "features_per_stage": [4, 4],
        "conv_op": "torch.nn.modules.conv.Conv2d",
        "kernel_sizes": [[3, 3]] * 2,
        "strides": [[1, 1], [2, 2]],
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "conv_bias": True,
        "norm_op": norm,
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {},
    }
    kind = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    return {
        "network_class_name": kind,
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }


def paint_by_colour(network, colours):
    """Each pixel gets the class whose colour is nearest. Background's lies between glass and normal tissue."""
    centres = torch.tensor([np.mean([GLASS, NORMAL], axis=0).tolist(), *colours]) / 255
    for parameter in network.parameters():
        parameter.zero_()
    network.encoder.stages[0][0].convs[0].conv.weight[:3, :, 1, 1] = torch.eye(3)
    network.decoder.stages[0].convs[0].conv.weight[:3, 4:7, 1, 1] = torch.eye(3)
    network.decoder.seg_layers[0].weight[:, :3, 0, 0] = 40 * centres
    network.decoder.seg_layers[0].bias[:] = -20 * centres.square().sum(1)


def write_model(
    folder,
    folds=(0,),
    mpp=(1, 1),
    random=False,
    scheme="RGBTo01Normalization",
    names=("tumor",),
    description=None,
    seed=0,
    everywhere=False,
):
    """A `random` model has instance norm, so that its output depends on where each window lies.

    One that marks `everywhere` takes every pixel for its first class.
    """
    entry = architecture("torch.nn.modules.instancenorm.InstanceNorm2d" if random else None)
    resampling = {f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in ("data", "seg", "probabilities")}
    configuration = {
        "batch_size": 2,
        "patch_size": [64, 64],
        "spacing": [1, 1],
        "preprocessor_name": "DefaultPreprocessor",
        "normalization_schemes": [scheme] * 3,
        "use_mask_for_norm": [False] * 3,
        "architecture": entry,
        **resampling,
        **{f"{key}_kwargs": {} for key in resampling},
    }
    plans = {
        "dataset_name": folder.parent.name,
        "plans_name": "nnUNetPlans",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "configurations": {"2d": configuration},
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(3)},
    }
    description = description or {
        "channel_names": dict(enumerate("RGB")),
        "labels": {name: label for label, name in enumerate(["background", *names])},
        **({"nnunet_ext": {"format_version": 1, "mpp_x": mpp[0], "mpp_y": mpp[1]}} if mpp else {}),
    }
    log = {"train_losses": [np.float32(0.5), np.float32(0.2)], "mean_fg_dice": [np.float64(0.6), np.float64(0.8)]}
    log |= {"epoch_start_timestamps": [0, 100], "epoch_end_timestamps": [60, 160]}
    for fold in folds:
        torch.manual_seed(seed + fold)
        network = get_network_from_plans(*entry.values(), 3, 1 + len(names)).requires_grad_(False)
        if not random:
            paint_by_colour(network, [TUMOUR, STROMA][: len(names)])
        if everywhere:
            network.decoder.seg_layers[0].bias[1] = 1000
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": "nnUNetTrainer",
            "init_args": {"plans": plans, "configuration": "2d", "device": torch.device("cuda")},
            "inference_allowed_mirroring_axes": (0, 1),
            "logging": log,
        }
        (folder / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


def write_gland_model(folder):
    """A model with borders, which takes the second colour for them."""
    description = {
        "channel_names": dict(enumerate("RGB")),
        "labels": {"background": 0, "gland": 1, "border": 2},
        "nnunet_ext": {"mpp_x": 1, "mpp_y": 1, "settings": {"borders": True}},
    }
    return write_model(folder, names=("gland", "border"), description=description)


def stand_in(workspace, dataset_id=1, folds=(0, 1)):
    """A model that marks what is dark, filed as if it had been trained and validated on the dataset."""
    folder = workspace.model("nnUNetTrainer", "nnUNetPlans", dataset_id)
    write_model(folder, folds, description=workspace.description(dataset_id))
    for number in folds:
        validation = folder / f"fold_{number}" / "validation"
        validation.mkdir()
        cases = workspace.folds(dataset_id)[number]["val"]
        scored = [{"prediction_file": f"{case}.png", "reference_file": f"{case}.png"} for case in cases]
        (validation / "summary.json").write_text(json.dumps({"metric_per_case": scored}))
        for case in cases:
            image = np.asarray(Image.open(workspace.raw(dataset_id) / "imagesTr" / f"{case}_0000.png"))
            Image.fromarray((image[..., 0] == TUMOUR[0]).astype(np.uint8)).save(validation / f"{case}.png")
    return folder
