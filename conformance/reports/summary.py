"""What a run amounts to. Both reports open with this."""

from collections import Counter
from dataclasses import dataclass

from conformance.policy import FAILING, SUCCESSFUL, WORST_FIRST, Verdict, succeeds
from conformance.results import Run, refused_devices

SYMBOLS: dict[Verdict, str] = {
    "crash": "‼",
    "fail": "✗",
    "inconclusive": "?",
    "unsupported": "∅",
    "known": "⚑",
    "pass": "✓",
    "skipped": "–",
}
MEANINGS: dict[Verdict, str] = {
    "crash": "The kernel killed or hung its process.",
    "fail": "A check found a wrong answer.",
    "inconclusive": "Something could not be judged, so nothing is proven.",
    "unsupported": "The kernel refused every case.",
    "known": "Only listed known failures were found.",
    "pass": "Every judged case was right.",
    "skipped": "Not checked.",
}


@dataclass(frozen=True)
class Summary:
    headline: str
    tone: Verdict  # the verdict whose symbol and colour the headline takes
    scope: str
    alerts: list[str]
    counts: dict[Verdict, int]  # worst first, without zeros
    checked: int
    success: bool


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def summarise(run: Run) -> Summary:
    counts = Counter(result.verdict for result in run.results)
    failed = sum(counts[verdict] for verdict in FAILING)
    checked = sum(counts[verdict] for verdict in FAILING | SUCCESSFUL)
    ran = plural(len(run.results) - counts["skipped"], "result")
    refused = refused_devices(run.results)
    success = run.complete and succeeds(list(counts)) and not refused
    tone: Verdict = "pass" if success else "fail" if failed else "inconclusive"
    if failed:
        headline = f"{failed:,} of {ran} failed"
    elif not checked:
        headline = "Nothing was checked"
    elif counts["inconclusive"]:
        headline = f"{counts['inconclusive']:,} of {ran} inconclusive"
    elif refused:
        headline = "Not judged on every device"
    elif not run.complete:
        headline = f"no failure in {ran} so far"
    elif counts["known"]:
        headline = f"No new failure in {ran}; {counts['known']:,} known"
    else:
        headline = f"Conforms: no failure in {ran}"

    alerts = [*run.warnings, *refused]
    if not run.complete:
        headline = f"Incomplete run: {headline[0].lower()}{headline[1:]}"
        alerts.insert(0, "This run is incomplete. Only what finished is shown.")
    operators = {result.op for result in run.results if result.verdict != "skipped"}
    judged = sum(result.judged for result in run.results)
    scope = f"{plural(len(operators), 'operator')}, {plural(judged, 'case')} judged."
    if waivers := sum(bool(result.allow) for result in run.results):
        scope += f" Checks are waived in {plural(waivers, 'result')}."
    if unchecked := _unchecked_devices(run):
        scope += f" Not checked on {', '.join(unchecked)}."
    ordered = {verdict: counts[verdict] for verdict in WORST_FIRST if counts[verdict]}
    return Summary(headline, tone, scope, alerts, ordered, checked, success)


def _unchecked_devices(run: Run) -> list[str]:
    used = {result.device for result in run.results if result.verdict != "skipped"}
    return sorted({result.device for result in run.results} - used)
