"""Headless Chromium, for the page's tests, its benchmark and its screenshot."""

import os
import shutil
from contextlib import contextmanager

import pytest

PHONE = {"viewport": {"width": 360, "height": 740}}
# Without a software GPU, and without the processes that a new window starts ahead of need.
_UNUSED = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,PreloadTopChromeWebUI"
)
_FLAGS = ["--disable-gpu", "--disable-software-rasterizer", f"--disable-features={_UNUSED}"]


@contextmanager
def launch_chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("no chromium on PATH: install it to test report.html in a browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_FLAGS)


def operators(page):
    return page.locator("#matrix tbody th button:visible").all_inner_texts()


def open_result(page, selector):
    page.locator(f"#matrix {selector}").first.click()
    section = page.locator("dialog section:visible")
    section.wait_for()
    return section


def clipboard(page):
    page.get_by_text("Copied").last.wait_for()
    return page.evaluate("navigator.clipboard.readText()")
