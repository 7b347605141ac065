"""The check `jvp`: forward mode must give the derivative that the backward, already judged, gives.

A tangent is judged as an output of its own function, `Tangent`, so the usual oracles apply to it.
"""

from dataclasses import replace
from functools import partial

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failure, Passed, failure_of, result_of
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import is_due, raising_in_mode
from conformance.checks.second_order import derivative_problem, derived_problem
from conformance.dtypes import roundoff
from conformance.execution.function import Function
from conformance.execution.observation import place_inputs
from conformance.execution.transforms import Tangent, Widened
from conformance.facts import Fact
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.oracles.adjoint import against_reverse, draw_tangents, named
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import Mismatch, unexplained
from conformance.oracles.problem import Problem
from conformance.oracles.sources import Point
from conformance.trees import Tensors


def check_jvp(evaluation: Evaluation) -> CaseResult:
    """Check the tangents, and with `order=2` the second derivatives that use forward mode."""
    context, case = evaluation.context, evaluation.case
    if not is_due(evaluation, "jvp") or not evaluation.seen.tracked:
        return Passed()
    if context.operator.discovered.drops_tangents:
        promised = Fact.of(MODE_PROMISED="jvp" in context.promised_modes)
        if evaluation.allows(Fact.NO_TANGENT_RULE | promised):
            return Passed()
    if any(case.layouts[name].name in SELF_OVERLAPPING for name in case.wrt):
        return Passed()  # torch lays a tangent out as its tensor, and so has no room for one
    own = _reverse_problem(evaluation)
    tangents = draw_tangents(own, case.recipe.seed)
    try:
        failures = _first_order(evaluation, own, tangents)
    except Raised as raised:
        return raising_in_mode(evaluation, raised)
    evaluation.modes.append("jvp")
    return result_of(failures or _second_order(evaluation, own, tangents))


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
    problem = derived_problem(own, Tangent(_unwidened(own), names), point)
    copies = {name: tangent.clone() for name, tangent in named(tangents).items()}
    got = Tangent(evaluation.kernel(), names)(place_inputs(evaluation.case) | copies)
    if wrong := against_reverse(own, problem.model, tangents):
        claim = f"The forward-mode derivative by `{wrong.name}` is wrong"
        return [Failure("jvp", wrong.name, claim, facts=wrong.singularity, mismatch=wrong)]
    mismatches = problem.assess_outputs(got).mismatches
    return [failure_of("jvp", mismatch, "has a wrong tangent") for mismatch in mismatches]


def _second_order(evaluation: Evaluation, own: Problem, tangents: Tensors) -> list[Failure]:
    """Return at most one failure for each way to take a second derivative with forward mode."""
    context, operator = evaluation.context, evaluation.context.operator
    is_asked = operator.order == 2 and context.dtype in operator.second_order_dtypes
    if not (is_asked and evaluation.case.is_contiguous and evaluation.can_repeat):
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
    problem = derivative_problem(evaluation)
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
    problem = derived_problem(own, Tangent(_unwidened(own), names, True, fixed=tangents), own.point)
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
