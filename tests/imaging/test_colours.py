"""The classes' colours and their overlays. Distances are CIEDE2000's, in which about 2 can just be seen."""

import numpy as np
import pytest
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab

from nnunet_ext.imaging.colours import ERROR_COLOURS, IGNORED_COLOUR, label_colours, other_colours
from nnunet_ext.imaging.overlays import overlay

TEN = {"background": 0} | {f"class {label}": label for label in range(1, 11)}
COLOURS = list(label_colours(TEN).values())
# Machado, Oliveira and Fernandes (2009), at full severity and for linear RGB.
COLOUR_BLINDNESS = {
    "protanopia": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deuteranopia": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
}
EOSIN = (230, 150, 200)


def distances(first, second):
    first, second = (rgb2lab(np.reshape(colours, (-1, 3)) / 255) for colours in (first, second))
    return deltaE_ciede2000(*np.broadcast_arrays(first[:, None], second[None]))


def least_between(colours):
    return distances(colours, colours)[np.triu_indices(len(colours), 1)].min()


def test_ten_classes_differ_from_each_other_and_from_errors_and_what_is_ignored():
    assert least_between(COLOURS) > 20
    assert least_between([*COLOURS, *ERROR_COLOURS.values(), IGNORED_COLOUR]) > 15


@pytest.mark.parametrize("kind", COLOUR_BLINDNESS)
def test_they_differ_to_colour_blind_readers(kind):
    def seen(colours):
        linear = (np.array(colours) / 255) ** 2.2 @ np.transpose(COLOUR_BLINDNESS[kind])
        return 255 * linear.clip(0, 1) ** (1 / 2.2)

    assert least_between(seen(COLOURS)) > 8
    assert least_between(seen(list(ERROR_COLOURS.values()))) > 15


@pytest.mark.parametrize(
    "images", ["glas/train_?.png", "consep/images/*", "monuseg-train/images/*", "tnbc/images/*", "wsss4luad/img/*"]
)
def test_real_tissue_lacks_the_colours(real_data, images):
    files = sorted(real_data.glob(images))[::2][:8]
    pixels = np.concatenate([np.asarray(Image.open(file).convert("RGB"))[::23, ::23].reshape(-1, 3) for file in files])
    nearest = np.quantile(distances([*COLOURS, *ERROR_COLOURS.values(), (204, 121, 167)], pixels), 0.01, axis=1)
    *ours, pink = nearest
    assert min(ours) > 15 > pink


def test_a_class_has_one_colour_whatever_else_a_page_lists():
    drawn = {"class 2": (200, 0, 0)}
    three = {name: label for name, label in TEN.items() if label <= 3}
    assert label_colours(three, drawn).items() <= label_colours(TEN | {"ignore": 11}, drawn).items()
    assert label_colours(three, drawn)[2] == (200, 0, 0)


def test_no_class_gets_a_colour_like_one_that_another_was_drawn_in():
    colours = label_colours({name: label for name, label in TEN.items() if label <= 5}, {"class 3": (0, 255, 0)})
    assert least_between(list(colours.values())) > 20
    assert other_colours(COLOURS[:4]) == COLOURS[4:]


def test_an_overlay_leaves_the_stain_as_it_is_and_mixes_no_colour_with_it():
    labels = np.zeros((300, 300), np.uint8)
    labels[50:250, 50:150], labels[50:250, 150:250] = 1, 2
    picture = np.asarray(overlay(np.full((300, 300, 3), EOSIN, np.uint8), labels, label_colours(TEN), 300))
    assert (picture[labels == 0] == EOSIN).all()
    for label, edge in ((1, 149), (2, 150)):
        assert (picture[50:250, edge] == COLOURS[label - 1]).all()
        inside = picture[60:240, 100 * label - 40 : 100 * label + 40].reshape(-1, 3)
        assert set(map(tuple, inside.tolist())) == {EOSIN, COLOURS[label - 1]}
        assert (inside == EOSIN).all(axis=1).mean() > 0.9


def test_a_class_that_was_drawn_in_the_stains_own_colour_still_shows():
    labels = np.pad(np.ones((100, 100), np.uint8), 100)
    picture = np.asarray(overlay(np.full((300, 300, 3), EOSIN, np.uint8), labels, {1: EOSIN}, 300))
    assert distances([EOSIN], picture[100:200, 99]).min() > 20
