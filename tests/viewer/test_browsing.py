"""The viewer as a user meets it. One browser serves all tests, and those that change files have a copy of them."""

import io
import re
import shutil
import time
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
import tifffile
from PIL import Image

import nnunet_ext
from nnunet_ext.imaging.colours import ERROR_COLOURS
from tests.browser import browser, page_in
from tests.pyramids import TUMOUR, painted_slide, square, write_geojson, write_pyramid
from tests.segmentation.cells_in_tissue import lattice, write_models, write_slide
from tests.stand_ins import STROMA, write_model

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow(warm=True)

# At 1 um a pixel, as (left, top, side). With 110 specks of stroma, the list has two pages.
LARGE, SMALL = (100, 100, 80), (300, 120, 40)
SPECKS = lattice(90, 260, 530, 430, 40)[:55] + lattice(110, 280, 550, 450, 40)[:55]
LONG_NAME = "TCGA-A6-2671-01Z-00-DX1.13d1a0d9-78cd-4cfc-b670-34a79ebe52ee"


def segment(root, *arguments, **options):
    nnunet_ext.segment(*arguments, model=root / "model", output=root / "out", exact=True, **{"min_size": 0, **options})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    pixels = painted_slide([LARGE, SMALL])
    for x, y in SPECKS:
        pixels[y : y + 6, x : x + 6] = STROMA
    write_pyramid(root / "slides" / "a.tif", pixels, mpp=1)
    write_pyramid(root / "slides" / f"{LONG_NAME}.tif", painted_slide([LARGE], seed=1), mpp=1)
    (root / "regions").mkdir()
    for name in ("a", LONG_NAME):
        write_geojson(root / "slides" / f"{name}.geojson", [("tumor", square(120, 100, 80))])
        write_geojson(root / f"regions/{name}.geojson", [("nest", square(80, 80, 160)), ("all", square(64, 0, 512))])
    write_model(root / "model", names=("tumor", "stroma"))
    segment(root, root / "slides", annotations=root / "slides", regions=root / "regions", probabilities=True)
    return root


@pytest.fixture(scope="module")
def viewer(study):
    with nnunet_ext.view(study / "out", browser=False) as running:
        yield running


@pytest.fixture(scope="module")
def chromium():
    with browser() as running:
        # Only ever waited for in full by a test that fails.
        expect.set_options(timeout=60_000)
        yield running


@pytest.fixture
def page(chromium):
    with page_in(chromium) as opened:
        yield opened


@pytest.fixture
def troubled(chromium, study, tmp_path):
    """A page that shows slide a of a copy of the study in `tmp_path`, where `--slides` names the folder `archive`."""
    shutil.copytree(study, tmp_path, dirs_exist_ok=True)
    (tmp_path / "archive").mkdir()
    for file in (tmp_path / "out").rglob("*.json"):
        file.write_text(file.read_text().replace(str(study), str(tmp_path)))
    with (
        nnunet_ext.view(tmp_path / "out", slides=tmp_path / "archive", browser=False) as running,
        page_in(chromium, requests_may_fail=True) as opened,
    ):
        visit(opened, running, "slide=a")
        yield opened


def visit(page, viewer, address):
    page.goto(f"{viewer.url}#{address}")
    expect(page.locator("#objects tbody tr").first).to_be_attached()
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")


def until(page, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It never came true."
        page.wait_for_timeout(100)


def address_of(page):
    return {
        key: " ".join(values) for key, values in parse_qs(urlsplit(page.evaluate("location.href")).fragment).items()
    }


def picture(page, without="#stage > :not(#picture)"):
    shot = page.screenshot(clip=page.locator("#stage").bounding_box(), style=f"{without} {{opacity: 0}}")
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).astype(int)


def is_near(pixels, colour, within=30):
    return np.abs(pixels - colour).max(axis=-1) < within


def centre_is(page, colour, within=30):
    pixels = picture(page)
    return is_near(pixels[pixels.shape[0] // 2, pixels.shape[1] // 2], colour, within)


def box_on_stage(page, selector):
    """Left, top, right and bottom of an outline, without its line's width."""
    script = """path => {
        const [box, stage] = [path, document.getElementById("stage")].map((part) => part.getBoundingClientRect());
        return [box.left - stage.left, box.top - stage.top, box.right - stage.left, box.bottom - stage.top];
    }"""
    return np.array(page.locator(f"{selector} .line").first.evaluate(script))


def scrolled(page, table):
    return page.locator(table).evaluate("table => table.parentElement.scrollTop")


def focused(page):
    return page.evaluate("document.activeElement.innerText")


def test_a_tile_that_fails_is_hatched_and_named_until_it_loads(troubled, tmp_path):
    page, file = troubled, tmp_path / "out/a/reference.ome.tif"
    sound = file.read_bytes()
    with tifffile.TiffFile(file) as tiff:
        starts = [start for level in tiff.series[0].levels for start in level.pages[0].dataoffsets]
    damaged = np.frombuffer(sound, np.uint8).copy()
    damaged[starts] = 255
    file.write_bytes(damaged.tobytes())
    expect(page.get_by_role("status")).to_contain_text("changed on disk")
    page.get_by_label("Show").select_option("Errors")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Errors could not be loaded.*reference.ome.tif"))
    redness = picture(page, "#stage > :not(#picture, #drawing)")[..., 1] < picture(page)[..., 1] - 40
    assert redness.mean() > 0.2

    file.write_bytes(sound)
    expect(page.get_by_role("alert")).to_be_hidden()
    assert not page.locator("#gaps path[d^=M]").count()


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("tile/slide/*/*/*", "The slide could not be loaded"),
        ("objects", "The objects could not be listed"),
        ("object/*", "Object 1 could not be loaded"),
        ("slide", ""),
        ("cohort", ""),
    ],
)
def test_any_request_that_fails_is_named_and_can_be_tried_again(chromium, viewer, route, message):
    with page_in(chromium, requests_may_fail=True) as page:
        visit(page, viewer, "slide=a")
        page.locator("#objects tbody tr").first.click()
        page.route(f"{viewer.url}{route}?*", lambda request: request.fulfill(status=500, body="No room."))
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"{message}.*No room"))
        page.unroute_all()
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#chosen-name")).to_have_text("Object 1")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_slow_tile_is_waited_for_and_one_of_a_layer_that_was_left_is_no_failure(page, viewer):
    held = []
    page.clock.install()
    page.route("**/tile/reference/**", lambda request: None)
    page.route("**/tile/errors/**", lambda request: held.append(request))
    with page.expect_request("**/tile/reference/**"):
        page.goto(f"{viewer.url}#slide=a&layer=reference&opacity=1&at=110,140,200")
    page.get_by_label("Show").select_option("Errors")
    until(page, lambda: len(held) > 1)
    page.clock.fast_forward("01:00:00")
    page.route("**/tile/errors/**", lambda request: request.continue_())
    for request in held:
        request.continue_()
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    until(page, lambda: centre_is(page, ERROR_COLOURS["false positive"]))
    assert page.get_by_role("alert").is_hidden()


def test_a_table_that_has_gone_is_named(troubled, tmp_path):
    (tmp_path / "out/summary.csv").unlink()
    expect(troubled.get_by_role("alert")).to_contain_text("has no summary.csv")


def test_a_page_that_is_left_alone_says_that_the_viewer_has_stopped(chromium, study):
    with page_in(chromium, requests_may_fail=True) as page:
        with nnunet_ext.view(study / "out", browser=False) as running:
            visit(page, running, "slide=a")
        expect(page.get_by_role("alert")).to_contain_text("run `nnunet-ext view` again")


def test_an_open_page_follows_a_new_result_and_never_mixes_it_with_the_old(troubled, tmp_path):
    page = troubled
    page.locator("#objects tbody tr").nth(1).click()
    expect(page.locator("#figures")).to_contain_text("1,600")
    place = address_of(page)["at"]
    # Keeps the page from hearing of the change, as in the moments before it next asks.
    page.route("**/versions?*", lambda request: request.abort())
    segment(tmp_path, min_size=2000)
    page.get_by_role("button", name="area (µm²)").click()
    expect(page.get_by_role("alert")).to_contain_text("written again")
    assert not page.locator("#objects tr").count()

    page.unroute_all()
    expect(page.locator("#object-count")).to_have_text("Objects 1 to 1 of 1")
    expect(page.get_by_role("status")).to_contain_text(re.compile("changed on disk.*belongs to another result"))
    assert page.locator("#chosen").is_hidden() and address_of(page)["at"] == place
    until(page, lambda: centre_is(page, TUMOUR, 12))
    page.get_by_role("link", name="All slides").click()
    headings = page.locator("#slides th").all_inner_texts()
    assert page.locator("#slides tbody tr").first.locator("td").nth(headings.index("tumor objects")).inner_text() == "1"


def test_a_slide_that_is_overwritten_or_moved_while_open_is_noticed(troubled, tmp_path):
    page, slide = troubled, tmp_path / "slides" / "a.tif"
    page.locator("#objects tbody tr").first.click()
    page.get_by_label("Opacity").fill("0")
    until(page, lambda: centre_is(page, TUMOUR))
    original = slide.read_bytes()
    slide.write_bytes((tmp_path / "slides" / f"{LONG_NAME}.tif").read_bytes())
    expect(page.get_by_role("alert")).to_contain_text("a.tif: has changed since it was segmented")
    until(page, lambda: not is_near(picture(page), TUMOUR).any())

    slide.write_bytes(original)
    expect(page.get_by_role("alert")).to_be_hidden()
    until(page, lambda: centre_is(page, TUMOUR))
    slide.rename(tmp_path / "away.tif")
    expect(page.get_by_role("alert")).to_contain_text("a.tif: is no longer there")
    (tmp_path / "away.tif").rename(tmp_path / "archive" / "renamed.tif")
    page.get_by_role("button", name="Try again").click()
    until(page, lambda: centre_is(page, TUMOUR))
    assert page.get_by_role("alert").is_hidden()


def test_no_file_that_links_out_of_the_results_is_shown(troubled, tmp_path):
    page, outside = troubled, tmp_path / "outside"
    for name in ("a/objects.csv", "a/regions.geojson", "a", "summary.csv"):
        file = tmp_path / "out" / name
        file.rename(outside)
        file.symlink_to(outside)
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"out/{name}.*is a link that leads out"))
        route = "cohort" if name == "summary.csv" else "objects?slide=a"
        assert page.evaluate("route => fetch(route).then((answer) => answer.status)", route) == 404
        if name != "summary.csv":
            file.unlink()
            outside.rename(file)
            expect(page.locator("#objects tbody tr").first).to_be_visible()
            expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
            expect(page.get_by_role("alert")).to_be_hidden()
    with pytest.raises(nnunet_ext.UserError, match=r"summary\.csv: is a link"):
        nnunet_ext.view(tmp_path / "out", browser=False)


def test_reload_back_and_a_copied_link_keep_everything(chromium, page, viewer):
    page.goto(viewer.url)
    page.get_by_role("button", name="tumor objects", exact=True).click()
    page.get_by_role("cell", name="a", exact=True).click()
    page.get_by_label("Show").select_option("Reference")
    page.get_by_label("stroma").uncheck()
    page.get_by_label("Tumour bed").uncheck()
    page.get_by_label("Opacity").fill("0.5")
    page.locator("#objects").get_by_role("button", name="area (µm²)").click()
    expect(page.locator("#objects tbody td:first-child")).to_have_text(["2", "1"])
    page.locator("#objects tbody tr").first.click()
    until(page, lambda: np.ptp(box_on_stage(page, "#marker")[::2]) > 100)
    page.get_by_role("button", name="Zoom out").click()
    until(page, lambda: address_of(page)["at"] == "320,140,480")
    stage = page.locator("#stage").bounding_box()
    half_side = 20 / 480 * min(stage["width"], stage["height"])
    marker = np.tile([stage["width"] / 2, stage["height"] / 2], 2) + half_side * np.array([-1, -1, 1, 1])

    def expect_the_same(shown):
        expect(shown.locator("#objects tbody td:first-child")).to_have_text(["2", "1"])
        expect(shown.locator("#objects [aria-current] td").first).to_have_text("2")
        until(shown, lambda: np.abs(box_on_stage(shown, "#marker") - marker).max() < 2)
        assert [shown.input_value(control) for control in ("#layer", "#opacity")] == ["reference", "0.5"]
        assert not shown.get_by_label("stroma").is_checked() and shown.locator("#outlines .bed").is_hidden()
        # The other slide has fewer objects.
        assert LONG_NAME in shown.get_attribute("#previous", "href")

    page.reload()
    expect_the_same(page)
    with page_in(chromium) as colleague:
        colleague.goto(page.url)
        expect_the_same(colleague)
    page.locator("#objects tbody tr").last.click()
    expect(page.locator("#chosen-name")).to_have_text("Object 1")
    page.go_back()
    expect_the_same(page)
    page.get_by_role("link", name="Previous").click()
    expect(page.locator("#object-count")).to_have_text("Objects 1 to 1 of 1")
    assert page.input_value("#layer") == "reference" and page.locator("#chosen").is_hidden()
    page.go_back()
    expect_the_same(page)


def test_an_address_that_does_not_fit_the_result_still_opens(page, viewer):
    visit(page, viewer, "slide=a&at=1,x&opacity=no&layer=gone&sort=gone&page=9&region=gone&order=gone&turn=&hide=%")
    expect(page.get_by_role("status")).to_contain_text(re.compile('no layer "gone".*does not have the region'))
    assert page.inner_text("#object-count") == "Objects 101 to 112 of 112" and page.get_by_role("alert").is_hidden()


def test_the_keyboard_alone_reaches_an_object_and_the_browser_keeps_its_keys(page, viewer):
    page.goto(viewer.url)
    page.locator("#slides th button").last.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert focused(page).startswith("TCGA")
    page.evaluate("addEventListener('keydown', (event) => event.defaultPrevented && swallowed.push(event.key))")
    page.evaluate("swallowed = []")
    for key in ("F6", "Control+End", "ArrowLeft", "Shift+Tab", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("swallowed") == [] and focused(page).startswith("TCGA")
    page.keyboard.press("Home")
    page.keyboard.press("Enter")

    expect(page.get_by_role("application")).to_be_focused()
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    page.keyboard.press("=")
    until(page, lambda: "at" in address_of(page))
    assert float(address_of(page)["at"].split(",")[2]) < 512
    page.locator("#objects th button").last.press("Enter")
    expect(page.locator("#objects th").last).to_have_attribute("aria-sort", "ascending")
    expect(page.locator("#objects th button").last).to_be_focused()
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#chosen-name")).to_have_text(f"Object {focused(page).split()[0]}")
    page.keyboard.press("Tab")
    assert focused(page) == "Clear"


@pytest.mark.parametrize(("keys", "said"), [("r", "turned by 90°"), ("f", "mirrored"), ("fr", "270°, mirrored")])
def test_outlines_and_layers_turn_with_the_slide(page, viewer, keys, said):
    visit(page, viewer, "slide=a&opacity=0")
    page.locator("#objects tbody tr").first.click()
    # Off the centre, and with no other tumour in view.
    page.evaluate("location.hash = location.hash.replace(/at=[^&]+/, 'at=110,160,200')")
    page.get_by_role("application").focus()
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#scale")).to_contain_text(said)

    def is_marked(colour):
        found = Image.fromarray(is_near(picture(page), colour)).getbbox()
        return found and np.abs(found - box_on_stage(page, "#marker")).max() < 5

    until(page, lambda: {"turn", "mirror"} & address_of(page).keys() and is_marked(TUMOUR))
    page.reload()
    expect(page.locator("#scale")).to_contain_text(said)
    page.get_by_label("Show").select_option("Probability of tumor")
    page.get_by_label("Opacity").fill("1")
    until(page, lambda: is_marked((213, 196, 165)))
    page.get_by_role("button", name="Whole slide").click()
    expect(page.locator("#turned")).to_be_empty()


def test_a_list_that_is_sorted_or_paged_starts_at_its_top(page, viewer):
    visit(page, viewer, "slide=a")
    for button, first in (("id", "1"), ("Later objects", "101")):
        page.locator("#objects tbody tr").last.scroll_into_view_if_needed()
        assert scrolled(page, "#objects") > 1000
        page.get_by_role("button", name=button, exact=True).click()
        expect(page.locator("#objects td").first).to_have_text(first)
        assert scrolled(page, "#objects") == 0


def test_a_chosen_region_has_figures_and_each_kind_of_outline_can_be_hidden(page, viewer):
    visit(page, viewer, "slide=a")
    page.get_by_label("Go to").select_option("nest")
    # 80 um squared, of 160 um squared.
    expect(page.locator("#figures tbody tr").first.locator("td")).to_have_text(["tumor", "0.0064", "0.25", "1", "39.1"])
    assert page.locator("#figures dd").all_inner_texts() == ["0.0256", "0.0256"]
    page.get_by_label("Go to").select_option("Derived tumour bed")
    expect(page.locator("#figures")).to_contain_text(re.compile(r"tumour \(mm²\)0.008"))
    page.locator("#objects tbody tr").first.click()
    for title, kind in {"Regions": "region", "Tumour bed": "bed", "Chosen object": "marker"}.items():
        line = page.locator(f"#drawing .{kind} .line").first
        expect(line).to_be_visible()
        assert max(map(int, re.findall(r"\d+", line.evaluate("line => getComputedStyle(line).stroke")))) > 200
        page.get_by_label(title, exact=True).uncheck()
        expect(line).to_be_hidden()


def test_the_margin_and_the_densest_square_have_figures(page, tmp_path):
    tissue, nuclei = write_models(tmp_path)
    # Of the 16 cells in the tumour, 12 lie within 100 um of its edge.
    slide = write_slide(tmp_path / "s.tif", (640, 640), [(160, 160, 480, 480)], [], lattice(200, 200, 480, 480, 80))
    nnunet_ext.segment(slide, tissue, tmp_path / "tissue", exact=True)
    nnunet_ext.segment(slide, nuclei, tmp_path / "cells", exact=True, within=tmp_path / "tissue", margin=100)
    with nnunet_ext.view(tmp_path / "cells", browser=False) as running:
        visit(page, running, "slide=s")
        page.get_by_label("Go to").select_option("Inner margin")
        expect(page.locator("#figures tbody tr").first).to_contain_text("lymphocyte12")
        page.get_by_label("Go to").select_option("Densest mm² of lymphocyte")
        expect(page.locator("#figures dd")).to_have_text(["lymphocyte", "16"])
        page.get_by_label("Invasive margin").uncheck()
        expect(page.locator("#drawing .margin").first).to_be_hidden()
        page.goto("about:blank")


def test_a_probability_can_be_read_from_its_scale(page, viewer, study):
    visit(page, viewer, "slide=a&layer=probability2&opacity=1&at=140,140,200")
    assert page.locator("#legend li").all_inner_texts() == [f"0.{tenths}" for tenths in range(1, 10)]
    until(page, lambda: centre_is(page, TUMOUR, 12))
    page.get_by_label("Show").select_option("Probability of tumor")
    stored = tifffile.imread(study / "out/a/probabilities.ome.tif")[1, 140, 140] / 255
    step = page.locator("#legend li").nth(min(int(10 * stored), 9) - 1)
    colour = np.array(re.findall(r"\d+", step.evaluate("step => step.style.borderColor")), int)
    until(page, lambda: centre_is(page, 0.75 * colour + 0.25 * np.array(TUMOUR), 8))


@pytest.mark.parametrize(("width", "height"), [(820, 1180), (390, 844), (844, 390)])
def test_a_small_screen_keeps_the_slides_name_and_gives_the_picture_its_room(chromium, viewer, width, height):
    with page_in(chromium, width, height) as page:
        page.goto(viewer.url)
        page.locator("#slides th").last.scroll_into_view_if_needed()
        name = page.get_by_role("cell", name=LONG_NAME)
        assert name.bounding_box()["x"] == 0 and name.bounding_box()["width"] < width / 2
        name.click()
        expect(page.locator("#stage")).to_be_visible()
        stage = page.locator("#stage").bounding_box()
        assert stage["width"] == width and stage["height"] > 0.65 * height
        page.get_by_role("button", name="Lists").click()
        page.locator("#objects td").first.click()
        expect(page.locator("#figures")).to_be_in_viewport()
        stage = page.locator("#stage").bounding_box()
        assert stage["width"] * stage["height"] > 0.35 * width * height
        assert page.locator("html").evaluate("all => [all.scrollWidth, all.scrollHeight]") == [width, height]


@pytest.mark.parametrize(("width", "height"), [(390, 750), (750, 390)])
def test_a_regions_figures_can_be_read_on_a_phone(chromium, viewer, width, height):
    with chromium.new_page(viewport={"width": width, "height": height}, is_mobile=True, has_touch=True) as page:
        visit(page, viewer, "slide=a&region=nest")
        page.get_by_role("button", name="Lists").tap()
        expect(page.locator("#figures tbody td").first).to_be_in_viewport(ratio=0.9, timeout=5000)
        last = page.locator("#figures tbody td:first-child").last
        last.scroll_into_view_if_needed()
        # Refused if the headings lie over it.
        last.click(trial=True, timeout=5000)


def test_twenty_classes_leave_room_for_the_objects(page, tmp_path):
    slide = write_pyramid(tmp_path / "s.tif", painted_slide([LARGE], size=(256, 256)), mpp=1)
    names = [f"a cell of type {number}" for number in range(20)]
    write_model(tmp_path / "model", names=names, random=True)
    segment(tmp_path, slide)
    with nnunet_ext.view(tmp_path / "out", browser=False) as running:
        visit(page, running, "slide=s")
        assert page.locator("#object-section").bounding_box()["height"] > 720 / 2
        page.get_by_role("button", name="Hide all").click()
        expect(page.locator("#object-count")).to_have_text("No objects")
        page.get_by_label(names[-1]).check()
        assert page.inner_text("#class-count") == "Classes, 19 of 20 hidden"
        expect(page.locator("#stage")).to_contain_text("Hidden: a cell of type 0, ")
        page.goto("about:blank")
