import re
import shutil

import numpy as np
import pytest
from PIL import Image

from dataset_conversion.pipeline.quality import quality_fault
from nnunet_ext.datasets.protocols import DINO, HTNET
from nnunet_ext.datasets.raw import RawDataset
from tests.dataset_conversion.cohorts import LESIONS, OUTLINES, write_camelyon, write_tiger
from tests.pyramids import TUMOUR, painted_slide, square, write_asap, write_geojson, write_pyramid

SMALL = ("--mpp", 1, "--tile", 64, "--workers", 1)


def tiles(workspace, dataset_id=1):
    for case, row in workspace.manifest(dataset_id).items():
        part, raw = "Tr" if row["split"] == "train" else "Ts", workspace.raw(dataset_id)
        yield (
            row,
            np.asarray(Image.open(raw / f"images{part}/{case}_0000.png")),
            np.asarray(Image.open(raw / f"labels{part}/{case}.png")),
        )


def assert_labels_lie_on_tumour(workspace, dataset_id=1):
    found = 0
    for _, image, labels in tiles(workspace, dataset_id):
        # A resampled edge is a blend, so only what is clearly one or the other is compared.
        assert (labels[image[..., 0] < TUMOUR[0] + 30] == 1).all()
        assert (labels[image[..., 0] > 200] != 1).all()
        found += (labels == 1).sum()
    assert found


@pytest.fixture
def cohort(workspace):
    folder = workspace.root / "slides"
    for number in range(5):
        write_pyramid(folder / f"s{number}.tif", painted_slide(LESIONS, seed=number), ome=number == 0)
    for number in (0, 1):
        write_asap(folder / f"s{number}.xml", OUTLINES)
    write_geojson(folder / "s2.geojson", OUTLINES)
    write_geojson(folder / "S3.tif.geojson", OUTLINES)
    Image.fromarray(painted_slide(LESIONS)[::2, ::2, 0] == TUMOUR[0]).save(folder / "s4_mask.png")
    return folder


def convert(cohort, dataset_id=1):
    return ("convert", "slides", cohort, "-d", dataset_id, "--label", "tumor=1", *SMALL)


def test_only_grid_tiles_are_scored_and_no_small_object_is_lost(workspace, cohort):
    workspace.ext(*convert(cohort), "--grid-tiles", 6, "--sampled-tiles", 5)
    assert_labels_lie_on_tumour(workspace)
    manifest = workspace.manifest()
    assert workspace.description()["labels"] == {"background": 0, "tumor": 1}
    for fold in workspace.folds():
        assert [manifest[case]["role"] for case in fold["val"]] == ["grid"] * 6
        assert not {manifest[case]["slide"] for case in fold["val"]} & {
            manifest[case]["slide"] for case in fold["train"]
        }
    for slide in (f"s{number}" for number in range(5)):
        sampled = [row for row in manifest.values() if (row["slide"], row["role"]) == (slide, "sampled")]
        assert 3 <= len(sampled) <= 5
        assert any(0 <= 500 - int(row["x"]) <= 120 and 0 <= 400 - int(row["y"]) <= 120 for row in sampled)

    scored = workspace.root / "scored"
    scored.mkdir()
    for case in (case for fold in workspace.folds() for case in fold["val"]):
        shutil.copy(workspace.raw() / "labelsTr" / f"{case}.png", scored)
    assert re.search(r"Images +30\n +Slides +5", workspace.ext("evaluate", scored, workspace.raw() / "labelsTr"))


def test_workers_change_nothing_and_a_dry_run_counts_right(workspace, cohort):
    estimate = workspace.ext(*convert(cohort), "--dry-run")
    assert not (workspace.root / "raw").exists()
    workspace.ext(*convert(cohort))
    workspace.ext(*convert(cohort, 2), "--workers", 2)
    assert workspace.description(1) == workspace.description(2)
    assert f"Would write {len(workspace.manifest())} tiles" in estimate
    number, unit = re.search(r"about ([\d.]+) (\w+) raw", estimate).groups()
    written = sum(path.stat().st_size for path in (workspace.raw() / "imagesTr").iterdir())
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(written, rel=0.25)


def test_a_corrupt_slide_is_named_and_the_others_are_not_converted_twice(workspace, cohort):
    whole = (cohort / "s2.tif").read_bytes()
    (cohort / "s2.tif").write_bytes(whole[:20000] + bytes(20000) + whole[40000:])
    text = workspace.refusal(*convert(cohort))
    assert "1 of 5 slides failed" in text and "s2.tif: cannot be read" in text
    assert not list((workspace.root / "raw").glob("Dataset*"))
    finished = {path.name: path.stat().st_mtime_ns for path in (workspace.root / "raw").rglob("s[034]_*_0000.png")}

    (cohort / "s2.tif").write_bytes(whole)
    write_asap(cohort / "s1.xml", OUTLINES[:1])
    workspace.ext(*convert(cohort))
    assert finished and finished == {
        name: (workspace.raw() / "imagesTr" / name).stat().st_mtime_ns for name in finished
    }
    workspace.ext(*convert(cohort, 2))
    assert workspace.description(1) == workspace.description(2)
    assert len(list((workspace.raw() / "labelsTr").iterdir())) == len(workspace.manifest())


def test_what_is_unknown_is_asked_for(workspace, cohort):
    write_pyramid(cohort / "healthy.tif", painted_slide(), mpp=None)
    write_pyramid(cohort / "=blank <é>.tif", painted_slide(margin=0) * 0 + 243)
    assert "healthy.tif: has no annotation file" in workspace.refusal(*convert(cohort))
    negative = ("--negative", "HEALTHY", "--negative", "=blank*")
    assert "--slide-mpp" in workspace.refusal(*convert(cohort), *negative)
    write_asap(cohort / "s0.xml", [*OUTLINES, ("Stroma", square(300, 100, 40)), ("Tumor", [(1, 1)])])
    assert "no --label for 'Stroma'" in workspace.refusal(*convert(cohort), *negative)
    workspace.ext(*convert(cohort), *negative, "--slide-mpp", 0.25, "--label", "stroma=skip")
    assert_labels_lie_on_tumour(workspace)
    page = (workspace.raw() / "overview.html").read_text()
    assert "=blank &lt;é&gt;" in page and "no tissue was found" in page and "1 shapes without area" in page


def test_outlines_of_another_slide_and_mere_points_are_not_taken_for_a_negative_slide(workspace, cohort):
    write_asap(cohort / "s0.xml", [("Tumor", square(9000, 9000, 50))])
    write_asap(cohort / "s1.xml", [("Tumor", [(100, 100)])])
    text = workspace.refusal(*convert(cohort))
    assert "s0.xml: lies outside s0.tif" in text and "s1.xml: outlines no foreground" in text


def test_outside_the_region_of_interest_is_ignored(workspace, cohort):
    options = (*convert(cohort), "--label", "Region=roi", "--skip", "s[234]", "--folds", 2)
    assert "has no region of interest" in workspace.refusal(*options)
    for number in (0, 1):
        write_asap(cohort / f"s{number}.xml", [*OUTLINES, ("Region", square(80, 80, 200))])
    workspace.ext(*options)
    assert workspace.description()["labels"] == {"background": 0, "tumor": 1, "ignore": 2}
    scored = np.concatenate([labels.ravel() for row, _, labels in tiles(workspace) if row["role"] == "grid"])
    assert np.bincount(scored)[:2].tolist() == [2 * (100**2 - 80**2), 2 * 80**2]


@pytest.mark.parametrize("flat", [False, True])
def test_camelyon16(workspace, flat):
    source = write_camelyon(workspace.root / "c", flat)
    workspace.ext("convert", "camelyon16", source, "-d", 1, "--tile", 64, "--workers", 1)
    assert_labels_lie_on_tumour(workspace)
    rows = workspace.manifest().values()
    assert {(row["slide"], row["role"]) for row in rows if row["split"] == "test"} == {
        ("test_001", "grid"),
        ("test_002", "grid"),
    }
    assert "normal_086" not in {row["slide"] for row in rows}
    counts = {slide: np.zeros(3, int) for slide in ("tumor_001", "tumor_002", "tumor_010")}
    for row, _, labels in tiles(workspace):
        if row["slide"] in counts and row["role"] == "grid":
            counts[row["slide"]] += np.bincount(labels.ravel(), minlength=3)
    assert [each[1] for each in counts.values()] == [40**2 + 2**2] * 3
    # On the partly annotated slide, only the exclusion is known to be normal.
    assert (counts["tumor_010"][0], counts["tumor_001"][2]) == (10**2, 0)
    (source / "reference.csv").unlink()
    assert "test_002.tif: has no annotation" in workspace.refusal("convert", "camelyon16", source, "-d", 2)


def test_the_papers_protocols(workspace):
    pixels = painted_slide(size=(3200, 1100), margin=0)
    pixels[:, 1024:2048] -= (
        np.random.default_rng(0).integers(90, size=(275, 256, 1), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    )
    source = write_camelyon(workspace.root / "c", True, pixels)
    workspace.ext("convert", "camelyon16", source, "-d", 1, "--protocol", "htnet", "--workers", 1)
    kept = {(row["slide"], int(row["x"])) for row in workspace.manifest().values()}
    # Only the middle patch is sharp. The first is kept where it holds tumour.
    assert kept == {
        (name, 1024)
        for name in ("normal_001", "normal_002", "tumor_001", "tumor_002", "tumor_010", "test_001", "test_002")
    } | {(name, 0) for name in ("tumor_001", "tumor_002", "tumor_010", "test_001")}
    assert {image.shape for _, image, _ in tiles(workspace)} == {(256, 256, 3)}
    assert (workspace.description()["numTraining"], len(workspace.folds())) == (9, 5)
    # What is not outlined on the partly annotated tumor_010 is background.
    assert "ignore" not in workspace.description()["labels"]

    workspace.ext("convert", "camelyon16", source, "-d", 2, "--protocol", "dino", "--workers", 1, "--sampled-tiles", 2)
    datasets = [RawDataset(workspace.raw(number)) for number in (1, 2)]
    recorded = [(dataset.protocol, dataset.is_quality_filtered, dataset.has_guided_tiles) for dataset in datasets]
    assert recorded == [(HTNET, True, False), (DINO, False, True)]
    manifest, (fold,) = workspace.manifest(2), workspace.folds(2)
    parts = [fold["train"], fold["val"], [case for case in manifest if manifest[case]["split"] == "test"]]
    assert sorted(slide for part in parts for slide in {manifest[case]["slide"] for case in part}) == [
        "tumor_001",
        "tumor_002",
        "tumor_010",
    ]


def test_the_dino_protocol_scores_tiles_that_follow_the_outlines(workspace):
    folder, lesion = workspace.root / "slides", (2500, 200, 500)
    for number in range(3):
        write_pyramid(
            folder / f"s{number}.tif", painted_slide([lesion], (12288, 1024), 16, number), downsamples=(1, 16)
        )
        write_asap(folder / f"s{number}.xml", [("Tumor", square(*lesion))])
    converting = ("convert", "chtn", folder, "-d", 1, "--protocol", "dino", "--workers", 1)
    assert "has no grid" in workspace.refusal(*converting, "--grid-tiles", 5)
    workspace.ext(*converting, "--sampled-tiles", 4)
    tested = [(row, labels) for row, _, labels in tiles(workspace) if row["split"] == "test"]
    assert {(row["role"], float(row["weight"])) for row, _ in tested} == {("grid", 1)}
    # One tile in twelve of a grid would hold tumour.
    assert len(tested) / 2 <= sum(labels.any() for _, labels in tested) < len(tested)


def test_each_quality_criterion():
    noise = np.random.default_rng(0).integers(-40, 40, (256, 256, 1))
    good, ramp = noise + np.array([180, 100, 170]), np.linspace(-60, 60, 256)[:, None, None]
    faulty = {
        None: good,
        "low contrast": noise // 4 + np.array([180, 100, 170]),
        "under- or overexposed": np.where(noise > 30, good, 0),
        "mostly background": np.where(np.arange(256)[:, None, None] < 50, good, 240),
        "blurred": 0 * noise + ramp + np.array([180, 100, 170]),
        "faded": noise + np.array([200, 193, 200]),
        "black regions": np.where(np.arange(256)[:, None, None] < 50, 0, good),
    }
    assert [quality_fault(image.astype(np.uint8)) for image in faulty.values()] == list(faulty)


def test_tiger_as_an_external_test_set(workspace):
    workspace.ext("convert", "tiger", write_tiger(workspace.root / "t"), "-d", 1, "--test-only", "--workers", 1)
    assert_labels_lie_on_tumour(workspace)
    assert [(row["split"], row["role"], row["mpp_x"]) for row in workspace.manifest().values()] == [
        ("test", "grid", "0.5")
    ] * 5


@pytest.mark.parametrize(("name", "mpp"), [("chtn", 0.5), ("osu", 0.25)])
def test_chtn_and_osu_take_slides_or_patches(workspace, cohort, name, mpp):
    workspace.ext("convert", name, cohort, "-d", 1, "--workers", 1)
    assert workspace.description()["nnunet_ext"]["mpp_x"] == mpp
    patches = workspace.root / "patches"
    shutil.copytree(workspace.raw() / "labelsTr", patches / "masks")
    (patches / "images").mkdir()
    for path in (workspace.raw() / "imagesTr").iterdir():
        shutil.copy(path, patches / "images" / path.name.replace("_0000", ""))
    workspace.ext("convert", name, patches, "-d", 2, "--protocol", "dino", "--patient-pattern", r"s\d")
    assert_labels_lie_on_tumour(workspace, 2)
    assert workspace.description(2)["labels"] == {"background": 0, "tumor": 1}
    assert {image.shape for _, image, _ in tiles(workspace, 2)} == {(1024, 1024, 3)}


@pytest.mark.slow(warm=True)
def test_real_monuseg(workspace, real_data):
    source = shutil.copytree(real_data / "monuseg", workspace.root / "m", copy_function=shutil.copyfile)
    source.chmod(0o755)
    first = sorted(source.glob("*.xml"))[0]
    first.write_text(re.sub(r'MicronsPerPixel="[^"]*"', "", first.read_text(encoding="utf-8")), encoding="utf-8")
    assert f"0.25 um/px, since they record no resolution: {first.stem}." in workspace.ext(
        "convert", "monuseg", source, "-d", 1, "--workers", 1
    )
    assert len({row["patient"] for row in workspace.manifest().values()}) == len(workspace.manifest()) == 8
    for row, image, labels in tiles(workspace):
        assert np.array_equal(image, Image.open(source / f"{row['slide']}.tif"))
        assert 0.05 < labels.mean() < 0.45
        assert image[labels == 1].mean() < image[labels == 0].mean() - 25


@pytest.mark.slow
def test_a_moved_dataset_passes_nnunets_check_and_trains(workspace):
    source = write_camelyon(workspace.root / "c", True)
    workspace.ext("convert", "camelyon16", source, "-d", 1, "--tile", 64, "--workers", 1, "--sampled-tiles", 2)
    moved = workspace.copied_to(workspace.root.parent / "moved")
    shutil.rmtree(workspace.root)
    moved.run("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "2d", "-np", 1, "-npfp", 1, "--verify_dataset_integrity")
    moved.plan("htnet", "network.width=4", "iterations_per_epoch=30", "optimizer.learning_rate=0.01")
    trainer = moved.trainer()
    trainer.run_training()
    first_loss, last_loss = trainer.logger.get_value("train_losses", step=None)
    assert last_loss < first_loss - 0.05


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_slide_under_two_names_is_refused(workspace, cohort, saved_again):
    write_pyramid(cohort / "s2.tif", painted_slide(LESIONS, seed=1), tile=64 if saved_again else 128)
    assert re.search(r"s1\.tif and .*s2\.tif", workspace.refusal(*convert(cohort)))


def test_excels_table_of_patients(workspace, cohort):
    rows = "".join(f"s{number}.tif;Müller {number}\r\n" for number in range(5))
    (workspace.root / "patients.csv").write_bytes(f"Slide ID;Patient ID\r\n{rows}".encode("cp1252"))
    workspace.ext(*convert(cohort), "--groups", workspace.root / "patients.csv")
    assert {row["patient"] for row in workspace.manifest().values()} == {f"Müller {number}" for number in range(5)}
