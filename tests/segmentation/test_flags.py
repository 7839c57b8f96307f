import json
import re

import numpy as np
import pytest
from PIL import Image, ImageFilter

import nnunet_ext
from dataset_conversion.synthetic import synthetic_tissue
from nnunet_ext.slides.appearance import UsualAppearance, appearance_of, patches_of
from nnunet_ext.slides.geometry import Box
from tests.pyramids import square, write_pyramid
from tests.stand_ins import write_model
from tests.workspace import load


def tissue(seed, side=256):
    return synthetic_tissue(side, side, np.random.default_rng(seed))[0]


def test_a_model_keeps_its_colours_and_flags_slides_unlike_its_training_images(workspace):
    source, slides = workspace.root / "source", workspace.root / "slides"
    for number in range(10):
        write_pyramid(source / f"s{number}.tif", tissue(number), mpp=1, downsamples=[1])
        properties = {"classification": {"name": "Gland", "color": [200, 0, 17]}}
        geometry = {"type": "Polygon", "coordinates": [square(20, 20, 200)]}
        (source / f"s{number}.geojson").write_text(json.dumps({"geometry": geometry, "properties": properties}))
    workspace.ext("convert", "slides", source, "-d", 1, "--mpp", 1, "--tile", 128, "--label", "Gland=1", "--workers", 1)
    workspace.plan("htnet-cpu", "network.width=4")
    trainer = workspace.trainer()
    with workspace.activated():
        trainer.run_training()
        trainer.perform_actual_validation()

    unseen = Image.fromarray(tissue(99))
    pictures = {
        "alike": (unseen, 1),
        "blurred": (unseen.filter(ImageFilter.GaussianBlur(2)), 1),
        "faded": (unseen.point(lambda value: 255 - 0.35 * (255 - value)), 1),
        "misread": (unseen, 0.4),
        "coarse": (unseen.reduce(2), 2),
    }
    for name, (picture, mpp) in pictures.items():
        write_pyramid(slides / f"{name}.tif", np.asarray(picture), mpp=mpp, downsamples=[1])
    model, output = workspace.model("nnUNetTrainerHTNet", "tiny"), workspace.root / "out"
    text = workspace.ext("segment", slides, "-m", model, "-o", output, "--exact", "--workers", 1, "--threshold", 0.01)
    flags = nnunet_ext.open_results(output).slides.set_index("slide")["flags"]
    assert flags["alike"] == "" and "sharpness" in flags["blurred"] and "stain" in flags["faded"]
    assert flags["misread"] and "resolution" in flags["coarse"]
    assert re.search(
        r"paler than .*: its optical density is 0\.[23]\d times theirs, .* is 0\.\d\d to 1\.\d\d times",
        " ".join(text.split()),
    )
    assert "faded ⚠" in (output / "index.html").read_text()
    (feature, *_) = load(output / "alike" / "outlines.geojson")["features"]
    assert feature["properties"]["classification"] == {"name": "Gland", "color": [200, 0, 17]}


@pytest.mark.parametrize("random", [False, True])
def test_folds_that_disagree_are_flagged_at_any_block_size(workspace, random):
    slide = write_pyramid(workspace.root / "s.tif", tissue(0, 600), mpp=1, downsamples=[1])
    model = write_model(workspace.root / "m", (0, 1, 2), random=random)
    first, second = (
        nnunet_ext.segment(slide, model, workspace.root / f"out{size}", exact=True, block_size=size).summaries["s"]
        for size in (512, 2048)
    )
    assert first["fold_disagreement"] == pytest.approx(second["fold_disagreement"], abs=1e-4)
    assert list(first["flags"]) == ["disagreement"] * random and (first["fold_disagreement"] > 0) == random


def test_glas_images_of_other_patients_are_rarely_flagged(real_data):
    def appearance(path):
        pixels = np.asarray(Image.open(path).convert("RGB"))
        whole = Box(0, 0, pixels.shape[1], pixels.shape[0])
        return appearance_of(pixels[box.within(whole)] for box in patches_of(whole))

    rows = [line.split(",") for line in (real_data / "glas" / "Grade.csv").read_text().splitlines()[1:]]
    by_parity = [
        [appearance(real_data / "glas" / f"{row[0]}.png") for row in rows if int(row[1]) % 2 == odd] for odd in (0, 1)
    ]
    usual = UsualAppearance.of(by_parity[1])
    assert np.mean([bool(usual.departures(each)) for each in by_parity[0]]) < 0.2


def test_a_finding_says_which_way_a_slide_differs_and_never_equals_its_limit():
    def finding(colour):
        usual = appearance_of([np.full((64, 64, 3), (190, 130, 190), np.uint8)])
        ranges = {"red_to_green": (usual["red_to_green"] - 0.2, usual["red_to_green"] + 0.2)}
        (departure,) = UsualAppearance(ranges=ranges).departures(
            appearance_of([np.full((64, 64, 3), colour, np.uint8)])
        )
        return departure.finding

    assert finding((150, 130, 200)).startswith("It is bluer") and finding((230, 130, 180)).startswith("It is pinker")
    appearance = appearance_of([np.full((64, 64, 3), 128, np.uint8) - np.uint8([0, 40, 0])]) | {
        "density": np.log(1.402)
    }
    (departure,) = UsualAppearance(ranges={"density": (-np.log(1.4), np.log(1.4))}).departures(appearance)
    assert departure.finding.endswith("is 1.402 times theirs, and the usual range is 0.714 to 1.400 times.")
