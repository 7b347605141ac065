"""Searching a trial in a child process, and starting again without a case that kills it."""

import importlib
import math
import queue
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from conformance import boundary, crashes, policy
from conformance.errors import DeviceLost
from conformance.execution import child as children
from conformance.execution.child import CannotStart, Child, Ended, Send, guarded_script
from conformance.facts import Fact
from conformance.generator.recipe import Recipe
from conformance.inference.source import functions_of
from conformance.plan.case_runner import CaseRunner, may_be_invalid
from conformance.results import Finding, Result
from conformance.search.preparation import with_first_call
from conformance.trial import Trial

Run = Callable[[Trial], Result]

_MOST_CRASHES = 8
# Seconds. One call may take the least patience, however short the time budget is.
_LEAST_PATIENCE, _PATIENCE_FOR_A_GUESS, _POLL = 10.0, 60.0, 0.1


class _Starting(NamedTuple):
    """The message that the kernel is about to get this case."""

    case_id: str = ""
    case: str = ""


class _Death(NamedTuple):
    finding: Finding
    is_hang: bool = False


def run_in_child(trial: Trial, run: Run) -> Result:
    """Return the trial's result, with a finding for each crash. Raises CannotStart."""
    if children.is_child:
        raise CannotStart("its module makes a check as it is imported")
    # No device survives a fork. Windows has none, and on macOS system libraries may crash in one.
    may_fork = trial.device == "cpu" and sys.platform == "linux"
    if may_fork and all(adapter.survives_fork for adapter in trial.operator.discovered.adapters):
        # The first backward imports this, which would otherwise cost each fork half a second.
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
        try:
            return _outlive_crashes(trial, run, is_forked=True)
        except CannotStart:
            pass
    return _outlive_crashes(trial, run, is_forked=False)


def _outlive_crashes(trial: Trial, run: Run, is_forked: bool) -> Result:
    """Return the result of the first child that lives, each starting without the fatal cases."""
    findings, attempt = list[Finding](), trial
    result, started = trial.blank_result("crash"), time.perf_counter()
    while isinstance(ended := _attempt(attempt, run, is_forked), _Death):
        case_id = ended.finding.case_id
        if not case_id or Recipe.from_id(case_id) in (*attempt.fatal, *attempt.fatal_guesses):
            findings = findings or [ended.finding]  # leaving that case out does not help
            break
        recipe = Recipe.from_id(case_id)
        if _is_refusal(trial, case_id):
            attempt = replace(attempt, fatal_guesses=(*attempt.fatal_guesses, recipe))
        else:
            findings.append(ended.finding)
            is_last = ended.is_hang or len(findings) >= _MOST_CRASHES
            if attempt.ends_at_fatal:
                break
            attempt = replace(attempt, fatal=(*attempt.fatal, recipe), ends_at_fatal=is_last)
        if trial.time_budget:  # with none left, the example is still judged
            left = trial.time_budget - (time.perf_counter() - started)
            attempt = replace(attempt, time_budget=max(left, 1e-3))
    else:
        result = ended
    if findings:
        result.verdict, result.findings = "crash", findings + result.findings
    result.seconds = time.perf_counter() - started
    return result


def _is_refusal(trial: Trial, case_id: str) -> bool:
    """Return whether a death on this case only refuses a guess. Under `isolate`, none does."""
    if trial.isolate or trial.only_case or not case_id:
        return False
    runner = CaseRunner(trial)
    call = runner.specify(Recipe.from_id(case_id))
    is_guess = call is not None and may_be_invalid(call)
    return is_guess and policy.rule_for(runner.context.facts | Fact.KILLS_CHILD) is not None


def _attempt(trial: Trial, run: Run, is_forked: bool) -> Result | _Death:
    # Only a caller who has asked for a child has been told to guard the script's main part.
    script = guarded_script() if trial.isolate and not is_forked else ""
    functions = set() if is_forked else _function_names(trial)
    work = partial(_work, replace(trial, on_case=None), run, is_forked, functions)
    with closing(Child(work, trial.device, is_forked, script)) as child:
        running, ended = _follow(child, trial, is_forked)
        finding = Finding("crash", "", case=running.case, case_id=running.case_id)
        if isinstance(ended, float):
            return _Death(replace(finding, message=crashes.hang(child.last_words(), ended)), True)
        if isinstance(ended.value, Result):
            return ended.value
        if isinstance(ended.value, DeviceLost):
            return _Death(replace(finding, message=crashes.lost_device(ended.value)))
        if ended.value:
            raise ended.value
        if is_forked and ended.exit_code == -signal.SIGTERM:
            raise CannotStart("its thread pool does not run in a fork")  # as Numba's says
        message = crashes.cause_of_death(child.last_words(), ended.exit_code)
        return _Death(replace(finding, message=message))


def _follow(child: Child, trial: Trial, is_forked: bool) -> tuple[_Starting, Ended | float]:
    """Return the last case that began, and the end, or the seconds for which a call has hung."""
    running, heard = _Starting(), math.inf  # starting may take long, as a module is imported
    seen: set[str] = set()
    patience = trial.timeout or math.inf
    if trial.isolate and trial.time_budget:
        patience = min(patience, max(trial.time_budget, _LEAST_PATIENCE))
    while True:
        boundary.tell_listeners()  # the parent is not what hangs
        try:
            message = child.receive(_POLL)
        except queue.Empty:
            silence = time.monotonic() - heard
            if silence > patience:
                return running, float(patience)
            if silence > _PATIENCE_FOR_A_GUESS and _is_refusal(trial, running.case_id):
                return running, _PATIENCE_FOR_A_GUESS
            is_first = is_forked and len(seen) <= 1 and not trial.isolate
            if silence > _PATIENCE_FOR_A_GUESS and is_first:
                raise CannotStart("it may be waiting for threads that a fork has not") from None
            continue
        heard = time.monotonic()
        if isinstance(message, Ended):
            return running, message
        if isinstance(message, _Starting):
            running = message
            seen.add(running.case_id)
            if trial.on_case:
                trial.on_case(*running)


def _work(trial: Trial, run: Run, is_forked: bool, functions: set[str], send: Send) -> Result:
    """Return the child's result, if its kernel had all the `functions` that the parent's has."""
    boundary.listeners.append(partial(send, "a call"))
    trial = replace(trial, on_case=lambda *words: send(_Starting(*words)))
    if not (is_forked or trial.isolate):
        # A pickle may lack what the kernel needs, such as an operator that a script registers.
        trial = with_first_call(replace(trial, first_call=None))
        if not (trial.first_call and trial.first_call.answer):
            raise CannotStart("its example raises in a new interpreter")
    result = run(trial)
    # A new interpreter imports each module afresh, without what the parent has patched into it.
    # They are compared last, since a kernel may load some of its functions when it is called.
    if functions and (lost := functions - _function_names(trial)):
        raise CannotStart(f"a new interpreter would not have `{min(lost)}` patched in")
    return result


def _function_names(trial: Trial) -> set[str]:
    kernels = filter(None, [trial.operator.implementation, trial.operator.framework])
    return {function.__code__.co_qualname for fn in kernels for function in functions_of(fn)}
