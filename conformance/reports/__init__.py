"""Turning a run into files that people read. Importing this does not import torch."""

from pathlib import Path

from conformance.errors import UsageError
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
    _write_reproducers(run, folder / "reproducers")


def _write_reproducers(run: Run, folder: Path) -> None:
    """Those that need a file of recorded tensors. The others are whole in the reports."""
    for finding in (e for each in run.results for e in (*each.findings, *each.known, *each.waived)):
        if finding.tensor_bytes:
            try:
                finding.save_reproducer(folder / finding.script_file)
            except OSError as error:
                raise UsageError(f"{folder}: cannot be written: {error.strerror}") from None
