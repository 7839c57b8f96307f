"""The commands of `docs/papers.md` on generated cohorts, with narrow networks and a tiny budget."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nnunet_ext.inference.engines import choice
from nnunet_ext.recipes import loading
from tests import warm
from tests.classification import graded_images as classifying
from tests.dataset_conversion.cohorts import OUTLINES, write_camelyon, write_tiger
from tests.encoders import TINY_DINOV3, stand_in_weights
from tests.pyramids import painted_slide, write_asap, write_pyramid

PAGE = Path(__file__).parents[2] / "docs" / "papers.md"
BUDGET = ["--set=epochs=1", "--set=iterations_per_epoch=2", "--set=batch_size=2", "--set=patch_size=128"]
BUDGET += ["--set=prediction.overlap=0"]
DINO = [*(each.removeprefix("network.") for each in TINY_DINOV3[1:]), "width=4", "prior_width=4", "rank=4"]
NARROW = {
    "nnUNetTrainerWNet": ["widths=[4, 4, 8, 8, 8]"],
    "nnUNetTrainerVMUNet": ["width=16", "states=2", "depths=[1, 0, 0, 0]", "decoder_depths=[1, 0, 0, 0]"],
    "nnUNetTrainerUNetPlusPlus": ['encoder="tu-test_resnet"', "width=2"],
    **dict.fromkeys(("nnUNetTrainerDinoUNet", "nnUNetTrainerDinoUNetBCE", "nnUNetTrainerDinoNestedUNet"), DINO),
}


@pytest.fixture
def page(workspace, monkeypatch):
    """Runs the commands of one section. Each shipped recipe is replaced by a narrow one that extends it."""
    warm.use(monkeypatch)
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(choice, "has_openvino", lambda: False)
    plans, weights = workspace.root / "plans", workspace.root / "encoder.pth"
    shutil.copytree(loading._SHIPPED, plans)
    torch.save(stand_in_weights(), weights)
    for name in loading.shipped_recipes():
        keys = NARROW.get(loading.load_recipe(name).trainer, ["width=4"])
        keys = [*keys, f"encoder_weights={json.dumps(str(weights))}"] if keys is DINO else keys
        whole = loading.load_recipe(name).model_dump(mode="json", exclude_defaults=True)
        lines = [f"{key}={json.dumps(value)}" for key, value in loading.flattened(whole).items()]
        own = {f"network.{key}".partition("=")[0]: f"network.{key}" for key in keys}
        kept = [line for line in lines if line.partition("=")[0] not in own]
        (workspace.root / f"{name}.toml").write_text("\n".join([*kept, *own.values()]))
    for file in workspace.root.glob("*.toml"):
        file.replace(plans / file.name)
    monkeypatch.setattr(loading, "_SHIPPED", plans)

    def run(section, **further):
        text = re.search(rf"^## {section}\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.M | re.S)[1]
        commands = map(shlex.split, re.findall(r"^    nnunet-ext (.*)", text, re.M))
        return [workspace.ext(*each, *further.get(each[0], ())) for each in commands]

    return run


def rows_of(file, title):
    table = re.search(rf"### {title}.*?\n\n(.*?)\n\n", file.read_text(), re.S)[1]
    return [line.strip("| ").replace("\\", "").split(" | ") for line in table.splitlines()[2:]]


def tables_file(workspace, dataset_id, report="report"):
    return next((workspace.root / "results" / workspace.raw(dataset_id).name).glob(f"{report}/tables.md"))


def masks(folder, names):
    return [np.asarray(Image.open(folder / f"{name}.png")) for name in names]


def write_glas(folder):
    folder.mkdir()
    names = [*(f"train_{number}" for number in range(5)), "testA_1", "testB_1"]
    for seed, name in enumerate(names):
        pixels = painted_slide([(10 + 5 * seed, 20, 30)], (80, 64), 0, seed)
        Image.fromarray(pixels).save(folder / f"{name}.bmp")
        Image.fromarray((pixels[..., 0] < 150).astype(np.uint8)).save(folder / f"{name}_anno.bmp")
    (folder / "Grade.csv").write_text("name,patient ID\n" + "".join(f"{name},{name}\n" for name in names))


@pytest.mark.slow
def test_htnets_tables(workspace, page):
    write_glas(workspace.root / "GLAS")
    write_camelyon(workspace.root / "CAMELYON16", True, painted_slide([(100, 100, 160)], (1100, 1100), 0))
    for number in range(3, 6):
        pixels = painted_slide([(100, 100, 160)], (1100, 1100), 0, seed=number + 20)
        write_pyramid(workspace.root / "CAMELYON16" / "images" / f"tumor_00{number}.tif", pixels, mpp=0.2425)
        write_asap(workspace.root / "CAMELYON16" / "annotations" / f"tumor_00{number}.xml", OUTLINES[:1])
    *_, measured = page("HT-Net", run=[*BUDGET, "--folds", 0], measure=["--passes", 1, "--batch-size", 1])
    for dataset_id, number, systems, published in ((12, 4, 6, "89.37"), (11, 5, 6, "93.04"), (12, 6, 4, "89.37")):
        rows = rows_of(tables_file(workspace, dataset_id), f"HT-Net, Table {number}")
        assert [row[1].rpartition(", ")[2] for row in rows] == ["Published", "test set", "validation folds"] * systems
        assert rows[-3][2].startswith(published) and "epochs=1" in rows[-1][-1]
    pooled = rows_of(tables_file(workspace, 13), "HT-Net, Table 5")
    assert [row[1].rpartition(", ")[2] for row in pooled[-2:]] == ["Published", "validation folds"]
    assert measured.count("Measured") == 6 and re.search(r"UCTransNet +Published +66.5 +50.8 +15.6 +3427.5", measured)

    workspace.ext("run", "-d", 11, "--recipe", "htnet-glas", "--folds", 1, *BUDGET)
    model, names, by_fold = workspace.model("nnUNetTrainerHTNet", "htnet-glas", 11), ["testA_1", "testB_1"], []
    truth = np.array(masks(workspace.raw(11) / "labelsTs", names))
    for fold in (0, 1):
        found = np.array(masks(model / f"fold_{fold}" / "predictions" / workspace.raw(11).name, names))
        pairs = [(truth == label, found == label) for label in (0, 1)]
        by_fold.append(np.mean([200 * (one & other).sum() / (one.sum() + other.sum()) for one, other in pairs]))
    *_, tested, _ = rows_of(tables_file(workspace, 11), "HT-Net, Table 7")
    assert tested[2] == f"{np.mean(by_fold):.2f} ± {np.std(by_fold, ddof=1):.2f}"


@pytest.mark.slow
def test_dino_nestedunets_tables(workspace, page):
    for offset, (cohort, mpp) in enumerate({"CHTN": 0.5, "OSU": 0.25}.items(), start=1):
        for number in range(4):
            pixels = painted_slide([(100, 100, 160)], (384, 320), 16, seed=10 * offset + number)
            write_pyramid(workspace.root / cohort / f"{cohort}{number}.tif", pixels, mpp=mpp)
            write_asap(workspace.root / cohort / f"{cohort}{number}.xml", OUTLINES[:1])
    write_camelyon(workspace.root / "CAMELYON16", True)
    write_tiger(workspace.root / "WSIBULK")
    page("Dino-NestedUNet", run=BUDGET)
    for dataset_id, slides, published in ((21, 4, "0.9455"), (22, 4, "0.9505"), (23, 3, "0.8462")):
        file = tables_file(workspace, dataset_id)
        assert rows_of(file, "Dino-NestedUNet, Table 1")[1][2:] == [str(slides), str(slides - 2), "1", "1"]
        rows = rows_of(file, "Dino-NestedUNet, Table 2")
        assert len(rows) == 8 and rows[6][2].startswith(published)
    assert rows_of(tables_file(workspace, 21, "report_on_*OSU"), "Dino-NestedUNet, Table 3")[0][2] == "0.8643"

    published, ours = rows_of(tables_file(workspace, 21, "report_on_*TIGER"), "Dino-NestedUNet, Table 3")
    model, names = workspace.model("nnUNetTrainerDinoNestedUNet", "dino-nestedunet-paper", 21), workspace.manifest(24)
    pairs = masks(workspace.raw(24) / "labelsTs", names), masks(model / "predictions" / workspace.raw(24).name, names)
    iou = np.mean([(truth & found).sum() / (truth | found).sum() for truth, found in zip(*pairs, strict=True)])
    assert published[2:4] == ["0.8176", "0.7773"] and float(ours[3].split()[0]) == pytest.approx(iou, abs=2e-3)


@pytest.mark.slow
def test_danets_tables(workspace, page):
    classifying.write_cohort(workspace.root)
    for name, target in {"BREAST": "source", "COLON": "source", "GRADES": "source", "NUCLEI": "nuclei"}.items():
        (workspace.root / name).symlink_to(target)
    tiny = [*classifying.TINY, "--set=epochs=1", "--set=iterations_per_epoch=2", "--mpp", 1, "--repeats", 1]
    page("DANet", classify=tiny)
    for number, systems, published in ((1, 3, "92.5"), (2, 3, "95.33"), (3, 3, "91.6"), (4, 6, "91.6"), (5, 4, "91.6")):
        rows = rows_of(workspace.root / f"table-{number}" / "tables.md", f"DANet, Table {number}")
        assert [row[1] == "Published" for row in rows] == [True, False] * systems and rows[0][2].startswith(published)
    assert len(rows_of(workspace.root / "table-6" / "tables.md", "DANet, Table 6")) == 8
