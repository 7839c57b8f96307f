import pytest

from nnunet_ext.segmentation.outline_index import outline_files
from nnunet_ext.segmentation.result_folders import set_aside


@pytest.mark.parametrize("other", ["a[1]_b", "a[1]_2026-01-31", "a1"])
def test_a_slide_has_its_own_replaced_outlines_and_not_those_of_a_similar_name(tmp_path, other):
    for name, text in (("a[1]", "first"), (other, "another slide's"), (other, "another slide's"), ("a[1]", "second")):
        set_aside(tmp_path / name)
        (tmp_path / name).mkdir()
        (tmp_path / name / "outlines.geojson").write_text(text)
    assert sorted(file.read_text() for file in outline_files(None, tmp_path / "a[1]")) == ["first", "second"]
