"""Trying declarations. A finding is offered one only after the check has been rerun with it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice
from operator import or_
from typing import NamedTuple

from conformance import policy
from conformance.checks.case_result import FailureKey
from conformance.declaration.operator import Operator
from conformance.errors import UsageError
from conformance.explain.declarations import Declaration
from conformance.plan.budget import Clock
from conformance.results import Finding, Result
from conformance.trial import Trial

_MOST_RERUNS = 8


class Searched(NamedTuple):
    result: Result
    candidates: dict[FailureKey, list[Declaration]]  # for each finding
    takes_wider: bool  # whether the kernel is the same function in a wider dtype


def offer_declarations(
    trial: Trial, first: Searched, search: Callable[[Trial], Searched], clock: Clock
) -> None:
    """Give the findings of `first` that may be deliberate one declaration that answers them all.

    A failure at one value may hide one at another, so each rerun may add to the declaration.
    """
    operator, redeclare = trial.operator, trial.operator.discovered.redeclare
    # No declaration answers these, so a rerun has passed once they alone are left.
    faults = {key for key in _keys(first.result) if not first.candidates.get(key)}
    declaration, latest, tried = Declaration(), first, set[str]()
    for _ in range(_MOST_RERUNS):
        additions = list(_next_candidates(latest, operator, tried))
        if not (additions and redeclare):
            break
        tried |= {addition.text(operator) for addition in additions}
        attempt = reduce(or_, sorted(additions, key=_accuracy), declaration)  # the last one rules
        text, declared = attempt.text(operator), redeclare(**attempt.arguments(operator))
        again = replace(trial, operator=declared)
        if isinstance(attempt.approximate, float):  # a solver is slow, and fails again and again
            again = replace(again, is_tentative=True, until=lambda new: _key(new) not in faults)
        try:
            rerun = search(again)
        except UsageError:  # the case of a known failure does not lie in the narrower domain
            continue
        if clock.has_cut:
            first.result.notes.append(f"The time budget ran out before {text} was seen to pass.")
            return
        # An addition that has changed nothing is dropped. A solver's accuracy is raised in steps.
        if _failing_cases(rerun.result) != _failing_cases(latest.result) or attempt.approximate:
            declaration, latest = attempt, rerun
        if _keys(rerun.result) == faults and (faults or rerun.result.verdict in policy.SUCCESSFUL):
            _offer(text, first.result.findings, faults)
            return
    hidden = [finding for finding in latest.result.findings if _key(finding) not in faults]
    may_be_meant = any(latest.candidates.get(_key(finding)) for finding in hidden)
    if hidden and latest is not first and not may_be_meant:
        text = declaration.text(operator)
        first.result.notes.append(f"With {text} it still fails. {hidden[0].message}")


def _next_candidates(
    searched: Searched, operator: Operator, tried: set[str]
) -> Iterator[Declaration]:
    """Yield the first untried declaration for each finding."""
    for candidates in searched.candidates.values():
        untried = (candidate for candidate in candidates if candidate.text(operator) not in tried)
        yield from islice(untried, 1)


def _offer(text: str, findings: list[Finding], faults: set[FailureKey]) -> None:
    for finding in findings:
        if _key(finding) not in faults:
            finding.message += " This kind of departure is often deliberate."
            finding.declaration = text
    findings.sort(key=lambda finding: bool(finding.declaration))


def _accuracy(declaration: Declaration) -> float:
    return declaration.approximate if isinstance(declaration.approximate, float) else 0.0


def _key(finding: Finding) -> FailureKey:
    return finding.check, finding.target


def _keys(result: Result) -> set[FailureKey]:
    return set(map(_key, result.findings))


def _failing_cases(result: Result) -> set[tuple[FailureKey, str]]:
    return {(_key(finding), finding.case_id) for finding in result.findings}
