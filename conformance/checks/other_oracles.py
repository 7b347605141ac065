"""The check that asks the remaining oracles, once the kernel agrees with the one that rules."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.context import MEDIUM
from conformance.checks.diagnosis import diagnose
from conformance.checks.evaluation import Evaluation
from conformance.checks.outputs import differing_shapes
from conformance.checks.values import is_forward_only
from conformance.errors import one_line
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles.consistency import by_differences
from conformance.oracles.mismatch import parts, unexplained
from conformance.oracles.problem import Problem

_ODD_ONE_OUT = "torch is the odd one out."
_GROSS = 2**-20  # a relative difference in float64 that no rounding explains


def check_other_oracles(evaluation: Evaluation) -> Iterator[Failure]:
    """Ask stock torch and finite differences too, and name any that is the odd one out."""
    context, case, problem = evaluation.context, evaluation.case, evaluation.problem
    if problem.is_own or case.call.largest > MEDIUM:
        return
    is_singular = evaluation.excused & (Fact.KINK | Fact.JUMP)
    if is_singular or not evaluation.agreement.get(problem.oracle_name):
        return
    agreement = evaluation.agreement
    facts = Fact.ORACLE
    if context.operator.analytic and context.operator.framework:
        agreement["framework"] = _framework_agrees(evaluation, problem)
        facts |= Fact.of(FRAMEWORK_AGREES=agreement["framework"])
    if not _are_differences_due(evaluation) or is_forward_only(evaluation, problem):
        return
    # A contract promises that the gradient is the derivative of the kernel's own forward.
    function = context.wide_kernel(case) if context.operator.contract else context.reference(case)
    names = [name for name in evaluation.names if not context.is_surrogate(name)]
    resolutions, mismatches = by_differences(problem, function, names, 0.0)
    wrong = unexplained(mismatches)
    if wrong or resolutions:
        agreement["numerical"] = not wrong
    for mismatch in mismatches:
        failure = diagnose(evaluation, problem, mismatch)
        yield failure if mismatch.singularity else replace(failure, facts=facts)


def _are_differences_due(evaluation: Evaluation) -> bool:
    """Return whether the case is measured, or is a float64 one of a promised derivative."""
    context, options = evaluation.context, evaluation.options
    is_promised = context.operator.contract and context.is_double and options.second_order
    if evaluation.case.is_extreme or not (options.measure or is_promised):
        return False
    return evaluation.is_judged and bool(evaluation.seen.tracked)


def _framework_agrees(evaluation: Evaluation, problem: Problem) -> bool:
    """Return whether stock torch agrees with the closed form, and leave a note if it does not."""
    case, caveat = evaluation.case, evaluation.context.operator.framework_caveat
    try:
        answer = evaluation.context.reference(case).answer(*problem.point)
    except Raised as raised:
        why = caveat or f"It raises: {one_line(raised.error)}"
        evaluation.note(f"{_ODD_ONE_OUT} {why}", topic=caveat or "torch raises")
        return False
    # Nothing hangs on this oracle's word, so a gross difference needs no closer look.
    if not differing_shapes(answer.outputs, problem.truth.outputs):
        if not (caveat and _differs_grossly(answer, problem.truth)) and _is_right(problem, answer):
            return True
    why = caveat or f"First in: {case.describe()}"
    evaluation.note(f"{_ODD_ONE_OUT} {why}", topic=caveat or "torch differs")
    return False


def _is_right(problem: Problem, answer: Answer) -> bool:
    """Return whether the outputs are right, and so is each gradient that is given."""
    outputs = problem.assess_outputs(answer.outputs)
    if outputs.wrong or outputs.is_singular:
        return not outputs.wrong
    names = [name for name, gradient in answer.gradients.items() if gradient is not None]
    return not problem.assess_gradients(answer, names).wrong


def _differs_grossly(answer: Answer, truth: Answer) -> bool:
    got = parts(answer)
    return any(
        (got[key].to(expected) - expected).abs().max() > _GROSS * (1 + expected.abs().max())
        for key, expected in parts(truth).items()
        if key in got and expected.numel() and expected.dtype.to_real() == torch.float64
    )
