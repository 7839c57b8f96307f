"""Masks with one value an object, and masks of several channels, through every command that reads masks."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from nnunet_ext.imaging.mask_legend import Legend
from nnunet_ext.imaging.mask_reader import mask_reader
from nnunet_ext.imaging.mask_survey import survey_image
from nnunet_ext.options.shared import MaskOptions
from nnunet_ext.slides.annotations.masks import read_mask
from nnunet_ext.slides.geometry import Box
from tests.one_slide import converting, label_counts, segmenting, slide_folder
from tests.pyramids import painted_slide
from tests.workspace import load


def squares(values, dtype=np.uint16, background=0):
    """Squares of 100 pixels on the tissue of the one slide, six to a row and 30 pixels apart."""
    mask = np.full((320, 384, *np.shape(background)), background, dtype)
    for number, value in enumerate(values):
        top, left = 60 + 40 * (number // 6), 60 + 40 * (number % 6)
        mask[top : top + 10, left : left + 10] = value
    return mask


def write_masks(workspace, mask, **layout):
    """As the mask of the one slide, and of five patches, whose folder is returned."""
    tifffile.imwrite(slide_folder(workspace) / "a_mask.tif", mask, **layout)
    folder = workspace.root / "p"
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for number in range(5):
        Image.fromarray(painted_slide(size=(384, 320), margin=0, seed=number)).save(folder / f"images/{number}.png")
        tifffile.imwrite(folder / f"masks/{number}.tif", mask, **layout)
    return folder


def refusals(workspace, patches, *options):
    return [
        workspace.refusal(*converting(workspace, *options)),
        workspace.refusal("convert", "patches", patches, "-d", 2, *options),
        workspace.refusal("evaluate", patches / "masks", patches / "masks", *options),
    ]


def object_areas(file):
    return sorted(np.unique(Image.open(file), return_counts=True)[1].tolist())[:-1]


SIX = range(1, 7)
WHITE = (255, 255, 255)
COLOURS = [(200, 40 * number, 0) for number in SIX]
ONE_CUT = squares(SIX)
ONE_CUT[64:66, 60:70] = 0
READ = {
    "64 bits": (squares(SIX, np.int64), [], [100] * 6),
    "beyond 32 bits": (squares([2**63 + number for number in SIX], np.uint64), [], [100] * 6),
    "doubles": (squares([2**40 + number for number in SIX], np.float64), [], [100] * 6),
    "unsigned 32 bits": (squares([2**31 + number for number in SIX], np.uint32), [], [100] * 6),
    "-1 is ignored": (squares([*SIX, -1, -1], np.int8), ["--label", "-1=ignore"], [100] * 6),
    "-1 is background": (squares(SIX, np.int32, -1), ["--labels", "background=-1"], [100] * 6),
    "white is background": (squares(COLOURS, np.uint8, WHITE), ["--label", "#ffffff=0"], [100] * 6),
    "white is an object": (squares([*COLOURS, WHITE], np.uint8, (0, 0, 0)), [], [100] * 7),
    "an object in two pieces": (ONE_CUT, [], [80] + [100] * 5),
}


@pytest.mark.parametrize("case", READ)
def test_every_command_finds_the_same_objects(workspace, case):
    mask, options, areas = READ[case]
    patches, result = write_masks(workspace, mask), workspace.root / "scores.json"
    counts = {"foreground": sum(areas)} | ({"ignore": 200} if "ignored" in case else {})
    workspace.ext(*converting(workspace, "--instances", *options))
    assert label_counts(workspace) == counts
    assert object_areas(*workspace.raw().glob("instancesTs/*")) == areas

    text = workspace.ext("convert", "patches", patches, "-d", 2, "--instances", *options)
    assert ("5 objects are in several pieces" in text) == ("pieces" in case)
    assert label_counts(workspace, 2) == {name: 5 * count for name, count in counts.items()}
    assert object_areas(workspace.raw(2) / "instancesTr" / "0.png") == areas

    workspace.ext(
        "evaluate", workspace.raw(2) / "instancesTr", patches / "masks", "--instances", "--json", result, *options
    )
    assert load(result)["objects"][0]["f1"] == 1


REFUSED = {
    "unnamed -1": (squares([*SIX, -1], np.int16), [], "--label -1=ignore"),
    "unnamed -1 in a byte": (squares([*SIX, -1], np.int8), [], "--label -1=ignore"),
    "objects from 0": (squares(range(6), np.int16, -1), ["--label", "-1=0"], "0 may be an object"),
    "binary": (squares([255] * 6, np.uint8), [], "its 6 separate areas all have the value 255"),
    "binary, of ones": (squares([1] * 2, np.uint8), [], "binary mask"),
    "one value used again": (squares([1, 2, 3, 4, 5, 1]), [], "several separate objects (1)"),
    "classes": (squares([1, 1, 2, 2]), [], "several separate objects (1, 2)"),
    "white background": (squares(COLOURS[:1], np.uint8, WHITE), [], "--label 255=0"),
    "grey on white": (squares(SIX, np.uint8, 255), [], "--label 255=0"),
    "purple background": (squares(COLOURS, np.uint8, (68, 1, 84)), [], "--label #440154=0"),
    "rounded by floats": (squares([2**25 + number for number in SIX], np.float32), [], "too large for float32"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_every_command_refuses_values_that_are_not_one_an_object(workspace, case):
    mask, options, cause = REFUSED[case]
    for text in refusals(workspace, write_masks(workspace, mask), "--instances", *options):
        assert cause in text


def test_scoring_slides_checks_objects_but_regions_may_share_values(workspace):
    (workspace.root / "drawn").mkdir()
    slide_folder(workspace)
    tifffile.imwrite(workspace.root / "drawn" / "a.tif", squares([1, 1, 2, 2]))
    scoring = segmenting(workspace, "--annotations", workspace.root / "drawn", "--instances")
    assert "several separate objects" in workspace.refusal(*scoring)
    workspace.ext(*segmenting(workspace, "--regions", workspace.root / "drawn", "--forget", "annotations"))
    assert len(load(workspace.root / "out" / "a" / "summary.json")["regions"]) == 4


def test_a_speck_or_a_way_round_the_edge_does_not_make_two_objects(workspace):
    mask = squares(SIX)
    mask[300, 300] = 1
    mask[:10, :10] = mask[:10, -10:] = 7
    workspace.ext("convert", "patches", write_masks(workspace, mask), "-d", 1, "--instances")
    assert object_areas(workspace.raw() / "instancesTr" / "0.png") == [*[100] * 5, 101, 200]


def test_the_blocks_of_a_large_mask_do_not_cut_an_object_into_several(tmp_path):
    mask = np.zeros((40, 4200), np.uint8)
    mask[10:20, 2040:2060], mask[10:20, 4090:4110] = 1, 2
    tifffile.imwrite(tmp_path / "a.tif", mask)
    shapes = read_mask(tmp_path / "a.tif", Box(0, 0, 4200, 40), Legend({0: "background"}, others="cell")).shapes
    assert [(shape.instance, shape.geometry.area) for shape in shapes] == [(1, 80), (1, 120), (2, 60), (2, 140)]


def test_a_lone_object_in_pieces_is_believed_only_among_numbered_masks(workspace):
    lone = squares([1])
    lone[:20, :20] = 1
    patches = write_masks(workspace, lone)
    assert "binary mask" in workspace.refusal("convert", "patches", patches, "-d", 1, "--instances")
    for number in range(1, 5):
        tifffile.imwrite(patches / "masks" / f"{number}.tif", squares(SIX))
    assert "count once each: see 0.tif" in workspace.ext("convert", "patches", patches, "-d", 1, "--instances")
    assert object_areas(workspace.raw() / "instancesTr" / "0.png") == [500]


def test_a_white_index_of_a_palette_is_no_object(workspace):
    colormap = np.zeros((3, 256), np.uint16)
    colormap[:, 1:8] = np.transpose([*COLOURS, WHITE]) * 257
    patches = write_masks(workspace, squares(SIX, np.uint8, 7), colormap=colormap)
    command = ("convert", "patches", patches, "-d", 1, "--instances")
    assert "--label 7=0" in workspace.refusal(*command)
    assert "Name 7 in place of 255" in workspace.refusal(*command, "--label", "#ffffff=0")
    workspace.ext(*command, "--label", "7=0")
    assert label_counts(workspace) == {"foreground": 3000}


def test_a_label_that_does_nothing_is_named(workspace):
    command = ("convert", "patches", write_masks(workspace, squares([*SIX, 65535])), "-d", 1, "--instances")
    assert "-1.0=ignore would do nothing" in workspace.refusal(*command, "--label", "-1.0=ignore")
    assert "No mask has the value -1" in workspace.ext(*command, "--label", "-1=ignore")


def one_hot(classes, channels):
    return np.dstack([squares([255 * (each == channel) for each in classes], np.uint8) for channel in range(channels)])


PLANES = {"photometric": "minisblack", "planarconfig": "contig"}
CHANNELS = {
    "two": (one_hot([0, 1], 2), PLANES),
    "two, of which one is empty": (one_hot([1], 2), PLANES),
    "two, as grey and opacity": (one_hot([0, 1], 2), PLANES | {"extrasamples": ["unassalpha"]}),
    "three of 16 bits": (np.dstack([squares([300, 301]), squares([1, 2]), squares([])]), {"photometric": "rgb"}),
    "four": (one_hot(range(4), 4), PLANES),
    "four, as RGBA": (one_hot(range(4), 4), {"photometric": "rgb"}),
    "six": (one_hot(range(6), 6), PLANES),
    "six planes": (np.moveaxis(one_hot(range(6), 6), 2, 0), PLANES | {"planarconfig": "separate"}),
}


@pytest.mark.parametrize("case", CHANNELS)
def test_no_command_takes_a_channel_of_classes_for_opacity(workspace, case):
    mask, layout = CHANNELS[case]
    for text in refusals(workspace, write_masks(workspace, mask, **layout)):
        assert "channels" in text


@pytest.mark.parametrize("masks", ["glas/*_anno.png", "consep/masks/*", "monuseg-train/masks/*"])
def test_real_masks_of_objects_are_accepted(real_data, masks):
    surveys = {path: survey_image(path)[0] for path in real_data.glob(masks)}
    assert surveys and not mask_reader(MaskOptions(instances=True), surveys).problems
