"""Headless Chromium, which can reach no other machine."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def browser_page(width=1280, height=720):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.set_viewport_size({"width": width, "height": height})
        complaints = []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        yield page
        assert not complaints
