"""A dataset of squares, and models whose predictions of it are known."""

import json

import numpy as np
from PIL import Image

from tests.pyramids import TUMOUR, painted_slide
from tests.stand_ins import write_model
from tests.workspace import load

HOSTILE = "=<b>a&b_$x$"


def convert_squares(
    workspace, dataset_id, mpp, name="tumor", scale=1, prefix="c", patients=None, seed=None, options=()
):
    """Ten cases of five patients, each with a tumour of 40 x 40 pixels at `scale` 1."""
    source = workspace.root / f"source{dataset_id}"
    for kind in ("images", "masks"):
        (source / kind).mkdir(parents=True)
    for number in range(10):
        image = painted_slide(
            [(20 * scale, 20 * scale, 40 * scale)], (96 * scale, 96 * scale), 0, [seed or dataset_id, number]
        )
        Image.fromarray(image[..., 0] == TUMOUR[0]).save(source / "masks" / f"{prefix}{number}.png")
        if scale > 1:
            # A hairline of the tumour's colour, which vanishes at half the resolution.
            image[150, :80] = TUMOUR
        Image.fromarray(image).save(source / "images" / f"{prefix}{number}.png")
    (source / "groups.csv").write_text(
        "case,patient\n"
        + "".join(f"{prefix}{n},{patients or (HOSTILE if dataset_id == 1 else 'other')}{n // 2}\n" for n in range(10))
    )
    workspace.ext(
        "convert",
        "patches",
        source,
        "-d",
        dataset_id,
        "--mpp",
        mpp,
        "--groups",
        source / "groups.csv",
        "--labels",
        f"{name}=1",
        *options,
    )


def add_model(workspace, trainer, plans, shift, folds=range(5), split=None):
    """Its validation masks are the truth, moved right by `shift`."""
    folder = write_model(workspace.model(trainer, plans), folds, description=workspace.description())
    for fold in folds:
        validation, cases = folder / f"fold_{fold}" / "validation", (split or workspace.folds())[fold]["val"]
        validation.mkdir()
        for case in cases:
            truth = np.asarray(Image.open(workspace.raw() / "labelsTr" / f"{case}.png"))
            Image.fromarray(np.roll(truth, shift, axis=1)).save(validation / f"{case}.png")
        listed = [{"prediction_file": f"/another/machine/{case}.png"} for case in cases]
        (validation / "summary.json").write_text(json.dumps({"metric_per_case": listed}))
    return folder


def report(workspace, *options):
    workspace.ext("report", "-d", 1, "-o", workspace.root / "report", *options)
    return load(workspace.root / "report" / "report.json")
