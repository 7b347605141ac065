"""Which declarations might state what a failure was meant to be. Most failures get none."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Kind
from conformance.declaration.specs import Floats
from conformance.dtypes import roundoff
from conformance.execution.function import same_values
from conformance.explain.approximations import approximations, computed_dtypes, scattered_error
from conformance.explain.counterexample import Counterexample
from conformance.explain.declarations import Declaration, can_write, stated_entries
from conformance.explain.experiments import Experiments
from conformance.explain.narrower_domains import narrower_domains, near_the_example
from conformance.facts import Fact
from conformance.generator import axes
from conformance.inference.callables import keyword_parameters
from conformance.oracles.differences import step_scales, unflat
from conformance.oracles.mismatch import Mismatch
from conformance.oracles.nodes import behind_other_formulas
from conformance.plan.case_runner import CaseRunner

_NEVER_MEANT = {Kind.RANK, Kind.BROADCAST, Kind.LAYOUT, Kind.COTANGENT_LAYOUT, Kind.SUBSET}
_GROSS, _VISIBLE, _BARELY = 0.01, 1e-3, 1e-4  # relative errors
_INTEGER_ROUNDOFF = 1 / 16  # of the largest entry, since a byte may hold two codes
_GUARD = 1e-3  # the largest number that is taken for an `eps`


def declarations_for(
    shrunk: Counterexample, experiments: Experiments, fails_on_example: bool
) -> list[Declaration]:
    """Return the declarations that might answer a failure, the narrowest first, all untried."""
    failure, runner, context = shrunk.failure, experiments.runner, experiments.runner.context
    operator, call = context.operator, shrunk.case.call
    # A forward that strays is not written for such a call, and then neither is its backward.
    forward_strays = shrunk.evaluation.seen.triton.has_forward_hazard
    checks = ("forward", "gradient", "memory" if forward_strays else "precision")
    if not operator.discovered.redeclare or failure.check not in checks:
        return []
    kinds = {axes.axis_kind(call.draw.axes, name) for name in shrunk.trigger}
    # A solver's error varies from case to case, so what seems to trigger it is often luck.
    is_solver = bool(context.arithmetic.accuracy and failure.mismatch)
    if kinds & _NEVER_MEANT and not is_solver:
        return []
    # A domain can only leave out generated cases, and a stated one is not taken back.
    may_fix_options = not fails_on_example and stated_entries(operator) is not None
    may_narrow = may_fix_options and not operator.promised
    is_other_function = (
        forward_strays
        or Fact.FORWARD in failure.facts
        or Fact.RAISES | Fact.BACKWARD in failure.facts
    )

    declarations = narrower_domains(shrunk, experiments) if may_narrow and is_other_function else []
    is_by_size = Kind.EXTENT in kinds and not is_solver and not _is_barely_wrong(shrunk)
    if failure.mismatch and failure.problem and not is_by_size:
        with suppress(Raised):
            declarations += approximations(shrunk.original)
            if failure.check == "gradient" and not kinds & {*_NEVER_MEANT, Kind.EXTENT}:
                declarations += _other_gradients(shrunk, failure.mismatch)
    if may_fix_options and Kind.OPTION in kinds:
        has_surrogate = any(declaration.surrogate for declaration in declarations)
        if is_other_function or has_surrogate or _may_be_the_options_purpose(shrunk, runner):
            declarations = [*_pinned_options(shrunk, runner), *declarations]
    is_own_gradient = failure.check == "gradient" and not context.has_reference
    if may_narrow and is_own_gradient and kinds == {Kind.VALUES}:
        declarations += _without_guards(shrunk)
    if may_narrow and is_solver:  # it may converge only for values like the example's
        narrower = near_the_example(call, context.has_reference)
        return narrower + declarations if Kind.VALUES in kinds else declarations + narrower
    return declarations


def _is_barely_wrong(shrunk: Counterexample) -> bool:
    """Return whether the error is so small that the size at which it first shows is luck."""
    mismatch = shrunk.original.failure.mismatch
    if mismatch is None or mismatch.got is None:
        return False
    return mismatch.error < _BARELY * mismatch.got.abs().max().item()


def _other_gradients(shrunk: Counterexample, mismatch: Mismatch) -> Iterator[Declaration]:
    """Yield a detached output, a constant input, or a stopped or surrogate gradient."""
    evaluation, name, problem = shrunk.evaluation, mismatch.name, shrunk.failure.problem
    context, tracked = evaluation.context, evaluation.seen.tracked
    assert problem
    if not mismatch.is_finite or mismatch.is_shared or context.is_surrogate(name):
        return
    if mismatch.sides and shrunk.trigger:
        return  # a gradient that is wrong only at a kink has not been stopped
    detached = tuple(output for output in evaluation.case.cotangents if output not in tracked)
    if detached and tracked and problem.is_own:
        yield Declaration(surrogate=detached)
    if mismatch.got is None:
        if not shrunk.trigger and stated_entries(context.operator) is not None:
            yield Declaration(domain={name: Floats(constant=True)})
        return
    if not problem.is_own:
        return  # the reference has already said what the gradient should be
    is_gross = _is_gross(mismatch, problem.point.inputs[name])
    for failing in filter(None, [shrunk, shrunk.before_shrinking]):
        kernel = context.wide_kernel(failing.case)
        if name in behind_other_formulas(kernel, failing.evaluation.problem.point, is_gross):
            return
    yield Declaration(surrogate=(name,))


def _is_gross(mismatch: Mismatch, point: torch.Tensor) -> bool:
    """Return whether the error is large beside its own entry, and one difference would see it."""
    assert mismatch.got is not None
    moves = unflat(step_scales(point), point).abs()  # small inputs barely move
    effect = mismatch.error * moves[mismatch.index].item()
    is_seen = effect > _VISIBLE * (mismatch.got * moves).nan_to_num().norm().item()
    return is_seen and mismatch.error > _GROSS * abs(mismatch.got[mismatch.index].item())


def _may_be_the_options_purpose(shrunk: Counterexample, runner: CaseRunner) -> bool:
    """Return whether the triggering options lower the precision, or stop or alter the gradient."""
    failure = shrunk.failure
    is_missing = failure.check == "gradient" and failure.mismatch and failure.mismatch.got is None
    if is_missing or failure.check == "precision" or _alters_only_the_gradient(shrunk):
        return True
    return _rounds_more_with(_triggering_options(shrunk), shrunk.original, runner)


def _triggering_options(shrunk: Counterexample) -> list[str]:
    domain_axes = shrunk.case.call.draw.axes
    return [name for name in shrunk.trigger if axes.axis_kind(domain_axes, name) == Kind.OPTION]


def _rounds_more_with(options: list[str], original: Counterexample, runner: CaseRunner) -> bool:
    """Return whether these options bring in a narrower dtype, whose rounding is all the error."""
    context, case, failure = original.evaluation.context, original.case, original.failure
    usual = runner.build(case.recipe.without(*options), math.inf)
    if not (usual and failure.mismatch and failure.problem):
        return False
    with suppress(Raised):
        added = computed_dtypes(context, case) - computed_dtypes(context, usual) - {torch.bool}
        units = [
            roundoff(dtype) if dtype.is_floating_point else _INTEGER_ROUNDOFF
            for dtype in added
            if dtype.itemsize < context.dtype.itemsize
        ]
        return bool(units) and scattered_error(original) <= 2 * max(units)
    return False


def _alters_only_the_gradient(shrunk: Counterexample) -> bool:
    """Return whether the trigger is a real number that the forward ignores, such as a damping."""
    evaluation, call = shrunk.original.evaluation, shrunk.original.case.call
    if shrunk.failure.check != "gradient" or evaluation.context.has_reference:
        return False
    usual = {
        name: value for name, value in call.draw.guessed_options.items() if name in shrunk.trigger
    }
    has_number = any(type(call.template.get(name)) is float for name in usual)
    return has_number and _forward_ignores(evaluation, usual)


def _without_guards(shrunk: Counterexample) -> Iterator[Declaration]:
    """Yield 0 for each small number that only the backward reads, and is biased by."""
    evaluation = shrunk.original.evaluation
    operator = evaluation.context.operator
    stated, parameters = stated_entries(operator) or {}, keyword_parameters(operator.implementation)
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    for name, value in (defaults | evaluation.case.call.template).items():
        is_guard = name not in stated and type(value) is float and 0 < value <= _GUARD
        if is_guard and _forward_ignores(evaluation, {name: 0.25}):
            yield Declaration(domain={name: [0.0]})


def _forward_ignores(evaluation: Evaluation, options: dict[str, Any]) -> bool:
    """Return whether the outputs stay the same with these values of the options."""
    call, outputs = evaluation.case.call, evaluation.seen.answer.outputs
    case = replace(evaluation.case, call=replace(call, template=call.template | options))
    with suppress(Raised):
        others = evaluation.context.kernel(case).outputs(case.inputs)
        return all(same_values(others.get(name), output) for name, output in outputs.items())
    return False


def _pinned_options(shrunk: Counterexample, runner: CaseRunner) -> Iterator[Declaration]:
    """Yield each triggering option at the example's value, unless the user has stated it."""
    case, stated = shrunk.case, stated_entries(runner.context.operator) or {}
    for name in _triggering_options(shrunk):
        plain = runner.specify(case.recipe.without(name))
        usual = (plain.template if plain else {}) | case.call.draw.guessed_options
        if name not in stated and name in usual and can_write(usual[name]):
            yield Declaration(domain={name: [usual[name]]})
