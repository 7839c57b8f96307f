"""Every trainer through nnU-Net's own set-up, training loop, predictor and model commands."""

import http.server
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from PIL import Image

from nnunet_ext.networks import DinoUNet
from nnunet_ext.trainers.catalogue import TRAINERS
from tests.encoders import DINOV2, TINY_DINOV3, stand_in_weights, tiny_convnext
from tests.workspace import checkpoint, load, same_weights

DINO = "nnUNetTrainerDinoNestedUNet"


@pytest.fixture
def encoder(tmp_path):
    """The settings that name a weights file, and what it holds."""
    state = stand_in_weights()
    torch.save(state, tmp_path / "encoder.pth")
    return (*TINY_DINOV3, f"network.encoder_weights={tmp_path / 'encoder.pth'}"), state


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.slow(warm=True)
def test_learns_a_batch_on_stock_plans(prepared, name):
    trainer = prepared.trainer(name, "nnUNetPlans")
    trainer.initialize()
    # Past any warm-up.
    trainer.current_epoch = trainer.num_epochs // 10
    data = torch.rand(2, 3, 80, 80, generator=torch.Generator().manual_seed(0)) / 4
    data[..., :40] += 0.7
    target = (data[:, :1] > 0.5).long()
    if name == "nnUNetTrainerStock":
        target = [target[..., :: 2**scale, :: 2**scale] for scale in range(4)]
    first, *_, last = (trainer.train_step({"data": data, "target": target})["loss"] for _ in range(3))
    assert last < first - 0.001


def stop_at_second_epoch(trainer):
    if trainer.current_epoch:
        raise KeyboardInterrupt
    type(trainer).on_train_epoch_start(trainer)


@pytest.mark.parametrize("name", TRAINERS)
def test_trains_resumes_and_predicts(prepared, encoder, name, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    settings = tiny_convnext(prepared.root)[0] if "Pretrained" in name else encoder[0] if "Dino" in name else ()
    prepared.plan(f"{TRAINERS[name].default_recipe}-cpu", *settings)
    first = prepared.trainer(name)
    first.on_train_epoch_start = partial(stop_at_second_epoch, first)
    with pytest.raises(KeyboardInterrupt):
        first.run_training()
    # Resuming and predicting need nothing but the checkpoint.
    (prepared.root / "encoder.pth").unlink()
    second = prepared.trainer(name, resume=True)
    assert second.current_epoch == 1
    second.run_training()

    predictor = nnUNetPredictor(device=torch.device("cpu"), use_mirroring=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(second.output_folder_base, (0,))
    image = torch.rand(3, 1, 32, 32)
    second.set_deep_supervision_enabled(False)
    expected = second.network.eval()(image[None, :, 0])[0]
    assert torch.allclose(
        predictor.predict_logits_from_preprocessed_data(image)[:, 0].float(), expected, atol=0.05, rtol=0.05
    )


@pytest.mark.parametrize("resume", [False, True])
def test_the_encoder_is_pretrained_and_stays_so(prepared, encoder, resume):
    settings, state = encoder
    prepared.plan("dino-nestedunet-cpu", *settings)
    trainer = prepared.trainer(DINO, resume=resume)
    step, steps = trainer.train_step, []

    def checked_step(batch):
        vit = trainer.network.encoder.vit
        assert same_weights(vit.model.state_dict(), state)
        assert trainer.network.training and not any(module.training for module in vit.modules())
        optimised = {id(parameter) for group in trainer.optimizer.param_groups for parameter in group["params"]}
        assert optimised.isdisjoint(map(id, vit.parameters()))
        steps.append(step(batch))
        return steps[-1]

    trainer.train_step = checked_step
    trainer.run_training()
    saved = checkpoint(trainer.fold_folder / "checkpoint_final.pth")["network_weights"]
    assert len(steps) == 4
    assert same_weights({key: saved[f"encoder.vit.model.{key}"] for key in state}, state)


def test_real_dinov2_weights_load_as_timm_loads_them():
    try:
        reference = timm.create_model(DINOV2, pretrained=True)
    except LocalEntryNotFoundError as error:
        pytest.skip(f"DINOv2 cannot be fetched here: {error}")
    network = DinoUNet(3, 2, encoder=DINOV2)
    network.load_pretrained()
    assert same_weights(network.encoder.vit.model.state_dict(), reference.state_dict())


class Gate(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("hub_is_up", [True, False])
def test_a_gated_or_unreachable_hub_stops_the_run(prepared, hub_is_up):
    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as hub:
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(prepared.root / "cache")}
        if hub_is_up:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        else:
            hub.server_close()
        text = prepared.run_fresh(
            "nnUNetv2_train", 1, "2d", 0, "-tr", DINO, "-device", "cpu", succeeds=False, **variables
        )
        if hub_is_up:
            hub.shutdown()
    assert "hf auth login" in text and "network.encoder_weights" in text and "Traceback" not in text
    assert not list(prepared.root.rglob("checkpoint*"))


def test_the_histology_network_is_the_planned_one_with_batch_norm(prepared):
    planned = load(prepared.preprocessed() / "nnUNetPlans.json")["configurations"]["2d"]
    used = prepared.trainer("nnUNetTrainerHistology", "nnUNetPlans").configuration_manager.configuration
    planned["architecture"]["arch_kwargs"]["norm_op"] = "torch.nn.modules.batchnorm.BatchNorm2d"
    assert used == planned
    assert "patch_size=[40, 40]" in prepared.refusal("plan", "-d", 1, "--recipe", "histology", "--set", "patch_size=35")


@pytest.mark.slow
def test_best_configuration_ensemble_and_model_zip(prepared, encoder):
    prepared.plan(
        "dino-nestedunet-cpu", *encoder[0], "patch_size=64", "prediction.overlap=0.5", "prediction.mirror=true"
    )
    prepared.plan("wnet-cpu", "patch_size=80")
    names = (DINO, "nnUNetTrainerWNet")
    for name in names:
        trainer = prepared.trainer(name)
        # The model zip includes the plot.
        del trainer.logger.plot_progress_png
        trainer.run_training()
        with prepared.activated():
            trainer.perform_actual_validation(save_probabilities=True)
    validations = [prepared.model(name, "tiny") / "fold_0" / "validation" for name in names]

    prepared.run("nnUNetv2_find_best_configuration", 1, "-c", "2d", "-p", "tiny", "-tr", *names, "-f", 0, "-np", 1)
    assert len(load(validations[0].parents[2] / "inference_information.json")["all_results"]) == 3

    # nnUNetv2_predict leaves these two files beside its output, and validation does not.
    for name in ("plans.json", "dataset.json"):
        shutil.copy(validations[0].parents[1] / name, validations[0])
    prepared.run("nnUNetv2_ensemble", "-i", *validations, "-o", "both", "-np", 1)
    case = prepared.folds()[0]["val"][0]
    summed = sum(np.load(folder / f"{case}.npz")["probabilities"] for folder in validations)
    assert np.mean(np.asarray(Image.open(prepared.root / "both" / f"{case}.png")) == summed.argmax(0)[0]) > 0.999

    model = ("-c", "2d", "-tr", DINO, "-p", "tiny", "-f", 0)
    validated = np.asarray(Image.open(validations[0] / f"{case}.png"))
    prepared.run("nnUNetv2_export_model_to_zip", "-d", 1, "-o", "model.zip", *model)
    shutil.rmtree(prepared.root / "results")
    (prepared.root / "encoder.pth").unlink()
    prepared.run("nnUNetv2_install_pretrained_model_from_zip", "model.zip")
    where = ("-i", prepared.raw() / "imagesTr", "-o", "out", "-npp", 0, "-nps", 0, "-device", "cpu")
    prepared.run_fresh(
        "nnUNetv2_predict", "-d", 1, *model, *where, HF_HUB_OFFLINE="1", HF_HOME=str(prepared.root / "empty")
    )
    assert np.mean(np.asarray(Image.open(prepared.root / "out" / f"{case}.png")) == validated) > 0.999
