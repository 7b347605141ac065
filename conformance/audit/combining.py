"""Combining an audit's results: those of a kernel's several calls, and of several workers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from conformance import policy
from conformance.results import AUDIT, THE_STEP, Agreement, Finding, Result

_IN_STEP, _ELSEWHERE = "is wrong in your step", "is wrong on other inputs or in other uses"
_NOTHING = (
    "There was nothing to check: no gradient of a parameter could be judged, and no hand-written "
    "backward ran where the audit could see it."
)


def fault_key(finding: Finding) -> tuple[str, str]:
    return finding.check, finding.target


def labelled(finding: Finding, op: str) -> Finding:
    """Return the finding with a first sentence that says whether the step itself is affected."""
    if finding.in_step is None or finding.check == "crash":
        return finding
    in_step, elsewhere = f"`{op}` {_IN_STEP}. ", f"`{op}` {_ELSEWHERE}. "
    message = finding.message.removeprefix(in_step).removeprefix(elsewhere)
    return replace(finding, message=(in_step if finding.in_step else elsewhere) + message)


def as_remark(finding: Finding) -> str:
    """Return the one sentence of a labelled finding that states its fault, and what that means."""
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", finding.message)[1:]
    claims = (each for each in sentences if not each.startswith("The recorded call"))
    return f"{next(claims, finding.message)} That harms nothing in this step."


def combined(results: list[Result]) -> Result:
    """Return one result for one kernel, with the first one's figures, and each fault once."""

    def joined(field: str) -> list[Any]:
        return [item for result in results for item in getattr(result, field)]

    def added(field: str) -> dict[str, int]:
        return dict(sum((Counter(getattr(result, field)) for result in results), Counter[str]()))

    first, known = results[0], _distinct_faults(joined("known"))
    findings = [labelled(finding, first.op) for finding in _distinct_faults(joined("findings"))]
    findings.sort(key=lambda finding: (bool(finding.declaration), not finding.in_step))
    verdicts = [result.verdict for result in results]
    faulty: list[str] = []
    oracles: dict[str, Agreement] = defaultdict(Agreement)
    for result in results:
        faulty += result.locations[: result.faulty_locations]
        for name, agreement in result.oracles.items():
            oracles[name].agreed += agreement.agreed
            oracles[name].disagreed += agreement.disagreed
    return replace(
        first,
        verdict=policy.worst([*verdicts, "fail"] if findings else verdicts),
        findings=findings,
        waived=_distinct_faults(joined("waived")),
        known=known,
        fixed=[fixed for fixed in first.fixed if fault_key(fixed) not in map(fault_key, known)],
        notes=list(dict.fromkeys(joined("notes"))),
        remarks=list(dict.fromkeys(joined("remarks"))),
        unreached=list(dict.fromkeys(joined("unreached"))),
        counts=added("counts"),
        tried=sum(result.tried for result in results),
        judged=sum(result.judged for result in results),
        seconds=sum(result.seconds for result in results),
        refusals=joined("refusals"),
        rules=added("rules"),
        unjudged=added("unjudged"),
        modes=added("modes"),
        oracles=dict(oracles),
        locations=list(dict.fromkeys(faulty + joined("locations"))),
        faulty_locations=len(set(faulty)),
        module_classes=dict(item for result in results for item in result.module_classes.items()),
    )


def _distinct_faults(findings: Iterable[Finding]) -> list[Finding]:
    """Return the first finding of each check and target. It is in the step if any of them is."""
    kept: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = kept.setdefault(fault_key(finding), finding)
        if finding.in_step and not first.in_step:
            kept[fault_key(finding)] = replace(first, in_step=True)
    return list(kept.values())


def in_report_order(results: list[Result]) -> list[Result]:
    """Return the results, worst first. If all are skipped, an inconclusive one says so."""
    if all(result.verdict == "skipped" for result in results):
        blank = Result(THE_STEP, "cpu", "float32", "skipped", source=AUDIT)
        step = next((result for result in results if result.op == THE_STEP), blank)
        others = [result for result in results if result is not step]
        results = [replace(step, verdict="inconclusive", notes=[_NOTHING]), *others]
    return sorted(
        results, key=lambda result: (policy.urgency(result.verdict), not result.faulty_locations)
    )


def join_audits(results: list[Result]) -> list[Result]:
    """Return the audits of several workers as one audit."""
    by_kernel: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        # Each worker numbers the kernels of one name in its own order, but their code differs.
        name = re.sub(r" \(\d+\)$", "", result.op)
        places = sorted({location.rpartition(" ")[2] for location in result.locations})
        by_kernel[name, result.device, result.dtype, *places].append(replace(result, source=AUDIT))
    for parts in by_kernel.values():
        parts.sort(key=lambda result: -result.judged)
    return in_report_order([combined(parts) for parts in by_kernel.values()])
