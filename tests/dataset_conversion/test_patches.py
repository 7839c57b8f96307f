import errno
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from dataset_conversion.pipeline import cases
from dataset_conversion.synthetic import write_synthetic_patches


@pytest.fixture
def source(workspace):
    write_synthetic_patches(workspace.root / "source", patients=5, images_each=2, size=40)
    return workspace.root / "source"


def read(path):
    return np.asarray(Image.open(path))


def saved(suffix, make):
    def save(pixels, path):
        picture = make(pixels)
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path.with_suffix(suffix))

    return save


def paletted(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def painted(mask, *colours):
    return np.array(colours, np.uint8)[np.minimum(mask, len(colours) - 1)]


def resave(folder, save):
    for path in sorted(folder.iterdir()):
        pixels = read(path)
        path.unlink()
        save(pixels, path)


IMAGE_FORMS = {
    "BMP": saved(".BMP", lambda rgb: rgb),
    "RGBA": saved(".png", lambda rgb: Image.fromarray(rgb).convert("RGBA")),
    "16-bit PNG": lambda rgb, path: path.write_bytes(imagecodecs.png_encode(rgb.astype(np.uint16) * 257)),
    "widened 8-bit TIFF": lambda rgb, path: tifffile.imwrite(path.with_suffix(".TIF"), rgb.astype(np.uint16)),
    "planar 16-bit TIFF": lambda rgb, path: tifffile.imwrite(
        path.with_suffix(".tiff"),
        np.moveaxis(rgb, 2, 0).astype(np.uint16) * 257,
        photometric="rgb",
        planarconfig="separate",
    ),
}
MASK_FORMS = {
    "0 and 1": saved(".png", lambda mask: mask // 255),
    "one bit": saved(".png", lambda mask: mask > 0),
    "16 bits": saved(".png", lambda mask: mask.astype(np.uint16) * 257),
    "float": saved(".tif", lambda mask: (mask > 0).astype(np.float32)),
    "white RGB": saved(".bmp", lambda mask: painted(mask, (0, 0, 0), (255, 255, 255))),
    "red": saved(".png", lambda mask: painted(mask, (0, 0, 0), (255, 0, 0))),
    "red on transparent white": saved(".png", lambda mask: painted(mask, (255, 255, 255, 0), (255, 0, 0, 128))),
    "black on transparent": saved(".png", lambda mask: painted(mask, (0, 0, 0, 0), (0, 0, 0, 255))),
    "palette": saved(".png", lambda mask: paletted(mask > 0, [(0, 0, 0), (128, 0, 0)])),
    "inverting palette": saved(".png", lambda mask: paletted(mask > 0, [(255, 255, 255), (0, 0, 0)])),
    "inverting table": saved(".png", lambda mask: paletted(mask, [(grey,) * 3 for grey in range(255, -1, -1)])),
    "white is zero": lambda mask, path: tifffile.imwrite(path.with_suffix(".tif"), mask, photometric="miniswhite"),
    "white is zero, one bit": lambda mask, path: tifffile.imwrite(
        path.with_suffix(".tif"), mask > 0, photometric="miniswhite"
    ),
    "suffix": lambda mask, path: Image.fromarray(mask).save(path.with_name(f"{path.stem.upper()}_Mask.PNG")),
}


@pytest.mark.parametrize(
    ("kind", "form"), [*(("images", form) for form in IMAGE_FORMS), *(("masks", form) for form in MASK_FORMS)]
)
def test_files_give_the_same_dataset_however_they_were_saved(workspace, source, kind, form):
    image, mask = (
        read(source / "images" / "synthetic_p0_0.png"),
        read(source / "masks" / "synthetic_p0_0.png"),
    )
    workspace.ext("convert", "patches", source, "-d", 1)
    resave(source / kind, (IMAGE_FORMS | MASK_FORMS)[form])
    (source / kind / "._synthetic_p0_0.png").write_bytes(b"macOS")
    workspace.ext("convert", "patches", source, "-d", 2)
    assert workspace.description(2) == workspace.description(1)
    assert np.array_equal(read(workspace.raw(2) / "imagesTr" / "synthetic_p0_0_0000.png"), image)
    assert np.array_equal(read(workspace.raw(2) / "labelsTr" / "synthetic_p0_0.png"), mask // 255)


@pytest.mark.parametrize(("mode", "suffix"), [("L", ".png"), ("P", ".png"), ("RGB", ".JPG"), ("CMYK", ".tif")])
def test_other_image_modes_become_rgb(workspace, source, mode, suffix):
    resave(source / "images", saved(suffix, lambda rgb: Image.fromarray(rgb).convert(mode)))
    workspace.ext("convert", "patches", source, "-d", 1)
    expected = Image.open(source / "images" / f"synthetic_p0_0{suffix}").convert("RGB")
    assert np.array_equal(read(workspace.raw() / "imagesTr" / "synthetic_p0_0_0000.png"), expected)


STRIPES = np.repeat(np.arange(4, dtype=np.uint8), 400).reshape(40, 40)
COLOURS = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (255, 255, 255)]


@pytest.mark.parametrize(
    ("picture", "labels"),
    [
        (painted(STRIPES, 0, 50, 100, 255), ["stroma=100, Tumour=50", "IGNORE=255"]),
        (painted(STRIPES, *COLOURS), ["Tumour=#FF0000,stroma=0,255,0,ignore=#ffffff"]),
        (paletted(STRIPES, COLOURS), ["Tumour=1", "stroma=2", "ignore=3"]),
        (paletted(3 - STRIPES, COLOURS[::-1]), ["Tumour=#ff0000", "stroma=#00ff00", "ignore=255"]),
    ],
)
def test_labels_name_other_values(workspace, source, picture, labels):
    resave(source / "masks", saved(".png", lambda _: picture))
    assert "--label '" in workspace.refusal("convert", "patches", source, "-d", 1)
    workspace.ext("convert", "patches", source, "-d", 1, *(f"--labels={label}" for label in labels))
    assert workspace.description()["labels"] == {"background": 0, "Tumour": 1, "stroma": 2, "ignore": 3}
    assert np.array_equal(read(workspace.raw() / "labelsTr" / "synthetic_p0_0.png"), STRIPES)


def test_two_colours_in_different_masks_are_not_merged(workspace, source):
    resave(
        source / "masks",
        lambda mask, path: Image.fromarray(painted(mask, (0, 0, 0), COLOURS[1 + ("p0" in path.name)])).save(path),
    )
    text = workspace.refusal("convert", "patches", source, "-d", 1)
    assert "#ff0000" in text and "#00ff00" in text


def test_a_mask_with_both_1_and_255_is_not_merged(workspace, source):
    Image.fromarray(painted(STRIPES, 0, 1, 255)).save(source / "masks" / "synthetic_p0_0.png")
    assert "synthetic_p0_0.png" in workspace.refusal("convert", "patches", source, "-d", 1)
    assert "synthetic_p0_0.png" in workspace.refusal("convert", "patches", source, "-d", 1, "--labels", "tumour=1")


def test_every_problem_is_listed_at_once(workspace, source):
    images, masks = source / "images", source / "masks"
    Image.fromarray(STRIPES * 85).resize((23, 23)).resize((40, 40)).save(masks / "synthetic_p0_0.png")
    Image.new("L", (40, 39)).save(masks / "synthetic_p1_0.png")
    (masks / "synthetic_p2_0.png").rename(masks / "stray.png")
    (images / "synthetic_p3_0.png").write_bytes((images / "synthetic_p3_0.png").read_bytes()[:900])
    shutil.copy(images / "synthetic_p4_0.png", images / "synthetic_p4_0.tif")
    lines = workspace.refusal("convert", "patches", source, "-d", 1).splitlines()
    expected = {
        "p0_0": "smeared",
        "p1_0": "is 40 x 39",
        "p2_0": "no mask",
        "stray": "no image",
        "p3_0": "cannot be read",
        "p4_0": "same name",
    }
    for name, cause in expected.items():
        assert any(name in line and cause in line for line in lines), name
    assert not [path for path in (workspace.root / "raw").iterdir() if path.is_dir()]


def test_patients_from_a_table_or_a_pattern_stay_in_one_fold(workspace, source):
    rows = [f"Synthetic_p{patient}_0.png;00{patient}\nsynthetic_p{patient}_1;{patient}" for patient in range(5)]
    (source / "groups.csv").write_text("\n".join(["Case;Patient", *rows]))
    assert "leak" not in workspace.ext(
        "convert", "patches", source, "-d", 1, "--groups", source / "groups.csv", "--mpp", 0.5
    )
    assert "leak" not in workspace.ext("convert", "patches", source, "-d", 2, "--patient-pattern", r"_(p\d)_")
    for dataset_id in (1, 2):
        held_out = sorted(fold["val"] for fold in workspace.folds(dataset_id))
        assert held_out == [[f"synthetic_p{patient}_{number}" for number in (0, 1)] for patient in range(5)]
    assert workspace.description()["nnunet_ext"]["mpp_x"] == 0.5
    assert "folds may leak" in workspace.ext("convert", "patches", source, "-d", 3)
    assert "at least 5 patients" in workspace.refusal(
        "convert", "patches", source, "-d", 4, "--patient-pattern", r"\d$"
    )
    assert "no patient in" in workspace.refusal("convert", "patches", source, "-d", 4, "--patient-pattern", "p0")


def test_odd_names_stay_text_and_distinct(workspace, source):
    names = ["=cmd é", "=cmd e", "<img src=x>", "a_seg", "切片"]
    for kind in ("images", "masks"):
        for patient, name in enumerate(names):
            (source / kind / f"synthetic_p{patient}_0.png").rename(source / kind / f"{name}.png")
    workspace.ext("convert", "patches", source, "-d", 1)
    manifest = workspace.manifest()
    assert len(manifest) == 10 and set(names) < {row["slide"] for row in manifest.values()}
    assert all(case.isascii() and " " not in case and not case.endswith("seg") for case in manifest)
    assert ",=cmd" not in (workspace.raw() / "manifest.csv").read_text()
    page = (workspace.raw() / "overview.html").read_text()
    assert "<img src=x>" not in page and "&lt;img src=x&gt;" in page


def test_nothing_is_overwritten_unless_asked(workspace, source):
    workspace.ext("convert", "patches", source, "-d", 1)
    assert "--overwrite" in workspace.refusal("convert", "patches", source, "-d", 1, "--mpp", 2)
    assert "another name" in workspace.refusal("convert", "patches", source, "-d", 1, "--name", "Other", "--overwrite")
    inside = shutil.copytree(source, workspace.raw() / "source")
    assert "holds the input files" in workspace.refusal("convert", "patches", inside, "-d", 1, "--overwrite")
    shutil.rmtree(inside)
    workspace.ext("convert", "patches", source, "-d", 1, "--mpp", 2, "--overwrite")
    assert workspace.description()["nnunet_ext"]["mpp_x"] == 2


def test_a_full_disk_leaves_the_earlier_dataset_whole(workspace, source, monkeypatch):
    workspace.ext("convert", "patches", source, "-d", 1)
    before, write = sorted(workspace.root.rglob("*.*")), cases.write_png

    def fill_up(path, pixels):
        if "p3" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, pixels)

    monkeypatch.setattr(cases, "write_png", fill_up)
    assert "disk is full" in workspace.refusal("convert", "patches", source, "-d", 1, "--overwrite")
    assert sorted(workspace.root.rglob("*.*")) == before


def test_copies_of_an_image_share_a_fold(workspace, source):
    for number in range(1, 4):
        shutil.copy(source / "images" / "synthetic_p0_1.png", source / "images" / f"synthetic_p{number}_1.png")
    assert "copies of one image" in workspace.ext("convert", "patches", source, "-d", 1)
    copies = {f"synthetic_p{number}_1" for number in range(4)}
    assert sorted(len(copies.intersection(fold["val"])) for fold in workspace.folds()) == [0, 0, 0, 0, 4]


def test_real_wsss4luad_has_tumour_at_index_0(workspace, real_data):
    source = real_data / "wsss4luad"
    text = workspace.ext(
        "convert",
        "patches",
        source,
        "-d",
        1,
        *(f"--label={value}={name}" for value, name in enumerate(("tumour", "stroma", "normal", "background"))),
    )
    assert "cannot score normal" in text
    for mask in (source / "mask").iterdir():
        assert np.array_equal(read(workspace.raw() / "labelsTr" / mask.name), (read(mask) + 1) % 4)
