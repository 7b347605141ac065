"""An audit's results: several calls of a kernel, and several workers, make one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from conformance import policy
from conformance.results import AUDIT, Agreement, Finding, Result
from conformance.runner.plan import calling_test

_WHERE = {True: "is wrong in your step", False: "is wrong on other inputs or in other uses"}
_NOTHING = (
    "There was nothing to check: no hand-written backward ran where the audit could see it. "
    "It needs a forward and a backward of an `autograd.Function` or a `torch.library` operator."
)


def labelled(finding: Finding, op: str) -> Finding:
    """Its message starts by saying whether the step itself is affected."""
    if finding.in_step is None or finding.check == "crash":
        return finding
    message = finding.message
    for each in _WHERE.values():
        message = message.removeprefix(f"`{op}` {each}. ")
    return replace(finding, message=f"`{op}` {_WHERE[finding.in_step]}. {message}")


def combined(results: list[Result]) -> Result:
    """One result, with the first one's figures, and each fault once."""
    first, known = results[0], _once(e for each in results for e in each.known)
    findings = _once(e for each in results for e in each.findings)
    verdicts: list[policy.Verdict] = [each.verdict for each in results]
    faulty = [e for each in results for e in each.locations[: each.faulty_locations]]
    oracles: dict[str, Agreement] = defaultdict(Agreement)
    for name, agreement in (pair for each in results for pair in each.oracles.items()):
        oracles[name].agreed += agreement.agreed
        oracles[name].disagreed += agreement.disagreed
    return replace(
        first,
        verdict=policy.worst([*verdicts, "fail"] if findings else verdicts),
        findings=sorted(
            (labelled(each, first.op) for each in findings),
            key=lambda each: (bool(each.declaration), not each.in_step),
        ),
        waived=_once(e for each in results for e in each.waived),
        known=known,
        fixed=[e for e in first.fixed if _key(e) not in map(_key, known)],
        notes=list(dict.fromkeys(e for each in results for e in each.notes)),
        unreached=list(dict.fromkeys(e for each in results for e in each.unreached)),
        tried=sum(each.tried for each in results),
        judged=sum(each.judged for each in results),
        seconds=sum(each.seconds for each in results),
        refusals=[e for each in results for e in each.refusals],
        rules=dict(sum((Counter(each.rules) for each in results), Counter[str]())),
        unjudged=dict(sum((Counter(each.unjudged) for each in results), Counter[str]())),
        modes=dict(sum((Counter(each.modes) for each in results), Counter[str]())),
        oracles=dict(oracles),
        locations=list(dict.fromkeys([*faulty, *(e for each in results for e in each.locations)])),
        faulty_locations=len(set(faulty)),
    )


def _key(finding: Finding) -> tuple[str, str]:
    return finding.check, finding.target


def _once(findings: Iterable[Finding]) -> list[Finding]:
    kept: dict[tuple[str, str], Finding] = {}
    for each in findings:
        first = kept.setdefault(_key(each), each)
        if each.in_step and not first.in_step:
            kept[_key(each)] = replace(first, in_step=True)
    return list(kept.values())


def completed(results: list[Result]) -> list[Result]:
    """What is wrong in the step comes first. An audit that has judged nothing says so."""
    if all(each.verdict == "skipped" for each in results):
        nothing = Result("the step", "cpu", "float32", "inconclusive", notes=[_NOTHING])
        results = [replace(nothing, source=AUDIT), *results]
    return sorted(results, key=lambda e: (policy.urgency(e.verdict), not e.faulty_locations))


def progress_line(result: Result) -> str:
    return f"audited {result.op}  {result.device} {result.dtype}: {result.verdict}"


def failures_in_words(results: list[Result]) -> str:
    """Of an audit: every result that a reader has to act on, or to know was left out."""
    shown = [
        each for each in results if each.source == AUDIT and each.verdict not in policy.SUCCESSFUL
    ]
    return "".join(f"\n{each}\n" for each in sorted(shown, key=lambda e: e.may_be_deliberate))


def gathered(results: list[Result]) -> list[Result]:
    """With the audits of all workers as one."""
    cells: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for each in results:
        if calling_test(each.source) == AUDIT:
            places = sorted({e.rpartition(" ")[2] for e in each.locations})  # of two with one name
            name = re.sub(r" \(\d+\)$", "", each.op)
            cells[name, each.device, each.dtype, *places].append(replace(each, source=AUDIT))
    by_evidence = (sorted(each, key=lambda e: -e.judged) for each in cells.values())
    others = [each for each in results if calling_test(each.source) != AUDIT]
    return others + completed([combined(each) for each in by_evidence])
