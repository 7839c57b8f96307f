"""No command replaces or deletes a file that it did not write, and nothing outdated is reused."""

import shutil
from dataclasses import dataclass

import pytest

from dataset_conversion.synthetic import write_synthetic_patches
from nnunet_ext.cli import demo
from nnunet_ext.errors import UserError
from nnunet_ext.storage.files import reuse_key
from nnunet_ext.storage.outputs import LEDGER_FILE, OutputFolder
from nnunet_ext.storage.tables import read_table
from tests.one_slide import LESION, PIXELS, areas, feature, segmenting, slide_folder, write_features
from tests.pyramids import painted_slide, square, write_pyramid


def table_of(workspace, column):
    return {row["slide"]: row.get(column, "") for row in read_table(workspace.root / "out" / "summary.csv")}


@pytest.mark.parametrize("name", ["summary.csv", "index.html", "scores.json"])
def test_segment_refuses_before_it_would_replace_a_file(workspace, name):
    write_features(slide_folder(workspace) / "a.geojson", feature("Tumor"))
    output = workspace.root / "out"
    output.mkdir()
    (output / name).write_text("slide,grade\n")
    assert str(output / name) in workspace.refusal(*segmenting(workspace, "--annotations", workspace.root / "slides"))
    assert [(path.name, path.read_text()) for path in output.iterdir()] == [(name, "slide,grade\n")]


def test_segment_works_among_other_files(workspace):
    slide_folder(workspace)
    theirs = {"scores.json": "[1]", "a/summary.json": "[2]", "b/summary.json": "not JSON", "replaced/a.txt": "3"}
    for name, text in theirs.items():
        (workspace.root / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace.root / "out" / name).write_text(text)
    for options in ((), ("--mirror",)):
        workspace.ext(*segmenting(workspace, *options))
    assert {name: (workspace.root / "out" / name).read_text() for name in theirs} == theirs
    assert len(table_of(workspace, "path")) == 1


def test_an_edited_or_swapped_output_is_no_longer_ours(tmp_path):
    for text in ("ours 1", "ours 2"):
        with OutputFolder(tmp_path, ["t.csv"]).writing("t.csv") as file:
            file.write_text(text)
    folder = OutputFolder(tmp_path, ["t.csv"])
    (tmp_path / "t.csv").write_text("ours 2, with a remark")
    with pytest.raises(UserError, match="edited since"), folder.writing("t.csv") as file:
        file.write_text("ours 3")
    folder.remove("t.csv")
    assert (tmp_path / "t.csv").read_text() == "ours 2, with a remark"


def test_a_folder_without_a_ledger_is_adopted_once_and_loses_nothing(tmp_path):
    (tmp_path / "t.csv").write_text("of 0.1.0, with a remark")
    with OutputFolder(tmp_path, ["t.csv"], ["t.csv", "u.csv"]).writing("t.csv") as file:
        file.write_text("new")
    # The ledger is hidden, and stays behind when a shell moves the files.
    (tmp_path / LEDGER_FILE).unlink()
    OutputFolder(tmp_path, ["t.csv"], ["t.csv", "u.csv"])
    assert {copy.read_text() for copy in tmp_path.glob("replaced/*/t.csv")} == {"of 0.1.0, with a remark", "new"}
    (tmp_path / "u.csv").write_text("put there later")
    with pytest.raises(UserError, match=r"u\.csv"):
        OutputFolder(tmp_path, ["t.csv", "u.csv"], ["t.csv", "u.csv"])


def test_a_score_follows_its_annotation_whichever_slides_a_run_names(workspace):
    folder = slide_folder(workspace)
    for seed, name in enumerate("bc", start=1):
        write_pyramid(folder / f"{name}.tif", painted_slide([LESION], (384, 320), 32, seed), mpp=1)
    for name in "ab":
        write_features(folder / f"{name}.geojson", feature("Tumor"))
    workspace.ext(*segmenting(workspace, "--annotations", folder, "--negative", "c"))
    assert table_of(workspace, "dice") == {"a": "1.0", "b": "1.0", "c": "0.0"}
    write_features(folder / "a.geojson", feature("Tumor", square(100, 100, 50)))
    workspace.ext(*segmenting(workspace, slides=folder / "b.tif"))
    assert table_of(workspace, "dice") == {"a": "0.4", "b": "1.0", "c": "0.0"}
    write_features(folder / "c.geojson", feature("Tumor", square(100, 100, 50)))
    assert "is declared --negative but has c.geojson" in workspace.refusal(*segmenting(workspace))
    assert table_of(workspace, "dice") == {"a": "", "b": "", "c": ""}
    workspace.ext(*segmenting(workspace, "--annotations", folder))
    assert table_of(workspace, "dice") == {"a": "0.4", "b": "1.0", "c": "0.4"}


def test_a_copied_slide_is_the_same_slide_and_a_changed_one_is_not(workspace):
    folder = slide_folder(workspace)
    workspace.ext(*segmenting(workspace))
    mask = workspace.root / "out" / "a" / "mask.ome.tif"
    written = mask.stat().st_mtime_ns
    elsewhere = shutil.copytree(folder, workspace.root / "elsewhere", copy_function=shutil.copyfile)
    workspace.ext(*segmenting(workspace, slides=elsewhere))
    assert "is a copy of" in workspace.ext(*segmenting(workspace, elsewhere))
    assert list(table_of(workspace, "path")) == ["a"] and mask.stat().st_mtime_ns == written
    write_pyramid(folder / "a.tif", PIXELS[:150], mpp=1)
    workspace.ext(*segmenting(workspace))
    assert areas(workspace) == {"a": 5_000}


def test_every_field_of_a_setting_changes_a_reuse_key():
    @dataclass
    class Settings:
        old: int = 1
        new: tuple = ()

    assert reuse_key(Settings()) == reuse_key(Settings()) != reuse_key(Settings(new=(1,)))


def test_an_unexpected_error_ends_only_its_slide(workspace):
    folder = slide_folder(workspace)
    write_pyramid(folder / "b.tif", painted_slide([LESION], (384, 320), 32, seed=1), mpp=1)
    # Nothing expects a file in the place of a slide's work folder, and only its worker comes upon it.
    (workspace.root / "out" / ".unfinished").mkdir(parents=True)
    (workspace.root / "out" / ".unfinished" / "a").touch()
    refusal = workspace.refusal(*segmenting(workspace, "--exact"))
    assert "a.tif: an unexpected error ended it: NotADirectoryError" in refusal
    assert areas(workspace) == {"b": 10_000} and "NotADirectoryError" in (workspace.root / "out/index.html").read_text()


def test_evaluate_and_overwrite_spare_other_files(workspace):
    write_synthetic_patches(source := workspace.root / "source", patients=5, images_each=1, size=40)
    (source / "mine.json").write_text("{}")
    assert "did not write it" in workspace.refusal(
        "evaluate", source / "masks", source / "masks", "--json", source / "mine.json"
    )
    workspace.ext("convert", "patches", source, "-d", 1)
    (workspace.raw() / "imagesTs" / "added_0000.png").touch()
    assert "imagesTs/added_0000.png" in workspace.refusal("convert", "patches", source, "-d", 1, "--overwrite")


def test_a_second_demo_leaves_the_first_alone(workspace, monkeypatch):
    def run(name, arguments, environment, log, folder):
        (folder / "segmented").mkdir(exist_ok=True)
        (folder / "segmented" / "scores.json").write_text('{"pooled_dice": 1}')
        return 0

    monkeypatch.setattr(demo, "run_program", run)
    workspace.ext("demo", workspace.root)
    (workspace.root / "segmented" / "corrected.geojson").touch()
    before = {path: path.stat().st_mtime_ns for path in workspace.root.rglob("*.*")}
    assert "run-2" in workspace.ext("demo", workspace.root)
    assert before == {path: path.stat().st_mtime_ns for path in before}
