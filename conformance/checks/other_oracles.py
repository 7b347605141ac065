"""The kernel agrees with the ruling oracle. Ask the others, and name any odd one out."""

from dataclasses import replace

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failed, Passed
from conformance.checks.context import MEDIUM
from conformance.checks.diagnosis import diagnose
from conformance.checks.evaluation import Evaluation
from conformance.checks.outputs import differing_shapes
from conformance.errors import one_line
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles.consistency import by_differences
from conformance.oracles.mismatch import parts, unexplained
from conformance.oracles.problem import Problem

_ODD_ONE_OUT = "torch is the odd one out."


def run(evaluation: Evaluation) -> CaseResult:
    context, case, options = evaluation.context, evaluation.case, evaluation.options
    operator, problem, measurement = context.operator, evaluation.problem, evaluation.measurement
    is_singular = evaluation.excused & (Fact.KINK | Fact.JUMP)
    agrees = evaluation.agreement.get(problem.oracle_name) and not is_singular
    if not agrees or problem.is_own or case.call.largest > MEDIUM:
        return Passed()
    if measurement and measurement.least_roundoff:
        problem = problem.at_roundoff(measurement.least_roundoff)
    agreement = {}
    if operator.analytic and operator.framework:
        agreement["framework"] = _framework_agrees(evaluation, problem)
    is_due = options.measure or (operator.contract and context.is_double and options.second_order)
    if not (is_due and evaluation.is_judged and evaluation.seen.tracked) or case.is_extreme:
        return Passed(agreement=agreement)
    if not operator.contract and all(each is None for each in problem.truth.gradients.values()):
        return Passed(agreement=agreement)  # it judges the forward alone
    function = context.wide_kernel(case) if operator.contract else context.reference(case)
    names = [name for name in evaluation.names if not context.is_surrogate(name)]
    resolutions, mismatches = by_differences(problem, function, names, 0.0)
    if (wrong := unexplained(mismatches)) or resolutions:
        agreement["numerical"] = not wrong
    facts = Fact.ORACLE | Fact.of(FRAMEWORK_AGREES=agreement.get("framework"))
    failures = [replace(diagnose(evaluation, problem, each), facts=facts) for each in wrong]
    failures += [diagnose(evaluation, problem, each) for each in mismatches if each.singularity]
    passed = Passed(agreement=agreement)
    return Failed(failures, passed, agreement=agreement) if failures else passed


def _framework_agrees(evaluation: Evaluation, problem: Problem) -> bool:
    case, caveat = evaluation.case, evaluation.context.operator.framework_caveat
    try:
        answer = evaluation.context.reference(case).answer(*problem.point)
    except Raised as raised:
        why = caveat or f"It raises: {one_line(raised.error)}"
        evaluation.note(f"{_ODD_ONE_OUT} {why}", topic=caveat or "torch raises")
        return False
    names = [name for name, each in answer.gradients.items() if each is not None]
    # Nothing hangs on this oracle's word, so a gross difference needs no closer look.
    agrees = not (
        differing_shapes(answer.outputs, problem.truth.outputs)
        or (caveat and _differs_grossly(answer, problem.truth))
        or (outputs := problem.assess_outputs(answer.outputs)).wrong
        or (not outputs.is_singular and problem.assess_gradients(answer, names).wrong)
    )
    if not agrees:
        why = caveat or f"First in: {case.describe()}"
        evaluation.note(f"{_ODD_ONE_OUT} {why}", topic=caveat or "torch differs")
    return agrees


def _differs_grossly(answer: Answer, truth: Answer) -> bool:
    theirs = parts(answer)
    return any(
        (theirs[key].to(each) - each).abs().max() > 2**-20 * (1 + each.abs().max())
        for key, each in parts(truth).items()
        if key in theirs and each.numel() and each.dtype.to_real() == torch.float64
    )
