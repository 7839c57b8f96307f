"""Small cohorts in the layouts of Camelyon16 and TIGER."""

import numpy as np

from tests.pyramids import TUMOUR, painted_slide, square, write_asap, write_pyramid

LESIONS = [(100, 100, 160), (500, 400, 8)]
OUTLINES = [("Tumor", square(*lesion)) for lesion in LESIONS]


def write_camelyon(folder, flat, pixels=None):
    places = {"normal": "training/normal", "tumor": "training/tumor", "test": "testing/images"}
    for seed, name in enumerate(
        (
            "Normal_001",
            "normal_002",
            "normal_086",
            "Tumor_001",
            "tumor_002",
            "tumor_010",
            "test_001",
            "test_002",
        )
    ):
        kind, has_tumour = name.split("_")[0].lower(), name.lower().startswith("tumor") or name == "test_001"
        slide = painted_slide(LESIONS * has_tumour, seed=seed) if pixels is None else pixels - np.uint8(seed)
        write_pyramid(folder / ("images" if flat else places[kind]) / f"{name}.tif", slide, mpp=0.2425, pad_to=128)
        if name == "tumor_002":
            write_pyramid(
                folder / "masks" / f"{name}_mask.tif",
                (painted_slide(LESIONS, slide.shape[1::-1])[..., 0] == TUMOUR[0]) + np.uint8(1),
            )
        elif has_tumour:
            outlines = [
                ("_0", OUTLINES[0][1]),
                ("_1" if flat else "Tumor", OUTLINES[1][1]),
                ("_2", square(300, 300, 40)),
            ]
            write_asap(
                folder / ("annotations" if flat else "training/lesion_annotations") / f"{name.lower()}.xml", outlines
            )
    rows = (
        "type;image\ntumor;test_001.tif\nnormal;test_002.tif"
        if flat
        else "test_001,Tumor,IDC,Macro\r\ntest_002,Normal,None,None"
    )
    (folder / "reference.csv").write_text(rows)
    return folder


def write_tiger(folder):
    for number in range(5):
        write_pyramid(folder / "images" / f"{number}B.tif", painted_slide(LESIONS, seed=number))
        write_pyramid(folder / "tissue-masks" / f"{number}B_tissue.tif", np.ones((512, 640), np.uint8))
        write_asap(
            folder / "annotations-tumor-bulk" / "xmls" / f"{number}B.xml",
            [("region", points) for _, points in OUTLINES],
        )
    write_pyramid(
        folder / "annotations-tumor-bulk" / "masks" / "0B.tif",
        (painted_slide(LESIONS)[..., 0] == TUMOUR[0]).astype(np.uint8),
    )
    return folder
