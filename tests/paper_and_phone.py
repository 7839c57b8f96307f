"""Checks that a page holds on a phone and on A4. Paper is judged by the PDF, which poppler reads and draws."""

import re
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.browser import browser_page

_PHONE = 390
_DPI = 100
_BEYOND_THE_EDGE = """() => [...document.body.querySelectorAll("*")]
    .filter(each => each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 1)
    .map(each => each.outerHTML.slice(0, 80))"""
_BROKEN_FIGURES = r"""() => {
    const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        if (!texts.currentNode.parentElement.closest("td:not(.text, :first-child)")) continue;
        for (const found of texts.currentNode.data.matchAll(/(?<![^ (])\d[\d,]*(\.\d+)?%?(?![^ )])/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, found.index);
            range.setEnd(texts.currentNode, found.index + found[0].length);
            if (range.getClientRects().length > 1) broken.push(found[0]);
        }
    }
    return broken;
}"""
_WITHOUT_A_HEADING = """() => [...document.querySelectorAll("td:not(:first-child, :empty)")].filter(cell => {
    const heading = cell.closest("table").querySelectorAll("th")[cell.cellIndex];
    const label = getComputedStyle(cell, "::before").content;
    return heading && !heading.checkVisibility() && label !== JSON.stringify(heading.textContent);
}).map(cell => cell.outerHTML)"""
# Charts are drawn at 180 dots an inch, with type of 9 points.
_PIXELS_OF_CHARTS_TYPE = """() => [...document.querySelectorAll("img[src^='data:image/png']")]
    .map(chart => 9 / 72 * 180 * chart.width / chart.naturalWidth)"""
_KEYS = "() => [...document.querySelectorAll('.swatch')].map(key => getComputedStyle(key).backgroundColor)"


def assert_holds(file, scratch):
    """Opens the HTML `file` at a phone's width, and prints it into the folder `scratch`."""
    if not shutil.which("pdftoppm"):
        pytest.skip("poppler-utils is not installed")
    with browser_page(_PHONE, 800) as page:
        page.goto(file.as_uri())
        for script in (_BEYOND_THE_EDGE, _BROKEN_FIGURES, _WITHOUT_A_HEADING):
            assert not (faults := page.evaluate(script)), faults
        assert min(page.evaluate(_PIXELS_OF_CHARTS_TYPE), default=10) >= 10
        _assert_prints(page, scratch / "printed.pdf")


def _assert_prints(page, pdf):
    headings = {"".join(text.split()) for text in page.locator("h2, h3, .case").all_text_contents()}
    cells = " ".join(page.locator("td").all_text_contents())
    # The first sheet is filled in steps, so that each page's breaks fall on other things.
    for padding in (0, 70, 140, 210):
        page.evaluate("padding => document.body.style.paddingTop = padding + 'mm'", padding)
        page.pdf(path=pdf, format="A4", print_background=False)
        sheets = _sheets(pdf)
        for lines, pixels in sheets[:-1]:
            bottom, text = max(lines, default=(0, ""))
            has_ink_below = (pixels[round(bottom * _DPI / 72) + 6 :] < 200).any()
            assert has_ink_below or text.replace(" ", "") not in headings, f"{text} ends a sheet"

    printed = " ".join(text for lines, _ in sheets for _, text in lines)
    assert not (lost := _figures(cells) - _figures(printed)), lost
    # A browser shrinks a page that is too wide, and then cuts it.
    title = ElementTree.fromstring(_run("pdftotext", "-bbox", "-l", 1, pdf, "-")).find(".//{*}word")
    assert float(title.get("yMax")) - float(title.get("yMin")) > 14
    for key in set(page.evaluate(_KEYS)):
        colour = list(map(int, re.findall(r"\d+", key)))
        assert any(_has_square(pixels, colour) for _, pixels in sheets), f"the key {key} is not printed"


def _sheets(pdf):
    """Each sheet's lines, as their lower edge in points and their text, and its pixels."""
    for earlier in pdf.parent.glob("sheet-*.ppm"):
        earlier.unlink()
    _run("pdftoppm", "-r", _DPI, pdf, pdf.parent / "sheet")
    pages = ElementTree.fromstring(_run("pdftotext", "-bbox-layout", pdf, "-")).iterfind(".//{*}page")
    lines = [
        [(float(line.get("yMax")), " ".join(word.text for word in line)) for line in page.iterfind(".//{*}line")]
        for page in pages
    ]
    pixels = [np.asarray(Image.open(file)) for file in sorted(pdf.parent.glob("sheet-*.ppm"))]
    return list(zip(lines, pixels, strict=True))


def _figures(text):
    return Counter(re.findall(r"(?<![^ (])[-+]?\d+\.\d+%?(?![^ )])", text))


def _has_square(pixels, colour):
    """Pictures are JPEG, so only a key has a patch of exactly its colour."""
    is_it = (pixels[..., 0] == colour[0]) & (pixels[..., 1] == colour[1]) & (pixels[..., 2] == colour[2])
    return (is_it[:-3, :-3] & is_it[3:, 3:] & is_it[3:, :-3] & is_it[:-3, 3:]).any()


def _run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
