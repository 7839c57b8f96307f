import threading

import numpy as np
import pytest
import tifffile
from PIL import Image

import nnunet_ext
from nnunet_ext.objects.census import ObjectCensus
from tests.one_slide import feature, label_counts, slide_folder, write_features
from tests.pyramids import GLASS, painted_slide, write_pyramid
from tests.stand_ins import write_model


def test_convert_takes_mappings_and_returns_the_manifest(workspace, capfd):
    folder = slide_folder(workspace)
    write_features(folder / "a.geojson", feature("Tumor"))
    with workspace.activated():
        converted = nnunet_ext.convert(
            "slides", str(folder), 1, mpp=1, test_only=True, label={"Tumor": 1}, groups={"a": "007"}
        )
    assert list(label_counts(workspace).values()) == [100 * 100]
    assert set(converted.cases["patient"]) == {"007"} and set(converted.cases["mpp_x"]) == {1.0}
    assert converted.cases["fold"].isna().all()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("cohort", "options", "message"),
    [("glass", {}, "Choose from: .*glas"), ("glas", {"tiles": 3}, "no option tiles here. Choose from: .*size")],
)
def test_a_slip_is_an_error_that_lists_the_choices(tmp_path, cohort, options, message):
    with pytest.raises(nnunet_ext.UserError, match=message):
        nnunet_ext.convert(cohort, tmp_path, 1, **options)


def test_segment_returns_tables_masks_and_outlines(workspace, capfd):
    for name, side in {"007": 100, "NA": 60}.items():
        write_pyramid(workspace.root / "slides" / f"{name}.tif", painted_slide([(100, 80, side)]), mpp=1)
    (workspace.root / "slides" / "torn.svs").write_bytes(b"II*\0" + bytes(99))
    model, output = str(write_model(workspace.root / "m")), str(workspace.root / "out")
    segmented = nnunet_ext.segment(str(workspace.root / "slides"), model, output)
    assert [failure.path.name for failure in segmented.failures] == ["torn.svs"]

    results = nnunet_ext.open_results(output)
    areas = results.slides.set_index("slide")["tumor_area_mm2"]
    assert (areas["007"], areas["NA"]) == pytest.approx((0.01, 0.0036))
    assert results.mask("007")[80:180, 100:200].all() and results.mask("007").sum() == 100 * 100
    ((name, outline),) = results.outlines("NA").itertuples(index=False)
    assert (name, outline.bounds) == ("tumor", (100, 80, 160, 140))
    assert results.pooled_dice is None and capfd.readouterr() == ("", "")
    with pytest.raises(nnunet_ext.FileError, match="has no result '7'"):
        results.mask("7")


def test_segment_returns_each_slides_summary(workspace):
    slides, model = slide_folder(workspace), write_model(workspace.root / "m")
    result = nnunet_ext.segment(slides, model, workspace.root / "out", mirror=True)
    assert result.summaries["a"]["classes"]["tumor"]["area_mm2"] == pytest.approx(0.01) and result.failures == []


@pytest.mark.parametrize("mpp", [1, 0.5, (0.5, 1), np.float32(0.5)])
def test_an_array_gets_labels_of_its_own_size(tmp_path, mpp):
    predictor = nnunet_ext.load_model(str(write_model(tmp_path / "m")))
    expected = np.zeros((200, 300), np.uint8)
    expected[40:120, 100:180] = 1
    labels = predictor.predict(painted_slide([(100, 40, 80)], (300, 200), 0), mpp=mpp)
    assert labels.dtype == np.uint8 and (labels != expected).sum() <= 16


@pytest.mark.parametrize(
    ("image", "mpp", "message"),
    [
        (np.zeros((9, 9, 3)), 1, "Give uint8 RGB"),
        (np.zeros((3, 9, 9), np.uint8), 1, "Give uint8 RGB"),
        (np.zeros((9, 9, 3), np.uint8), None, "Give the image's resolution"),
        (np.zeros((900, 900, 3), np.uint8), 10, "Use `segment`"),
    ],
)
def test_an_unfit_array_is_refused(tmp_path, image, mpp, message):
    with pytest.raises(nnunet_ext.UserError, match=message):
        nnunet_ext.load_model(write_model(tmp_path / "m"), exact=True).predict(image, mpp)


def test_evaluate_returns_numbers_and_tables(tmp_path):
    for folder, widths in {"predicted": (10, 5), "reference": (10, 15)}.items():
        (tmp_path / folder).mkdir()
        for case, width in zip("ab", widths, strict=True):
            Image.fromarray(np.tile(np.arange(20) < width, (20, 1))).save(tmp_path / folder / f"{case}.png")
    evaluation = nnunet_ext.evaluate(tmp_path / "predicted", tmp_path / "reference")
    assert (evaluation.pooled_dice, evaluation.mean_dice) == pytest.approx((30 / 40, (1 + 0.5) / 2))
    assert evaluation.cases.to_numpy().tolist() == [["a", 1.0], ["b", 0.5]]
    assert evaluation.classes[["recall", "precision"]].to_numpy().tolist() == [[1.0, 15 / 25], [15 / 25, 1.0]]


def test_segment_takes_patients_as_a_mapping(workspace):
    slides, model = slide_folder(workspace), write_model(workspace.root / "m")
    for patient in ("P1", "P2"):
        results = nnunet_ext.segment(slides, model, workspace.root / "out", groups={"a": patient}).results
        assert list(results.study["patient"]) == [patient]


def test_background_is_certain_on_glass_whatever_the_blocks(workspace):
    pixels = np.full((600, 2100, 3), GLASS, np.uint8)
    pixels[:320, :384] = painted_slide([(100, 80, 100)], (384, 320), 32)
    write_pyramid(workspace.root / "a.tif", pixels, mpp=2)
    model = write_model(workspace.root / "m")
    planes = []
    for size in (512, 8192):
        output = workspace.root / f"out{size}"
        nnunet_ext.segment(workspace.root / "a.tif", model, output, probabilities=True, block_size=size)
        planes.append(tifffile.imread(output / "a" / "probabilities.ome.tif").astype(int))
    assert (planes[0][0, :, 2000:] == 255).all() and np.abs(planes[0] - planes[1]).max() <= 1


def test_an_interrupted_extraction_leaves_nothing_to_the_next_call(workspace, monkeypatch):
    write_pyramid(workspace.root / "a.tif", painted_slide([(100, 80, 100), (900, 1500, 20)], (2100, 2100)), mpp=1)
    arguments = (workspace.root / "a.tif", write_model(workspace.root / "m"), workspace.root / "out")
    threads = threading.active_count()

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(ObjectCensus, "add", interrupted)
        nnunet_ext.segment(*arguments, min_size=0)
    assert threading.active_count() <= threads
    results = nnunet_ext.segment(*arguments, min_size=600).results
    assert results.mask("a").sum() == results.objects["area_um2"].sum() == 100 * 100
