"""One kernel's result, from its recorded calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from conformance import policy
from conformance.audit.calls import MOST_GROUPS, Call, Caller, Group, Kernel, generality, variables
from conformance.audit.context import Fault, compare_with_step, spoilt_gradients
from conformance.audit.rulings import ruled
from conformance.declaration.discovered import Recorded
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.errors import UsageError
from conformance.facts import Fact
from conformance.inference.declare import declare
from conformance.modes import MODES
from conformance.results import CONTEXT, Finding, Result
from conformance.runner.audits import combined, labelled
from conformance.search.run import run_trial
from conformance.trial import Trial

Declaration = Mapping[str, Any]  # arguments of `declare`
Locate = Callable[[Caller, str], str]


class _Turn(NamedTuple):
    call: Call
    group: Group
    profile: str | None  # None: the call alone is judged, with no search around it
    is_first: bool


class _Judged(NamedTuple):
    turn: _Turn
    result: Result
    faults: Sequence[Fault] = ()  # of its context
    uncompared: Sequence[str] = ()


def declared(trial: Trial, call: Call, declaration: Declaration) -> Trial:
    """The trial of one call. A cotangent that is all zero, or not finite, would show nothing."""
    cotangents = call.cotangents.values()
    is_telling = all(e.isfinite().all() for e in cotangents) and any(map(torch.any, cotangents))
    recorded = Recorded(call.cotangents if is_telling else {}, call.autocast)
    name = trial.operator.name
    operator = declare(call.fn, call.args, call.kwargs, name=name, recorded=recorded, **declaration)
    pins = tuple(each for each in trial.pins if each.check != CONTEXT)
    return replace(trial, operator=operator, pins=pins)


def blame_declaration(trial: Trial, declaration: Declaration, error: UsageError) -> None:
    """Otherwise it is the recorded call that cannot be used, which is not the user's mistake."""
    if declaration.keys() & {"surrogate", "approximate", "domain"}:
        raise UsageError(f"the declaration of {trial.operator.name}: {error}") from None


def judge_kernel(kernel: Kernel, declaration: Declaration, locate: Locate, trial: Trial) -> Result:
    declaration = {**declaration, "order": 2} if kernel.builds_graph else declaration
    judged = [_judge_call(each, declaration, trial) for each in _turns(kernel, trial.profile)]
    for finding in (e for each in judged for e in each.result.findings):
        finding.in_step = finding.in_step and (
            kernel.builds_graph or finding.check != "second_order"
        )
    results, unreached = _telling(judged)
    results = results or [_unjudged(kernel, trial)]
    wrong = [each.turn for each in judged if any(e.in_step for e in each.result.findings)]
    faulty = [each.call.caller for each in wrong]
    for finding, callers in [*spoilt_gradients(kernel), *(e for j in judged for e in j.faults)]:
        finding.in_step, is_waived = True, finding.check in trial.allow
        (results[0].waived if is_waived else results[0].findings).append(finding)
        faulty += [] if is_waived else callers
    result = with_known(combined(results), trial)
    result.unreached = list(dict.fromkeys(_left_out(kernel) + unreached + results[0].unreached))
    callers = [*faulty, *(e for each in wrong for e in each.group.callers), *kernel.callers]
    result.locations = list(dict.fromkeys(locate(each, kernel.place) for each in callers))
    result.faulty_locations = len({locate(each, "") for each in faulty if result.findings})
    return result


def _judge_call(turn: _Turn, declaration: Declaration, trial: Trial) -> _Judged:
    try:
        own = declared(trial, turn.call, declaration)
        own = replace(own, profile=turn.profile or trial.profile, example_only=not turn.profile)
        result = run_trial(own)
    except UsageError as error:
        if turn.is_first:  # another call may lack the tensor that a declaration names
            blame_declaration(trial, declaration, error)
        return _Judged(turn, replace(trial.blank_result("inconclusive"), notes=[f"{error}."]))
    if not result.oracles and any(each.in_step and not each.target for each in result.findings):
        why = f"Its call ran in the step, but cannot be repeated. {result.findings[0].message}"
        unjudged = replace(trial.blank_result(result.verdict), notes=[why])
        return _Judged(turn, ruled(unjudged, Fact.NOT_REPEATABLE) or result)
    _place_findings(result, own, turn.call, declaration)
    if result.verdict == "crash" or not result.oracles:
        return _Judged(turn, result)
    return _Judged(turn, result, *compare_with_step(own, turn.call, turn.group))


def _telling(judged: list[_Judged]) -> tuple[list[Result], list[str]]:
    """The results that make the verdict, and what the others leave unchecked.

    One search that resolves every gradient makes a pass. A further call need only not be wrong.
    """
    results, unreached = list[Result](), [e for each in judged for e in each.uncompared]
    passes = [e.turn for e in judged if e.turn.profile and e.result.verdict in policy.SUCCESSFUL]
    resolved = max((variables(each.call) for each in passes), default=0)
    for turn, result, *_ in judged:
        is_covered = not turn.profile or variables(turn.call) <= resolved
        if result.verdict not in policy.UNJUDGED or not is_covered:
            results.append(result)
        elif result.oracles:
            results.append(ruled(replace(result, notes=[]), Fact.RESOLVED_ELSEWHERE) or result)
        else:
            unreached.append(f"one further call. {' '.join(result.notes[-1:])}".strip(". "))
    return results, unreached


def _turns(kernel: Kernel, profile: str) -> Iterator[_Turn]:
    """The most general call is searched around in full, and that of each other group briefly."""
    kept = [(e, group) for group in kernel.groups.values() for e in group.kept if e.is_complete]
    searched: list[Group] = []
    for call, group in sorted(kept, key=lambda each: generality(each[0]), reverse=True):
        is_new = all(group is not each for each in searched)
        yield _Turn(
            call, group, None if not is_new else "quick" if searched else profile, not searched
        )
        searched.append(group)


def _place_findings(result: Result, trial: Trial, call: Call, declaration: Declaration) -> None:
    """A fault that the search has found may lie in the step too, below half precision's noise."""
    findings, hidden = [*result.findings, *result.waived], set()
    is_coarse = call.autocast or roundoff(trial.dtype) > SINGLE_ROUNDOFF
    if is_coarse and any(each.check == "gradient" and not each.in_step for each in findings):
        wide = declared(trial, replace(call, autocast=None), declaration)
        wide = replace(
            wide, dtype=torch.float32, example_only=True, is_tentative=True, allow=(), pins=()
        )
        hidden = {(e.check, e.target) for e in run_trial(wide).findings if e.check == "gradient"}
    for each in findings:
        is_shown = each.in_step is not False or (each.check, each.target) in hidden
        each.in_step = is_shown and _harms_step(each)


def _harms_step(finding: Finding) -> bool:
    """A step runs each backward once. What an overwritten cotangent harms, `context` has seen."""
    is_cotangent = finding.check == "mutation" and finding.target.startswith("the cotangent")
    return finding.check not in ("state", *MODES) and not is_cotangent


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
    """Return the result with the known failures of `context`, which has no case to repeat."""
    result.findings = [labelled(each, result.op) for each in result.findings]
    for pin in (each for each in trial.pins if each.check == CONTEXT):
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
        result.verdict = policy.verdict_of(
            fails=False, is_known=True, is_refused=False, is_judged=True
        )
    return result
