"""The table that ends a run in the terminal."""

from collections import defaultdict
from pathlib import Path

from tabulate import tabulate

from conformance.reports.summary import summarise
from conformance.results import Result, Run, refused_devices
from conformance.runner.toml_file import DTYPES

LONGEST_TABLE = 100  # rows; a longer table leaves out those in which everything passes


def closing_words(run: Run, out: Path | None) -> str:
    checked = [result for result in run.results if result.verdict != "skipped"]
    lines = [_table(checked), ""] if checked else []
    lines += [f"warning: {warning}" for warning in (*run.warnings, *refused_devices(checked))]
    summary = summarise(run)
    if summary.counts:
        tally = ", ".join(f"{count} {verdict}" for verdict, count in summary.counts.items())
        lines.append(f"{tally}. {summary.scope}")
    lines.append(f"{summary.headline}.")
    if out:
        lines.append(f"Reports: {out / 'report.html'}, report.md and results.json")
    return "\n".join(lines)


def _table(results: list[Result]) -> str:
    rows: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for result in results:
        shown = result.verdict.upper() if result.findings else result.verdict
        rows[result.op, result.device, result.source][result.dtype] = shown
    total = len(rows)
    if total > LONGEST_TABLE:
        rows = {key: row for key, row in rows.items() if set(row.values()) != {"pass"}}
    present = {result.dtype for result in results}
    dtypes = [dtype for dtype in DTYPES if dtype in present] + sorted(present - set(DTYPES))
    tests = any(result.source for result in results)
    table = [
        [op, device, *(row.get(dtype, "-") for dtype in dtypes), *[source] * tests]
        for (op, device, source), row in rows.items()
    ]
    headers = ["operator", "device", *dtypes, *["test"] * tests]
    lines = [tabulate(table, headers, disable_numparse=True)] if table else []
    if len(rows) < total:
        lines.append(f"({total - len(rows)} rows in which everything passes are left out)")
    return "\n".join(lines)
