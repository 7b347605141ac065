"""What an example leaves unsaid about its values, learnt by trying."""

import torch

from conformance.boundary import Raised
from conformance.facts import Fact
from conformance.generator.axes import CONSTANT, POINTWISE, role_axis, values_axis
from conformance.generator.floats import EXAMPLE_RANGE, EXAMPLE_ROWS
from conformance.generator.recipe import Choices, Recipe
from conformance.judging.case_result import Failure
from conformance.judging.evaluation import Evaluation
from conformance.search.case_runner import CaseRunner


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

    Elsewhere, a reference that happens to broadcast says nothing of what the kernel should take.
    """
    if plain is None or not plain.is_compared or POINTWISE not in plain.case.call.draw.axes:
        return {}
    problem, (inputs, cotangents, wrt) = plain.problem, plain.problem.point
    if len(cotangents) != 1 or (output := next(iter(cotangents.values()))).numel() < 2:
        return {}
    for position in (0, output.numel() // 2, -1):
        one_hot = torch.zeros_like(output)
        one_hot.view(-1)[position] = 1
        try:
            answer = problem.oracle.answer(inputs, dict.fromkeys(cotangents, one_hot), wrt)
        except Raised:
            return {}
        if any(each.count_nonzero() > 1 for each in problem.filled(answer).values()):
            return {}
    shapes = [each.shape for each in inputs.values()]
    fits = all(
        n in (1, m)
        for shape in shapes
        for n, m in zip(shape[::-1], output.shape[::-1], strict=False)
    )
    return {POINTWISE: repr(True)} if fits else {}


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
