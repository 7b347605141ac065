"""The texts that end a run in the terminal."""

from collections import defaultdict
from pathlib import Path

from tabulate import tabulate

from conformance import policy
from conformance.reports.matrix import dtype_order
from conformance.reports.summary import summarise
from conformance.results import AUDIT, Result, Run, refused_devices

_LONGEST_TABLE = 100  # rows; a longer table leaves out those in which everything passes


def summary_text(run: Run, out: Path | None) -> str:
    """Return the table of verdicts, the warnings, the headline and where the reports are."""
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
    if total > _LONGEST_TABLE:
        rows = {key: row for key, row in rows.items() if set(row.values()) != {"pass"}}
    dtypes = sorted({result.dtype for result in results}, key=dtype_order)
    table = [["operator", "device", *dtypes, "test"]]
    for (op, device, source), row in rows.items():
        table.append([op, device, *(row.get(dtype, "-") for dtype in dtypes), source])
    if not any(result.source for result in results):
        table = [line[:-1] for line in table]
    lines = [tabulate(table, "firstrow", disable_numparse=True)] if rows else []
    if len(rows) < total:
        lines.append(f"({total - len(rows)} rows in which everything passes are left out)")
    return "\n".join(lines)


def audit_progress_line(result: Result) -> str:
    return f"audited {result.op}  {result.device} {result.dtype}: {result.verdict}"


def audit_failures_text(results: list[Result]) -> str:
    """Return in full each result of an audit that failed or was left unchecked."""
    audited = [result for result in results if result.source == AUDIT]
    audited.sort(key=lambda result: result.may_be_deliberate)
    return "".join(f"\n{result}\n" for result in audited if result.verdict not in policy.SUCCESSFUL)
