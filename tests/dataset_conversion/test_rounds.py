"""What a round of corrections gives a slide, and what it says of the rest."""

import json
import re
import shutil

import numpy as np
import pytest
import shapely
from PIL import Image

from nnunet_ext.slides.reader import Slide
from nnunet_ext.storage.tables import read_table
from tests.editors import Drawn, disc, open_in_asap, open_in_qupath, reviewed, save_from_asap, save_from_qupath
from tests.loops import DARK, IGNORE, LUMEN, MARKS, ON_TISSUE, Loop, painted, pixels_of
from tests.one_slide import feature, write_features
from tests.pyramids import TUMOUR, painted_slide, square, write_pyramid
from tests.stand_ins import stand_in
from tests.workspace import Workspace, load

# Around the disc at (260, 200), and across the ring's edge.
AROUND, ACROSS = reviewed(215, 155, 90), reviewed(60, 100, 30, 40)
MARKED = painted(MARKS)[ON_TISSUE]


@pytest.fixture
def loop(workspace):
    return Loop(workspace)


def on(geometry):
    return pixels_of(geometry)[ON_TISSUE]


def without(drafts, box):
    return [each for each in drafts if not box.geometry.intersects(each.geometry)]


def ring_among(drafts):
    return max(drafts, key=lambda each: each.geometry.area)


@pytest.mark.parametrize("keeps_name", [True, False])
@pytest.mark.parametrize("keeps_folder", [True, False])
def test_an_edited_draft_is_cut_at_its_box_and_one_away_from_it_is_not_used(loop, keeps_name, keeps_folder):
    result = loop.segment("s0")
    drafts = open_in_qupath(result)
    dabs = [disc(70, 120, 6), disc(300, 90, 5), disc(296, 200, 5), disc(130, 220, 5)]
    edited = [
        each.edited(each.geometry.union(next(dab for dab in dabs if dab.intersects(each.geometry)))) for each in drafts
    ]
    if not keeps_folder:
        shutil.rmtree(result)
    text = loop.correct("s0", [*MARKS, *(each if keeps_name else each.bare() for each in edited), ACROSS])
    inside, labels = on(ACROSS.geometry), loop.labels("s0")
    assert np.array_equal(labels[~inside], MARKED[~inside])
    assert np.array_equal(labels[inside], on(ring_among(edited).geometry)[inside])
    assert np.array_equal(loop.labels("s0", "grid"), MARKED)
    lost = (
        shapely.union_all([each.geometry for each in edited]).difference(ACROSS.geometry).area - MARKS[0].geometry.area
    )
    named = [int(area.replace(",", "")) for area in re.findall(r"([\d,]+) px (?:lie outside|are not used)", text)]
    assert sum(named) == pytest.approx(lost, abs=3)


def test_marks_beside_the_drafts_count_where_they_can_be_told_from_them(loop):
    result, mine = loop.segment("s0"), Drawn("tumor", disc(190, 60, 11))
    drafts = open_in_qupath(result)
    loop.correct("s0", [*drafts, mine, AROUND])
    assert np.array_equal(loop.labels("s0", "grid"), painted([*MARKS, mine])[ON_TISSUE])
    shutil.rmtree(result)
    text = loop.correct("s0", [*drafts, mine, Drawn("tumor", disc(190, 230, 9)), ACROSS])
    assert "has 1 outlines outside the Reviewed boxes that cannot be told from a model's" in text and "(190, 23" in text
    assert np.array_equal(loop.labels("s0", "grid"), painted([*MARKS, mine])[ON_TISSUE])


def test_a_merged_draft_without_any_box_or_stamp_is_known_by_its_vertices(loop):
    merged = shapely.union_all([each.geometry for each in open_in_qupath(loop.segment("s0"))])
    save_from_qupath(loop.root / "merged" / "s0", [Drawn("Tumour", merged)])
    assert "drafted by a model, and no Reviewed box" in loop.workspace.refusal(*loop.extending("merged"))
    loop.add_slide("s4")
    save_from_qupath(loop.root / "whole" / "s4", [each.bare() for each in open_in_qupath(loop.segment("s4"))])
    loop.extend("whole", "--complete", "s4", "--groups", loop.table({"s4": "P4"}))
    assert (loop.labels("s4") != on(shapely.union_all(DARK))).mean() < 0.005
    assert all("s4" in fold for fold in loop.folds_of("train")) and not list(loop.tiles("s4", "grid"))


@pytest.mark.parametrize("box", [reviewed(112, 112, 16), reviewed(90, 90, 60)])
def test_asaps_holes_stay_holes_in_any_box(loop, box):
    save_from_asap(loop.root / "corrected" / "s0", [*open_in_asap(loop.segment("s0")), box])
    loop.extend("corrected")
    labels = loop.labels("s0")
    assert not labels[on(LUMEN.buffer(-2).intersection(box.geometry))].any()
    assert (labels[on(DARK[0].buffer(-2).intersection(box.geometry))] == 1).all()


def test_no_later_file_undoes_a_correction(loop):
    first = [*MARKS, *without(open_in_qupath(loop.segment("s0")), AROUND), AROUND]
    loop.correct("s0", first)
    # The model makes the same mistake again, and the old box has been nudged.
    second = [*first[:-1], reviewed(217, 153, 90), *open_in_qupath(loop.segment("s0", "--min-size", 30)), ACROSS]
    assert "that were not in the Reviewed boxes of earlier rounds" in loop.correct("s0", second)
    corrected = loop.labels("s0")
    assert not corrected[on(AROUND.geometry)].any() and (corrected[on(ACROSS.geometry)] != IGNORE).all()

    loop.add_slide("s4")
    save_from_qupath(loop.root / "marks" / "s4", MARKS)
    assert "went into Dataset001_Slides" in loop.extend("marks", "--groups", loop.table({"s4": "P4"}))
    assert np.array_equal(loop.labels("s0"), corrected)

    # New marks replace the old ones, but not the boxes.
    moved = Drawn("tumor", shapely.box(200, 190, 230, 200))
    text = loop.correct("s0", [moved, MARKS[1]])
    assert f"{on(MARKS[0].geometry).sum()} px that earlier rounds labelled now have another label or none" in text
    assert (loop.labels("s0")[on(moved.geometry)] == 1).sum() == 150
    rounds = load(loop.workspace.raw(5) / "slides.json")["slides"]["s0"]["rounds"]
    assert [each["dataset"][:10] for each in rounds] == ["Dataset001", "Dataset002", "Dataset003", "Dataset005"]

    again = Drawn("tumor", shapely.box(250, 190, 270, 210))
    assert "400 px that earlier rounds labelled" in loop.correct("s0", [again, reviewed(240, 180, 40)])
    assert (loop.labels("s0")[on(AROUND.geometry)] == 1).sum() == 400


def test_the_boxes_of_two_rounds_are_not_taken_for_one(loop):
    first = [*without(open_in_qupath(loop.segment("s0")), AROUND), AROUND]
    save_from_qupath(loop.root / "both" / "s0", [*first, *open_in_qupath(loop.segment("s0", "--min-size", 30)), ACROSS])
    assert "several runs of `segment`" in loop.workspace.refusal(*loop.extending("both"))


def test_a_file_that_adds_nothing_makes_no_dataset_and_each_fold_is_told_its_gain(loop):
    drafts = open_in_qupath(loop.segment("s0"))
    before = set(loop.workspace.manifest())
    text = loop.correct("s0", [*drafts, AROUND])
    gains = [int(count) for count in re.findall(r"(\d+) in fold \d", text)]
    assert [bool(gain) for gain in gains] == ["s0" not in fold for fold in loop.folds_of("val")]
    assert max(gains) >= len(set(loop.workspace.manifest(2)) - before) > 0
    save_from_qupath(loop.root / "same" / "s0", [AROUND, *drafts])
    assert "add no tile to Dataset002" in loop.workspace.refusal(*loop.extending("same"))


def test_a_fully_outlined_slide_stays_so_and_an_object_has_no_border_at_a_boxs_edge(workspace):
    outlines = [Drawn("tumor", shapely.box(200, 60, 300, 120)), Drawn("tumor", shapely.box(200, 120, 300, 150))]
    loop = Loop(workspace, "--borders", marks=outlines)
    loop.correct("s0", [*outlines, Drawn("tumor", disc(310, 160, 6)), reviewed(250, 40, 80, 130)])
    seen = 0
    for place, tile in loop.tiles("s0", "sampled"):
        labels = np.full((320, 384), 255)
        labels[place] = tile
        assert set(np.unique(labels[80:100, 240:260])) <= {1, 255} and set(np.unique(labels[200:280, 40:340])) <= {
            0,
            255,
        }
        assert set(np.unique(labels[119:121, 240:260])) <= {2, 255}
        seen += (labels[90, 249], labels[90, 250]) == (1, 1)
    assert seen


def test_patients_keep_their_folds_under_new_names(loop):
    names = {f"s{number}": f"CASE-{number}" for number in range(4)}
    own, other = sorted(loop.folds_of("val"), key=lambda fold: "s1" not in fold)
    for slide in ("s4", "s5"):
        loop.add_slide(slide)
        save_from_qupath(loop.root / slide / slide, MARKS)
    joined = loop.table(names | {min(other): "CASE-1", "s4": "CASE-9"})
    assert "CASE-1 would be P" in loop.workspace.refusal(*loop.extending("s4", "--groups", joined))
    groups = loop.table(names | {"s4": "CASE-1"})
    assert "so it is no test slide" in loop.workspace.refusal(*loop.extending("s4", "--groups", groups, "--test-only"))
    loop.extend("s4", "--groups", groups)
    # A later table need not list the earlier slides again.
    loop.extend("s5", "--groups", loop.table({"s5": "case-1"}))
    assert own | {"s4", "s5"} in loop.folds_of("val")


def test_a_slide_is_known_under_another_resolution_and_encoding(loop, real_data):
    with Slide(real_data / "slides" / "cmu-1-small-region.svs") as slide:
        frame = slide.thumbnail_frame(3000)
        pixels = slide.read(frame, frame.box)
    slides, outline = loop.root / "slides", [Drawn("tumor", shapely.box(100, 100, 200, 200))]

    def add(name, image, *options, patient="P7"):
        write_pyramid(slides / f"{name}.tif", np.ascontiguousarray(image), mpp=1)
        shutil.rmtree(loop.root / "new", ignore_errors=True)
        save_from_qupath(loop.root / "new" / name, outline)
        return loop.extending("new", "--groups", loop.table({name: patient}), *options)

    scan = pixels[900:1400, 900:1400]
    loop.workspace.ext(*add("a", scan))
    loop.dataset += 1
    Image.fromarray(scan).save(loop.root / "a.jpg", quality=98, subsampling=0)
    decoded = np.asarray(Image.open(loop.root / "a.jpg"))
    assert "b is the dataset's a" in loop.workspace.refusal(*add("b", scan, "--override-mpp", 0.5, patient="P8"))
    assert "b is the dataset's a" in loop.workspace.refusal(*add("b", decoded, patient="P8"))
    outline.append(Drawn("tumor", shapely.box(300, 300, 350, 350)))
    assert "another slide" in loop.workspace.refusal(*add("a", pixels[1800:2300, 900:1400], "--override-mpp", 0.5))
    loop.workspace.ext(*add("a", decoded))


def test_nuclei_are_annotations_on_request_and_count_in_a_box_as_detections_too(loop):
    pixels = painted_slide((), (384, 320), 32, seed=5)
    nuclei = [disc(x, y, 4) for x in range(50, 340, 20) for y in range(50, 280, 20)]
    pixels[pixels_of(*nuclei)] = TUMOUR
    write_pyramid(loop.root / "slides" / "s4.tif", pixels, mpp=1)
    for options, kind in (["--editable"], "annotation"), ([], "detection"):
        features = load(loop.segment("s4", *options) / "outlines.geojson")["features"]
        assert {each["properties"]["objectType"] for each in features} == {kind}
    for each in features:
        del each["properties"]["measurements"]
    (loop.root / "nuclei").mkdir()
    write_features(loop.root / "nuclei" / "s4.geojson", *features, feature("Reviewed", square(40, 40, 60)))
    loop.extend("nuclei", "--groups", loop.table({"s4": "P4"}))
    assert (loop.labels("s4") == 1).sum() == pytest.approx(9 * pixels_of(nuclei[0]).sum(), rel=0.15)
    # Without their names they might be anybody's, and the box must not pass for empty.
    for each in features:
        del each["properties"]["name"]
    write_features(loop.root / "nuclei" / "s4.geojson", *features, feature("Reviewed", square(200, 40, 60)))
    assert "detections or cells that would not count" in loop.workspace.refusal(*loop.extending("nuclei"))


def test_the_report_scores_whole_slides_against_the_marks_of_all_rounds(loop):
    loop.correct("s0", [*open_in_qupath(loop.segment("s0")), AROUND])
    stand_in(loop.workspace, 2)
    folders = ("--slides", loop.root / "slides", "--annotations", loop.root / "corrected1", "-o", loop.root / "report")
    loop.workspace.ext("report", "-d", 2, *folders)
    rows = read_table(loop.root / "report" / "whole_slides.csv")
    assert [(row["slide"], row["lesions"], row["found"]) for row in rows] == [(f"s{n}", "1", "1") for n in range(4)]


@pytest.mark.parametrize("is_grown", [False, True])
def test_nameless_drafts_are_not_trusted_because_some_other_result_is_at_hand(loop, is_grown):
    result = loop.segment("s0")
    drafts = open_in_qupath(result)
    nameless = [Drawn("tumor", each.geometry.buffer(1) if is_grown else each.geometry) for each in drafts]
    if not is_grown:
        shutil.rmtree(result)
        loop.segment("s0", "--model-mpp", 1.7)
    loop.correct("s0", [*nameless, *(drafts if is_grown else ()), ACROSS])
    assert np.array_equal(loop.labels("s0", "grid"), MARKED)


def test_every_change_that_is_not_used_is_named(loop):
    drafts = open_in_qupath(loop.segment("s0"))
    loop.correct("s0", [*drafts, AROUND])
    widened, in_the_strip = reviewed(200, 155, 105, 90), Drawn("tumor", shapely.box(202, 160, 212, 170))
    text = loop.correct("s0", [*without(drafts, AROUND), widened, in_the_strip, MARKS[0], ACROSS])
    assert "lacks 1 outlines that are in the Reviewed boxes of earlier rounds" in text
    assert "100 px lie outside" in text and "lacks all or part of 1 earlier marks" in text
    (loop.root / "none").mkdir()
    assert "--negative s0 lacks 2 outlines" in loop.extend("none", "--negative", "s0")


def test_an_unchecked_draft_cuts_nothing_out_of_ones_own_marks_and_regions(workspace):
    first = [Drawn("Box", shapely.box(230, 50, 310, 130)), MARKS[0]]
    loop = Loop(workspace, "--label", "Box=roi", marks=first)
    mine = [Drawn("Box", shapely.box(175, 40, 215, 100)), Drawn("tumor", shapely.box(185, 50, 205, 70))]
    loop.correct("s0", [*open_in_qupath(loop.segment("s0")), *mine, AROUND])
    scored = loop.labels("s0", "grid")
    assert np.bincount(scored[on(mine[0].geometry)]).tolist() == [40 * 60 - 400, 400]

    loop = Loop(Workspace(workspace.root / "second"))
    over_the_lumen = Drawn("tumor", shapely.box(95, 95, 145, 145))
    save_from_asap(loop.root / "corrected" / "s0", [*open_in_asap(loop.segment("s0")), over_the_lumen, AROUND])
    loop.extend("corrected")
    assert (loop.labels("s0", "grid")[on(over_the_lumen.geometry)] == 1).all()


def test_an_older_datasets_slide_keeps_its_scored_tiles_and_their_weights(workspace):
    loop = Loop(workspace, "--grid-tiles", 6, marks=MARKS[:1])
    records = load(workspace.raw() / "slides.json")
    for record in records["slides"].values():
        del record["labelling"]
    (workspace.raw() / "slides.json").write_text(json.dumps(records | {"format_version": 1}))
    for box in (AROUND, ACROSS):
        loop.correct("s0", [box])
        before, after = (
            {case: row["weight"] for case, row in workspace.manifest(number).items() if row["role"] == "grid"}
            for number in (1, loop.dataset)
        )
        assert before == after and set(before.values()) != {"1.0"}
