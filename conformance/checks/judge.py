"""The one judge: it runs checks on a case, and lets the policy say what their failures mean."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TypeVar

import torch

from conformance.boundary import Raised, Stage
from conformance.checks import REGISTRY
from conformance.checks.case_result import (
    CaseLog,
    CaseResult,
    Failed,
    Failure,
    Reason,
    Refused,
    Unjudged,
)
from conformance.checks.context import Context
from conformance.checks.evaluation import (
    OUT_OF_MEMORY,
    CheckOptions,
    Evaluation,
    evaluate,
    unanswered,
)
from conformance.checks.other_ranks import is_other_function
from conformance.facts import Fact
from conformance.frameworks.ranks.failures import RankFailed
from conformance.generator.case import Case

Log = TypeVar("Log", bound=CaseLog)
Check = Callable[[Log], CaseResult]


def judge_case(context: Context, case: Case, options: CheckOptions) -> Evaluation:
    """One case through every check of `checks.REGISTRY`."""
    try:
        evaluation = evaluate(context, case, options)
        if evaluation.is_clean:
            judge([_load(name) for name in REGISTRY], evaluation)
    except torch.OutOfMemoryError:
        return unanswered(context, case, options, OUT_OF_MEMORY)
    return evaluation


@cache
def _load(name: str) -> Check[Evaluation]:
    check = import_module(f"conformance.checks.{name}").run

    def guarded(evaluation: Evaluation) -> CaseResult:
        try:
            return _with_rank_facts(check(evaluation), evaluation)
        except Raised as raised:
            if raised.stage is Stage.DECLARATION:
                raise
            if _is_fatal(raised):
                claim, detail = "A repeated call does not complete", f"There, {raised.error}."
                return Failed([Failure("state", "", claim, detail=detail, raised=raised)])
            if evaluation.is_judged:  # otherwise the case is counted as unjudged
                evaluation.unreached.append(f"the check `{name}`, where a further call raised")
            return Unjudged(Reason.RAISED)

    return guarded


def _with_rank_facts(result: CaseResult, evaluation: Evaluation) -> CaseResult:
    """Return the result, with a wrong forward marked if the reference is no guide at its rank."""
    if not (isinstance(result, Failed) and Fact.OTHER_RANK in evaluation.facts):
        return result
    is_forward = any(Fact.FORWARD in each.facts for each in result.failures)
    if not (is_forward and is_other_function(evaluation.context, evaluation.case)):
        return result
    return replace(result, failures=[e.having(Fact.OTHER_FUNCTION) for e in result.failures])


def judge(checks: Sequence[Check[Log]], log: Log) -> None:
    for check in checks:
        result = check(log)
        if isinstance(result, Failed):
            failures = [e.having(Fact.of(FATAL=_is_fatal(e.raised))) for e in result.failures]
            result = log.rule_on(replace(result, failures=failures))
        log.agreement.update(result.agreement)
        log.measurement = log.measurement or result.measurement
        match result:
            case Refused():
                log.refusal, log.failures, log.measurement = result, [], None
                return
            case Failed():
                log.failures += result.failures
            case Unjudged():
                log.unjudged = log.unjudged or result.reason
        if result.is_final:
            return


def _is_fatal(raised: Raised | None) -> bool:
    return raised is not None and isinstance(raised.error, RankFailed)
