"""Turning a run into files that people read. Importing this does not import torch."""

from pathlib import Path

from conformance.reports.markdown import render_markdown
from conformance.reports.page import render_page
from conformance.results import Run
from conformance.storage import RESULTS_FILE, StrPath, save_run, write_atomically


def write_reports(run: Run, directory: StrPath) -> None:
    """Write results.json, report.md and report.html, each atomically."""
    folder = Path(directory)
    save_run(run, folder / RESULTS_FILE)  # first: the other two can be rebuilt from it
    write_atomically(folder / "report.md", render_markdown(run))
    write_atomically(folder / "report.html", render_page(run))
