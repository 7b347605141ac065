"""Retake docs/report.png from a results file: python -m docs.screenshot RESULTS.json

Run it from the repository root. It needs the test extra, and chromium on PATH.
"""

import sys
from pathlib import Path

from conformance.reports.page import render_page
from conformance.storage import load_run, results_path
from tests.reports.chromium import launch_chromium

# The matrix and the first failure's detail, side by side.
SIDE_BY_SIDE = """
    body { max-width: 820px; margin: 0; }
    dialog { width: 660px; }
    dialog::backdrop { background: none; }
    #matrix td span, #columns span { display: none; }
    #columns abbr { display: inline; }
    #columns th { width: 64px; }
    :focus-visible { outline: none; }
"""


def main(results: str) -> None:
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1480, "height": 900})
        page.set_content(render_page(load_run(results_path(Path(results)))))
        page.add_style_tag(content=SIDE_BY_SIDE)
        page.locator("#matrix tbody th button").first.click()
        page.locator("dialog section:visible").wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=Path(__file__).with_name("report.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
