"""`index.html`, as `segment` writes it."""

import re

import numpy as np
from PIL import Image

from nnunet_ext.imaging import colours
from nnunet_ext.segmentation import cohort_files, page_cells
from tests.page_tables import rows_under
from tests.pyramids import square, write_geojson
from tests.segmentation.test_tables import cohort, picture  # noqa: F401
from tests.workspace import load


def study(cohort):  # noqa: F811
    """Slide a has 0.01 mm² of tumour and 0.03 of stroma, in two regions. Slide b has 400 µm² of tumour."""
    cohort.add("a", picture([(50, 50, 100, 100)], [(150, 50, 100, 100), (350, 50, 200, 100)]))
    cohort.add("b", picture([(50, 50, 20, 20)]))
    write_geojson(cohort.drawn / "a.geojson", [("left", square(0, 0, 300)), ("right", square(300, 0, 300))])
    write_geojson(cohort.drawn / "b.geojson", [("all", square(0, 0, 400))])
    (cohort.drawn.parent / "patients.csv").write_text("slide,patient\na,P1\nb,P1\n")
    return "--regions", cohort.drawn, "--groups", cohort.drawn.parent / "patients.csv", "--lymph-nodes"


def links(folder):
    return set(re.findall(r'href="\./([^"]+)"', (folder / "index.html").read_text()))


def test_it_has_the_regions_the_patients_ratios_and_a_link_to_each_table(cohort):  # noqa: F811
    cohort.segment(*study(cohort))
    output = cohort.output
    page = (output / "index.html").read_text()
    assert rows_under(page, "Areas by region") == [
        ["a: left", "0.0900", "0.0100 (11.1%)", "0.0100 (11.1%)"],
        ["a: right", "0.0900", "0.000 (0.0%)", "0.0200 (22.2%)"],
        ["b: all", "0.160", "0.000400 (0.2%)", "0.000 (0.0%)"],
    ]
    assert [row[1:] for row in rows_under(page, "Tumour and stroma by region")] == [
        ["1.000", "50.0%"],
        ["0.000", "100.0%"],
        ["absent", "0.0%"],
    ]
    (patient,) = rows_under(page, "Tumour and stroma by patient")
    assert patient[:5] == ["P1", "2", f"{0.0104 / 0.03:.3f}", f"{0.03 / 0.0404:.1%}", "derived"]
    assert [row[-1] for row in rows_under(page, "Lymph nodes by region")][:2] == ["isolated tumour cells", "negative"]
    tables = {file.relative_to(output).as_posix() for file in output.rglob("*.csv")}
    assert len(tables) == 8 and tables <= links(output)
    assert all((output / link).is_file() for link in links(output))

    (output / "methods.md").touch()
    cohort.segment("--forget", "patients")
    assert "methods.md" in links(output) and "study.csv" not in links(output)
    assert "by patient" not in (output / "index.html").read_text()


def test_a_patient_who_lacks_a_slide_has_no_figures(cohort, workspace):  # noqa: F811
    options = study(cohort)
    (cohort.slides / "b.tif").write_text("damaged")
    workspace.attempt(*cohort.command(*options))
    page = (cohort.output / "index.html").read_text()
    (patient,) = rows_under(page, "Tumour and stroma by patient")
    assert "lacking" in patient[0] and not any(patient[2:])
    assert [row[0] for row in rows_under(page, "Areas by region")] == ["a: left", "a: right"]


def test_a_large_cohort_gets_its_first_rows_and_pictures_and_all_its_links(cohort, monkeypatch):  # noqa: F811
    monkeypatch.setattr(page_cells, "MAX_ROWS", 2)
    monkeypatch.setattr(cohort_files, "_MAX_PICTURES", 1)
    cohort.segment(*study(cohort))
    page = (cohort.output / "index.html").read_text()
    assert len(rows_under(page, "Areas by region, the first 2 rows")) == len(rows_under(page, "Areas")) == 2
    assert "All are in by_region.csv" in page and page.count("<img") == 1
    assert {"a/preview.png", "b/preview.png", "b/objects.csv"} <= links(cohort.output)


def test_keys_and_pictures_agree_after_the_colours_have_changed(cohort, monkeypatch):  # noqa: F811
    def assert_tumour_is(colour):
        (feature,) = load(cohort.output / "a" / "outlines.geojson")["features"]
        assert feature["properties"]["classification"]["color"] == colour
        assert np.asarray(Image.open(cohort.output / "a" / "preview.png"))[100, 50].tolist() == colour
        assert f'#{bytes(colour).hex()}"></span>tumour' in (cohort.output / "index.html").read_text()

    cohort.add("a", picture([(50, 50, 100, 100)]))
    with monkeypatch.context() as earlier:
        earlier.setattr(colours, "_CLASS_COLOURS", [(240, 228, 66), (86, 180, 233)])
        cohort.segment()
        assert_tumour_is([240, 228, 66])
    cohort.segment()
    assert_tumour_is([0, 200, 0])
