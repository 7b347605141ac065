"""`subset`: a forward that reads `requires_grad` must give the same outputs without it."""

from contextlib import suppress
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failure, Passed, result_of, subject
from conformance.checks.evaluation import Evaluation
from conformance.execution.function import Function, require_outputs
from conformance.generator.axes import values_axis
from conformance.oracles.mismatch import Mismatch

_CAUSE = "When every input requires a gradient, it is right."


def run(evaluation: Evaluation) -> CaseResult:
    context, case = evaluation.context, evaluation.case
    is_due = evaluation.options.state and evaluation.can_repeat and evaluation.is_sound
    # The two paths are two formulas, which may part at a zero or at a tie.
    is_plain = not any(name.startswith(values_axis("")) for name in case.effective)
    if not (context.style.needs_graph and is_due and is_plain):
        return Passed()
    untracked = replace(context, style=replace(context.style, needs_graph=False))
    wrong = _wrong_outputs(evaluation, untracked.kernel(case))
    if wrong and context.operator.framework and _wrong_outputs(evaluation, context.reference(case)):
        return Passed()  # the reference makes the same distinction
    failures = []
    for each in wrong:
        claim = f"{subject((each.part, each.name))} is wrong if no input requires a gradient"
        failures.append(Failure("subset", each.name, claim, detail=_CAUSE, mismatch=each))
    return result_of(failures)


def _wrong_outputs(evaluation: Evaluation, function: Function) -> list[Mismatch]:
    with suppress(Raised):  # a forward may insist on a gradient
        outputs, problem = function.outputs(evaluation.case.inputs), evaluation.problem
        require_outputs(outputs, problem.truth.outputs)
        return problem.assess_outputs({k: outputs[k] for k in problem.truth.outputs}).wrong
    return []
