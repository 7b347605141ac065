"""Trying declarations. A finding is offered one only after the check has been rerun with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from conformance import policy
from conformance.checks.case_result import FailureKey
from conformance.findings.declarations import Declaration
from conformance.results import Finding, Result
from conformance.search.clock import Clock
from conformance.trial import Trial

_MOST_RERUNS = 8


class Searched(NamedTuple):
    result: Result
    candidates: dict[FailureKey, list[Declaration]]  # for each finding
    takes_wider: bool  # whether the kernel is the same function in a wider dtype


def offer_declarations(
    trial: Trial, first: Searched, search: Callable[[Trial], Searched], clock: Clock
) -> None:
    """Amends the findings of `first`. One declaration answers all that may be deliberate."""
    operator, findings = trial.operator, first.result.findings
    sure = {_key(each) for each in findings if not first.candidates.get(_key(each))}
    # A failure at one value may hide one at another, so each rerun may add to the declaration.
    declaration, latest, tried = Declaration(), first, set[str]()
    for _ in range(_MOST_RERUNS):
        lists = latest.candidates.values()
        untried = ([e for e in each if e.text(operator) not in tried] for each in lists)
        if (
            not (additions := [each[0] for each in untried if each])
            or not operator.discovered.redeclare
        ):
            break
        tried |= {each.text(operator) for each in additions}
        attempt = reduce(or_, sorted(additions, key=_accuracy), declaration)  # the last one rules
        declared = replace(
            trial, operator=operator.discovered.redeclare(**attempt.arguments(operator))
        )
        if isinstance(attempt.approximate, float):  # a solver is slow, and fails again and again
            declared = replace(declared, is_tentative=True, until=lambda e: _key(e) not in sure)
        rerun = search(declared)
        if clock.has_cut:
            text = attempt.text(operator)
            first.result.notes.append(f"The time budget ran out before {text} was seen to pass.")
            return
        if _symptoms(rerun.result) != _symptoms(latest.result) or attempt.approximate:
            declaration, latest = attempt, rerun
        left = {_key(each) for each in rerun.result.findings}
        if left == sure and (sure or rerun.result.verdict in policy.SUCCESSFUL):
            for finding in (each for each in findings if _key(each) not in sure):
                finding.message += " This kind of departure is often deliberate."
                finding.declaration = attempt.text(operator)
            findings.sort(key=lambda each: bool(each.declaration))
            return
    hidden = [each for each in latest.result.findings if _key(each) not in sure]
    if hidden and latest is not first and not any(map(latest.candidates.get, map(_key, hidden))):
        text = declaration.text(operator)
        first.result.notes.append(f"With {text} another fault shows. {hidden[0].message}")


def _accuracy(declaration: Declaration) -> float:
    return declaration.approximate if isinstance(declaration.approximate, float) else 0.0


def _key(finding: Finding) -> FailureKey:
    return finding.check, finding.target


def _symptoms(result: Result) -> set[tuple[FailureKey, str]]:
    return {(_key(each), each.case_id) for each in result.findings}
