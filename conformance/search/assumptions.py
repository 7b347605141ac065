"""What an example leaves unsaid about its values, learnt by trying."""

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import CheckOptions, Evaluation
from conformance.declaration.draw import Guess, Label
from conformance.facts import Fact
from conformance.generator.axes import (
    BATCH_AXES,
    CONSTANT,
    GIVEN,
    POINTWISE,
    VARIABLE,
    form_axis,
    role_axis,
    values_axis,
)
from conformance.generator.floats import EXAMPLE_RANGE, EXAMPLE_ROWS
from conformance.generator.recipe import Choices, Recipe
from conformance.search.case_runner import CaseRunner

_ROLES = (VARIABLE, CONSTANT)


def constant_inputs(runner: CaseRunner, example: Evaluation) -> Choices:
    """Rotation tables and masks to which the kernel gives no gradient."""
    gradients = example.seen.answer.gradients if example.has_run else {}
    return {
        role_axis(name): CONSTANT
        for name, gradient in gradients.items()
        if gradient is None and role_axis(name) in example.case.call.draw.axes
        if runner.excuses(Failure("gradient", name, "It is missing", facts=Fact.TABLE))
    }


def pointwise(plain: Evaluation | None) -> Choices:
    """Inputs are made to broadcast only where one output entry reads one entry of each.

    Elsewhere only batch axes do, and only if a reference can say what that means.
    """
    if plain is None or not plain.is_compared or POINTWISE not in plain.case.call.draw.axes:
        return {}
    if any(slot.role == "parameter" for slot in plain.case.call.slots.values()):
        return {}  # an input that broadcasts would disagree with them
    if _is_pointwise(plain):
        return {POINTWISE: repr(True)}
    has_batch = any(each.ndim > 2 for each in [*plain.case.inputs.values()][1:])
    return {POINTWISE: BATCH_AXES} if has_batch and plain.context.has_reference else {}


def _is_pointwise(plain: Evaluation) -> bool:
    problem, (inputs, cotangents, wrt) = plain.problem, plain.problem.point
    if len(cotangents) != 1 or (output := next(iter(cotangents.values()))).numel() < 2:
        return False
    for position in (0, output.numel() // 2, -1):
        one_hot = torch.zeros_like(output)
        one_hot.view(-1)[position] = 1
        try:
            answer = problem.oracle.answer(inputs, dict.fromkeys(cotangents, one_hot), wrt)
        except Raised:
            return False
        if any(each.count_nonzero() > 1 for each in problem.filled(answer).values()):
            return False
    shapes = [each.shape for each in inputs.values()]
    return all(
        n in (1, m)
        for shape in shapes
        for n, m in zip(shape[::-1], output.shape[::-1], strict=False)
    )


def optional_forms(runner: CaseRunner, base: Recipe) -> Choices:
    """For each optional tensor, the first shape that the kernel takes, and its role."""
    call, found = runner.specify(base), dict[str, Label]()
    for axis in call.draw.axes.values() if call else ():
        name = axis.name.removeprefix(form_axis(""))
        if name == axis.name:
            continue
        if Guess.INVENTED in runner.withheld:
            runner.log.allows(runner.context.facts | Fact.NOT_MADE, f"calls with `{name}`")
            continue
        forms = ({axis.name: each, role_axis(name): r} for each in axis.others for r in _ROLES)
        form = next((each for each in forms if _takes(runner, base.choosing(each), name)), None)
        if form is None:
            runner.log.unreached.append(f"`{name}`, for which no shape was found")
        elif form[role_axis(name)] == CONSTANT:
            runner.excuses(Failure("gradient", name, "It is missing", facts=Fact.UNMARKED))
        found |= form or {}
    return found


def _takes(runner: CaseRunner, recipe: Recipe, name: str) -> bool:
    case = None if runner.clock.is_over() else runner.build(recipe.choosing({name: GIVEN}))
    if case is None:
        return False
    evaluation = runner.judge(case, CheckOptions(poison=False, state=False, differences=False))
    is_finite = all(each.mismatch.is_finite for each in evaluation.failures if each.mismatch)
    if name in case.wrt and evaluation.has_run:
        gradient = evaluation.seen.answer.gradients[name]
        if gradient is None or not gradient.any():  # it is then tried as a constant
            return False
    return evaluation.has_run and is_finite


def value_limits(runner: CaseRunner, base: Recipe, plain: Evaluation | None) -> Choices:
    """The least that must be kept of the example's values for a generated call to be accepted."""
    if plain is None or not plain.refusal:
        return {}
    specs = {name: slot.spec for name, slot in plain.case.call.slots.items()}
    names = [name for name, spec in specs.items() if spec.example is not None and not spec.pinned]

    def works(choices: Choices) -> bool:
        found = runner.probe(base.choosing(choices))
        return found is not None and not found.refusal

    for pattern in (EXAMPLE_RANGE, EXAMPLE_ROWS):
        choices = {values_axis(name): pattern for name in names}
        if choices and works(choices):
            for name in list(choices):
                fewer = {k: v for k, v in choices.items() if k != name}
                if fewer and works(fewer):
                    choices = fewer
            kept = ", ".join(f"`{name.removeprefix(values_axis(''))}`" for name in choices)
            runner.log.note(f"Other values do not suit {kept}, so the values stay {pattern}.")
            return choices
    return {}
