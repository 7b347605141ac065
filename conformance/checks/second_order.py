"""The check `second_order`: the first-order oracles, applied to the kernel's own backward."""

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


def check_second_order(evaluation: Evaluation) -> CaseResult:
    """Judge the double backward if that was asked for, or else note once if there is none."""
    context, case, operator = evaluation.context, evaluation.case, evaluation.context.operator
    if operator.order < 2:
        if evaluation.is_first and _lacks_unasked_derivative(evaluation):
            evaluation.note(
                "There is no second derivative. None was asked for; `order=2` would ask."
            )
        return Passed()
    # It runs on contiguous copies, so a case that is there for its layout adds nothing.
    is_plain = (case.is_contiguous or evaluation.is_example) and not case.is_extreme
    is_due = evaluation.options.second_order and context.dtype in operator.second_order_dtypes
    if not (is_due and is_plain and evaluation.is_sound and evaluation.can_repeat):
        return Passed()
    return _judge_double_backward(evaluation)


def outer_cotangents(case: Case) -> Tensors:
    """Return the cotangents that the gradients get in a double backward, by input."""
    cotangents = {}
    for name in case.wrt:
        like, seed = case.inputs[name], derive_seed(case.recipe.seed, gradient_of(name))
        source = Source(like.shape, seed, str(like.device))
        cotangents[name] = make_floats(Floats(), NORMAL, like.dtype, source).to(like.device)
    return cotangents


def derivative_problem(evaluation: Evaluation) -> Problem:
    """Return the problem whose function is the kernel's backward, with its wide run as oracle.

    Its inputs are the kernel's inputs and cotangents, and its outputs are the gradients.
    """
    context, case, measurement = evaluation.context, evaluation.case, evaluation.measurement
    first_order = evaluation.own_problem()
    # An output that the kernel narrows by design rounds the cotangent on its way in.
    outputs = first_order.model.outputs(case.inputs)
    require_outputs(outputs, case.cotangents)
    narrowed = max((roundoff(outputs[name].dtype) for name in case.cotangents), default=0.0)
    if narrowed > first_order.oracle_roundoff and not evaluation.allows(Fact.NARROW_OUTPUT):
        narrowed = 0.0
    judged_at = measurement.least_roundoff if measurement and not context.is_own_dtype else 0.0
    least = max(first_order.arithmetic.least_roundoff, judged_at, narrowed)
    inner = {cotangent_of(name): tensor for name, tensor in case.cotangents.items()}
    outer = {gradient_of(name): tensor for name, tensor in outer_cotangents(case).items()}
    backward = _backward_of(context.wide_kernel(case).function, case)
    point = Point(case.inputs | inner, outer, [*case.wrt, *inner])
    problem = derived_problem(first_order.at_roundoff(least), backward, point)
    return replace(problem, oracle_roundoff=max(first_order.oracle_roundoff, narrowed))


def derived_problem(problem: Problem, function: Function, point: Point) -> Problem:
    """Return the problem of a derivative of a problem's function, with its wide run as oracle."""
    wide = Widened(function, problem.model.precision)
    arithmetic = replace(problem.arithmetic, per_entry=False, wide_range=False)
    return replace(problem, oracle=wide, model=wide, arithmetic=arithmetic, point=point)


def _backward_of(function: Function, case: Case) -> Derivative:
    return Derivative(function, list(case.cotangents), case.wrt)


def _lacks_unasked_derivative(evaluation: Evaluation) -> bool:
    """Return whether a kernel has no second derivative, and its author may not know that."""
    context, operator = evaluation.context, evaluation.context.operator
    if not operator.order or context.has_contract or operator.discovered.adapters:
        return False
    if not (evaluation.is_sound and evaluation.can_repeat):
        return False
    try:
        gradients = derivative_problem(evaluation).truth.gradients
    except Raised:
        return True
    return all(gradient is None for gradient in gradients.values())


def _judge_double_backward(evaluation: Evaluation) -> CaseResult:
    try:
        problem = derivative_problem(evaluation)
        got = _backward_of(evaluation.kernel(), evaluation.case).answer(*problem.point)
        names = list(problem.truth.gradients)
    except Raised as raised:
        claim = f"The double backward raises {one_line(raised.error)}"
        facts = Fact.DOUBLE_BACKWARD_RAISES
        failure = Failure("second_order", "", claim, Symptom.RAISES, facts=facts, raised=raised)
        return Failed([failure])
    _, mismatches = self_consistency(problem, names)
    if not unexplained(mismatches) and not evaluation.context.traits.is_random:
        mismatches += problem.assess_gradients(got, names).mismatches
    wrong = unexplained(mismatches)
    if wrong and all(gradient is None for gradient in got.gradients.values()):
        mismatches = wrong[:1]  # there is no second derivative at all
    return result_of([_failure(evaluation.case, mismatch) for mismatch in mismatches])


def _failure(case: Case, mismatch: Mismatch) -> Failure:
    name, facts = mismatch.name, mismatch.singularity
    shown = f"`{name}`" if name in case.inputs else name
    is_zero = mismatch.got is None or not mismatch.got.any()
    claim = f"The second derivative by {shown} is {'silently zero' if is_zero else 'wrong'}"
    symptom = Symptom.SECOND_DERIVATIVE
    return Failure("second_order", name, claim, symptom, facts=facts, mismatch=mismatch)
