"""The checks that call the kernel again: beside other calls, on leaves, and with no graph."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure, Symptom, failure_of
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation, departure, filled_parts
from conformance.declaration.draw import EXAMPLE, Guess, OutsideDomain
from conformance.declaration.specs import Mask
from conformance.execution.function import (
    Answer,
    Function,
    Pullback,
    require_outputs,
    same_values,
    snapshot,
)
from conformance.execution.observation import (
    place_cotangents,
    place_inputs,
    rerun,
)
from conformance.facts import Fact
from conformance.generator.axes import values_axis
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe
from conformance.oracles.allowance import as_wide_float
from conformance.oracles.comparison import Comparison
from conformance.oracles.consistency import has_coincidences
from conformance.oracles.differences import finite_sizes
from conformance.oracles.mismatch import Key, Mismatch
from conformance.oracles.problem import Problem
from conformance.trees import Tensors

_ROUNDS_AT_A_KINK = 8
_WIDE_REPEATS = 64  # runs, among which a fault that shows now and then is to show again
_OVERWRITTEN = "is overwritten by a later call"
_TWICE = "The backward both writes its `.grad` and returns the gradient, so it is counted twice."
_RIGHT_IF_TRACKED = "When every input requires a gradient, it is right."


# Some results of a call as they stood at one moment, and what is said of one that has changed.
Repeat = tuple[Answer, str]


def check_state(evaluation: Evaluation) -> Iterator[Failure]:
    """Repeat and interleave the call, and yield the failures of the first repeat that differs."""
    repeats = list(_very_first_call(evaluation))
    try:
        for _ in range(_rounds(evaluation)):
            repeats.extend(_interleave(evaluation))  # those before a raise are kept
    except Raised as raised:
        claim = "A repeated call raises"
        yield Failure("state", "", claim, facts=Fact.REPEAT_RAISES, raised=raised)
    for answer, predicate in repeats:
        if changes := list(_changes(evaluation, answer, predicate)):
            yield from (change for change in changes if change.target not in evaluation.wrong)
            return


def _rounds(evaluation: Evaluation) -> int:
    """Return how many times the call is to be interleaved with another."""
    if not evaluation.can_repeat:
        return 0
    # A gradient that is wrong now and then differs from its own neighbours', as at a kink. But a
    # point with no zeros and no ties is seldom on a kink.
    seems_kinked = Fact.KINK in evaluation.excused and evaluation.problem.is_own
    if seems_kinked and not has_coincidences(evaluation.case.inputs):
        return _ROUNDS_AT_A_KINK
    return 1 if evaluation.options.state else 0


def other_case(case: Case, number: int = 1) -> Case:
    """Return the same call with other values, or the case itself if its shapes would change."""
    call = case.call
    recipe = Recipe(case.recipe.seed ^ number, case.recipe.choices).without(*EXAMPLE)
    try:
        other = build_case(call.operator, recipe, call.draw.dtype, call.draw.device)
    except OutsideDomain:
        return case
    if shapes_of(other.inputs) != shapes_of(case.inputs):
        return case
    # Options may describe a pinned tensor, as the longest length does the offsets.
    pinned = {name: tensor for name, tensor in case.inputs.items() if call.slots[name].spec.pinned}
    return replace(other, inputs=other.inputs | pinned)


def shapes_of(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _very_first_call(evaluation: Evaluation) -> Iterator[Repeat]:
    """Yield what the kernel's very first call gave, if this case is that call again."""
    context, first = evaluation.context, evaluation.context.first_answer
    if not (first and evaluation.is_first and evaluation.is_example):
        return
    outputs = evaluation.seen.answer.outputs
    is_alike = all(same_values(outputs.get(name), first.outputs[name]) for name in first.outputs)
    if is_alike or not context.traits.is_random:
        # Beside a jump the case has other cotangents by now.
        gradients = {} if evaluation.avoids_jumps else first.gradients
        yield Answer(first.outputs, gradients), "differs on the very first call"


def _interleave(evaluation: Evaluation) -> Iterator[Repeat]:
    """Run forward A, forward B, backward A, backward B and backward A, and yield A's results."""
    case, kernel, slots = evaluation.case, evaluation.kernel(), evaluation.case.call.slots
    other = other_case(case)

    def backward(pullback: Pullback, cotangents: Tensors, retain: bool) -> Tensors:
        gradients = pullback(place_cotangents(case, cotangents), retain)
        return evaluation.problem.filled(Answer({}, gradients))

    outputs_a, pullback_a = kernel.vjp(place_inputs(case), case.wrt)
    require_outputs(outputs_a, evaluation.seen.answer.outputs)
    yield Answer(snapshot(outputs_a), {}), "changes from one call to the next"

    held = pullback_a.arguments | pullback_a.sources  # B has A's very parameters and buffers
    inputs_b = {
        name: other.inputs[name].clone() if slot.role == "argument" else held[name]
        for name, slot in slots.items()
    }
    outputs_b, pullback_b = kernel.vjp(inputs_b, case.wrt, seed=case.recipe.seed ^ 1)
    if all(slots[name].role == "argument" for name in evaluation.seen.aliases):
        yield Answer(snapshot(outputs_a), {}), _OVERWRITTEN

    gradients_a = backward(pullback_a, case.cotangents, retain=True)
    predicate = "changes if another forward runs before the backward"
    yield Answer({}, {**snapshot(gradients_a)}), predicate

    if shapes_of(case.cotangents).items() <= shapes_of(outputs_b).items():
        cotangents_b = {name: -2 * cotangent for name, cotangent in case.cotangents.items()}
        backward(pullback_b, cotangents_b, retain=False)
    yield Answer({}, {**snapshot(gradients_a)}), _OVERWRITTEN

    again = backward(pullback_a, case.cotangents, retain=False)
    yield Answer({}, {**again}), "changes in a second backward through the same graph"


def _changes(evaluation: Evaluation, repeat: Answer, predicate: str) -> Iterator[Failure]:
    """Yield a failure for each result of a repeat that is not what the judged run gave."""
    seen, problem = evaluation.seen, evaluation.problem
    undisturbed = filled_parts(problem, seen.answer)
    for key, got in filled_parts(problem, repeat).items():
        expected = undisturbed.get(key)
        if expected is None or expected.shape != got.shape or same_values(got, expected):
            continue
        comparison = problem.compare(key, got, expected)
        if problem.is_own and not comparison.is_wrong:
            comparison = _without_samples(problem, key, got, expected) or comparison
        mismatch = departure(problem, key, got.clone(), expected, "undisturbed", comparison)
        if mismatch is None:
            evaluation.note("Results differ from run to run, within the rounding allowance.")
            continue
        overwrites = not seen.case.inputs.keys().isdisjoint(seen.written_in_backward)
        facts = Fact.of(
            WAIVED_OVERWRITE=overwrites and "mutation" in evaluation.context.allow,
            ASKED_TO_OVERWRITE=overwrites and seen.case.call.asks_to_overwrite,
        )
        yield failure_of("state", mismatch, predicate).having(facts)


def _without_samples(
    problem: Problem, key: Key, got: torch.Tensor, expected: torch.Tensor
) -> Comparison | None:
    """Return a failed comparison of two runs of one call, if rounding cannot be why they differ.

    With no reference, the rounding samples are runs of the kernel, so a result that is wrong now
    and then widens its own allowance. A varying order of sums leaves half of the digits alone,
    or else leaves the wide run alone.
    """
    peak, errors = finite_sizes(expected).max().item(), finite_sizes(as_wide_float(got) - expected)
    allowed = problem.arithmetic.roundoff**0.5 * peak + problem.allowance.around_zero(key)
    if not errors.max() > allowed > 0:
        return None
    first = as_wide_float(filled_parts(problem, problem.truth)[key])
    for _ in range(_WIDE_REPEATS):
        again = filled_parts(problem, problem.model.answer(*problem.point))[key]
        if finite_sizes(first - again).max() > allowed:
            shares = errors / allowed
            limits = torch.full_like(shares, allowed)
            return Comparison(shares.max().item(), True, allowed=limits, shares=shares)
    return None


def check_leaves(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a failure for each argument whose `.grad` the backward both writes and returns.

    Arguments are usually not leaves, and there such a write reaches nothing. On a leaf it counts.
    """
    context, case = evaluation.context, evaluation.case
    written = evaluation.seen.written_gradients.intersection(evaluation.names)
    names = sorted(name for name in written if case.call.slots[name].role == "argument")
    is_due = evaluation.options.state and evaluation.can_repeat and evaluation.is_sound
    if context.style.leaves or not (names and is_due):
        return
    with suppress(Raised):  # a kernel that works in place refuses leaves
        answer = rerun(context.with_style(leaves=True).kernel(case), case)
        for mismatch in evaluation.problem.assess_gradients(answer, names).wrong:
            predicate = "is wrong if that is a leaf"
            yield failure_of("gradient", mismatch, predicate, Symptom.VALUE, _TWICE)


def check_without_gradients(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a failure for each output that is wrong if no input requires a gradient."""
    context, case = evaluation.context, evaluation.case
    if not _is_inference_due(evaluation):
        return
    if any(name.startswith(values_axis("")) for name in case.effective):
        return  # the two paths are two formulas, which may part at a zero or at a tie
    wrong = _wrong_outputs(evaluation, context.with_style(needs_graph=False).kernel(case))
    if wrong and context.operator.framework and _wrong_outputs(evaluation, context.reference(case)):
        return  # the reference makes the same distinction
    # A mask of our own making may hide a whole row, for which one path defines no value.
    has_mask = any(isinstance(slot.spec, Mask) for slot in case.call.slots.values())
    has_our_mask = Guess.INVENTED in case.call.guesses or (has_mask and not evaluation.is_example)
    for mismatch in wrong:
        is_undefined = has_our_mask and not mismatch.is_finite
        state = "not finite" if is_undefined else "wrong"
        predicate = f"is {state} if no input requires a gradient"
        failure = failure_of("subset", mismatch, predicate, detail=_RIGHT_IF_TRACKED)
        yield failure.having(Fact.of(NOT_FINITE=is_undefined))


def _is_inference_due(evaluation: Evaluation) -> bool:
    """Return whether the case is worth a forward in which no input requires a gradient.

    That path may agree on the example and go wrong at another size, so the cases that look for
    uninitialised memory at each size get it too.
    """
    context, case, options = evaluation.context, evaluation.case, evaluation.options
    discovered = context.operator.discovered
    # An adapter compares the two paths itself. An option that we have moved, such as `training`,
    # may turn on a path that differs by design.
    is_users_call = context.operator.example and not case.call.draw.guessed_options
    if not (context.style.needs_graph or (is_users_call and not discovered.adapters)):
        return False
    is_sampled = options.state or (options.poison and not discovered.is_interpreted)
    return is_sampled and bool(case.wrt) and evaluation.is_sound and evaluation.size <= MEDIUM


def _wrong_outputs(evaluation: Evaluation, function: Function) -> list[Mismatch]:
    """Return the outputs of a forward with no graph that are not the oracle's."""
    case, judged = evaluation.case, evaluation.seen.answer.outputs
    with suppress(Raised):  # a forward may insist on a gradient
        outputs = function(place_inputs(case))
        require_outputs(outputs, judged)
        others = {
            name: outputs[name] for name in judged if not same_values(outputs[name], judged[name])
        }
        return evaluation.problem.assess_outputs(others).wrong
    return []
