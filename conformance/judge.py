"""The one judge: it runs checks on a case, and lets the policy say what their failures mean."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TypeVar

import torch

from conformance import policy
from conformance.boundary import Raised, Stage
from conformance.checks import REGISTRY
from conformance.errors import one_line
from conformance.execution.observation import Observation
from conformance.facts import Fact
from conformance.frameworks.ranks.errors import RankFailed
from conformance.generator.case import Case
from conformance.judging.case_result import (
    CaseLog,
    CaseResult,
    Failed,
    Failure,
    Reason,
    Refused,
    Unjudged,
)
from conformance.judging.context import Context
from conformance.judging.evaluation import CheckOptions, Evaluation, evaluate

OUT_OF_MEMORY = Refused("the device is out of memory")
Log = TypeVar("Log", bound=CaseLog)
Check = Callable[[Log], CaseResult]


def judge_case(context: Context, case: Case, options: CheckOptions) -> Evaluation:
    """One case through every check of `checks.REGISTRY`."""
    try:
        evaluation = evaluate(context, case, options)
        if not evaluation.refusal:
            judge([_load(name) for name in REGISTRY], evaluation)
    except torch.OutOfMemoryError:
        seen = Observation(case)
        return Evaluation(context=context, options=options, seen=seen, refusal=OUT_OF_MEMORY)
    return evaluation


@cache
def _load(name: str) -> Check[Evaluation]:
    check = import_module(f"conformance.checks.{name}").run

    def guarded(evaluation: Evaluation) -> CaseResult:
        try:
            return check(evaluation)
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


def judge(checks: Sequence[Check[Log]], log: Log) -> None:
    for check in checks:
        result = check(log)
        if isinstance(result, Failed):
            result = _apply_policy(result, log)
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


def _apply_policy(result: Failed, log: CaseLog) -> CaseResult:
    standing = []
    for each in result.failures:
        failure = each.having(log.facts | Fact.of(FATAL=_is_fatal(each.raised)))
        rule = excuse(failure, log)
        if rule is None:
            standing.append(failure)
        elif rule.refusal:
            stage = failure.raised.stage if failure.raised else None
            return Refused(_worded(rule.refusal, failure), stage)
    return replace(result, failures=standing) if standing else result.otherwise


def _is_fatal(raised: Raised | None) -> bool:
    return raised is not None and isinstance(raised.error, RankFailed)


def excuse(failure: Failure, log: CaseLog) -> policy.Rule | None:
    """The rule that excuses a failure, if there is one. It goes on the record."""
    rule = policy.rule_for(failure.facts)
    if rule:
        log.rules.append(rule.name)
        log.excused |= failure.facts
        if rule.note:
            log.note(_worded(rule.note, failure), topic=f"{rule.note} {failure.target}")
        if rule.unreached:
            log.unreached.append(_worded(rule.unreached, failure))
    return rule


def _worded(template: str, failure: Failure) -> str:
    raised = failure.raised
    stage, error = (raised.stage, one_line(raised.error)) if raised else ("", "")
    return template.format(target=failure.target, claim=failure.claim, stage=stage, error=error)
