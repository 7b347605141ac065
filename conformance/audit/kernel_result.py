"""One kernel's result, from its recorded calls."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from conformance import policy
from conformance.audit.combining import as_remark, combined, fault_key, labelled
from conformance.audit.recorded_calls import (
    MOST_GROUPS,
    Caller,
    CallGroup,
    RecordedCall,
    RecordedKernel,
)
from conformance.audit.step_comparison import ContextFault, compare_with_step, overwrite_faults
from conformance.boundary import Raised
from conformance.declaration.operator import Recorded
from conformance.devices import is_available
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.errors import UsageError
from conformance.execution.dispatch import Interceptor
from conformance.facts import Fact
from conformance.generator.axes import SUBSET
from conformance.generator.recipe import Recipe
from conformance.inference.declare import declare
from conformance.modes import MODES
from conformance.results import CONTEXT, THE_STEP, Finding, Result
from conformance.search.trials import run_to_the_end
from conformance.trial import Trial

DeclaredArguments = Mapping[str, Any]  # the keyword arguments of `declare`
# The checks of uses that a model either makes in every step, or in none.
_FIXED_BY_THE_MODEL = ("mutation", "state", "subset", "layout")
_UNSETTLED = "The step may meet the `{}` fault in a call that was not kept."


class _CallToJudge(NamedTuple):
    call: RecordedCall
    group: CallGroup
    profile: str | None  # None: the call alone is judged, with no search around it
    is_first: bool


class _JudgedCall(NamedTuple):
    task: _CallToJudge
    result: Result  # of the call alone
    context_faults: Sequence[ContextFault] = ()  # that it has only in the step
    uncompared: Sequence[str] = ()  # entries of `unreached`


def trial_of_call(trial: Trial, call: RecordedCall, declaration: DeclaredArguments) -> Trial:
    """Return the trial whose example is a recorded call."""
    cotangents = call.cotangents.values()
    is_finite = all(cotangent.isfinite().all() for cotangent in cotangents)
    # Cotangents that are all zero, or not finite, would show nothing.
    are_usable = is_finite and any(map(torch.any, cotangents))
    autocast = call.autocast if _is_narrowed(call, trial.device) else None
    recorded = Recorded(call.cotangents if are_usable else {}, autocast)
    name = trial.operator.name
    operator = declare(call.fn, *call.arguments, name=name, recorded=recorded, **declaration)
    pins = tuple(pin for pin in trial.pins if pin.check != CONTEXT)
    return replace(trial, operator=operator, pins=pins)


def _is_narrowed(call: RecordedCall, device: str) -> bool:
    """Return whether autocast has any part in a call. It leaves most of float32 as it is."""
    if not call.autocast or isinstance(call.fn, torch.nn.Module):
        return bool(call.autocast)
    watcher = Interceptor()
    with suppress(Raised), watcher.active():
        call.repeat(device)
        return call.autocast in watcher.dtypes
    return True


def raise_if_declared(trial: Trial, declaration: DeclaredArguments, error: UsageError) -> None:
    """Raise the error if the user's declaration may be its cause, and not the recorded call."""
    if declaration.keys() & {"surrogate", "approximate", "domain"}:
        raise UsageError(f"the declaration of {trial.operator.name}: {error}") from None


def apply_rule(result: Result, facts: Fact) -> Result | None:
    """Return the result as the policy's rule for these facts leaves it, or None without one."""
    if (rule := policy.rule_for(facts)) is None:
        return None
    rules = Counter(result.rules) + Counter([rule.name])
    return replace(result, verdict=rule.verdict or result.verdict, rules=dict(rules))


def judge_kernel(
    kernel: RecordedKernel,
    declaration: DeclaredArguments,
    locate: Callable[[Caller, str], str],
    has_step: bool,
    trial: Trial,
) -> Result:
    """Judge each kept call of a kernel, alone and against the step, and return one result.

    Without `has_step` the calls are those of a suite of tests, and any use of the kernel counts.
    """
    trial = replace(trial, keeps_options=has_step and not trial.strict)
    if kernel.is_differentiated_twice:
        declaration = {**declaration, "order": 2}
    judged = [
        _judge_call(task, kernel, declaration, trial) for task in _calls_to_judge(kernel, trial)
    ]
    context_faults, wrong_in_step = overwrite_faults(kernel), []
    for task, result, faults, _ in judged:
        context_faults += faults
        for finding in result.findings:
            if finding.check == "second_order" and not kernel.is_differentiated_twice:
                finding.in_step = False
        if any(finding.in_step for finding in result.findings):
            wrong_in_step.append(task)
    results, unreached = _decisive_results(judged)
    results = results or [_result_without_calls(kernel, trial)]
    faulty_callers = [task.call.caller for task in wrong_in_step]
    for finding, callers in context_faults:
        if CONTEXT in trial.allow:
            results[0].waived.append(finding)
        else:
            results[0].findings.append(finding)
            faulty_callers += callers

    result = finished(combined(results), trial)
    if has_step:
        result = _with_remarks(result, trial, kernel.unsettled_checks)
    result.unreached = list(dict.fromkeys(_left_out(kernel) + unreached + results[0].unreached))
    similar_callers = [caller for task in wrong_in_step for caller in task.group.callers]
    callers = [*faulty_callers, *similar_callers, *kernel.callers]
    result.locations = list(dict.fromkeys(locate(caller, kernel.place) for caller in callers))
    paths = {locate(caller, "") for caller in faulty_callers}
    result.faulty_locations = len(paths) if result.findings else 0
    return result


def _with_remarks(result: Result, trial: Trial, unsettled_checks: set[str]) -> Result:
    """Return the result with those findings waived that no step of this model can meet."""
    harmless = []
    for finding in result.findings:
        usage = _usage_behind(finding) if finding.in_step is False else ""
        if usage in unsettled_checks:
            result.notes.append(_UNSETTLED.format(finding.check))
        elif usage:
            harmless.append(finding)
    facts = Fact.OUTSIDE_STEP | Fact.of(STRICT=trial.strict)
    if not harmless or (excused := apply_rule(result, facts)) is None:
        return result
    excused.findings = [finding for finding in result.findings if finding not in harmless]
    excused.waived = [*result.waived, *harmless]
    # A `context` fault may be the very harm that one of them does.
    if not any(finding.check == CONTEXT for finding in (*result.findings, *result.known)):
        firsts = {finding.check: finding for finding in reversed(harmless)}
        excused.remarks = [as_remark(finding) for finding in reversed(firsts.values())]
    if not excused.findings:
        is_judged = (result.resolution or math.inf) <= policy.COARSEST_RESOLUTION
        excused.verdict = policy.verdict_of(
            fails=False, is_known=bool(result.known), is_refused=False, is_judged=is_judged
        )
    return excused


def _usage_behind(finding: Finding) -> str:
    """Return the check of the way of using the kernel that a fault needs, or "" if it needs none.

    One that strikes at random, or at some sizes or values, needs none.
    """
    if finding.exception and finding.case_id and SUBSET in Recipe.from_id(finding.case_id).choices:
        return "subset"
    if finding.check == "state" and finding.entry:
        # If an oracle has judged it, and not an undisturbed call, then a plain call was wrong.
        return "state" if "undisturbed" in finding.entry.expected else ""
    return finding.check if finding.check in _FIXED_BY_THE_MODEL else ""


def _calls_to_judge(kernel: RecordedKernel, trial: Trial) -> Iterator[_CallToJudge]:
    """Yield the kept calls, the most general first.

    That one gets a full search, the first of each other group a quick one, and the rest none.
    """
    kept = [(call, group) for group in kernel.groups.values() for call in group.complete_calls]
    searched: set[CallGroup] = set()
    for call, group in sorted(kept, key=lambda pair: pair[0].generality, reverse=True):
        profile = "quick" if searched else trial.profile
        yield _CallToJudge(call, group, None if group in searched else profile, not searched)
        searched.add(group)


def _judge_call(
    task: _CallToJudge, kernel: RecordedKernel, declaration: DeclaredArguments, trial: Trial
) -> _JudgedCall:
    if not is_available(trial.device):  # an earlier call has lost it, and has said so
        return _JudgedCall(task, trial.blank_result("inconclusive"))
    try:
        own = trial_of_call(trial, task.call, declaration)
        own = replace(own, profile=task.profile or trial.profile, example_only=not task.profile)
        result = run_to_the_end(own)
    except UsageError as error:
        if task.is_first:  # another call may lack the tensor that a declaration names
            raise_if_declared(trial, declaration, error)
        return _JudgedCall(task, replace(trial.blank_result("inconclusive"), notes=[f"{error}."]))
    fails_as_a_whole = any(finding.in_step and not finding.target for finding in result.findings)
    if fails_as_a_whole and not result.oracles:
        why = f"Its call ran in the step, but cannot be repeated. {result.findings[0].message}"
        unjudged = replace(trial.blank_result(result.verdict), notes=[why])
        return _JudgedCall(task, apply_rule(unjudged, Fact.NOT_REPEATABLE) or result)
    _mark_findings_in_step(result, own, task.call, kernel, declaration)
    if result.verdict == "crash" or not (result.oracles and is_available(trial.device)):
        return _JudgedCall(task, result)
    return _JudgedCall(task, result, *compare_with_step(own, task.call, task.group))


def _mark_findings_in_step(
    result: Result,
    trial: Trial,
    call: RecordedCall,
    kernel: RecordedKernel,
    declaration: DeclaredArguments,
) -> None:
    """Set `in_step` on each finding.

    Half precision's noise may hide in the step a fault that the search has found on other inputs.
    So the recorded call is then judged in float32 too.
    """
    findings, hidden = [*result.findings, *result.waived], set()
    is_half = call.autocast or roundoff(trial.dtype) > SINGLE_ROUNDOFF
    is_half = is_half and is_available(trial.device)
    if is_half and any(finding.check == "gradient" and not finding.in_step for finding in findings):
        wide = trial_of_call(trial, replace(call, autocast=None), declaration)
        wide = replace(
            wide, dtype=torch.float32, example_only=True, is_tentative=True, allow=(), pins=()
        )
        in_float32 = run_to_the_end(wide).findings
        hidden = {fault_key(finding) for finding in in_float32 if finding.check == "gradient"}
    names = call.tensor_names(trial.operator.positional)
    for finding in findings:
        is_shown = finding.in_step is not False or fault_key(finding) in hidden
        finding.in_step = is_shown and _can_harm_step(finding, kernel, names)


def _can_harm_step(finding: Finding, kernel: RecordedKernel, names: list[str]) -> bool:
    """Return whether such a fault matters to a step, which runs each backward once, plainly.

    An overwrite matters if the tensor outlives the step, or the rest of the forward reads it.
    Where a backward needs it, `context` or `saved` says so.
    """
    if finding.check == "mutation":
        is_in_forward = "forward overwrites" in finding.message
        needed = kernel.lasting | (kernel.reread if is_in_forward else set())
        if finding.target in names:
            return names.index(finding.target) in needed
        return not finding.target.startswith(("the cotangent", "output"))
    needs_second_call = _usage_behind(finding) == "state"
    return not needs_second_call and finding.check not in MODES


def _decisive_results(judged: list[_JudgedCall]) -> tuple[list[Result], list[str]]:
    """Return the results that make the verdict, and what the others leave unchecked.

    One search that resolves every gradient makes a pass. A further call need only not be wrong.
    """
    results: list[Result] = []
    unreached = [text for judged_call in judged for text in judged_call.uncompared]
    resolved_counts = [
        task.call.variable_count
        for task, result, *_ in judged
        if task.profile and result.verdict in policy.SUCCESSFUL
    ]
    most_resolved = max(resolved_counts, default=0)
    for task, result, *_ in judged:
        is_covered = not task.profile or task.call.variable_count <= most_resolved
        if result.verdict not in policy.UNJUDGED or not is_covered:
            results.append(result)
        elif result.oracles:
            results.append(apply_rule(replace(result, notes=[]), Fact.RESOLVED_ELSEWHERE) or result)
        else:
            unreached.append(f"one further call. {' '.join(result.notes[-1:])}".strip(". "))
    return results, unreached


def _left_out(kernel: RecordedKernel) -> list[str]:
    """Return an entry of `unreached` for each reason why calls were not kept."""
    counts = {
        f"with options or shapes beyond the first {MOST_GROUPS} kinds": kernel.ungrouped_calls,
        "that the recording's memory budget had no room for": kernel.calls_over_budget,
    }
    return [
        f"{count} {'call' if count == 1 else 'calls'} {why}"
        for why, count in counts.items()
        if count
    ]


def _result_without_calls(kernel: RecordedKernel, trial: Trial) -> Result:
    if not kernel.usages:
        return replace(trial.blank_result("skipped"), notes=["Its backward never ran."])
    why = "No call could be kept with its backward."
    if kernel.calls_over_budget:
        why = "No call fits the memory budget. Raise it, or audit a smaller batch."
    return replace(trial.blank_result("inconclusive"), notes=[why])


def finished(result: Result, trial: Trial) -> Result:
    """Return the result with its findings labelled, and the known failures of the step applied.

    The search applies the other known failures, by repeating their cases. These have no case.
    """
    result.findings = [labelled(finding, result.op) for finding in result.findings]
    for pin in trial.pins:
        if pin.check != CONTEXT and result.op != THE_STEP:
            continue
        key = pin.check, pin.target
        covered = [finding for finding in result.findings if fault_key(finding) == key]
        result.findings = [finding for finding in result.findings if finding not in covered]
        result.known += [replace(finding, reason=pin.reason) for finding in covered]
        if result.judged and key not in map(fault_key, result.known):
            fixed = Finding(pin.check, "It no longer fails.", pin.target, case_id=pin.case_id)
            result.fixed.append(replace(fixed, reason=pin.reason))
    if result.known and not result.findings:
        result.verdict = "known"
    return result
