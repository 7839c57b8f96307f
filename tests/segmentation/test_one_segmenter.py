"""`segment`, `load_model`, reports and DANet's nuclei make the same objects of the same logits."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import ndimage

import nnunet_ext
from nnunet_ext.classification.nuclei import NucleiMasks
from nnunet_ext.datasets.format import data_hash
from nnunet_ext.models.chosen_cleanup import ChosenCleanup, weight_stamps
from nnunet_ext.models.model import load_model
from nnunet_ext.objects.cleanup import ClassCleanup, Cleanup
from nnunet_ext.objects.stored_logits import write_logits
from nnunet_ext.slides.geometry import Resolution
from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.tables import read_table
from tests.pyramids import GLASS, NORMAL, TUMOUR, painted_slide, square, write_geojson, write_pyramid
from tests.stand_ins import STROMA, stand_in, write_gland_model, write_model
from tests.workspace import load

# The stand-in takes DUST for its first class, and FAINT for it with a probability of about 0.6.
DUST, FAINT = (60, 60, 60), (160, 116, 185)


def scene(seed):
    """An image of tissue on glass, and the mask that every step of the clean-up together must make of it."""
    image, expected = painted_slide([], (400, 320), 90, seed), np.zeros((320, 400), np.uint8)
    # Two glands touch with their borders. A line of one pixel parts them.
    for left in (100, 140):
        image[100:140, left : left + 40] = STROMA
        image[104:136, left + 4 : left + 36] = TUMOUR
    expected[100:140, 100:180], expected[100:140, 139] = 1, 0
    # A hole of 25 pixels is filled, and one of 49 is not.
    image[110:115, 110:115] = image[110:117, 150:157] = NORMAL
    expected[110:117, 150:157] = 0
    # An object of 36 pixels is a speck, and one of 64 is not.
    image[170:176, 100:106] = image[170:178, 130:138] = TUMOUR
    expected[170:178, 130:138] = 1
    image[170:200, 220:250], image[16:32, 16:32] = FAINT, DUST
    return image, expected


def validate_by_colour(workspace, model):
    """Writes what validation would, from the stand-in's rule: the nearer a colour, the higher its logit."""
    fold, cases = model / "fold_0", workspace.folds()[0]["val"]
    centres = np.array([np.mean([GLASS, NORMAL], axis=0), TUMOUR, STROMA])[:, None, None]
    for folder in ("validation", "validation_logits"):
        (fold / folder).mkdir()
    for case in cases:
        image = np.asarray(Image.open(workspace.raw() / "imagesTr" / f"{case}_0000.png"))
        logits = (-20 * np.square((image - centres) / 255).sum(-1)).astype(np.float32)
        Image.fromarray(logits.argmax(0).astype(np.uint8)).save(fold / "validation" / f"{case}.png")
        write_logits(fold / "validation_logits" / f"{case}.png", logits)
    listed = [{"prediction_file": f"{case}.png"} for case in cases]
    (fold / "validation" / "summary.json").write_text(json.dumps({"metric_per_case": listed}))
    (fold / "training.json").write_text(json.dumps({"prediction": {"overlap": 0.25}}))


def errors_in_report(model):
    rows = read_table(model.parent / "report" / "cases.csv")
    return {
        (row["set"], int(row["tp"]), int(row["fp"]), int(row["fn"])) for row in rows if row["class"] != "background"
    }


def test_segment_predict_the_report_and_the_nuclei_give_one_mask(workspace):
    source = workspace.root / "source"
    for seed in range(5):
        for kind, pixels in zip(("images", "masks"), scene(seed), strict=True):
            (source / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(source / kind / f"c{seed}.png")
    workspace.ext("convert", "patches", source, "-d", 1, "--mpp", 1, "--labels", "gland=1", "--borders")
    (image, expected), picture = scene(5), workspace.raw() / "imagesTs" / "c5_0000.png"
    for file, pixels in ((picture, image), (workspace.raw() / "labelsTs" / "c5.png", expected)):
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(file)
    model = workspace.model("nnUNetTrainer", "nnUNetPlans")
    write_model(model, names=("gland", "border"), description=workspace.description())
    validate_by_colour(workspace, model)
    cleanup = Cleanup(unit="um2", classes={"gland": ClassCleanup(threshold=0.7, min_size=50, max_hole=30)})
    data, weights = data_hash(workspace.description()), weight_stamps(model, [0])
    chosen = ChosenCleanup(cleanup=cleanup, without_fold={0: cleanup}, data=data, key="", weights=weights)
    (model / "cleanup.json").write_text(chosen.model_dump_json())

    workspace.ext("report", "-d", 1, "--predict-test")
    scored = np.asarray(Image.open(model / "predictions" / workspace.raw().name / "cleaned" / "c5.png"))
    assert np.array_equal(scored, expected)
    area = 2 * 1600 - 40 - 49 + 64
    assert errors_in_report(model) == {("cross_validation", area, 0, 0), ("test", area, 0, 0)}
    (plain,) = (each["without_cleanup"] for each in load(model.parent / "report/report.json")["sets"]["test"].values())
    # nnU-Net's own mask has the small hole, the speck, the faint square and the dust.
    assert plain["pooled"]["dice"] == pytest.approx(2 * (area - 25) / (2 * area - 25 + 36 + 900 + 256))

    slide = write_pyramid(workspace.root / "s.tif", image, mpp=1)
    workspace.ext("segment", picture, slide, "-m", model, "-o", workspace.root / "out", "--slide-mpp", 1, "--exact")
    for name in ("c5_0000", "s"):
        assert np.array_equal(tifffile.imread(workspace.root / "out" / name / "mask.ome.tif"), expected)
    assert np.array_equal(nnunet_ext.load_model(model, exact=True).predict(image, mpp=1), expected)

    loaded = load_model(model)
    with Slide(slide) as opened:
        nuclei, raw = (
            NucleiMasks(loaded, loaded.digest(), torch.device("cpu"), is_raw).of(opened, Resolution(1, 1)) > 0
            for is_raw in (False, True)
        )
    assert np.array_equal(nuclei, expected) and raw[170:200, 220:250].all()


@pytest.mark.parametrize("kind", ["lumen", "fat", "inside a lumen"])
def test_a_small_cut_through_tissue_loses_nothing_as_glass(workspace, kind):
    image = np.full((150, 150, 3) if kind == "inside a lumen" else (600, 600, 3), GLASS, np.uint8)
    if kind == "lumen":
        image[:, :100] = NORMAL
    if kind == "fat":
        # Walls too thin and pale to count as stained.
        image[::50], image[:, ::50] = 170, 170
    model = write_model(workspace.root / "model", everywhere=True)
    assert nnunet_ext.load_model(model, exact=True).predict(image, mpp=1).all()
    slide = write_pyramid(workspace.root / "s.tif", image, mpp=1, downsamples=(1,))
    workspace.ext("segment", slide, "-m", model, "-o", workspace.root / "out", "--exact")
    assert tifffile.imread(workspace.root / "out/s/mask.ome.tif").all()


def test_a_tile_has_the_glass_of_its_slide_and_keeps_a_lumen(workspace):
    slides = workspace.root / "slides"
    for seed in range(2):
        image = painted_slide([(300, 300, 80)], (2048, 2048), 280, seed)
        # The tile from (512, 512), at half the slide's resolution, lies wholly inside the lumen.
        image[1000:1560, 1000:1560] = GLASS
        image[1200:1220, 1200:1220] = image[60:80, 60:80] = (TUMOUR[0],) * 3
        write_pyramid(slides / f"s{seed}.tif", image, mpp=0.5)
        write_geojson(slides / f"s{seed}.geojson", [("Tumor", square(300, 300, 80)), ("Tumor", square(1200, 1200, 20))])
    options = ("--label", "Tumor=1", "--mpp", 1, "--tile", 256, "--folds", 2, "--workers", 1)
    workspace.ext("convert", "slides", slides, "-d", 1, *options)
    model = stand_in(workspace)
    workspace.ext("report", "-d", 1)
    (scores,) = load(model.parent / "report/report.json")["sets"]["cross_validation"].values()
    rows = [row for row in read_table(model.parent / "report/cases.csv") if row["class"] == "Tumor"]
    assert {row["tp"] for row in rows if "x512_y512" in row["case"]} == {"64"}
    assert sum(int(row["fp"]) for row in rows) == 0
    assert scores["without_cleanup"]["pooled"]["dice"] < scores["pooled"]["dice"]


@pytest.mark.parametrize("width", [400, 1200])
def test_a_gland_with_a_thin_tail_is_one_object_on_a_slide_of_any_size(workspace, width):
    image = painted_slide([(100, 100, 40)], (width, 256), 0)
    image[118:122, 140 : width - 40] = STROMA
    model = write_gland_model(workspace.root / "model")
    slide = write_pyramid(workspace.root / "s.tif", image, mpp=1)
    workspace.ext("segment", slide, "-m", model, "-o", workspace.root / "out", "--exact")
    mask = tifffile.imread(workspace.root / "out/s/mask.ome.tif")
    assert ndimage.label(mask)[1] == 1 and mask.sum() == 1600 + 4 * (width - 180)
