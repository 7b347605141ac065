"""The cases that ask more than the example does: other signs, further gradients and autocast."""

from collections.abc import Sequence
from itertools import product

import torch

from conformance.checks.case_result import Failure
from conformance.checks.context import Context
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Kind
from conformance.declaration.specs import Floats, Positive
from conformance.devices import kind_of
from conformance.facts import Fact
from conformance.generator import axes, floats
from conformance.generator.recipe import Choices
from conformance.plan.budget import TryCase
from conformance.plan.extents import SearchSpace
from conformance.plan.fixed_pass import FixedPass
from conformance.plan.plain_case import has_gradient

_MOST_ALONE = 6  # inputs that each get cases of their own
_MOST_UNDER_AUTOCAST = 4  # beside the plain case


def try_other_signs(try_case: TryCase, fixed: FixedPass) -> None:
    """Try negative values where the example has none: in all inputs, and in each."""
    signed = [axis.name for axis in fixed.axes.values() if floats.EITHER_SIGN in axis.others]
    for name in signed[::-1][:_MOST_ALONE]:
        for pattern in floats.SIGNED_PATTERNS:
            evaluation = try_case({name: pattern})
            if evaluation is None or not evaluation.is_clean:
                break


def try_around_bounds(
    try_case: TryCase, fixed: FixedPass, plain: Evaluation, bounds: Sequence[float]
) -> None:
    """Try cases in which one input has values on both sides of a bound."""
    slots = [
        slot
        for slot in plain.case.call.slots.values()
        if isinstance(slot.spec, Floats) and axes.values_axis(slot.name) in fixed.axes
    ]
    for bound, slot in product(bounds, slots[:_MOST_ALONE]):
        axis, pattern = axes.values_axis(slot.name), floats.around(bound)
        try_case({axis: pattern})
        if isinstance(slot.spec, Positive):
            try_case({axis: f"{pattern}, {floats.EITHER_SIGN}"})


def unmarked_inputs(space: SearchSpace, plain: Evaluation) -> Choices:
    """Return the choices that ask for the gradients of inputs that the example leaves unmarked."""
    runner, operator, marked = space.runner, space.runner.context.operator, dict[str, str]()
    if not operator.order:
        return {}
    for name in plain.case.inputs:
        role = plain.case.call.draw.axes.get(axes.role_axis(name))
        if role is None or role.plain != axes.CONSTANT or name in plain.seen.written_in_forward:
            continue
        if operator.surrogate:  # its gradient would pass through the same surrogate
            unreached = f"the gradient of `{name}`, which the example leaves unmarked"
            runner.log.unreached.append(unreached)
            continue
        asked = runner.watch(space.plain.choosing({role.name: axes.VARIABLE}))
        is_given = asked is not None and has_gradient(asked, name)
        if is_given or not runner.excuses(Failure("gradient", name, "", facts=Fact.UNMARKED)):
            marked[role.name] = axes.VARIABLE
    return marked


def try_under_autocast(try_case: TryCase, fixed: FixedPass, context: Context) -> None:
    """Try a few cases under autocast, unless the modes have been chosen."""
    discovered = context.operator.discovered
    if context.asked_modes is not None or discovered.recorded or discovered.adapters:
        return
    is_cast = context.dtype in (torch.float32, torch.bfloat16)
    if not (is_cast and torch.amp.is_autocast_available(kind_of(context.device))):
        return
    plain = try_case({axes.MODE: "autocast"})
    if plain and plain.is_clean and plain.modes:
        for axis in fixed.of_kind(Kind.OPTION, Kind.SUBSET)[:_MOST_UNDER_AUTOCAST]:
            try_case({axis.name: axis.others[0], axes.MODE: "autocast"})
