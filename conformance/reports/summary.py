"""What a run amounts to. Both reports open with this, and a run ends with it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from conformance.policy import FAILING, SUCCESSFUL, WORST_FIRST, Verdict, succeeds
from conformance.reports.matrix import dtype_order
from conformance.results import (
    AUDIT,
    COMPARISON,
    PARAMETERS,
    STEPS,
    THE_STEP,
    Result,
    Run,
    in_words,
    plural,
    refused_devices,
)

SYMBOLS: dict[Verdict, str] = {
    "crash": "‼",
    "fail": "✗",
    "inconclusive": "?",
    "unsupported": "∅",
    "known": "⚑",
    "pass": "✓",
    "skipped": "–",
}
_LONGEST_TABLE = 100  # rows; a longer table leaves out those in which everything passes
_OF_A_COMPARISON = {
    "pass": "The two runs compute the same step",
    "fail": "The two runs part at {}",
    "inconclusive": "The two runs could not be compared",
}
_RAN = frozenset(WORST_FIRST) - {"skipped"}


@dataclass(frozen=True)
class Summary:
    """The headline of a run, its counts, and whether it succeeded."""

    headline: str
    tone: Verdict  # the verdict whose symbol and colour the headline takes
    scope: str
    caveat: str  # only for the reports, whose reader may not know what the machine had
    alerts: list[str]
    counts: dict[Verdict, int]  # worst first, without zeros
    checked: int
    success: bool


def summarise(run: Run) -> Summary:
    """Return what a run amounts to. It succeeds only if it is complete and checked something."""
    counts = Counter(result.verdict for result in run.results)
    failed = sum(counts[verdict] for verdict in FAILING)
    checked = sum(counts[verdict] for verdict in FAILING | SUCCESSFUL)
    ran = plural(len(run.results) - counts["skipped"], "result")
    refused = refused_devices(run.results)
    success = run.complete and succeeds(list(counts)) and not refused
    tone: Verdict = "pass" if success else "fail" if failed else "inconclusive"
    passed_on = _listed(_devices(run.results, SUCCESSFUL))
    if failed:
        headline = f"{failed:,} of {ran} failed{_where(run.results, FAILING)}"
    elif not checked:
        headline = "Nothing was checked"
    elif unsure := counts["inconclusive"]:
        headline = f"{unsure:,} of {ran} inconclusive{_where(run.results, ['inconclusive'])}"
    elif refused:
        headline = f"Not everything was judged on {_listed(refused.values())}"
    elif not run.complete:
        headline = f"no failure on {passed_on} in {ran} so far"
    elif counts["known"]:
        headline = f"No new failure on {passed_on} in {ran}; {counts['known']:,} known"
    else:
        headline = f"Conforms on {passed_on}: no failure in {ran}"

    alerts = [*run.warnings, *refused]
    if not run.complete:
        headline = f"Incomplete run: {headline[0].lower()}{headline[1:]}"
        alerts.insert(0, "This run is incomplete. Only what finished is shown.")
    operators = {result.op for result in run.results if result.verdict != "skipped"}
    judged = sum(result.judged for result in run.results)
    scope = f"{plural(len(operators), 'operator')}, {plural(judged, 'case')} judged."
    if audited := [result for result in run.results if result.source == AUDIT]:
        has_other_results = len(audited) < len(run.results)
        scope = f"{scope} {_audit_scope(audited)}" if has_other_results else _audit_scope(audited)
    if [result.source for result in run.results] == [COMPARISON]:
        scope = f"Compared: {run.results[0].counts_in_words or 'nothing'}."
        headline = _OF_A_COMPARISON[tone].format(run.results[0].op)
    if waivers := sum(bool(result.allow) for result in run.results):
        scope += f" Checks are waived in {plural(waivers, 'result')}."
    devices = _devices(run.results, _RAN)
    if unchecked := _devices(run.results, ["skipped"]) - devices:
        scope += f" Not checked on {_listed(unchecked)}."
    caveat = " No device but the CPU was checked." if devices == {"cpu"} and not unchecked else ""
    ordered = {verdict: counts[verdict] for verdict in WORST_FIRST if counts[verdict]}
    return Summary(headline, tone, scope, caveat, alerts, ordered, checked, success)


def _audit_scope(results: list[Result]) -> str:
    """Return the sentences that say what an audit covered, and what it cannot."""
    judged = [result for result in results if result.verdict in FAILING | SUCCESSFUL]
    kernels = {
        result.op for result in judged if result.op != THE_STEP and result.family != "module"
    }
    counts = sum((Counter(result.counts) for result in results), Counter[str]())
    parameters, steps = (plural(counts[noun], noun) for noun in (PARAMETERS, STEPS))
    return (
        f"The audit checked {plural(len(kernels), 'kernel')}, {parameters} and {steps}. "
        "It has no reference, so it cannot know of a wrong forward, loss or update rule."
    )


def environments(run: Run) -> list[dict[str, str]]:
    """Return the run's environment and each merged part's, with the profiles and seeds used.

    A stored environment holds the run's settings, which each call of `check` may override.
    """
    whole, parts = dict(run.environment), [dict(part) for part in run.parts]
    for key in ("profile", "seed"):
        used = Counter(str(getattr(result, key)) for result in run.results if result.tried)
        if not used:
            continue
        counted = [f"{value} ({plural(count, 'result')})" for value, count in used.most_common()]
        whole[key] = ", ".join(counted if len(used) > 1 else used)
        for part in parts:
            if part.get(key) not in used:
                part.pop(key, None)
    return [whole, *parts]


def _devices(results: list[Result], verdicts: Collection[Verdict]) -> set[str]:
    return {result.device for result in results if result.verdict in verdicts}


def _where(results: list[Result], verdicts: Collection[Verdict]) -> str:
    """Return the end of a headline, which says on which devices these verdicts occur."""
    devices = _devices(results, verdicts)
    return f"{'' if devices == _devices(results, _RAN) else ', only'} on {_listed(devices)}"


def _listed(names: Iterable[str]) -> str:
    return in_words(sorted(names), most=16)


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
        lines.append(reports_line(out))
    return "\n".join(lines)


def reports_line(out: Path) -> str:
    """Return the line that says where the reports have been written."""
    return f"Reports: {out / 'report.html'}, report.md and results.json"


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


def results_text(results: list[Result], verbose: bool) -> str:
    """Return in full each result that did not succeed, or all if `verbose`, and then remarks."""
    texts, remarks = [], []
    for result in sorted(results, key=lambda result: result.may_be_deliberate):
        if verbose or result.verdict not in SUCCESSFUL:
            texts.append(result.describe(verbose))
        else:
            remarks += [f"remark on {result.op}: {remark}" for remark in result.remarks]
    return "".join(f"\n{text}\n" for text in texts + remarks)
