import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.io import savemat

import nnunet_ext
from nnunet_ext.errors import UserError
from nnunet_ext.imaging import images as image_files
from tests.pyramids import painted_slide, square, write_pyramid

SHAPE = (24, 32)
# Each object's value, type, top, bottom, left and right. The first two touch, and are of one type.
BOXES = [(7, 1, 2, 8, 2, 8), (3, 1, 2, 8, 8, 13), (200, 2, 12, 20, 3, 7), (9, 3, 15, 24, 20, 32)]
IDS, TYPES = np.zeros((2, *SHAPE), np.uint8)
for value, kind, top, bottom, left, right in BOXES:
    IDS[top:bottom, left:right], TYPES[top:bottom, left:right] = value, kind
IMAGES = np.random.default_rng(0).integers(60, 200, (10, *SHAPE, 3), np.uint8)


def each(folder, suffix, save, images=range(5)):
    folder.mkdir(parents=True, exist_ok=True)
    for number in images:
        save(folder / f"p{number}{suffix}")


def write_images(folder, images=range(5)):
    each(folder, ".png", lambda path: Image.fromarray(IMAGES[int(path.stem[1:])]).save(path), images)


def types_folder(source, ids=IDS, types=TYPES):
    write_images(source / "images")
    each(source / "masks", ".tif", lambda path: tifffile.imwrite(path, ids))
    each(source / "types", ".png", Image.fromarray(types).save)


def two_channels(source):
    write_images(source / "images")
    channels = np.dstack([IDS.astype(np.uint16) * 300, TYPES])
    each(source / "masks", ".png", lambda path: path.write_bytes(imagecodecs.png_encode(channels)))


def consep(source, images=range(5), **arrays):
    write_images(source / "Images", images)
    arrays = {"inst_map": IDS.astype(float), **(arrays or {"type_map": TYPES.astype(float)})}
    each(source / "Labels", ".mat", lambda path: savemat(path, arrays), images)


def lizard(source):
    consep(source, **{"id": [[box[0]] for box in BOXES], "class": [[box[1]] for box in BOXES]})


def first_consep(source):
    write_images(source / "Images")
    each(source / "Labels", ".npy", lambda path: np.save(path, np.dstack([IDS, TYPES])))


def pannuke(source, fold=1):
    masks = np.zeros((5, *SHAPE, 6))
    masks[..., 5] = IDS == 0
    # An ID need only be unique within its channel.
    for number, (value, kind, *_) in zip((1, 2, 1, 1), BOXES, strict=True):
        masks[:, value == IDS, kind - 1] = number
    for name, array in {"images": IMAGES[5 * fold - 5 : 5 * fold].astype(float), "masks": masks}.items():
        folder = source / f"Fold {fold}" / name / f"fold{fold}"
        folder.mkdir(parents=True)
        np.save(folder / name, array)
    np.save(source / f"Fold {fold}" / "images" / f"fold{fold}" / "types", ["Colon"] * 5)


def conic(source, count=5):
    np.save(source / "images", IMAGES[:count])
    np.save(source / "labels", np.stack([np.dstack([IDS, TYPES])] * count).astype(np.uint16))


def box(left, top, right, bottom):
    return [[left, top, right, top, right, bottom, left, bottom]]


def coco(source, further=()):
    write_images(source / "images")
    objects = [
        {"category_id": 1, "segmentation": box(2, 2, 8, 5) + box(2, 5, 8, 8)},
        {"category_id": 1, "segmentation": {"size": SHAPE, "counts": [194, *[6, 18] * 4, 6, 472]}},
        # As pycocotools encodes that box.
        {"category_id": 2, "segmentation": {"size": SHAPE, "counts": "d28`000000\\b0"}},
        {"category_id": 3, "segmentation": box(20, 15, 40, 30)},
        *further,
    ]
    root = {
        "images": [{"id": n, "file_name": f"C:\\data\\p{n}.png", "width": 32, "height": 24} for n in range(5)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(("tumour", "immune", "spindle"), start=1)],
        "annotations": [{"image_id": n, **found} for n in range(5) for found in objects],
    }
    (source / "annotations.json").write_text(json.dumps(root))


@pytest.fixture
def source(workspace, monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(variable, str(workspace.root / variable))
    (workspace.root / "source").mkdir()
    return workspace.root / "source"


def convert(source, *labels, **options):
    return nnunet_ext.convert("patches", source, 1, instances=True, overwrite=True, label=labels, **options)


def first_case(converted):
    name = converted.cohort.in_split("train")[0].name
    return [np.asarray(Image.open(converted.folder / kind / f"{name}.png")) for kind in ("labelsTr", "instancesTr")]


def are_same_objects(found, expected):
    pairs = set(zip(found.ravel().tolist(), expected.ravel().tolist(), strict=True))
    return (0, 0) in pairs and len(pairs) == len(np.unique(found)) == len(np.unique(expected))


@pytest.mark.parametrize(
    ("write", "first_class"),
    [
        *((write, "class_1") for write in (types_folder, two_channels, consep, lizard, first_consep)),
        (pannuke, "neoplastic"),
        (conic, "neutrophil"),
        (coco, "tumour"),
    ],
)
def test_every_format_gives_the_same_objects_and_classes(source, write, first_class):
    write(source)
    converted = convert(source)
    labels, objects = first_case(converted)
    assert np.array_equal(labels, TYPES)
    assert are_same_objects(objects, IDS)
    assert converted.cohort.labels[first_class] == 1
    assert np.array_equal(Image.open(min((converted.folder / "imagesTr").iterdir())), IMAGES[0])


def test_an_object_takes_the_class_of_most_pixels_after_merging(source):
    types = TYPES.copy()
    # Of its 8 rows, 3 stay of type 2, 2 each are of the merged types, and 1 has none.
    types[12:14, 3:7], types[14:16, 3:7], types[16, 3:7], types[0, 0] = 3, 4, 0, 2
    types_folder(source, types=types)
    converted = convert(source, "1=a", "2=b", "3=c", "4=c", borders=True)
    labels, _ = first_case(converted)
    assert list(converted.cohort.labels) == ["background", "a", "b", "c", "a border", "b border", "c border"]
    assert set(labels[IDS == 200]) == {3, 6}
    assert not labels[IDS == 0].any()
    for start in ("5 objects have pixels of several types", "5 pixels have a type"):
        assert any(warning.startswith(start) for warning in converted.warnings)


@pytest.mark.parametrize(
    ("labels", "classes", "label_of"),
    [
        (["immune=ignore"], ["tumour", "spindle", "ignore"], [0, 1, 3, 2]),
        (["2=0"], ["tumour", "spindle"], [0, 1, 0, 2]),
        (["stroma=1", "spindle=1", "rest=2", "*=2"], ["stroma", "rest"], [0, 2, 2, 1]),
        (["1=cancer", "2=benign", "3=benign"], ["cancer", "benign"], [0, 1, 2, 2]),
    ],
)
def test_labels_name_merge_and_drop_types(source, labels, classes, label_of):
    coco(source)
    converted = convert(source, *labels)
    expected = np.array(label_of)[TYPES]
    is_object = (expected > 0) & (expected <= len(set(classes) - {"ignore"}))
    assert list(converted.cohort.labels)[1:] == classes
    assert np.array_equal(first_case(converted)[0], expected)
    assert are_same_objects(first_case(converted)[1], IDS * is_object)


def test_what_has_no_type_needs_a_meaning(source):
    ids = IDS.astype(np.int16)
    ids[0] = -1
    types_folder(source, ids, TYPES * (TYPES != 2))
    with pytest.raises(UserError, match=r"mean nothing yet: -1 \(in p0.tif\), 0 \(in p0.tif\)"):
        convert(source)
    labels, objects = first_case(convert(source, "0=ignore", "-1=ignore"))
    assert np.array_equal(labels, np.where(ids < 0, 3, np.array([0, 1, 3, 2])[TYPES]))
    assert objects.max() == 3


def test_coco_keeps_an_inner_object_and_ignores_a_crowd(source):
    inner, crowd = {"segmentation": box(22, 17, 25, 20)}, {"segmentation": box(0, 0, 16, 10), "iscrowd": 1}
    coco(source, [{"category_id": 2, **inner}, {"category_id": 1, **crowd}])
    converted = convert(source)
    expected = TYPES.copy()
    expected[17:20, 22:25] = 2
    expected[:10, :16][IDS[:10, :16] == 0] = 4
    assert np.array_equal(first_case(converted)[0], expected)
    assert first_case(converted)[1].max() == 5
    assert any(warning.startswith("5 objects overlap") for warning in converted.warnings)


def test_coco_decodes_an_image_once_to_check_it_and_once_to_write_it(source, monkeypatch):
    coco(source)
    decoded, decode = [], image_files.decode
    monkeypatch.setattr(image_files, "decode", lambda path: decoded.append(path) or decode(path))
    convert(source)
    assert decoded.count(source / "images" / "p3.png") == 2


def test_consep_keeps_its_test_set(source):
    consep(source / "Train")
    consep(source / "Test", images=[5])
    assert [case.name for case in convert(source).cohort.in_split("test")] == ["p5"]


def test_pannuke_keeps_its_folds_and_tissues(source):
    pannuke(source, 1)
    pannuke(source, 2)
    cases = convert(source).cases
    assert list(cases["fold"]) == [0] * 5 + [1] * 5
    assert set(cases["tissue"]) == {"Colon"}


def test_conic_keeps_the_patches_of_one_image_in_one_fold(source):
    conic(source, 10)
    (source / "patch_info.csv").write_text("patch_info\n" + "".join(f"crag_{n % 5}-000{n // 5}\n" for n in range(10)))
    folds = convert(source).cohort.folds
    assert sorted(fold["val"] for fold in folds) == [[f"crag_{n}-0000", f"crag_{n}-0001"] for n in range(5)]


class LeavesMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_array_is_never_unpickled(source):
    conic(source)
    np.save(source / "labels", np.array([LeavesMark(source / "mark")]), allow_pickle=True)
    with pytest.raises(UserError, match=r"labels\.npy.*never loaded"):
        convert(source)
    assert not (source / "mark").exists()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:300])


@pytest.mark.parametrize(
    ("write", "spoil", "labels", "message"),
    [
        (types_folder, lambda source: (source / "types/p1.png").unlink(), [], "p1.png: has no mask of types"),
        (types_folder, lambda source: types_folder(source, types=TYPES[1:]), [], "is 32 x 23, but its mask"),
        (types_folder, lambda source: types_folder(source, np.minimum(IDS, 1)), [], "is a binary mask"),
        (types_folder, lambda source: types_folder(source, np.where(IDS, IDS, 255)), [], "background that is not 0"),
        (types_folder, None, ["1=a", "2=b"], r"mean nothing yet: 3 \(in"),
        (consep, lambda source: cut_short(source / "Labels/p2.mat"), [], "p2.mat: cannot be read as a MATLAB"),
        (consep, lambda source: consep(source, [2], other=0), [], "p2.mat: has no types"),
        (consep, lambda source: consep(source, [2], type_map=TYPES / 2), [], "no exact whole numbers"),
        (conic, lambda source: cut_short(source / "images.npy"), [], "images.npy: is no whole array"),
        (conic, lambda source: np.save(source / "images", IMAGES), [], "but its images are 10 x"),
        (conic, lambda source: np.save(source / "images", IMAGES[:5] / 255), [], "no value above 1"),
        (coco, lambda source: coco(source, [{"category_id": 1, "bbox": [1, 1, 4, 4]}]), [], "only a box"),
        (coco, lambda source: coco(source, [{"category_id": 8}]), [], "category_id 8, which is not listed"),
        (coco, lambda source: (source / "images/p3.png").unlink(), [], "p3.png, which is not in"),
        (coco, lambda source: Image.new("RGB", (24, 32)).save(source / "images/p3.png"), [], "but 32 x 24 in"),
        (coco, None, ["imune=ignore"], "matches no type"),
        (coco, None, ["tumor=1", "*=2"], "matches no type"),
    ],
)
def test_what_would_give_wrong_labels_is_refused(source, write, spoil, labels, message):
    write(source)
    if spoil:
        spoil(source)
    with pytest.raises(UserError, match=message):
        convert(source, *labels)


def write_cells(source, nuclei=3, parent=None):
    def polygon(*place):
        return {"type": "Polygon", "coordinates": [np.array(square(*place)).tolist()]}

    properties = {"objectType": "cell", "classification": {"name": "Tumor"}}
    features = [
        {"type": "Feature", "geometry": polygon(100 + 40 * number, 100, 20), "properties": properties}
        | ({"nucleusGeometry": polygon(105 + 40 * number, 105, 10)} if number < nuclei else {})
        for number in range(3)
    ]
    if parent:
        region = {"objectType": "annotation", "classification": {"name": "Region*"}}
        features.append({"geometry": polygon(*parent), "properties": region})
    write_pyramid(source / "a.tif", painted_slide([]), mpp=1)
    (source / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def convert_cells(source, cells, **further):
    options = {"test_only": True, "mpp": 1, "tile": 512, "label": "Tumor=1", "workers": 1, "overwrite": True} | further
    return nnunet_ext.convert("slides", source, 1, cells=cells, **options)


@pytest.mark.parametrize(
    ("cells", "nuclei", "pixels", "warning"),
    [
        ("nuclei", 3, 300, None),
        ("whole", 3, 1200, None),
        (None, 3, 1200, "3 cells with nuclei, which were read whole"),
        ("nuclei", 2, 200, "1 cells without an outline of the nucleus"),
    ],
)
def test_the_user_chooses_nuclei_or_whole_cells(source, cells, nuclei, pixels, warning):
    write_cells(source, nuclei, parent=cells and (0, 0, 640))
    converted = convert_cells(source, cells)
    assert sum(case.content.count(1) for case in converted.cohort.cases) == pixels
    assert [warning in said for said in converted.warnings if "cells" in said] == [True] * bool(warning)


def test_nuclei_cannot_be_read_from_cells_that_have_none(source):
    write_cells(source, nuclei=0)
    with pytest.raises(UserError, match="3 cells without an outline of the nucleus"):
        convert_cells(source, "nuclei")


def test_cells_of_one_annotation_do_not_make_the_other_tissue_background(source):
    write_cells(source, parent=(90, 90, 150))
    # The annotation covers 150 x 150 of the tissue's 512 x 384 pixels, and tissue is found to the nearest 8.
    with pytest.raises(UserError, match=r"a.geojson.* leave out (88|89|90)% of the tissue"):
        convert_cells(source, "nuclei")
    within = convert_cells(source, "nuclei", objects="annotation", label=["Tumor=1", "Region*=roi"]).cohort.cases
    assert [sum(case.content.count(label) for case in within) for label in (0, 1)] == [150 * 150 - 300, 300]
    everywhere = convert_cells(source, "nuclei", unlabelled="background").cohort.cases
    assert sum(case.content.count(0) for case in everywhere) >= 512 * 384 - 300
