"""Small slides with two dark squares, of which a user has marked more or less."""

import numpy as np
from PIL import Image

from tests.one_slide import feature, write_features
from tests.pyramids import painted_slide, square, write_pyramid

FIRST, SECOND = (100, 100, 80), (330, 220, 60)
SIZE, MARGIN = (512, 384), 64
SMALL = ("--mpp", 1, "--tile", 128, "--folds", 2, "--workers", 1)
OUTLINES = [feature("Tumor", square(*lesion)) for lesion in (FIRST, SECOND)]


def stroke(name, *points):
    return feature(name) | {"geometry": {"type": "LineString", "coordinates": points}}


def write_slide(folder, name, features=OUTLINES, lesions=(FIRST, SECOND)):
    pixels = painted_slide(lesions, SIZE, MARGIN, seed=list(name.encode()))
    write_pyramid(folder / f"{name}.tif", pixels, mpp=1)
    if features is not None:
        write_features(folder / f"{name}.geojson", *features)
    return folder


def write_cohort(folder, features=OUTLINES, count=4):
    for number in range(count):
        write_slide(folder, f"p{number}_a", features)
    return folder


def stitched(workspace, slide, role="grid", dataset_id=1):
    """The labels of a slide's tiles, and 255 where it has none."""
    labels = np.full(SIZE[::-1], 255, np.uint8)
    for case, row in workspace.manifest(dataset_id).items():
        if (row["slide"], row["role"]) == (slide, role):
            tile = np.asarray(Image.open(next(workspace.raw(dataset_id).glob(f"labelsT?/{case}.png"))))
            left, top = int(row["x"]), int(row["y"])
            labels[top : top + len(tile), left : left + tile.shape[1]] = tile
    return labels


def held_out(workspace, dataset_id=1):
    manifest = workspace.manifest(dataset_id)
    return [{manifest[case]["slide"] for case in fold["val"]} for fold in workspace.folds(dataset_id)]


CONVERTING = (*SMALL, "--label", "Tumor=1")
