"""Learning the plain case: what an example leaves unsaid about its shapes and its values."""

from itertools import product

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
    NO_REPEATS,
    POINTWISE,
    VARIABLE,
    form_axis,
    meaning_axis,
    repeats_axis,
    role_axis,
    values_axis,
)
from conformance.generator.call import CallSpec
from conformance.generator.floats import EXAMPLE_RANGE, EXAMPLE_ROWS
from conformance.generator.recipe import Choices, Recipe
from conformance.oracles.problem import Problem
from conformance.plan.case_runner import CaseRunner, is_unguarded
from conformance.plan.extents import Extents, SearchSpace
from conformance.plan.learn_extents import Probes, constant_options, learn_rules, separate_extents


def learn_space(probes: Probes, assumed: Recipe, example: Evaluation | None) -> SearchSpace:
    """Return the cases to search. They are the domain's own, unless an example was compared."""
    runner = probes.runner
    plain = assumed = assumed.choosing(_meanings(runner.specify(assumed)))
    call = runner.specify(assumed)
    if call and example and example.is_compared:
        runner.element_limit = max(runner.element_limit, call.largest)
        assumed = assumed.choosing(constant_options(runner, call))
        assumed = assumed.choosing(_distinct_indices(runner, call, example))
        assumed = assumed.choosing(separate_extents(runner, runner.specify(assumed) or call))
        runner.plain_choices = assumed.choices
        extents = _extents_of(runner.specify(assumed))
        plain = learn_rules(probes, extents, assumed, example)
        evaluation = probes.run(plain)
        if evaluation and evaluation.refusal and (limits := _value_limits(probes, evaluation)):
            extents = Extents(extents.axes.values())
            plain = learn_rules(probes, extents, assumed.choosing(limits), example)
        elif evaluation:
            plain = plain.choosing(_broadcasting(evaluation))
        plain = plain.choosing(_optional_forms(runner, plain))
    else:
        extents = _extents_of(call)
    runner.plain_choices = plain.choices
    if call := runner.specify(plain):
        runner.element_limit = max(runner.profile.elements, 2 * call.largest)
    return SearchSpace(runner, extents, plain)


def _extents_of(call: CallSpec | None) -> Extents:
    return Extents(call.draw.axes.values() if call else [])


def _meanings(call: CallSpec | None) -> Choices:
    """Return the choices that give arguments the meanings which `is_read_as` offers."""
    axes = call.draw.axes.values() if call else ()
    return {axis.name: axis.others[0] for axis in axes if axis.name.startswith(meaning_axis(""))}


def _distinct_indices(runner: CaseRunner, call: CallSpec, example: Evaluation) -> Choices:
    """Return the choices that keep apart the indices at which a Triton forward stores.

    If those repeat, its programs race, and with no reference nothing says that the call is valid.
    A race in the backward alone is a fault, since the forward has given that call a meaning.
    """
    operator, launches = runner.context.operator, example.seen.triton
    may_race = launches.is_interpreted and is_unguarded(operator)
    if not may_race or operator.promised or launches.has_forward_hazard:
        return {}
    choices = {}
    for name in call.slots:
        if repeats_axis(name) in call.draw.axes:
            repeated = runner.watch(call.recipe.choosing({values_axis(name): "all equal"}))
            if repeated and repeated.seen.triton.has_forward_hazard:
                choices[repeats_axis(name)] = NO_REPEATS
                runner.log.allows(Fact.NOT_MADE | Fact.RAW, f"repeated indices in `{name}`")
    return choices


def constant_inputs(runner: CaseRunner, example: Evaluation) -> Choices:
    """Return the choices that make constants of the tables and masks which get no gradient."""
    gradients = example.seen.answer.gradients if example.has_run else {}
    return {
        role_axis(name): CONSTANT
        for name, gradient in gradients.items()
        if gradient is None and role_axis(name) in example.case.call.draw.axes
        if runner.excuses(Failure("gradient", name, "It is missing", facts=Fact.TABLE))
    }


def _value_limits(probes: Probes, refused: Evaluation) -> Choices:
    """Return the least that must be kept of the example's values for this case to be accepted."""
    plain, slots = refused.case.recipe, refused.case.call.slots.values()
    names = [slot.name for slot in slots if slot.spec.example is not None and not slot.spec.pinned]

    def limits(kept: list[str], pattern: str) -> Choices:
        return {values_axis(name): pattern for name in kept}

    for pattern in (EXAMPLE_RANGE, EXAMPLE_ROWS):
        if not (names and probes.accepted(plain.choosing(limits(names, pattern)))):
            continue
        kept = names
        for name in names:
            fewer = [other for other in kept if other != name]
            if fewer and probes.accepted(plain.choosing(limits(fewer, pattern))):
                kept = fewer
        listed = ", ".join(f"`{name}`" for name in kept)
        probes.runner.log.note(f"Other values do not suit {listed}, so the values stay {pattern}.")
        return limits(kept, pattern)
    return {}


def _broadcasting(plain: Evaluation) -> Choices:
    """Return the assumption under which inputs are made to broadcast, if any is.

    All axes may if one output entry reads one entry of each input. Elsewhere only batch axes do,
    and only if a reference can say what that means.
    """
    if not plain.is_compared or POINTWISE not in plain.case.call.draw.axes:
        return {}
    if any(slot.role == "parameter" for slot in plain.case.call.slots.values()):
        return {}  # an input that broadcasts would disagree with them
    if _is_pointwise(plain.problem):
        return {POINTWISE: repr(True)}
    has_batch = any(tensor.ndim > 2 for tensor in [*plain.case.inputs.values()][1:])
    return {POINTWISE: BATCH_AXES} if has_batch and plain.context.has_reference else {}


def _is_pointwise(problem: Problem) -> bool:
    """Return whether three entries of the one output each depend on one entry of each input."""
    inputs, cotangents, wrt = problem.point
    if len(cotangents) != 1 or (output := next(iter(cotangents.values()))).numel() < 2:
        return False
    for position in (0, output.numel() // 2, -1):
        one_hot = torch.zeros_like(output)
        one_hot.view(-1)[position] = 1
        try:
            answer = problem.oracle.answer(inputs, dict.fromkeys(cotangents, one_hot), wrt)
        except Raised:
            return False
        if any(gradient.count_nonzero() > 1 for gradient in problem.filled(answer).values()):
            return False
    return all(
        extent in (1, full)
        for tensor in inputs.values()
        for extent, full in zip(tensor.shape[::-1], output.shape[::-1], strict=False)
    )


def _optional_forms(runner: CaseRunner, plain: Recipe) -> Choices:
    """Return, for each optional tensor, the first shape that the kernel takes, and its role."""
    if (call := runner.specify(plain)) is None:
        return {}
    choices: dict[str, Label] = {}
    for axis in call.draw.axes.values():
        if not axis.name.startswith(form_axis("")):
            continue
        name = axis.name.removeprefix(form_axis(""))
        if Guess.INVENTED in runner.withheld:
            runner.log.allows(runner.context.facts | Fact.NOT_MADE, f"calls with `{name}`")
            continue
        for shape, role in product(axis.others, (VARIABLE, CONSTANT)):
            form = {axis.name: shape, role_axis(name): role}
            if _takes_optional(runner, plain.choosing(form), name):
                choices |= form
                if role == CONSTANT:
                    runner.excuses(Failure("gradient", name, "It is missing", facts=Fact.UNMARKED))
                break
        else:
            runner.log.unreached.append(f"`{name}`, for which no shape was found")
    return choices


def _takes_optional(runner: CaseRunner, recipe: Recipe, name: str) -> bool:
    """Return whether the kernel stays finite with that tensor, and gives it a gradient if asked."""
    if runner.clock.is_over() or (case := runner.build(recipe.choosing({name: GIVEN}))) is None:
        return False
    evaluation = runner.judge(case, CheckOptions(poison=False, state=False, differences=False))
    if not evaluation.has_run or (name in case.wrt and not has_gradient(evaluation, name)):
        return False
    return all(failure.mismatch.is_finite for failure in evaluation.failures if failure.mismatch)


def has_gradient(evaluation: Evaluation, name: str) -> bool:
    """Return whether the kernel gave this input a gradient. Zeros are a common way to give none."""
    gradient = evaluation.seen.answer.gradients.get(name)
    return gradient is not None and bool(gradient.any())
