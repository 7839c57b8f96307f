"""One legend for the masks of patches, of slides and of `evaluate`."""

import re

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from tests.one_slide import PIXELS, converting, label_counts, segmenting, slide_folder
from tests.pyramids import painted_slide
from tests.stand_ins import write_model
from tests.workspace import load

SQUARE = (PIXELS[..., 0] < 150).astype(np.uint8)
# 0 not annotated, 1 tumour, 2 normal.
PARTLY = np.pad(np.full((200, 200), 2, np.uint8), ((50, 70), (50, 134))) - SQUARE
SOFT = ndimage.gaussian_filter(SQUARE * 253.0, 1.5).round().astype(np.uint8)
OBJECTS = SQUARE * (1 + np.arange(384) // 2 % 200).astype(np.uint8)


def paletted(indices, colours):
    picture = Image.fromarray(indices)
    picture.putpalette(np.ravel(colours).tolist())
    return picture


INVERTED = paletted(SQUARE * 255, [(grey,) * 3 for grey in range(255, -1, -1)])
READ = {
    "inverting table": (INVERTED, ["--label=255=tumour"], {"tumour": 10_000}, "white is background"),
    "inverting table, unnamed": (INVERTED, ["--label=tumour=1"], {"tumour": 10_000}, "white is background"),
    "a colour": (Image.fromarray(SQUARE[..., None] * np.uint8([255, 0, 0])), [], {"foreground": 10_000}, ""),
    "0 is ignored": (
        Image.fromarray(PARTLY),
        ["--label=0=ignore", "--label=1=1", "--label=2=0"],
        {"class_1": 10_000, "ignore": 82_880},
        "",
    ),
    "0 is ignored, by name": (
        Image.fromarray(PARTLY),
        ["--labels=ignore=0,tumour=1,background=2"],
        {"tumour": 10_000, "ignore": 82_880},
        "",
    ),
    "index 0 is a class": (
        paletted(3 - 3 * SQUARE, [(0, 64, 128), (0, 0, 0), (0, 0, 0), (255, 255, 255)]),
        ["--labels=tumour=0,background=3"],
        {"tumour": 10_000},
        "",
    ),
    "soft edges": (Image.fromarray(SOFT), [], {"foreground": int((SOFT > 127).sum())}, "cut at half"),
    "soft opacity": (
        Image.fromarray(np.dstack([np.broadcast_to(np.uint8([255, 0, 0]), PIXELS.shape), SOFT])),
        [],
        {"foreground": int((SOFT >= 127).sum())},
        "cut at half",
    ),
    "instances": (Image.fromarray(OBJECTS), ["--instances", "--label=1=nucleus"], {"nucleus": 10_000}, ""),
}
THREE_SOFT = Image.fromarray(ndimage.gaussian_filter(np.uint8([0, 255, 128])[PARTLY], 1))
REFUSED = {"instances": (Image.fromarray(OBJECTS), "--instances"), "three soft tones": (THREE_SOFT, "smeared")}


def write_patches(workspace, mask):
    for kind in ("images", "masks"):
        (workspace.root / "p" / kind).mkdir(parents=True)
    for number in range(5):
        Image.fromarray(painted_slide(size=(384, 320), margin=0, seed=number)).save(
            workspace.root / f"p/images/{number}.png"
        )
        mask.save(workspace.root / f"p/masks/{number}.png")
    return workspace.root / "p"


@pytest.mark.parametrize("case", READ)
def test_every_command_reads_a_mask_alike(workspace, case):
    mask, options, expected, remark = READ[case]
    mask.save(slide_folder(workspace) / "a_mask.png")
    patches = write_patches(workspace, mask)
    assert remark in workspace.ext(*converting(workspace, *options))
    assert label_counts(workspace) == expected
    assert remark in workspace.ext("convert", "patches", patches, "-d", 2, *options)
    assert label_counts(workspace, 2) == {name: 5 * count for name, count in expected.items()}
    if "ignore" not in expected:
        result = workspace.root / "scores.json"
        assert remark in workspace.ext("evaluate", patches / "masks", patches / "masks", "--json", result, *options)
        assert list(load(result)["classes"])[1:] == list(expected)


@pytest.mark.parametrize("case", REFUSED)
def test_every_command_refuses_alike(workspace, case):
    mask, cause = REFUSED[case]
    mask.save(slide_folder(workspace) / "a_mask.png")
    patches = write_patches(workspace, mask)
    assert cause in workspace.refusal(*converting(workspace))
    assert cause in workspace.refusal("convert", "patches", patches, "-d", 2)
    assert cause in workspace.refusal("evaluate", patches / "masks", patches / "masks")


def test_instances_are_kept_and_scored_as_objects(workspace):
    halves = SQUARE * np.where(np.arange(384) < 160, np.uint8(7), np.uint8(90))
    patches = write_patches(workspace, Image.fromarray(halves))
    workspace.ext("convert", "patches", patches, "-d", 1, "--instances")
    assert np.bincount(np.ravel(Image.open(workspace.raw() / "instancesTr" / "0.png")))[1:].tolist() == [6000, 4000]
    result = workspace.root / "scores.json"
    for predicted, f1 in ((patches / "masks", 1), (workspace.raw() / "labelsTr", 2 / 3)):
        workspace.ext("evaluate", predicted, patches / "masks", "--instances", "--json", result)
        assert load(result)["objects"][0]["f1"] == pytest.approx(f1)


def test_palettes_that_disagree_are_refused(workspace):
    patches = write_patches(workspace, paletted(SQUARE, [(0, 0, 0), (255, 255, 255)]))
    paletted(1 - SQUARE, [(255, 255, 255), (0, 0, 0)]).save(patches / "masks" / "0.png")
    assert "palettes differ" in workspace.refusal("convert", "patches", patches, "-d", 1)
    workspace.ext("convert", "patches", patches, "-d", 1, "--label", "#ffffff=tumour")
    assert label_counts(workspace) == {"tumour": 50_000}


# The mask, what `--label` says of it, and the same as `--labels` says it.
SPELLINGS = {
    "0 is a class": (
        np.uint8([3, 0, 1])[PARTLY],
        ["1=stroma", "0=tumour", "3=Background"],
        "tumour=0,stroma=1,background=3",
    ),
    "colours": (
        np.uint8([(255, 255, 255), (255, 0, 0), (0, 255, 0)])[PARTLY],
        ["#ff0000=tumour", "0,255,0=stroma", "255=ignore"],
        "tumour=#ff0000,stroma=0,255,0,ignore=255",
    ),
    "two values of a class": (np.uint8([0, 7, 9])[PARTLY], ["7=tumour", "9=Tumour"], "tumour=7,Tumour=9"),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_label_and_labels_give_the_same_dataset_and_scores(workspace, case):
    pixels, pairs, joined = SPELLINGS[case]
    mask = Image.fromarray(pixels)
    mask.save(slide_folder(workspace) / "a_mask.png")
    patches = write_patches(workspace, mask)
    write_model(workspace.root / "model", names=("tumor", "stroma"))
    scores = workspace.root / "scores.json"

    def outcome(*options):
        workspace.ext(*converting(workspace, "--overwrite", "--unlabelled", "background", *options))
        workspace.ext("convert", "patches", patches, "-d", 2, "--overwrite", *options)
        workspace.ext("evaluate", patches / "masks", patches / "masks", "--json", scores, *options)
        text = workspace.ext(*segmenting(workspace, "--annotations", workspace.root / "slides", *options))
        hashes = [workspace.description(number)["nnunet_ext"]["hash"] for number in (1, 2)]
        return hashes, load(scores)["classes"], re.search("pooled_dice: .*", text)[0]

    assert outcome(*(f"--label={pair}" for pair in pairs)) == outcome("--labels", joined)
    assert label_counts(workspace)["tumour"] == (40_000 if case == "two values of a class" else 10_000)


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        (["1=tumour", "1=stroma"], "both tumour and stroma"),
        (["1=tumour", "1=ignore"], "both tumour and ignore"),
        (["1=tumour", "1=0"], "two values"),
        (["1=tumour,2=stroma"], "2=tumour"),
        (["1=#ff0000"], "2=tumour"),
        (["1=1.5"], "2=tumour"),
        (["1="], "2=tumour"),
    ],
)
def test_a_value_needs_one_class(workspace, pairs, cause):
    patches = write_patches(workspace, Image.fromarray(SQUARE))
    assert cause in workspace.refusal("convert", "patches", patches, "-d", 1, *(f"--label={pair}" for pair in pairs))


@pytest.mark.parametrize("option", ["--label=2=tumour", "--labels=tumour=2"])
def test_extending_reads_a_mask_again_when_its_values_are_named(workspace, option):
    Image.fromarray(PARTLY).save(slide_folder(workspace) / "a_mask.png")
    workspace.ext(*converting(workspace, "--label", "1=tumour", "--label", "2=background"))
    workspace.ext(*converting(workspace, "--extend", 1, option, dataset_id=2))
    assert (label_counts(workspace), label_counts(workspace, 2)) == ({"tumour": 10_000}, {"tumour": 40_000})
