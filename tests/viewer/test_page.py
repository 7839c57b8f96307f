import io
import signal
import time

import numpy as np
import pytest
from PIL import Image

import nnunet_ext
from tests.browser import browser_page
from tests.pyramids import TUMOUR, painted_slide, square, write_geojson, write_pyramid
from tests.scanners import write_leica
from tests.stand_ins import write_model

pytestmark = pytest.mark.slow


def settled_picture(page):
    previous = None
    while (shot := page.locator("#picture").screenshot(style="#stage > :not(#picture) {display: none}")) != previous:
        previous = shot
        time.sleep(1)
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).astype(int)


def box_of(is_marked):
    return np.array(Image.fromarray(is_marked).getbbox())


def test_the_overlay_lies_on_its_object_at_the_far_corner_of_a_slide_with_bounds(workspace):
    slides, name = workspace.root / "slides", "<img src=x> & #1"
    slides.mkdir()
    pixels = painted_slide([(100, 100, 200), (4021, 2901, 60)], size=(4133, 3001), margin=10)
    write_leica(slides / f"{name}.scn", pixels, origin=(700, 1900), side=4950)
    write_pyramid(slides / "other.tif", painted_slide([(100, 100, 20)]))
    # A model's pixel is 2.6 of the slide's, so any rounding of the scale would add up towards that corner.
    model = write_model(workspace.root / "m", mpp=(1.3, 1.3))
    workspace.ext("segment", slides, "-m", model, "-o", workspace.root / "out", "--override-mpp", 0.5, "--exact")

    # A shell's background job ignores Ctrl+C, and the viewer would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = workspace.start("nnunet-ext", "view", "out", "--no-browser")
    try:
        with browser_page() as page:
            url, requested = process.stdout.readline().split()[1], []
            page.on("request", lambda request: requested.append(request.url))
            page.goto(url)
            page.get_by_role("button", name="tumor area (mm²)").click()
            assert page.locator("#slides td:first-child").all_inner_texts() == ["other", name]
            assert page.get_by_role("button", name="tumor objects per mm²").is_visible()
            page.get_by_role("cell", name=name).click()
            page.locator("#objects tbody tr").nth(1).click()

            page.locator("#opacity").fill("0")
            plain = settled_picture(page)
            page.locator("#opacity").fill("1")
            tumour = box_of(np.abs(plain - TUMOUR).max(axis=2) < 50)
            overlay = box_of(np.abs(settled_picture(page) - plain).max(axis=2) > 40)
            zoom = (tumour[2] - tumour[0]) / 60
            assert zoom > 2 and np.abs(overlay - tumour).max() / zoom < 2.6
            assert (tumour[:2] + tumour[2:]) / 2 == pytest.approx(np.array(plain.shape[1::-1]) / 2, abs=3 * zoom)
            assert page.locator("#marker").bounding_box()["y"] - page.locator("#picture").bounding_box()["y"] == (
                pytest.approx(tumour[1], abs=4 * zoom)
            )
            micrometres = float(page.inner_text("#scale-text").removesuffix(" µm"))
            assert page.locator("#scale-bar").bounding_box()["width"] == pytest.approx(2 * micrometres * zoom, rel=0.02)

            page.get_by_label("tumor").uncheck()
            assert np.abs(settled_picture(page) - plain).max() < 10 and page.inner_text("#object-count") == "No objects"
            assert all(each.startswith((url, "blob:", "data:")) for each in requested)
    finally:
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0] and process.returncode == 0


def test_the_index_fits_a_laptop_with_five_classes(workspace):
    names = ("tumour", "stroma", "lymphoid aggregate", "necrosis", "normal mucosa")
    slides = workspace.root / "slides"
    for number in range(2):
        stem = f"TCGA-A6-267{number}-01Z-00-DX1.13d1a0d9-78cd-4cfc-b670-34a79ebe52ee"
        write_pyramid(slides / f"{stem}.tif", painted_slide([(100, 100, 80)], seed=number))
        write_geojson(slides / f"{stem}.geojson", [("tumour", square(100, 100, 90))])
    model = write_model(workspace.root / "m", names=names, random=True)
    options = {"annotations": slides, "patient_pattern": r"TCGA-..-\d+", "exact": True, "lymph_nodes": True}
    index = nnunet_ext.segment(slides, model, workspace.root / "out", **options).index
    with browser_page(width=1200) as page:
        page.goto(index.as_uri())
        overflows = page.locator("html, .frame").evaluate_all(
            "all => all.map(each => each.scrollWidth - each.clientWidth)"
        )
        assert len(overflows) > 8 and max(overflows) == 0
        assert page.locator(".frame thead:visible").count() == len(overflows) - 1
        assert "Stroma in the bed" in page.inner_text("body") and "the network of fold 0" in page.inner_text("body")
