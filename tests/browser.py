"""Headless Chromium, which can reach no other machine."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


@contextmanager
def page_in(running, width=1280, height=720, requests_may_fail=False):
    """A page whose scripts must raise no error. Unless `requests_may_fail`, they must log none either."""
    with running.new_page(viewport={"width": width, "height": height}) as page:
        complaints = []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        if not requests_may_fail:
            page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        yield page
        # OpenSeadragon logs each tile that was on its way when its layer or slide was left.
        assert not [text for text in complaints if not text.endswith("It is no longer shown.")]


@contextmanager
def browser_page(width=1280, height=720):
    with browser() as running, page_in(running, width, height) as page:
        yield page
