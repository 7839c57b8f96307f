"""Flags from an encoder's features, with a small random encoder and drawn tissue."""

import json
import math
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import nnunet_ext
from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.datasets.raw import RawDataset
from nnunet_ext.errors import FileError
from nnunet_ext.inference import feature_fitting, streaming
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.engines import choice
from nnunet_ext.inference.export import export_model
from nnunet_ext.inference.features import stained_cells
from nnunet_ext.models.carried import drop_fold_file
from nnunet_ext.models.model import load_model
from nnunet_ext.models.training_features import Spread, TrainingFeatures
from nnunet_ext.models.training_images import training_images
from tests import warm
from tests.encoders import tiny_convnext
from tests.pyramids import square, write_pyramid
from tests.workspace import Workspace

TRAINER, CPU = "nnUNetTrainerPretrained", torch.device("cpu")
FEATURES = "fold_0/features.safetensors"


def tissue(seed, height=256, width=256):
    return synthetic_tissue(height, width, np.random.default_rng(seed))[0]


def scrambled(pixels):
    """Another texture in exactly the same colours."""
    return np.random.default_rng(0).permutation(pixels.reshape(-1, 3)).reshape(pixels.shape)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("familiarity"))
    source = workspace.root / "source"
    for kind in ("images", "masks"):
        (source / kind).mkdir(parents=True)
    for number in range(15):
        image, mask = synthetic_tissue(160, 160, np.random.default_rng(number))
        Image.fromarray(image).save(source / "images" / f"Miller{number}.png")
        Image.fromarray(mask * 255).save(source / "masks" / f"Miller{number}.png")
    workspace.ext("convert", "patches", source, "-d", 1, "--mpp", 1)
    torch.manual_seed(0)
    settings = (*tiny_convnext(workspace.root)[0], "patch_size=64", "network.scale=1", "epochs=1")
    with pytest.MonkeyPatch.context() as patch:
        warm.use(patch)
        workspace.plan("pretrained-cpu", *settings)
    trainer = workspace.trainer(TRAINER)
    with workspace.activated():
        trainer.run_training()
        trainer.perform_actual_validation()
    return workspace


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained.model(TRAINER, "tiny"), tmp_path / "model")


def segmented(folder, model, pictures, **options):
    for name, (pixels, mpp) in pictures.items():
        if not (folder / "slides" / f"{name}.tif").exists():
            write_pyramid(folder / "slides" / f"{name}.tif", pixels, mpp=mpp, downsamples=[1])
    options = {"output": folder / "out", "exact": True, "workers": 1, "threshold": 0.99} | options
    return nnunet_ext.segment([folder / "slides" / f"{name}.tif" for name in pictures], model, **options)


def test_other_tissue_is_flagged_with_a_figure_and_advice(model, tmp_path):
    partly = tissue(101, 256, 384)
    partly[:, 288:] = scrambled(partly[:, 288:])
    pictures = {
        "alike": (tissue(100), 1),
        "other": (scrambled(tissue(100)), 1),
        "partly": (partly, 1),
    }
    found = segmented(tmp_path, model, pictures)
    flags, figures = ({name: each[key] for name, each in found.summaries.items()} for key in ("flags", "familiarity"))
    assert not flags["alike"] and figures["alike"]["magnification"] == pytest.approx(1, abs=0.25)
    assert "stain" not in flags["other"] and "run --from" in flags["other"]["unfamiliar"]
    assert f"unfamiliarity is {figures['other']['distance']:.2f}" in flags["other"]["unfamiliar"]
    assert list(flags["partly"]) == ["partly_unfamiliar"] and figures["partly"]["farthest"][0] > 288
    column = found.results.slides.set_index("slide")["unfamiliarity"]
    assert column["alike"] < 1 < column["other"]


def test_tissue_that_looks_shrunk_is_flagged_with_the_resolution_that_it_suggests(model, tmp_path):
    # A random encoder cannot tell scales apart, so its features are moved to where shrinking would take them.
    stored = TrainingFeatures.read(model / FEATURES)
    step = stored.magnification / (stored.magnification @ stored.magnification)
    replace(stored, mean=stored.mean + math.log(8) * step).save(model / FEATURES)
    summary = segmented(tmp_path, model, {"s": (tissue(100), 1)}).summaries["s"]
    words = re.search(
        r"shrunk .* about ([\d.]+),.* at 1 um/px and looks like ([\d.]+) um", summary["flags"]["resolution"]
    )
    assert [float(word) for word in words.groups()] == pytest.approx([8, 8], rel=0.3)


def test_the_fit_recovers_a_scale_and_sets_its_limit_on_patients_that_it_left_out():
    random = np.random.default_rng(0)
    patients, zooms = np.repeat(np.arange(8), 30), np.log(np.tile([1, 1, 1, 1, 1 / 4, 4], 40))
    # Each patient has a feature of their own, so only a fit without them finds them far off.
    features = np.column_stack([10 * np.eye(8)[patients], zooms + 3]) + random.normal(0, 0.1, (240, 9))
    sample = feature_fitting._Sample(np.stack([features] * 2), np.zeros((2, 240)), 8, patients, zooms, zooms == 0)
    fitted = sample.fitted(patients, "")
    centred = features - fitted.mean
    assert centred @ fitted.magnification == pytest.approx(zooms, abs=0.4)
    assert math.exp(fitted.usual.distance.mean) > 10 * np.linalg.norm(centred[:, :8] @ fitted.whitening, axis=1).max()


def test_each_region_is_judged_by_itself_however_small(model, tmp_path):
    pixels = tissue(101, 256, 512)
    pixels[:, 384:] = scrambled(pixels[:, 384:])
    places = {"usual": (10, 10, 230), "odd": (400, 20, 100), "tiny": (445, 200, 4)}
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [square(*at)]}, "properties": {"name": name}}
        for name, at in places.items()
    ]
    (tmp_path / "regions").mkdir()
    (tmp_path / "regions" / "s.geojson").write_text(json.dumps(features))
    found = segmented(tmp_path, model, {"s": (pixels, 1)}, regions=tmp_path / "regions")
    by_region = found.results.regions.set_index("region")["unfamiliarity"]
    assert by_region["usual"] < 1 < min(by_region["odd"], by_region["tiny"])
    sentence = found.summaries["s"]["flags"]["partly_unfamiliar"]
    assert "2 of its 3 regions" in sentence and "odd (" in sentence and "usual" not in sentence


def test_the_figures_depend_on_neither_blocks_nor_an_interruption(model, tmp_path, monkeypatch):
    pictures = {"s": (np.tile(tissue(100, 64), (1, 5, 1)), 1)}
    wanted = segmented(tmp_path, model, pictures, output=tmp_path / "whole").summaries["s"]["familiarity"]
    write = streaming.write_json

    def interrupted(path, content):
        write(path, content)
        if path.name == streaming.PROGRESS_FILE:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(streaming, "write_json", interrupted)
        segmented(tmp_path, model, pictures, block_size=512)
    found = segmented(tmp_path, model, pictures, block_size=512, batch_size=3).summaries["s"]["familiarity"]
    # Windows of 64 pixels, at most 48 apart.
    assert found["windows"] == wanted["windows"] == math.ceil((1280 - 64) / 48) + 1
    assert found["distance"] == pytest.approx(wanted["distance"], abs=0.011)


def test_a_model_that_gains_features_gives_what_a_clean_run_does_and_so_does_its_export(trained, model, tmp_path):
    pictures, stored = {"s": (scrambled(tissue(100, 128, 128)), 1)}, (model / FEATURES).read_bytes()
    drop_fold_file(model / FEATURES)
    assert segmented(tmp_path, model, pictures).summaries["s"]["familiarity"] is None
    assert "another organ may pass" in (tmp_path / "out" / "index.html").read_text()

    images = training_images(RawDataset(trained.raw()), trained.folds()[0]["train"])
    feature_fitting.describe_features(model / "fold_0", images, CPU)
    assert (model / FEATURES).read_bytes() == stored and b"iller" not in stored
    later = segmented(tmp_path, model, pictures).summaries["s"]
    export_model(load_model(model), tmp_path / "exported", onnx=False)
    clean = segmented(tmp_path, tmp_path / "exported", pictures, output=tmp_path / "clean").summaries["s"]
    assert "unfamiliar" in later["flags"] and later["familiarity"] == clean["familiarity"]

    feature_fitting.describe_features(model / "fold_0", [image._replace(patient="one") for image in images], CPU)
    assert not (model / FEATURES).exists()


def test_limits_hold_for_the_larger_windows_of_a_student(trained, model):
    windows = torch.tensor(np.stack([tissue(seed, 160, 160)[:128, :128] for seed in range(100, 112)]))

    def distance_over_usual():
        loaded = load_model(model)
        figures = Backend.for_model(loaded, CPU, exact=True).run(windows.permute(0, 3, 1, 2), ()).figures
        return math.exp(figures[:, 0].median() - loaded.card.features.distance.mean)

    with_small_windows = distance_over_usual()
    images = training_images(RawDataset(trained.raw()), trained.folds()[0]["train"])
    feature_fitting.describe_features(model / "fold_0", images, CPU, (128, 128))
    assert with_small_windows < 0.75 < distance_over_usual() < 1.3


def test_an_ensemble_takes_the_mean_of_the_folds_that_have_features(model):
    windows = torch.tensor(tissue(100, 64, 64)).permute(2, 0, 1)[None]
    for fold in (1, 2):
        shutil.copytree(model / "fold_0", model / f"fold_{fold}")
    drop_fold_file(model / "fold_1" / "features.safetensors")
    file = model / "fold_2" / "features.safetensors"
    stored = TrainingFeatures.read(file)
    replace(stored, whitening=4 * stored.whitening).save(file)
    one, three = (Backend.for_model(load_model(model, folds), CPU, exact=True) for folds in ([0], []))
    alone, together = one.run(windows, ()).figures[0], three.run(windows, (0, 1)).figures[0]
    assert (together - alone).tolist() == pytest.approx([math.log(2), 0], abs=1e-4)


def test_features_of_other_weights_are_not_used_and_damaged_ones_are_named(model):
    checkpoint = torch.load(model / "fold_0" / "checkpoint_final.pth", weights_only=False)
    checkpoint["network_weights"] = {key: value * 2 for key, value in checkpoint["network_weights"].items()}
    torch.save(checkpoint, model / "fold_0" / "checkpoint_final.pth")
    assert load_model(model).card.features is None and feature_fitting.lacks_features(model / "fold_0")
    (model / FEATURES).write_bytes((model / FEATURES).read_bytes()[:-9])
    with pytest.raises(FileError, match=r"features\.safetensors.* is damaged"):
        load_model(model)


def test_glass_and_what_lies_beside_padding_do_not_count():
    window = torch.tensor([0.8, 0.4, 0.7]).view(1, 3, 1, 1).repeat(1, 1, 16, 80)
    window[..., :16], window[..., 64:] = 0.95, 0
    assert stained_cells(window, (1, 5)).flatten().tolist() == [0, 1, 1, 0, 0]


def test_the_limit_is_students_prediction_interval():
    values = np.array([1.0, 2.0, 4.0, 3.0, 7.0])
    spread = Spread.of(values, np.arange(5), patients=5)
    wanted = stats.t.ppf(0.98, 4, values.mean(), values.std(ddof=1) * math.sqrt(1.2))
    assert spread.mean + spread.reach(1, 0.98) == pytest.approx(wanted)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
def test_the_fast_engines_give_nearly_the_exact_figures(model, device):
    windows = torch.tensor(np.stack([tissue(100, 64, 64), scrambled(tissue(100, 64, 64))])).permute(0, 3, 1, 2)
    fast = Backend.for_model(load_model(model), torch.device(device))
    assert device == "cuda" or not choice.has_openvino() or fast.engines[0].name.startswith("OpenVINO")
    wanted = Backend.for_model(load_model(model), CPU, exact=True).run(windows, ()).figures
    assert torch.allclose(fast.run(windows, ()).figures.cpu(), wanted, atol=0.15)
