"""The cases that ask more than the example does: other signs, further gradients and autocast."""

from collections.abc import Sequence

import torch

from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Kind
from conformance.declaration.specs import Floats, Positive
from conformance.devices import kind_of
from conformance.facts import Fact
from conformance.generator import axes, floats
from conformance.generator.recipe import Choices, Recipe
from conformance.search.case_runner import CaseRunner
from conformance.search.fixed_pass import FixedPass
from conformance.search.proposal import Proposal, Stream

_MOST_ALONE = 6  # inputs that each get cases of their own
_MOST_UNDER_AUTOCAST = 4  # beside the plain case


def other_signs(fixed: FixedPass) -> Stream[None]:
    """Yield cases with negative values where the example has none: in all inputs, and in each."""
    signed = [each.name for each in fixed.axes.values() if floats.EITHER_SIGN in each.others]
    for name in signed[::-1][:_MOST_ALONE]:
        for pattern in floats.SIGNED_PATTERNS:
            evaluation = yield Proposal({name: pattern})
            if evaluation is None or not evaluation.is_clean:
                break


def around_bounds(fixed: FixedPass, plain: Evaluation, bounds: Sequence[float]) -> Stream[None]:
    """Yield cases in which one input has values on both sides of a bound."""
    slots = [
        slot
        for slot in plain.case.call.slots.values()
        if isinstance(slot.spec, Floats) and axes.values_axis(slot.name) in fixed.axes
    ]
    for bound in bounds:
        for slot in slots[:_MOST_ALONE]:
            axis, pattern = axes.values_axis(slot.name), floats.around(bound)
            yield Proposal({axis: pattern})
            if isinstance(slot.spec, Positive):
                yield Proposal({axis: f"{pattern}, {floats.EITHER_SIGN}"})


def unmarked_inputs(
    runner: CaseRunner, base: Recipe, plain: Evaluation, variations: Sequence[Choices]
) -> Stream[None]:
    """Yield cases in which the inputs that the example leaves unmarked require a gradient too."""
    operator, draw, marked = runner.context.operator, plain.case.call.draw, dict[str, str]()
    for name in plain.case.inputs if operator.order else ():
        role = draw.axes.get(axes.role_axis(name))
        if role is None or role.plain != axes.CONSTANT or name in plain.seen.written_in_forward:
            continue
        if operator.surrogate:  # its gradient would pass through the same surrogate
            runner.log.unreached.append(
                f"the gradient of `{name}`, which the example leaves unmarked"
            )
            continue
        is_given = _gets_gradient(runner, base.choosing({role.name: axes.VARIABLE}), name)
        if is_given or not runner.excuses(Failure("gradient", name, "", facts=Fact.UNMARKED)):
            marked[role.name] = axes.VARIABLE
    for choices in [{}, *variations] if marked else ():
        yield Proposal({**choices, **marked})


def _gets_gradient(runner: CaseRunner, recipe: Recipe, name: str) -> bool:
    """Return whether the kernel gives one. Zeros are a common way to give none."""
    found = runner.watch(recipe)
    gradient = found.seen.answer.gradients.get(name) if found else None
    return gradient is not None and bool(gradient.any())


def under_autocast(runner: CaseRunner, fixed: FixedPass) -> Stream[None]:
    """Yield a few cases under autocast, unless the modes have been chosen."""
    context, operator = runner.context, runner.context.operator
    if (
        context.asked_modes is not None
        or operator.discovered.recorded
        or operator.discovered.adapters
    ):
        return
    is_cast = context.dtype in (torch.float32, torch.bfloat16)
    if not (is_cast and torch.amp.is_autocast_available(kind_of(context.device))):
        return
    chosen = (each for each in fixed.axes.values() if each.kind in (Kind.OPTION, Kind.SUBSET))
    variations = [{each.name: each.others[0]} for each in chosen][:_MOST_UNDER_AUTOCAST]
    for choices in [{}, *variations]:
        evaluation = yield Proposal({**choices, axes.MODE: "autocast"})
        if not choices and not (evaluation and evaluation.is_clean and evaluation.modes):
            return
