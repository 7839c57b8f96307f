"""A stream's planes against a plain blend of the whole slide, with and without a working scale."""

import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.normalization.default_normalization_schemes import ZScoreNormalization
from PIL import Image
from torch.nn import functional

from nnunet_ext.inference import streaming
from nnunet_ext.inference import windows as blending
from nnunet_ext.inference.backend import Backend
from nnunet_ext.inference.confidence import log_odds_and_peak, probabilities_of
from nnunet_ext.inference.normalizing import z_scored
from nnunet_ext.inference.streaming import Planes, SlideStream
from nnunet_ext.inference.window_batches import add_at_once, add_windows, cut_at_once, cut_windows
from nnunet_ext.inference.windows import Blender, WindowGrid, window_weights
from nnunet_ext.models.card import ModelCard
from nnunet_ext.slides.geometry import Box, Frame, Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.slides.sources.base import Source
from nnunet_ext.slides.tissue import Tissue

CPU = torch.device("cpu")
SIDE = 96


def card_of(labels=("gland", "border"), **others):
    return ModelCard(
        **{
            "name": "stand-in",
            "dataset": "none",
            "labels": {name: label for label, name in enumerate(["background", *labels])},
            "has_borders": "border" in labels,
            "mpp": (1, 1),
            "patch_size": (SIDE, SIDE),
            "normalization": ["RGBTo01Normalization"] * 3,
            "normalize_without_black": [False] * 3,
            "intensities": {channel: {} for channel in "012"},
            "mirror_axes": [],
            "architecture": {},
            "folds": ["0"],
        }
        | others
    )


class Engine:
    """Its logits depend on the whole window, so that a window that is missing or misplaced shows."""

    def __init__(self, scale, fails_after=None):
        self.scale, self.fails_after, self.windows = scale, fails_after, 0

    def __call__(self, windows):
        self.windows += len(windows)
        if self.fails_after and self.windows > self.fails_after:
            raise KeyboardInterrupt
        return 12 * (windows - windows[..., :1, :1] / 2)


class Pixels(Source):
    def __init__(self, pixels):
        self.pixels, self.sizes, self.downsamples, self.resolution = pixels, [pixels.shape[1::-1]], {0: 1.0}, None

    def read(self, level, box):
        return self.pixels[box.top : box.bottom, box.left : box.right]


def noise(height, width):
    coarse = np.random.default_rng(0).integers(1, 256, (height // 9, width // 9, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def streamed(folder, pixels, engine, block_size, tissue=None, device=CPU):
    slide, frame = Slide(folder, source=Pixels(pixels)), Frame(*pixels.shape[1::-1], 1, 1)
    mask = np.ones(pixels.shape[:2], bool) if tissue is None else tissue
    planes, blender = (
        Planes.inside(folder, frame.box, 0, False),
        Blender(card_of(), Backend([engine], device, 7), False),
    )
    found = Tissue(frame, pixels, mask, Resolution(30, 30))
    progress = SlideStream(slide, frame, found, blender, planes, folder, 0.25, block_size).run(False)
    return planes.labels.pixels(frame.box), planes.confidence.pixels(frame.box), progress.windows


def plain_blend(pixels, scale):
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, -height % scale), (0, -width % scale), (0, 0)), "edge")
    image = torch.tensor(np.asarray(Image.fromarray(padded).reduce(scale))).permute(2, 0, 1) / 255
    whole, side = Box(0, 0, image.shape[2], image.shape[1]), SIDE // scale
    sums, total, weights = torch.zeros_like(image), torch.zeros_like(image[0]), window_weights(side, side, 0.25, CPU)
    for window in WindowGrid.over(whole, (side, side), 0.25).starting_in(whole):
        sums[:, *window.within(whole)] += Engine(scale)(image[None, :, *window.within(whole)])[0] * weights
        total[window.within(whole)] += weights
    return functional.interpolate((sums / total)[None], scale_factor=scale, mode="bilinear")[0, :, :height, :width]


# Windows start on the first pixel of a block in the first two. The third has blocks of one working pixel.
@pytest.mark.parametrize(("scale", "size"), [(1, (608, 1120)), (2, (1120, 1119)), (3, (1537, 1538))])
def test_blocks_give_the_blend_of_the_whole_slide(tmp_path, scale, size):
    pixels = noise(*size)
    labels, confidence, _ = streamed(tmp_path, pixels, Engine(scale), 512)
    wanted = plain_blend(pixels, scale)
    # Either label of a tie is right.
    assert (wanted.amax(0) - wanted.gather(0, torch.tensor(labels).long()[None])).max() < 1e-3
    log_odds = (torch.logaddexp(wanted[1], wanted[2]) - wanted[0]).numpy()
    assert np.abs((confidence - 128.0) / 8 - log_odds)[labels > 0].max() < 0.063 and not confidence[labels == 0].any()
    image = Blender(card_of(), Backend([Engine(scale)], CPU, 7), False).image_logits(pixels, 0.25)
    assert torch.allclose(image, wanted, atol=1e-3)


def test_glass_is_background_and_a_stopped_run_ends_the_same(tmp_path, monkeypatch):
    # Blocks are then recorded as soon as they are predicted.
    monkeypatch.setattr(streaming, "_MAX_WRITERS", 1)
    pixels, tissue = noise(3100, 1100), np.ones((3100, 1100), bool)
    tissue[:1500, 900:] = tissue[2000:2500, :700] = False
    labels, confidence, windows = streamed(tmp_path / "whole", pixels, Engine(2), 512, tissue)
    assert not labels[~tissue].any() and (labels[tissue] > 0).mean() > 0.5
    with pytest.raises(KeyboardInterrupt):
        streamed(tmp_path / "stopped", pixels, Engine(2, fails_after=windows - 1), 512, tissue)
    again = streamed(tmp_path / "stopped", pixels, engine := Engine(2), 512, tissue)
    assert np.array_equal(again[0], labels) and np.array_equal(again[1], confidence)
    assert again[2] == windows > engine.windows


def test_the_gpus_code_gives_the_same_planes_on_the_processor(tmp_path, monkeypatch):
    pixels, tissue = noise(300, 1200), np.ones((300, 1200), bool)
    tissue[:200, 800:] = False
    wanted = streamed(tmp_path / "numpy", pixels, Engine(2), 512, tissue)
    monkeypatch.setattr(blending, "array_of", lambda tensor: tensor)
    monkeypatch.setattr(blending, "cut_windows", cut_at_once)
    monkeypatch.setattr(blending, "add_windows", add_at_once)
    found = streamed(tmp_path / "torch", pixels, Engine(2), 512, tissue)
    assert (wanted[0] != found[0]).mean() < 2e-4 and (wanted[1] != found[1]).mean() < 1e-3


def test_floats_are_shrunk_as_bytes_are():
    pixels, whole = noise(101, 131), Box(0, 0, 131, 101)
    blender, channels = Blender(card_of(), Backend([Engine(2)], CPU, 7), False), np.moveaxis(pixels, 2, 0)
    canvas = blender.canvas(whole, whole, lambda _: channels / np.float32(255), 0.25)
    assert torch.allclose(dict(blender.each_logits([(0, canvas)]))[0], blender.image_logits(pixels, 0.25), atol=0.05)


def test_black_margins_are_background_and_take_nothing_from_the_image():
    pixels = np.zeros((70, 200, 3), np.uint8)
    pixels[10:, 20:] = (10, 200, 10)
    logits = Blender(card_of(), Backend([Engine(2)], CPU, 7), False).image_logits(pixels, 0.25)
    assert np.array_equal(logits.argmax(0), pixels.any(2))
    assert torch.allclose(logits[:, 10:, 20:], logits[:, 40:41, 100:101], atol=1e-4)


def test_numbers_that_are_not_finite_are_refused():
    blender = Blender(card_of(), Backend([lambda windows: windows * torch.nan], CPU, 7), False)
    with pytest.raises(Exception, match="not finite"):
        blender.image_logits(noise(100, 100), 0.25)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.5, 0.8])
def test_the_gpus_batches_equal_the_processors_loop(overlap):
    area = Box(5, 9, 61, 47)
    windows = WindowGrid.over(area, (12, 16), overlap).starting_in(Box(0, 0, 99, 99))[3:-2]
    pixels = torch.randint(256, (area.height, area.width, 3), dtype=torch.uint8)
    assert torch.equal(cut_at_once(pixels, area, windows), cut_windows(pixels, area, windows))
    values, weights, sums = torch.randn(len(windows), 2, 12, 16), torch.rand(12, 16), torch.zeros(2, 3, 47, 61)
    add_at_once(sums[0], area, windows, values, weights)
    add_windows(sums[1], area, windows, values, weights)
    assert torch.allclose(*sums, atol=1e-5) and sums.any()


def test_the_gpus_z_score_is_nnunets():
    windows = torch.randint(256, (2, 9, 8, 3), dtype=torch.uint8)
    windows[1, ..., 2] = 77
    for window, channel in np.ndindex(2, 3):
        wanted = ZScoreNormalization(False, {}).run(windows[window, ..., channel].float().numpy())
        assert np.allclose(z_scored(windows)[window, ..., channel], wanted, atol=1e-5)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("labels", [("a",), ("a", "border"), ("a", "b"), ("a", "b", "border", "border of b")])
def test_confidence_is_the_softmax_of_a_class_with_its_border(library, labels):
    card, logits = card_of(labels), 2 * torch.randn(1 + len(labels), 9, 9, generator=torch.Generator().manual_seed(0))
    wanted, classes = logits.softmax(0), len(card.classes)
    if card.has_borders:
        wanted[1:classes] += wanted[classes:]
    planes = library.asarray(logits + 500)
    outputs = card.segmenter(None).labels(planes, library)[1]
    log_odds, peak = log_odds_and_peak(planes, outputs, card)
    own = wanted.gather(0, torch.as_tensor(outputs).long().clamp_min(1)[None])[0]
    assert np.allclose(probabilities_of(planes, card), wanted[:classes], atol=1e-4)
    assert np.allclose(log_odds, own.logit(), atol=0.01) and abs(float(peak) - wanted[1:classes].max()) < 1e-4
