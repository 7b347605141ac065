"""The checks `second_order` and `jvp`, of the derivatives other than the gradient.

The backward (`Derivative`) and forward mode (`Tangent`) are each a function in their own right, so
the first-order oracles apply to them.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from conformance.boundary import Raised
from conformance.checks.case_result import Failure, Symptom, failure_of
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import is_due, raising_in_mode
from conformance.declaration.specs import Floats
from conformance.dtypes import roundoff
from conformance.errors import one_line
from conformance.execution.function import Answer, Function, require_outputs
from conformance.execution.observation import place_inputs
from conformance.execution.transforms import Derivative, Tangent, Widened, gradient_of
from conformance.facts import Fact
from conformance.generator.axes import cotangent_of
from conformance.generator.case import Case
from conformance.generator.floats import NORMAL, Source, make_floats
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import derive_seed
from conformance.oracles.adjoint import against_reverse, draw_tangents, named
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import Mismatch, unexplained
from conformance.oracles.problem import Problem
from conformance.oracles.sources import Point
from conformance.trees import Tensors


def check_second_order(evaluation: Evaluation) -> list[Failure]:
    """Return the failures of the double backward, if that was asked for."""
    case, is_due = evaluation.case, _wants_second_order(evaluation) and evaluation.is_sound
    # It runs on contiguous copies, so a case that is there for its layout adds nothing.
    is_plain = (case.is_contiguous or evaluation.is_example) and not case.is_extreme
    if not (is_due and is_plain and evaluation.options.second_order):
        return []
    evaluation.has_second_order = True
    return _judge_double_backward(evaluation)


def _wants_second_order(evaluation: Evaluation) -> bool:
    """Return whether second derivatives are asked for in this dtype, and the case is small."""
    operator, dtype = evaluation.context.operator, evaluation.context.dtype
    return operator.order == 2 and dtype in operator.second_order_dtypes and evaluation.can_repeat


def outer_cotangents(case: Case) -> Tensors:
    """Return the cotangents that the gradients get in a double backward, by input."""
    cotangents = {}
    for name in case.wrt:
        like, seed = case.inputs[name], derive_seed(case.recipe.seed, gradient_of(name))
        source = Source(like.shape, seed, str(like.device))
        cotangents[name] = make_floats(Floats(), NORMAL, like.dtype, source).to(like.device)
    return cotangents


def _backward_problem(evaluation: Evaluation) -> Problem:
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
    problem = _derived_problem(first_order.at_roundoff(least), backward, point)
    return replace(problem, oracle_roundoff=max(first_order.oracle_roundoff, narrowed))


def _derived_problem(problem: Problem, function: Function, point: Point) -> Problem:
    """Return the problem of a derivative of a problem's function, with its wide run as oracle."""
    wide = Widened(function, problem.model.precision)
    arithmetic = replace(problem.arithmetic, per_entry=False, wide_range=False)
    return replace(problem, oracle=wide, model=wide, arithmetic=arithmetic, point=point)


def _backward_of(function: Function, case: Case) -> Derivative:
    return Derivative(function, list(case.cotangents), case.wrt)


def _judge_double_backward(evaluation: Evaluation) -> list[Failure]:
    lines = evaluation.context.lines
    try:
        problem = _backward_problem(evaluation)
        with lines.tracing() if lines else nullcontext():
            got = _backward_of(evaluation.kernel(), evaluation.case).answer(*problem.point)
        names = list(problem.truth.gradients)
    except Raised as raised:
        claim = f"The double backward raises {one_line(raised.error)}"
        facts = Fact.DOUBLE_BACKWARD_RAISES
        return [Failure("second_order", "", claim, Symptom.RAISES, facts=facts, raised=raised)]
    # The double backward passes through a surrogate gradient, and then is no derivative either.
    derivatives = [name for name in names if not evaluation.context.is_surrogate(name)]
    _, mismatches = self_consistency(problem, derivatives) if derivatives else ({}, [])
    if not unexplained(mismatches) and not evaluation.context.traits.is_random:
        mismatches += problem.assess_gradients(got, names).mismatches
        if not unexplained(mismatches):
            mismatches += _against_reference(evaluation, problem, got)
    wrong = unexplained(mismatches)
    if wrong and all(gradient is None for gradient in got.gradients.values()):
        mismatches = wrong[:1]  # there is no second derivative at all
    return [_double_backward_failure(evaluation.case, mismatch) for mismatch in mismatches]


def _against_reference(evaluation: Evaluation, own: Problem, got: Answer) -> list[Mismatch]:
    """Return where the double backward is not the reference's, if it runs only in half precision.

    Differences of the kernel's own backward are then too coarse to show even a gross error.
    """
    context, case = evaluation.context, evaluation.case
    if own.model.precision.itemsize > 2 or not context.operator.framework:
        return []
    backward = _backward_of(context.reference(case).function, case)
    first_order = replace(evaluation.problem, oracle_name="framework")
    problem = _derived_problem(first_order, backward, own.point)
    with suppress(Raised):  # the reference need not have a double backward
        names = [
            name
            for name, truth in problem.truth.gradients.items()
            if truth is not None and not context.is_surrogate(name)
        ]
        return problem.assess_gradients(got, names).mismatches
    return []


def _double_backward_failure(case: Case, mismatch: Mismatch) -> Failure:
    name, facts = mismatch.name, mismatch.singularity
    shown = f"`{name}`" if name in case.inputs else name
    is_zero = mismatch.got is None or not mismatch.got.any()
    claim = f"The second derivative by {shown} is {'silently zero' if is_zero else 'wrong'}"
    symptom = Symptom.SECOND_DERIVATIVE
    return Failure("second_order", name, claim, symptom, facts=facts, mismatch=mismatch)


def check_jvp(evaluation: Evaluation) -> list[Failure]:
    """Check the tangents, and with `order=2` the second derivatives that use forward mode."""
    context, case = evaluation.context, evaluation.case
    if not is_due(evaluation, "jvp") or not evaluation.seen.tracked:
        return []
    if context.operator.discovered.drops_tangents:
        promised = Fact.of(MODE_PROMISED="jvp" in context.promised_modes)
        if evaluation.allows(Fact.NO_TANGENT_RULE | promised):
            return []
    if any(case.layouts[name].name in SELF_OVERLAPPING for name in case.wrt):
        return []  # torch lays a tangent out as its tensor, and so has no room for one
    own = _reverse_problem(evaluation)
    tangents = draw_tangents(own, case.recipe.seed)
    try:
        failures = _first_order(evaluation, own, tangents)
    except Raised as raised:
        return [raising_in_mode(evaluation, raised)]
    evaluation.modes.append("jvp")
    return failures or _second_order_with_tangents(evaluation, own, tangents)


def _reverse_problem(evaluation: Evaluation) -> Problem:
    """Return the kernel's own problem for the inputs that get a tangent."""
    case, own = evaluation.case, evaluation.own_problem()
    own = replace(own, point=own.point._replace(wrt=case.wrt))
    own = evaluation.choices.followed_in(own) if evaluation.choices else own
    # An output that the kernel narrows by design has its tangent rounded too.
    narrowed = max(roundoff(own.truth.outputs[name].dtype) for name in case.cotangents)
    if narrowed > own.oracle_roundoff and evaluation.allows(Fact.NARROW_OUTPUT):
        least = max(narrowed, own.arithmetic.least_roundoff)
        own = replace(own.at_roundoff(least), oracle_roundoff=narrowed)
    return own


def _unwidened(problem: Problem) -> Function:
    assert isinstance(problem.model, Widened)
    return problem.model.function


def _first_order(evaluation: Evaluation, own: Problem, tangents: Tensors) -> list[Failure]:
    """Return the failures of the wide run's tangents, or else of those in the tested dtype."""
    names = list(tangents)
    point = Point(own.point.inputs | named(tangents), {}, ())
    problem = _derived_problem(own, Tangent(_unwidened(own), names), point)
    copies = {name: tangent.clone() for name, tangent in named(tangents).items()}
    got = Tangent(evaluation.kernel(), names)(place_inputs(evaluation.case) | copies)
    if wrong := against_reverse(own, problem.model, tangents):
        claim = f"The forward-mode derivative by `{wrong.name}` is wrong"
        return [Failure("jvp", wrong.name, claim, facts=wrong.singularity, mismatch=wrong)]
    mismatches = problem.assess_outputs(got).mismatches
    return [failure_of("jvp", mismatch, "has a wrong tangent") for mismatch in mismatches]


def _second_order_with_tangents(
    evaluation: Evaluation, own: Problem, tangents: Tensors
) -> list[Failure]:
    """Return at most one failure for each way to take a second derivative with forward mode."""
    context, operator = evaluation.context, evaluation.context.operator
    if not (_wants_second_order(evaluation) and evaluation.case.is_contiguous):
        return []
    ways = {"forward over reverse": partial(_over_reverse, evaluation)}
    # Torch nests forward mode through an `autograd.Function` only if its author arranges that.
    if context.asked_modes is not None or not operator.example:
        ways["forward over forward"] = partial(_over_forward, evaluation, own, tangents)
    failures = []
    for title, failures_of in ways.items():
        try:
            failures += failures_of()[:1]
        except Raised as raised:  # it is loud, and leaves the first order as it was judged
            evaluation.unreached.append(f"{title}, which raises {type(raised.error).__name__}")
    return failures


def _over_reverse(evaluation: Evaluation) -> list[Failure]:
    """Return the failures of forward over reverse, held against the double backward."""
    problem = _backward_problem(evaluation)
    if _against_differences(problem, list(problem.point.wrt)):
        return []  # the double backward is wrong itself, which is for `second_order` to say
    mismatches = _against_reverse(evaluation, problem, is_nested=False)
    return _second_order_failures("forward over reverse", mismatches)


def _over_forward(evaluation: Evaluation, own: Problem, tangents: Tensors) -> list[Failure]:
    """Return the failures of reverse over forward, or else of forward over forward.

    The first is held against differences, and the second against the first. If those two agree
    with each other and not with differences, the nested forward rule is blamed.
    """
    names = list(tangents)
    problem = _derived_problem(
        own, Tangent(_unwidened(own), names, True, fixed=tangents), own.point
    )
    of_reverse = _against_differences(problem, names)
    if not all(mismatch.is_finite for mismatch in of_reverse):
        return _second_order_failures("reverse over forward", of_reverse)
    between_modes = _against_reverse(evaluation, problem, is_nested=True)
    if of_reverse and between_modes:
        return _second_order_failures("reverse over forward", of_reverse)
    return _second_order_failures("forward over forward", of_reverse or between_modes)


def _against_differences(problem: Problem, names: list[str]) -> list[Mismatch]:
    _, mismatches = self_consistency(problem, names)
    return unexplained(mismatches)


def _against_reverse(evaluation: Evaluation, problem: Problem, is_nested: bool) -> list[Mismatch]:
    """Return a mismatch if forward mode on a problem's function departs from its backward."""
    tangents = draw_tangents(problem, evaluation.case.recipe.seed ^ 1)
    function = Tangent(_unwidened(problem), list(tangents), is_nested)
    mismatch = against_reverse(problem, Widened(function, problem.model.precision), tangents)
    return [mismatch] if mismatch else []


def _second_order_failures(title: str, mismatches: list[Mismatch]) -> list[Failure]:
    claim = f"The second derivative by {title} is wrong"
    return [
        Failure("jvp", title, claim, facts=mismatch.singularity, mismatch=mismatch)
        for mismatch in mismatches
    ]
