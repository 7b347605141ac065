"""What an example leaves unsaid about its values, learnt by trying."""

import torch

from conformance.checks.record import Examination
from conformance.declaration.draw import ASSUMPTION
from conformance.generator.axes import values_axis
from conformance.generator.floats import EXAMPLE_RANGE, EXAMPLE_ROWS
from conformance.generator.recipe import Choices, Recipe
from conformance.search.bench import Bench

CONSTANT = "constant"
POINTWISE = "pointwise"


def role_axis(name: str) -> str:
    return f"role of {name}"


def constant_inputs(bench: Bench, example: Examination) -> Choices:
    """Inputs that look like tables or targets, and to which the kernel gives no gradient."""
    draw, seen = example.case.outline.draw, example.seen
    choices = {}
    for name, gradient in seen.answer.gradients.items() if seen else ():
        axis = draw.axes.get(role_axis(name))
        if gradient is None and axis and axis.kind == ASSUMPTION:
            choices[axis.name] = CONSTANT
            bench.rig.note(
                f"`{name}` gets no gradient and looks like a table or a target, so it is taken "
                f"to be constant by design. Set `requires_grad` on it to have it checked."
            )
    return choices


def pointwise(plain: Examination | None) -> Choices:
    """Inputs are made to broadcast only where one output entry reads one entry of each.

    Elsewhere, a reference that happens to broadcast says nothing of what the kernel should take.
    """
    if plain is None or plain.problem is None or POINTWISE not in plain.case.outline.draw.axes:
        return {}
    problem = plain.problem
    if (
        len(problem.cotangents) != 1
        or (output := next(iter(problem.cotangents.values()))).numel() < 2
    ):
        return {}
    for position in (0, output.numel() // 2, -1):
        one_hot = torch.zeros_like(output)
        one_hot.view(-1)[position] = 1
        answer = problem.oracle.answer(
            problem.inputs, dict.fromkeys(problem.cotangents, one_hot), problem.wrt
        )
        if any(each.count_nonzero() > 1 for each in problem.filled(answer).values()):
            return {}
    shapes = [each.shape for each in problem.inputs.values()]
    fits = all(
        n in (1, m)
        for shape in shapes
        for n, m in zip(shape[::-1], output.shape[::-1], strict=False)
    )
    return {POINTWISE: repr(True)} if fits else {}


def _may_be_a_table(example: torch.Tensor) -> bool:
    """Ones or zeros are no structure. They are what hides a forgotten factor."""
    return example.is_floating_point() and bool((example != example.flatten()[:1]).any())


def value_limits(bench: Bench, base: Recipe, plain: Examination | None) -> Choices:
    """The least that must be kept of the example's values for a generated call to work.

    A refusal may be down to any input. A wrong answer is excused only by a constant one, such as
    a table whose structure the kernel relies on.
    """
    if plain is None or plain.is_clean:
        return {}
    slots = [
        slot
        for slot in plain.case.outline.slots.values()
        if slot.spec.example is not None and not slot.spec.pinned
        if plain.refusal or (not slot.is_differentiable and _may_be_a_table(slot.spec.example))
    ]

    def works(choices: Choices) -> bool:
        found = bench.attempt(base.choosing(choices))
        return found is not None and found.is_clean

    for pattern in (EXAMPLE_RANGE, EXAMPLE_ROWS) if plain.refusal else (EXAMPLE_ROWS,):
        choices = {values_axis(slot.name): pattern for slot in slots}
        if choices and works(choices):
            for name in list(choices):
                fewer = {k: v for k, v in choices.items() if k != name}
                if fewer and works(fewer):
                    choices = fewer
            kept = ", ".join(f"`{name.removeprefix(values_axis(''))}`" for name in choices)
            bench.rig.note(f"Other values do not suit {kept}, so the values stay {pattern}.")
            return choices
    return {}
