import numpy as np
import pytest
from PIL import Image


def write_release(folder, parts):
    folder.mkdir()
    rows = ["name,patient ID, grade (GlaS)"]
    for part in parts:
        for number in range(1, 7):
            glands = np.zeros((30, 60), np.uint8)
            glands[5:20, :30], glands[5:20, 30:40] = 1, 2
            Image.fromarray(glands).save(folder / f"{part}_{number}_anno.bmp")
            Image.new("RGB", (60, 30), (200, 100, number)).save(folder / f"{part}_{number}.bmp")
            rows.append(f"{part}_{number},{number}, benign")
    (folder / "Grade.csv").write_bytes("\r\n".join(rows).encode())
    return folder


def test_the_bmp_release_keeps_its_size_and_its_instances(workspace):
    workspace.ext("convert", "glas", write_release(workspace.root / "glas", ["train", "testA", "testB"]), "-d", 1)
    assert len(list((workspace.raw() / "imagesTs").iterdir())) == 12
    instances = np.asarray(Image.open(workspace.raw() / "instancesTs" / "testA_3.png"))
    assert np.bincount(instances.ravel()).tolist() == [1200, 450, 150]
    assert np.array_equal(Image.open(workspace.raw() / "labelsTs" / "testA_3.png"), instances > 0)
    row = workspace.manifest()["testA_3"]
    assert (row["split"], row["part"], row["patient"], float(row["mpp_x"])) == (
        "test",
        "testA",
        "3",
        pytest.approx(0.62),
    )


@pytest.mark.parametrize("protocol", [(), ("--protocol", "htnet")])
def test_pooled_parts_are_each_held_out_once(workspace, protocol):
    release = write_release(workspace.root / "glas", ["train", "testA", "testB"])
    workspace.ext("convert", "glas", release, "-d", 1, "--pool", *protocol)
    held_out = [fold["val"] for fold in workspace.folds()]
    names = {f"{part}_{number}" for part in ("train", "testA", "testB") for number in range(1, 7)}
    assert sorted(name for own in held_out for name in own) == sorted(names)
    assert not list(workspace.raw().glob("*Ts/*")) and len(list(workspace.raw().glob("instancesTr/*"))) == 18
    # An image's number is its patient, whom only the paper's protocol spreads over several folds.
    assert (sum(len({name[-1] for name in own}) for own in held_out) == 6) == (not protocol)


def test_a_test_part_alone_converts_but_cannot_train(workspace):
    workspace.ext("convert", "glas", write_release(workspace.root / "glas", ["testB"]), "-d", 1)
    assert "only test cases" in workspace.refusal("plan", "-d", 1, "--recipe", "htnet")


def test_missing_files_are_named(workspace):
    release = write_release(workspace.root / "glas", ["train"])
    (release / "train_2_anno.bmp").unlink()
    assert "train_2.bmp: has no train_2_anno" in workspace.refusal("convert", "glas", release, "-d", 1)
    (release / "Grade.csv").unlink()
    assert "no Grade.csv" in workspace.refusal("convert", "glas", release, "-d", 1)


def test_a_copy_with_binary_masks_is_refused(workspace):
    release, glands = write_release(workspace.root / "glas", ["train"]), np.zeros((30, 60), np.uint8)
    glands[5:20, 5:20] = glands[5:20, 30:40] = 255
    for path in release.glob("*_anno.bmp"):
        Image.fromarray(glands).save(path)
    assert "has binary masks" in workspace.refusal("convert", "glas", release, "-d", 1)


def test_real_glas_has_folds_of_unseen_patients(workspace, real_data):
    assert "no test on new patients" in workspace.ext("convert", "glas", real_data / "glas", "-d", 1, "--size", 256)
    manifest, section = workspace.manifest(), workspace.description()["nnunet_ext"]
    assert (len(manifest), workspace.description()["numTraining"]) == (105, 85)
    assert (section["mpp_x"], section["mpp_y"]) == pytest.approx((0.62 * 775 / 256, 0.62 * 522 / 256))
    for fold in workspace.folds():
        assert 14 <= len(fold["val"]) <= 20
        assert not {manifest[case]["patient"] for case in fold["val"]} & {
            manifest[case]["patient"] for case in fold["train"]
        }
    native = np.asarray(Image.open(real_data / "glas" / "train_1_anno.png"))
    assert np.array_equal(Image.open(workspace.raw() / "instancesTr" / "train_1.png"), native)
    assert np.mean(Image.open(workspace.raw() / "labelsTr" / "train_1.png")) == pytest.approx(
        (native > 0).mean(), abs=0.005
    )


def test_the_papers_protocol_folds_by_image_and_says_so(workspace, real_data):
    assert "folds may leak" in workspace.ext("convert", "glas", real_data / "glas", "-d", 1, "--protocol", "htnet")
    assert [len(fold["val"]) for fold in workspace.folds()] == [17] * 5
    assert Image.open(workspace.raw() / "imagesTr" / "train_1_0000.png").size == (256, 256)


def test_borders_part_touching_glands(workspace):
    workspace.ext("convert", "glas", write_release(workspace.root / "glas", ["train"]), "-d", 1, "--borders")
    labels = np.asarray(Image.open(workspace.raw() / "labelsTr" / "train_1.png"))
    assert workspace.description()["labels"] == {"background": 0, "gland": 1, "border": 2}
    # Glands so small get the narrowest border, or half their depth, and the image's edge is none.
    assert labels[12].tolist() == [1] * 27 + [2] * 5 + [1] * 6 + [2] * 2 + [0] * 20
