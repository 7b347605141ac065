"""`state`: one call must not notice another."""

from collections.abc import Iterator
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failure, Symptom, result_of, subject
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import EXAMPLE, OutsideDomain
from conformance.execution.function import Answer, Pullback, require_outputs, snapshot
from conformance.execution.observation import (
    place_cotangents,
    place_inputs,
    same_values,
    tensors_of,
)
from conformance.facts import Fact
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe
from conformance.oracles.mismatch import parts
from conformance.trees import Tensors

_OVERWRITTEN = Symptom.OVERWRITTEN, "is overwritten by a later call"
Step = tuple[Answer, Symptom, str]  # what the first call had given, and what came before that


def run(evaluation: Evaluation) -> CaseResult:
    steps, failures = list(_very_first(evaluation)), []
    try:
        if evaluation.options.state and evaluation.can_repeat:
            steps.extend(_interleave(evaluation))
    except Raised as raised:
        claim = "A repeated call raises"
        failures.append(Failure("state", "", claim, facts=Fact.REPEAT_RAISES, raised=raised))
    changes = next(filter(None, (list(_changes(evaluation, *step)) for step in steps)), [])
    return result_of(failures + [each for each in changes if each.target not in evaluation.wrong])


def other_case(case: Case, number: int = 1) -> Case:
    """The same call with other values, for running in between."""
    call = case.call
    recipe = Recipe(case.recipe.seed ^ number, case.recipe.choices).without(*EXAMPLE)
    try:
        other = build_case(call.operator, recipe, call.draw.dtype, call.draw.device)
    except OutsideDomain:
        return case
    shapes = [{name: each.shape for name, each in one.inputs.items()} for one in (case, other)]
    # Options may describe a pinned tensor, as the longest length does the offsets.
    pinned = {k: v for k, v in case.inputs.items() if call.slots[k].spec.pinned}
    return replace(other, inputs=other.inputs | pinned) if shapes[0] == shapes[1] else case


def _very_first(evaluation: Evaluation) -> Iterator[Step]:
    """Yield what the kernel's very first call gave, if this case is that call again."""
    context, first = evaluation.context, evaluation.context.first_answer
    if first and evaluation.is_first and Fact.EXAMPLE in evaluation.facts:
        outputs = evaluation.seen.answer.outputs
        is_alike = all(same_values(outputs.get(k), v) for k, v in first.outputs.items())
        if is_alike or not context.is_random:
            # Beside a jump the case has other cotangents by now.
            first = Answer(first.outputs, {}) if evaluation.avoids_jumps else first
            yield first, Symptom.TWICE, "differs on the very first call"


def _interleave(evaluation: Evaluation) -> Iterator[Step]:
    """Forward A, forward B, backward A, backward B, backward A."""
    context, case, filled = evaluation.context, evaluation.case, evaluation.problem.filled
    kernel, other, slots = context.kernel(case), other_case(case), case.call.slots

    def backward(pullback: Pullback, factor: int, retain: bool) -> Tensors:
        scaled = {k: v if factor == 1 else v * factor for k, v in case.cotangents.items()}
        return filled(Answer({}, pullback(tensors_of(place_cotangents(case, scaled)), retain)))

    outputs, first = kernel.vjp(tensors_of(place_inputs(case)), case.wrt)
    require_outputs(outputs, evaluation.seen.answer.outputs)
    yield Answer(snapshot(outputs), {}), Symptom.TWICE, "changes from one call to the next"
    shared = first.arguments | first.sources
    between = {
        name: other.inputs[name].clone() if slot.role == "argument" else shared[name]
        for name, slot in slots.items()
    }
    others, second = kernel.vjp(between, case.wrt, seed=case.recipe.seed ^ 1)
    if all(slots[name].role == "argument" for name in evaluation.seen.aliases):
        yield Answer(snapshot(outputs), {}), *_OVERWRITTEN
    gradients = backward(first, 1, retain=True)
    circumstance = "changes if another forward runs before the backward"
    yield Answer({}, {**snapshot(gradients)}), Symptom.INTERLEAVED, circumstance
    if all(k in others and others[k].shape == v.shape for k, v in case.cotangents.items()):
        backward(second, -2, retain=False)
    yield Answer({}, {**snapshot(gradients)}), *_OVERWRITTEN
    circumstance = "changes in a second backward through the same graph"
    yield Answer({}, {**backward(first, 1, retain=False)}), Symptom.TWICE, circumstance


def _changes(
    evaluation: Evaluation, answer: Answer, symptom: Symptom, circumstance: str
) -> Iterator[Failure]:
    seen, problem = evaluation.seen, evaluation.problem
    undisturbed = parts(Answer(seen.answer.outputs, {**problem.filled(seen.answer)}))
    overwrites = not seen.case.inputs.keys().isdisjoint(seen.written_in_backward)
    facts = Fact.of(
        WAIVED_OVERWRITE=overwrites and "mutation" in evaluation.context.allow,
        ASKED_TO_OVERWRITE=overwrites and seen.case.call.asks_to_overwrite,
    )
    for key, got in parts(answer).items():
        expected = undisturbed.get(key)
        if expected is None or expected.shape != got.shape or same_values(got, expected):
            continue
        comparison = problem.compare(key, got, expected)
        if not comparison.is_wrong:
            evaluation.note("Results differ from run to run, within the rounding allowance.")
            continue
        mismatch = problem.mismatch(key, got.clone(), expected, comparison)
        mismatch = replace(mismatch, expected={"undisturbed": expected[mismatch.index].item()})
        claim = f"{subject(key)} {circumstance}"
        yield Failure("state", key[1], claim, symptom, facts=facts, mismatch=mismatch)
