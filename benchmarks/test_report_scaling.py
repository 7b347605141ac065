"""With ten times the catalogue's results, cost grows linearly and the page stays usable.

pytest benchmarks/test_report_scaling.py -s
"""

import time
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from benchmarks.measuring import seconds
from conformance.reports import write_reports
from conformance.storage import load_run
from tests.reports.chromium import launch_chromium

STORED_RUN = Path(__file__).parents[1] / "tests/reports/version_1.json"
CATALOGUE_RESULTS = 650
SCALES = (1, 3, 10)
REPEATS = 3
# Times an action up to the frame that shows its effect.
TIMED = """async () => {{
    const start = performance.now();
    {action};
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}}"""
ACTIONS = {
    "search": "await go({ search: 'add' })",
    "clear": "clearFilters()",
    "filter by dtype": "await go({ dtype: 'float16' })",
    "open a result": "await openPanel(rows[0].results.find(Boolean))",
    "close it": "await closePanel()",
}


def multiplied(times):
    """A real run with failures, copied under new names to `times` the catalogue's size."""
    run = load_run(STORED_RUN)
    copies = range(times * round(CATALOGUE_RESULTS / len(run.results)))
    run.results = [replace(r, op=f"{r.op}_{copy}") for copy in copies for r in run.results]
    return run


def measure(browser, run, folder):
    builds = [seconds(write_reports, run, folder) for _ in range(REPEATS)]
    figures = {"results": len(run.results), "build (CPU ms)": 1000 * min(builds)}
    for name in ("results.json", "report.html", "report.md"):
        figures[f"{name} (KiB)"] = (folder / name).stat().st_size / 1024
    rounds = []
    for _ in range(REPEATS):
        page = browser.new_page()
        loading = seconds(page.goto, (folder / "report.html").as_uri(), clock=time.perf_counter)
        delays = {name: page.evaluate(TIMED.format(action=js)) for name, js in ACTIONS.items()}
        rounds.append({"load": 1000 * loading} | delays)
        page.close()
    return figures | {f"{name} (ms)": min(each[name] for each in rounds) for name in rounds[0]}


def test_reports_scale_linearly(tmp_path):
    with launch_chromium() as browser:
        columns = [measure(browser, multiplied(n), tmp_path / str(n)) for n in SCALES]
    small, large = columns[0], columns[-1]
    rows = [[name, *(each[name] for each in columns), large[name] / small[name]] for name in small]
    print("\n" + tabulate(rows, ["", *(f"{n}×" for n in SCALES), "growth"], floatfmt=",.1f"))

    for name in ("results.json (KiB)", "report.html (KiB)"):
        assert large[name] <= 1.05 * SCALES[-1] * small[name]
    assert large["build (CPU ms)"] <= 1.5 * SCALES[-1] * small["build (CPU ms)"]
    assert large["report.md (KiB)"] < 64
    assert max(large[f"{name} (ms)"] for name in ACTIONS) < 1000
