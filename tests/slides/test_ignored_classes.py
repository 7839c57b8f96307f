"""QuPath's classes whose names end in an asterisk."""

import nnunet_ext
from tests.one_slide import converting, feature, label_counts, segmenting, slide_folder, write_features
from tests.pyramids import square

REGION, HOLE = feature("Region*", square(50, 50, 200)), feature("Ignore*", square(120, 120, 20))


def test_any_other_class_does_not_mean_an_ignored_one(workspace):
    write_features(slide_folder(workspace) / "a.geojson", feature("Tumor"), REGION, HOLE)
    assert "no --label for 'Ignore*', 'Region*'" in workspace.refusal(*converting(workspace, "--label", "*=1"))
    workspace.ext(*converting(workspace, "--label=*=1", "--label=Region*=skip", "--label=ignore*=ignore"))
    assert label_counts(workspace) == {"class_1": 100**2 - 20**2, "ignore": 20**2}


def test_among_regions_ignore_cuts_a_hole_and_an_unknown_class_is_refused(workspace):
    slide_folder(workspace)
    (workspace.root / "regions").mkdir()
    command = segmenting(workspace, "--regions", workspace.root / "regions")
    write_features(workspace.root / "regions" / "a.geojson", REGION, feature("Fold*"))
    assert "'Fold*', which QuPath ignores" in workspace.refusal(*command)
    write_features(workspace.root / "regions" / "a.geojson", REGION, HOLE)
    workspace.ext(*command)
    regions = nnunet_ext.open_results(workspace.root / "out").regions
    assert regions["region"].tolist() == ["Region*"]
    assert round(regions["area_mm2"].item() * 1e6) == 100**2 - 20**2
