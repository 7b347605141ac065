"""Turning a run into files that people read. Importing this does not import torch."""

import tempfile
from pathlib import Path

from conformance.errors import UsageError
from conformance.reports.markdown import render_markdown
from conformance.reports.page import render_page
from conformance.results import Run
from conformance.storage import RESULTS_FILE, StrPath, save_run, write_atomically

_MARKDOWN_FILE, _PAGE_FILE = "report.md", "report.html"


def require_writable(folder: Path) -> None:
    """Raise unless reports can be written to the folder, without creating it."""
    try:
        nearest = next(
            path for path in (folder, *folder.parents) if path.exists() or path.is_symlink()
        )
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"{folder}: reports cannot be written there: {error.strerror}") from None
    for name in (RESULTS_FILE, _MARKDOWN_FILE, _PAGE_FILE):
        if (folder / name).is_dir():
            raise UsageError(f"{folder / name}: is a folder, so the report cannot be written")


def write_reports(run: Run, directory: StrPath) -> None:
    """Write results.json, report.md and report.html, each atomically."""
    folder = Path(directory)
    save_run(run, folder / RESULTS_FILE)  # first: the other two can be rebuilt from it
    write_atomically(folder / _MARKDOWN_FILE, render_markdown(run))
    write_atomically(folder / _PAGE_FILE, render_page(run))
    _write_reproducers(run, folder / "reproducers")


def _write_reproducers(run: Run, folder: Path) -> None:
    """Write the scripts that need a file of recorded tensors. The reports hold the others whole."""
    try:
        for result in run.results:
            for finding in (*result.findings, *result.known, *result.waived):
                if finding.tensor_bytes:
                    finding.save_reproducer(folder / finding.script_file)
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written: {error.strerror}") from None
