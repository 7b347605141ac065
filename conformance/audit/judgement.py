"""One kernel's result, from its recorded calls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from conformance.audit.calls import MOST_GROUPS, Call, Caller, Group, Kernel, generality
from conformance.audit.context import compare_with_step, spoilt_gradients
from conformance.declaration.operator import Recorded
from conformance.errors import UsageError
from conformance.inference.declare import declare
from conformance.results import Finding, Result
from conformance.runner.audits import combined, labelled
from conformance.search.run import run_trial
from conformance.trial import Trial

Declaration = Mapping[str, Any]  # arguments of `declare`
Locate = Callable[[Caller, str], str]


class _Turn(NamedTuple):
    call: Call
    group: Group
    profile: str | None  # None: the call alone is judged, with no search around it


def declared(trial: Trial, call: Call, declaration: Declaration) -> Trial:
    """The trial of one call. A cotangent that is all zero, or not finite, would show nothing."""
    cotangents = call.cotangents.values()
    is_telling = all(e.isfinite().all() for e in cotangents) and any(map(torch.any, cotangents))
    recorded = Recorded(call.cotangents if is_telling else {}, call.autocast)
    name = trial.operator.name
    operator = declare(call.fn, call.args, call.kwargs, name=name, recorded=recorded, **declaration)
    return replace(trial, operator=operator, pins=())


def blame_declaration(trial: Trial, declaration: Declaration, error: UsageError) -> None:
    """Otherwise it is the recorded call that cannot be used, which is not the user's mistake."""
    if declaration.keys() & {"surrogate", "approximate", "domain"}:
        raise UsageError(f"the declaration of {trial.operator.name}: {error}") from None


def judge_kernel(kernel: Kernel, declaration: Declaration, locate: Locate, trial: Trial) -> Result:
    results, faulty, suspects = list[Result](), list[Caller](), list[Caller]()
    faults, unreached = list(spoilt_gradients(kernel)), _left_out(kernel)
    for call, group, profile in _turns(kernel, trial.profile):
        try:
            own = declared(trial, call, declaration)
            own = replace(own, profile=profile or trial.profile, example_only=profile is None)
            result = run_trial(own)
        except UsageError as error:
            if not results:
                blame_declaration(trial, declaration, error)
            results.append(replace(trial.blank_result("inconclusive"), notes=[f"{error}."]))
            continue
        for finding in (*result.findings, *result.waived):
            finding.in_step = finding.in_step is not False and _harms_step(finding)
        if any(each.in_step for each in result.findings):
            faulty.append(call.caller)
            suspects += group.callers
        if result.verdict != "crash" and result.oracles:
            found, uncompared = compare_with_step(own, call, group)
            faults, unreached = faults + found, unreached + uncompared
        if results:
            result.unreached = []  # a brief search reaches less than the full one
        if profile or result.findings:
            results.append(result)
        elif result.oracles:  # one call need not resolve every input: the search has
            results.append(replace(result, verdict="pass", notes=[]))
        else:
            unreached.append(f"one further call. {' '.join(result.notes[-1:])}".strip(". "))
    if not results:
        results.append(_unjudged(kernel, trial))
    for finding, callers in faults:
        finding.in_step, is_waived = True, finding.check in trial.allow
        (results[0].waived if is_waived else results[0].findings).append(finding)
        faulty += [] if is_waived else callers
    result = with_known(combined(results), trial)
    result.unreached = list(dict.fromkeys(unreached + result.unreached))
    callers = [*faulty, *suspects, *kernel.callers]
    result.locations = list(dict.fromkeys(locate(each, kernel.place) for each in callers))
    result.faulty_locations = len({locate(each, "") for each in faulty if result.findings})
    return result


def _turns(kernel: Kernel, profile: str) -> Iterator[_Turn]:
    """The most general call is searched around in full, and that of each other group briefly."""
    kept = [(e, group) for group in kernel.groups.values() for e in group.kept if e.is_complete]
    searched: list[Group] = []
    for call, group in sorted(kept, key=lambda each: generality(each[0]), reverse=True):
        is_new = all(group is not each for each in searched)
        yield _Turn(call, group, None if not is_new else "quick" if searched else profile)
        searched.append(group)


def _harms_step(finding: Finding) -> bool:
    """A step runs each backward once. What an overwritten cotangent harms, `context` has seen."""
    is_cotangent = finding.check == "mutation" and finding.target.startswith("the cotangent")
    return finding.check not in ("state", "second_order") and not is_cotangent


def _left_out(kernel: Kernel) -> list[str]:
    texts = {
        f"with options or shapes beyond the first {MOST_GROUPS} kinds": kernel.ungrouped,
        "that the recording's memory budget had no room for": kernel.unaffordable,
    }
    return [f"{n} {'call' if n == 1 else 'calls'} {text}" for text, n in texts.items() if n]


def _unjudged(kernel: Kernel, trial: Trial) -> Result:
    if not kernel.backwards:
        return replace(trial.blank_result("skipped"), notes=["Its backward never ran."])
    why = "No call could be kept with its backward."
    if kernel.unaffordable:
        why = "No call fits the memory budget. Raise it, or audit a smaller batch."
    return replace(trial.blank_result("inconclusive"), notes=[why])


def with_known(result: Result, trial: Trial) -> Result:
    """A step's tensors differ from run to run, so a known failure is one check on one target."""
    result.findings = [labelled(each, result.op) for each in result.findings]
    for pin in trial.pins:
        found = [e for e in result.findings if (e.check, e.target) == (pin.check, pin.target)]
        result.findings = [each for each in result.findings if each not in found]
        result.known += [replace(each, reason=pin.reason) for each in found]
        is_known = any((e.check, e.target) == (pin.check, pin.target) for e in result.known)
        if result.judged and not is_known:
            message, reason = "It no longer fails.", pin.reason
            result.fixed.append(
                Finding(pin.check, message, pin.target, case_id=pin.case_id, reason=reason)
            )
    if result.known and not result.findings:
        result.verdict = "known"
    return result
