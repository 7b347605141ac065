"""Which declarations might state what a failure was meant to be. Most failures get none."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.evaluation import Evaluation
from conformance.declaration.domain import Extent
from conformance.declaration.draw import Kind
from conformance.declaration.specs import Floats
from conformance.dtypes import roundoff
from conformance.execution.observation import same_values
from conformance.facts import Fact
from conformance.findings.counterexample import Counterexample
from conformance.findings.declarations import Declaration, can_write, stated_entries
from conformance.generator import axes
from conformance.generator.call import CallSpec
from conformance.generator.floats import EITHER_SIGN, ZERO_PATTERNS
from conformance.inference.callables import keyword_parameters
from conformance.oracles.differences import step_scales, unflat
from conformance.oracles.mismatch import Mismatch
from conformance.oracles.nodes import behind_other_formulas
from conformance.search.approximations import approximations, computed_dtypes, scattered_error
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.trees import Tensors

_PROBED_EXTENTS = (*range(13), 16, 17, 24, 32, 33, 48, 64, 65)
_NEVER_MEANT = {Kind.RANK, Kind.BROADCAST, Kind.LAYOUT, Kind.COTANGENT_LAYOUT, Kind.SUBSET}
_GROSS, _VISIBLE, _BARELY = 0.01, 1e-3, 1e-4  # relative errors
_INTEGER_ROUNDOFF = 1 / 16  # of the largest entry, since a byte may hold two codes
_LEAST_SIZE = 16  # the highest lower limit that is offered
_GUARD = 1e-3  # the largest number that is taken for an `eps`


def declarations_for(
    found: Counterexample, runner: CaseRunner, extents: Extents, fails_on_example: bool
) -> list[Declaration]:
    """The narrowest first. None has been tried yet."""
    failure, operator = found.failure, runner.context.operator
    call = found.evaluation.case.call
    kinds = {axes.axis_kind(call.draw.axes, name) for name in found.trigger}
    if operator.discovered.redeclare is None or failure.check not in (
        "forward",
        "gradient",
        "precision",
    ):
        return []
    is_guess = not (fails_on_example or operator.promised) and stated_entries(operator) is not None
    is_backward_raising = Fact.RAISES | Fact.BACKWARD in failure.facts
    # A solver's error varies from case to case, so what seems to trigger it is often luck.
    is_solver = bool(runner.context.arithmetic.accuracy and failure.mismatch)
    if kinds & _NEVER_MEANT and not is_solver:
        return []
    declarations: list[Declaration] = []
    is_other_function = Fact.FORWARD in failure.facts or is_backward_raising
    if is_guess and is_other_function:
        stated = stated_entries(operator) or {}
        domains = _narrower_domains(found, runner, extents)
        declarations += [each for each in domains if not _narrows_stated(each, stated)]
    is_by_size = Kind.EXTENT in kinds and not is_solver
    if (
        failure.mismatch
        and failure.problem
        and (not is_by_size or _is_barely_wrong(found.original or found))
    ):
        with suppress(Raised):
            declarations += approximations(found.original or found)
            if failure.check == "gradient" and not kinds & {*_NEVER_MEANT, Kind.EXTENT}:
                declarations += _other_gradients(found, failure.mismatch)
    # A gradient that an option stops may be what that option is for.
    is_missing = failure.check == "gradient" and failure.mismatch and failure.mismatch.got is None
    is_meant = is_other_function or is_missing or any(each.surrogate for each in declarations)
    is_meant = is_meant or _sets_a_gradient_knob(found)
    if Kind.OPTION in kinds and not is_meant:
        options = [k for k in found.trigger if axes.axis_kind(call.draw.axes, k) == Kind.OPTION]
        is_meant = failure.check == "precision" or _rounds_more_with(options, found, runner)
    if is_meant and not fails_on_example and stated_entries(operator) is not None:
        declarations = [*_pinned_options(found, runner), *declarations]
    if is_guess and failure.check == "gradient" and not runner.context.has_reference:
        declarations += _without_guards(found) if kinds == {Kind.VALUES} else ()
    if is_guess and is_solver:
        # It may converge only for values like the example's, or only for its very weights.
        weights = [name for name in _generated(call) if call.slots[name].role == "parameter"]
        pinned = Declaration(domain=dict.fromkeys(weights, Floats(pinned=True)))
        ranges = [] if runner.context.has_reference else [_ranges(_generated(call))]
        narrower = [*ranges, *[pinned] * bool(weights)]
        declarations = narrower + declarations if Kind.VALUES in kinds else declarations + narrower
    return declarations


def _narrows_stated(declaration: Declaration, stated: dict[str, Any]) -> bool:
    """Return whether it would take back a limit or a range that the user has stated."""
    for name in declaration.domain.keys() & stated.keys():
        given = stated[name]
        if isinstance(given, Floats) and (given.low, given.high) != (None, None):
            return True
        if isinstance(given, Extent) and (given.high or given.like):
            return True
    return False


def _is_barely_wrong(found: Counterexample) -> bool:
    """Then the size at which a solver's error first shows is luck, and no trigger."""
    mismatch = found.failure.mismatch
    if mismatch is None or mismatch.got is None:
        return False
    return mismatch.error < _BARELY * mismatch.got.abs().max().item()


def _other_gradients(found: Counterexample, mismatch: Mismatch) -> Iterator[Declaration]:
    """A constant input, a detached output, or a stopped or surrogate gradient."""
    evaluation, name = found.evaluation, mismatch.name
    context, case, problem = evaluation.context, evaluation.case, found.failure.problem
    assert problem
    if not mismatch.is_finite or mismatch.is_shared or context.is_surrogate(name):
        return
    if mismatch.sides and found.trigger:
        return  # a gradient that is wrong only at a kink has not been stopped
    if detached := tuple(each for each in case.cotangents if each not in evaluation.seen.tracked):
        if evaluation.seen.tracked and problem.is_own:
            yield Declaration(surrogate=detached)
    if mismatch.got is None:
        if not found.trigger and stated_entries(context.operator) is not None:
            yield Declaration(domain={name: Floats(constant=True)})
        return
    if not problem.is_own:
        return  # the reference has already said what the gradient should be
    is_gross = _is_gross(mismatch, problem.point.inputs[name])
    for each in filter(None, [found, found.original]):
        kernel, own = context.wide_kernel(each.evaluation.case), each.evaluation.problem.point
        if name in behind_other_formulas(kernel, own, is_gross):
            return
    yield Declaration(surrogate=(name,))


def _is_gross(mismatch: Mismatch, point: torch.Tensor) -> bool:
    """Beside its own entry, and beside all that a difference adds up: small inputs barely move."""
    assert mismatch.got is not None
    moves = unflat(step_scales(point), point).abs()
    effect = mismatch.error * moves[mismatch.index].item()
    is_seen = effect > _VISIBLE * (mismatch.got * moves).nan_to_num().norm().item()
    return is_seen and mismatch.error > _GROSS * abs(mismatch.got[mismatch.index].item())


def _rounds_more_with(options: list[str], found: Counterexample, runner: CaseRunner) -> bool:
    """Return whether these options bring in a narrower dtype, whose rounding is all the error."""
    found = found.original or found
    context, case, failure = found.evaluation.context, found.evaluation.case, found.failure
    usual = runner.build(case.recipe.without(*options), math.inf)
    if not (usual and failure.mismatch and failure.problem):
        return False
    with suppress(Raised):
        added = computed_dtypes(context, case) - computed_dtypes(context, usual) - {torch.bool}
        units = [
            roundoff(each) if each.is_floating_point else _INTEGER_ROUNDOFF
            for each in added
            if each.itemsize < context.dtype.itemsize
        ]
        return bool(units) and scattered_error(found) <= 2 * max(units)
    return False


def _sets_a_gradient_knob(found: Counterexample) -> bool:
    """A real number that the forward ignores, such as a damping, is there to alter the gradient."""
    evaluation = (found.original or found).evaluation
    call = evaluation.case.call
    usual = {k: v for k, v in call.draw.guessed_options.items() if k in found.trigger}
    if found.failure.check != "gradient" or evaluation.context.has_reference:
        return False
    if not any(type(call.template.get(name)) is float for name in usual):
        return False
    return _forward_ignores(evaluation, usual)


def _without_guards(found: Counterexample) -> Iterator[Declaration]:
    """A small number that only the backward reads keeps it finite, at the price of a bias."""
    evaluation = (found.original or found).evaluation
    operator = evaluation.context.operator
    stated = stated_entries(operator) or {}
    defaults = {k: v.default for k, v in keyword_parameters(operator.implementation).items()}
    for name, value in (defaults | evaluation.case.call.template).items():
        is_guard = name not in stated and type(value) is float and 0 < value <= _GUARD
        if is_guard and _forward_ignores(evaluation, {name: 0.25}):
            yield Declaration(domain={name: [0.0]})


def _forward_ignores(evaluation: Evaluation, options: dict[str, Any]) -> bool:
    call, outputs = evaluation.case.call, evaluation.seen.answer.outputs
    case = replace(evaluation.case, call=replace(call, template=call.template | options))
    with suppress(Raised):
        plain = evaluation.context.kernel(case).outputs(case.inputs)
        return all(same_values(plain.get(name), each) for name, each in outputs.items())
    return False


def _pinned_options(found: Counterexample, runner: CaseRunner) -> Iterator[Declaration]:
    """Those that trigger it, at the example's values. A stated one is the user's promise."""
    case, stated = found.evaluation.case, stated_entries(runner.context.operator) or {}
    draw = case.call.draw
    for name in found.trigger:
        if axes.axis_kind(draw.axes, name) == Kind.OPTION and name not in stated:
            plain = runner.specify(case.recipe.without(name))
            usual = (plain.template if plain else {}) | draw.guessed_options
            if name in usual and can_write(usual[name]):
                yield Declaration(domain={name: [usual[name]]})


def _narrower_domains(
    found: Counterexample, runner: CaseRunner, extents: Extents
) -> Iterator[Declaration]:
    """Yield the equal or divisible extents, and the signs, that the forward may rely on."""
    case = (found.original or found).evaluation.case
    draw, prefix = case.call.draw, axes.link_axis("")
    leaders = {k: str(draw.axes[k].plain) for k in case.effective if k.startswith(prefix)}
    links = {name: leader for name, leader in leaders.items() if leader != axes.FIXED}
    if links and (linked := runner.attempt(case.recipe.without(*links))):
        if found.failure.key not in linked.keys:
            yield Declaration(
                domain={k.removeprefix(prefix): Extent(like=v) for k, v in links.items()}
            )
    for name in extents.free:
        if name in case.effective and (limits := _extent_limits(found, runner, extents, name)):
            yield Declaration(domain={name: limits})
    patterns = {
        k: v for k, v in found.trigger.items() if axes.axis_kind(draw.axes, k) == Kind.VALUES
    }
    examples = _generated(case.call)
    named = {k: v for k, v in examples.items() if axes.values_axis(k) in patterns} or examples
    signs = {name: sign for name, each in named.items() if (sign := _sign_of(each))}
    if signs and any(each in ZERO_PATTERNS for each in patterns.values()):
        yield Declaration(domain=dict.fromkeys(signs, Floats(zeros=False)))
    is_by_size = any(str(each).endswith(f", {EITHER_SIGN}") for each in patterns.values())
    if signs and not is_by_size and (patterns or not found.trigger):
        yield Declaration(domain=signs)


def _sign_of(example: torch.Tensor) -> Floats | None:
    """Return the bound that keeps the one sign of an example, if it has only one."""
    if example.is_complex() or not example.any():
        return None
    if example.min() >= 0:
        return Floats(low=0.0)
    return Floats(high=0.0) if example.max() <= 0 else None


def _generated(call: CallSpec) -> Tensors:
    """The example's floating tensors that are given other values."""
    return {
        name: slot.spec.example
        for name, slot in call.slots.items()
        if isinstance(slot.spec, Floats) and slot.spec.example is not None and not slot.spec.pinned
    }


def _ranges(examples: Tensors) -> Declaration:
    ranges = {name: _range_of(each) for name, each in examples.items() if not each.is_complex()}
    return Declaration(domain={name: each for name, each in ranges.items() if each})


def _range_of(example: torch.Tensor) -> Floats | None:
    """Round bounds just outside the example's values."""
    if not example.numel():
        return None
    least, most = (each.item() for each in example.detach().aminmax())
    if not math.isfinite(most - least) or most == least:
        return None
    digits = -math.floor(math.log10(most - least))
    low, high = math.floor(least * 10**digits), math.ceil(most * 10**digits)
    return Floats(low=round(low / 10**digits, digits), high=round(high / 10**digits, digits))


def _extent_limits(
    found: Counterexample, runner: CaseRunner, extents: Extents, name: str
) -> Extent | None:
    """Return the widest limits that hold the example's extent, and none at which it fails.

    A forward that goes wrong past some size, or below one, is not meant to. A backward that raises
    may need a least size.
    """
    case, example = (found.original or found).evaluation.case, int(extents.axes[name].plain)

    def fails(extent: int) -> bool:
        evaluation = runner.attempt(case.recipe.choosing(extents.resized(name, extent)))
        return evaluation is not None and found.failure.key in evaluation.keys

    if fails(example):
        return None
    step, own = extents.rules[name].step, int(case.effective[name])
    bad = [own, *(each for each in _PROBED_EXTENTS if each % step == 0 and fails(each))]
    is_loud = Fact.RAISES in found.failure.facts
    for multiple in (each for each in (1, 2, 4, 8, 16, 32, 64) if example % each == 0):
        rest = [each for each in bad if each % multiple == 0]
        low = max(rest, default=-1) + 1
        if low <= (min(example, _LEAST_SIZE) if is_loud else int(multiple > 1)):
            return Extent(low=low, multiple_of=multiple)
    return None
