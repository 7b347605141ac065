"""The one judge. It runs checks on a case, and lets the policy say what their failures mean."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import torch

from conformance.boundary import Raised, Stage
from conformance.checks import in_modes
from conformance.checks.accepts import check_accepts, check_cost, check_traits
from conformance.checks.case_result import Failure, Reason
from conformance.checks.context import Context, Widening
from conformance.checks.evaluation import (
    OUT_OF_MEMORY,
    CheckOptions,
    Evaluation,
    evaluate,
    unanswered,
)
from conformance.checks.other_derivatives import check_jvp, check_second_order
from conformance.checks.other_oracles import check_other_oracles
from conformance.checks.outputs import check_draws, check_outputs
from conformance.checks.repeats import check_leaves, check_state, check_without_gradients
from conformance.checks.replicas import check_replicas
from conformance.checks.reuse import Memo
from conformance.checks.same_function import check_other_dtype, differs_at_this_rank
from conformance.checks.side_effects import check_contract, check_writes
from conformance.checks.uninitialised import check_uninitialised
from conformance.checks.values import check_values
from conformance.facts import Fact
from conformance.frameworks.ranks.messages import RankFailed
from conformance.generator.case import Case

Check = Callable[[Evaluation], Iterable[Failure]]

# They run in this order, until the case is refused or a check ends it.
_OF_ONE_RUN = (check_accepts, check_traits, check_writes)
CASE_CHECKS: tuple[Check, ...] = (
    *_OF_ONE_RUN,
    check_cost,
    check_uninitialised,
    check_outputs,
    check_draws,
    check_values,
    check_other_dtype,
    check_leaves,
    check_without_gradients,
    check_replicas,
    check_other_oracles,
    check_contract,
    check_state,
    check_second_order,
    check_jvp,
    in_modes.check_vmap,
    in_modes.check_fake,
    in_modes.check_compile,
    in_modes.check_autocast,
    in_modes.check_checkpoint,
)


def judge_case(context: Context, case: Case, options: CheckOptions) -> Evaluation:
    """Run the kernel on a case, and return its evaluation after every check."""
    evaluation = _run_checks(context, case, options)
    context, tested = evaluation.context, context.dtype.to_real()
    is_own_oracle = not context.has_reference and context.widening.precision != tested
    if Fact.ORACLE_RAISES in evaluation.excused and is_own_oracle and not evaluation.is_first:
        # It may have a path for this case that takes only the tested dtype.
        narrow = replace(context, widening=Widening(), memo=Memo(context.memo.meter))
        return _run_checks(narrow.with_precision(tested), case, options)
    return evaluation


def _run_checks(context: Context, case: Case, options: CheckOptions) -> Evaluation:
    """Return the evaluation, with what the policy leaves of each check's failures."""
    evaluation = None
    with suppress(torch.OutOfMemoryError):
        evaluation = evaluate(context, case, options)
        if evaluation.is_clean:
            for check in _OF_ONE_RUN if options.is_one_run else CASE_CHECKS:
                evaluation.record(_run_check(check, evaluation))
                if evaluation.is_over:
                    break
        return evaluation
    if evaluation and evaluation.failures:  # what was seen before the memory ran out still counts
        return evaluation
    return unanswered(context, case, options, OUT_OF_MEMORY)


def _run_check(check: Check, evaluation: Evaluation) -> list[Failure]:
    """Return a check's failures, even if the user's code raises in a call that the check makes."""
    failures: list[Failure] = []
    try:
        failures.extend(check(evaluation))  # those before a raise are kept
    except Raised as raised:
        if raised.stage is Stage.DECLARATION:
            raise
        if _is_fatal(raised):
            claim, detail = "A repeated call does not complete", f"There, {raised.error}."
            failures.append(Failure("state", "", claim, detail=detail, raised=raised))
        else:
            evaluation.unjudged = evaluation.unjudged or Reason.RAISED
            if evaluation.is_judged:  # otherwise the case is counted as unjudged
                name = check.__name__.removeprefix("check_")
                evaluation.unreached.append(f"the check `{name}`, where a further call raised")
    is_other_function = (
        any(Fact.FORWARD in failure.facts for failure in failures)
        and Fact.OTHER_RANK in evaluation.facts
        and differs_at_this_rank(evaluation.context, evaluation.case)
    )
    return [
        failure.having(Fact.of(OTHER_FUNCTION=is_other_function, FATAL=_is_fatal(failure.raised)))
        for failure in failures
    ]


def _is_fatal(raised: Raised | None) -> bool:
    """Return whether a process died or hung, which is worse than raising."""
    return raised is not None and isinstance(raised.error, RankFailed)
