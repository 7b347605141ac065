"""`second_order`: the first-order checks, applied to the kernel's own backward."""

from contextlib import suppress
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failed, Failure, Passed, Symptom, result_of
from conformance.checks.evaluation import Evaluation
from conformance.declaration.specs import Floats
from conformance.dtypes import roundoff
from conformance.errors import one_line
from conformance.execution.function import Function, require_outputs
from conformance.execution.transforms import Derivative, Widened, gradient_of
from conformance.facts import Fact
from conformance.generator.axes import cotangent_of
from conformance.generator.case import Case
from conformance.generator.floats import NORMAL, Source, make_floats
from conformance.generator.recipe import derive_seed
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import Mismatch, unexplained
from conformance.oracles.problem import Problem
from conformance.oracles.sources import Point
from conformance.trees import Tensors


def run(evaluation: Evaluation) -> CaseResult:
    context, case, operator = evaluation.context, evaluation.case, evaluation.context.operator
    if not (evaluation.is_sound and evaluation.can_repeat):
        return Passed()
    if operator.order < 2:
        is_telling = evaluation.is_first and operator.order and not operator.contract
        if is_telling and not operator.discovered.adapters and not _exists(evaluation):
            evaluation.note(
                "There is no second derivative. None was asked for; `order=2` would ask."
            )
        return Passed()
    # It runs on contiguous copies, so a case that is there for its layout adds nothing.
    is_plain = (case.is_contiguous or Fact.EXAMPLE in evaluation.facts) and not case.is_extreme
    is_due = evaluation.options.second_order and context.dtype in operator.second_order_dtypes
    return _check(evaluation) if is_due and is_plain else Passed()


def outer_cotangents(case: Case) -> Tensors:
    """Those of the gradients, by input."""
    cotangents = {}
    for name in case.wrt:
        like, seed = case.inputs[name], derive_seed(case.recipe.seed, gradient_of(name))
        source = Source(like.shape, seed, str(like.device))
        cotangents[name] = make_floats(Floats(), NORMAL, like.dtype, source).to(like.device)
    return cotangents


def _derivative(evaluation: Evaluation, function: Function) -> Derivative:
    return Derivative(function, list(evaluation.case.cotangents), evaluation.case.wrt)


def derivative_problem(evaluation: Evaluation) -> Problem:
    context, case, measurement = evaluation.context, evaluation.case, evaluation.measurement
    first = context.own_problem(case, evaluation.options.samples)
    # An output that the kernel narrows by design rounds the cotangent on its way in.
    outputs = first.model.outputs(case.inputs)
    require_outputs(outputs, case.cotangents)
    narrowed = [roundoff(outputs[name].dtype) for name in case.cotangents]
    if max(narrowed, default=0) > first.oracle_roundoff and not evaluation.allows(
        Fact.NARROW_OUTPUT
    ):
        narrowed = [0.0]
    judged_as = measurement.least_roundoff if measurement and not context.is_own_dtype else 0.0
    least = max(first.arithmetic.least_roundoff, judged_as, *narrowed)
    model = Widened(
        _derivative(evaluation, context.wide_kernel(case).function), context.kernel_precision
    )
    inner = {cotangent_of(name): each for name, each in case.cotangents.items()}
    outer = {gradient_of(name): each for name, each in outer_cotangents(case).items()}
    return replace(
        first,
        oracle=model,
        model=model,
        arithmetic=replace(
            first.arithmetic, least_roundoff=least, per_entry=False, wide_range=False
        ),
        point=Point(case.inputs | inner, outer, [*case.wrt, *inner]),
        oracle_roundoff=max(first.oracle_roundoff, *narrowed),
    )


def _exists(evaluation: Evaluation) -> bool:
    with suppress(Raised):
        return any(
            each is not None for each in derivative_problem(evaluation).truth.gradients.values()
        )
    return False


def _check(evaluation: Evaluation) -> CaseResult:
    try:
        problem = derivative_problem(evaluation)
        got = _derivative(evaluation, evaluation.context.kernel(evaluation.case)).answer(
            *problem.point
        )
        names = list(problem.truth.gradients)
    except Raised as raised:
        claim = f"The double backward raises {one_line(raised.error)}"
        facts = Fact.DOUBLE_BACKWARD_RAISES
        return Failed(
            [Failure("second_order", "", claim, Symptom.RAISES, facts=facts, raised=raised)]
        )
    mismatches = self_consistency(problem, names)[1]
    if not unexplained(mismatches) and not evaluation.context.is_random:
        mismatches += problem.assess_gradients(got, names).mismatches
    wrong = unexplained(mismatches)
    if wrong and all(each is None for each in got.gradients.values()):
        mismatches = wrong[:1]  # there is no second derivative at all
    return result_of([_failure(evaluation.case, each) for each in mismatches])


def _failure(case: Case, mismatch: Mismatch) -> Failure:
    name, facts = mismatch.name, mismatch.singularity
    shown = f"`{name}`" if name in case.inputs else name
    is_zero = mismatch.got is None or not mismatch.got.any()
    claim = f"The second derivative by {shown} is {'silently zero' if is_zero else 'wrong'}"
    symptom = Symptom.SECOND_DERIVATIVE
    return Failure("second_order", name, claim, symptom, facts=facts, mismatch=mismatch)
