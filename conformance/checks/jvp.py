"""`jvp`: forward mode gives the derivative that the backward, already judged, gives."""

from dataclasses import replace
from functools import partial

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failure, Passed, Symptom, result_of, subject
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import by_position, is_due, raising
from conformance.checks.second_order import derivative_problem
from conformance.dtypes import roundoff
from conformance.execution.forward_mode import Tangent
from conformance.execution.function import Function
from conformance.execution.observation import place_inputs, tensors_of
from conformance.execution.transforms import Widened
from conformance.execution.wrapping import Wrapping, in_forward_mode
from conformance.facts import Fact
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.oracles.adjoint import against_reverse, draw_tangents, named
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import Mismatch, unexplained
from conformance.oracles.problem import Problem
from conformance.oracles.sources import Point
from conformance.trees import Tensors


def run(evaluation: Evaluation) -> CaseResult:
    context, case = evaluation.context, evaluation.case
    if not is_due(evaluation, "jvp") or not evaluation.seen.tracked:
        return Passed()
    promise = Fact.of(MODE_PROMISED="jvp" in context.promised_modes)
    if context.operator.discovered.drops_tangents and evaluation.allows(
        Fact.NO_TANGENT_RULE | promise
    ):
        return Passed()
    if any(case.layouts[name].name in SELF_OVERLAPPING for name in case.wrt):
        return Passed()  # torch lays a tangent out as its tensor, and so has no room for one
    own = context.own_problem(case, evaluation.options.samples)
    own = replace(own, point=own.point._replace(wrt=case.wrt))
    own = evaluation.choices.followed_in(own) if evaluation.choices else own
    # An output that the kernel narrows by design has its tangent rounded too.
    narrowed = max(roundoff(own.truth.outputs[name].dtype) for name in case.cotangents)
    if narrowed > own.oracle_roundoff and evaluation.allows(Fact.NARROW_OUTPUT):
        least = max(narrowed, own.arithmetic.least_roundoff)
        own = replace(own.at_roundoff(least), oracle_roundoff=narrowed)
    tangents = draw_tangents(own, case.recipe.seed)
    try:
        failures = _first_order(evaluation, own, tangents)
    except Raised as raised:
        return raising(evaluation, "jvp", raised, _wrapping(evaluation, tangents))
    evaluation.modes.append("jvp")
    is_second = (
        context.operator.order == 2 and context.dtype in context.operator.second_order_dtypes
    )
    if failures or not (is_second and case.is_contiguous and evaluation.can_repeat):
        return result_of(failures)
    searches = {"forward over reverse": partial(_over_reverse, evaluation)}
    # Torch nests forward mode through an `autograd.Function` only if its author arranges that.
    if context.asked_modes is not None or not context.operator.example:
        searches["forward over forward"] = partial(_nested, evaluation, own, tangents)
    for title, search in searches.items():
        try:
            failures += search()[:1]
        except Raised as raised:  # it is loud, and leaves the first order as it was judged
            evaluation.unreached.append(f"{title}, which raises {type(raised.error).__name__}")
    return result_of(failures)


def _tangent_problem(problem: Problem, function: Tangent, tangents: Tensors) -> Problem:
    """Of the tangents as outputs, with the kernel's widest run for an oracle."""
    wide = Widened(function, problem.model.precision)
    arithmetic = replace(problem.arithmetic, per_entry=False, wide_range=False)
    point = Point(problem.point.inputs | named(tangents), {}, ())
    return replace(problem, oracle=wide, model=wide, arithmetic=arithmetic, point=point)


def _unwidened(problem: Problem) -> Function:
    assert isinstance(problem.model, Widened)
    return problem.model.function


def _first_order(evaluation: Evaluation, own: Problem, tangents: Tensors) -> list[Failure]:
    case, names = evaluation.case, list(tangents)
    problem = _tangent_problem(own, Tangent(_unwidened(own), names), tangents)
    copies = {name: each.clone() for name, each in named(tangents).items()}
    got = Tangent(evaluation.context.kernel(case), names)(tensors_of(place_inputs(case)) | copies)
    if found := against_reverse(own, problem.model, tangents):
        mismatch, direction = found
        claim = f"The forward-mode derivative by `{mismatch.name}` is wrong"
        return [_failure(claim, mismatch, Symptom.TANGENT, _wrapping(evaluation, direction))]
    wrapping = _wrapping(evaluation, tangents)
    return [
        _failure(
            f"{subject((each.part, each.name))} has a wrong tangent", each, Symptom.VALUE, wrapping
        )
        for each in problem.assess_outputs(got).mismatches
    ]


def _wrapping(evaluation: Evaluation, tangents: Tensors) -> Wrapping | None:
    """None if a module's parameter needs one, which a wrapper around the call cannot give."""
    slots = evaluation.case.call.slots
    if any(slots[name].role != "argument" and each.any() for name, each in tangents.items()):
        return None
    return Wrapping(in_forward_mode, (by_position(evaluation.case, tangents),))


def _failure(
    claim: str, mismatch: Mismatch, symptom: Symptom, wrapping: Wrapping | None
) -> Failure:
    symptom, facts = symptom if wrapping else Symptom.OTHER, mismatch.singularity
    return Failure(
        "jvp", mismatch.name, claim, symptom, facts=facts, mismatch=mismatch, wrapping=wrapping
    )


def _second(title: str, mismatches: list[Mismatch]) -> list[Failure]:
    claim = f"The second derivative by {title} is wrong"
    return [
        replace(_failure(claim, each, Symptom.OTHER, None), target=title) for each in mismatches
    ]


def _over_reverse(evaluation: Evaluation) -> list[Failure]:
    problem = derivative_problem(evaluation)
    if unexplained(self_consistency(problem, problem.point.wrt)[1]):
        return []  # the double backward is wrong itself, which is for `second_order` to say
    return _second("forward over reverse", _by_forward_mode(evaluation, problem, is_nested=False))


def _nested(evaluation: Evaluation, own: Problem, tangents: Tensors) -> list[Failure]:
    """Reverse over forward is held against differences, and forward over forward against that."""
    wrt = list(tangents)
    problem = _tangent_problem(own, Tangent(_unwidened(own), wrt, True, fixed=tangents), {})
    problem = replace(problem, point=own.point)
    of_reverse = unexplained(self_consistency(problem, wrt)[1])
    if of_reverse and not all(each.is_finite for each in of_reverse):
        return _second("reverse over forward", of_reverse)
    apart = _by_forward_mode(evaluation, problem, is_nested=True)
    if of_reverse and apart:
        return _second("reverse over forward", of_reverse)
    return _second("forward over forward", of_reverse or apart)


def _by_forward_mode(evaluation: Evaluation, problem: Problem, is_nested: bool) -> list[Mismatch]:
    tangents = draw_tangents(problem, evaluation.case.recipe.seed ^ 1)
    function = Tangent(_unwidened(problem), list(tangents), is_nested)
    found = against_reverse(problem, Widened(function, problem.model.precision), tangents)
    return [found[0]] if found else []
