"""The `state` check: one call must not notice another."""

from collections.abc import Iterator

from conformance.checks.defects import Defect, Scenario, subject
from conformance.checks.rig import Rig
from conformance.checks.values import Problem
from conformance.declaration.draw import OutsideDomain
from conformance.errors import one_line
from conformance.execution.isolation import seed_generators
from conformance.execution.observation import (
    Observation,
    place_cotangents,
    place_inputs,
    same_values,
    tensors_of,
)
from conformance.execution.program import Answer, Gradients, Run
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe
from conformance.oracles.allowance import parts


def other_case(case: Case) -> Case:
    """The same call with other values, for running in between."""
    outline = case.outline
    choices = {k: v for k, v in case.recipe.choices.items() if k != "call"}
    recipe = Recipe(case.recipe.seed ^ 1, choices)
    try:
        other = build_case(outline.operator, recipe, outline.draw.dtype, outline.draw.device)
    except OutsideDomain:
        return case
    shapes = [{name: each.shape for name, each in one.inputs.items()} for one in (case, other)]
    return other if shapes[0] == shapes[1] else case


def check_state(rig: Rig, case: Case, seen: Observation, problem: Problem) -> Iterator[Defect]:
    """Forward A, forward B, backward A, backward B, backward A: A's answers must not notice."""
    kernel, other = rig.kernel(case), other_case(case)
    if rig.vets_on_cpu:
        try:
            rig.vet(other)
        except Exception:
            other = case
    first = Run(kernel, tensors_of(place_inputs(case)), case.wrt)
    between = {
        name: first.arguments[name] if slot.role != "argument" else other.inputs[name].clone()
        for name, slot in case.outline.slots.items()
    }
    second = Run(kernel, between, case.wrt)

    def backward(run: Run, factor: int, retain: bool) -> Gradients:
        scaled = {
            name: each if factor == 1 else each * factor for name, each in seen.cotangents.items()
        }
        return run.backward(tensors_of(place_cotangents(case, scaled)), retain)

    def differences(answer: Answer, scenario: Scenario, circumstance: str) -> list[Defect]:
        defects = []
        expected = parts(Answer(seen.answer.outputs, dict(problem.filled(seen.answer))))
        for (part, name), got in parts(
            Answer(answer.outputs, dict(problem.filled(answer)))
        ).items():
            if same_values(got, expected[part, name]):
                continue
            comparison = problem.compare(part, name, got, expected[part, name])
            if not comparison.is_wrong:
                rig.note("Results differ from run to run, within the rounding allowance.")
                continue
            mismatch = problem.mismatch(part, name, got.clone(), comparison, expected[part, name])
            mismatch.expected = {"undisturbed": expected[part, name][mismatch.index].item()}
            claim = f"{subject(part, name)} {circumstance}"
            defects.append(Defect("state", name, claim, scenario, mismatch=mismatch))
        return defects

    steps: list[tuple[Answer, Scenario, str]] = []
    with kernel.installed(first.arguments):
        try:
            outputs = {name: output.detach() for name, output in first.forward().items()}
            steps.append((_copy(Answer(outputs, {})), "twice", "changes from one call to the next"))
            seed_generators(case.recipe.seed ^ 1, rig.trial.device)
            second.forward()
            if all(case.outline.slots[name].role == "argument" for name in seen.aliases):
                steps.append((_copy(Answer(outputs, {})), "overwritten", _OVERWRITTEN))
            gradients = backward(first, 1, retain=True)
            steps.append((_copy(Answer({}, gradients)), "interleaved", _INTERLEAVED))
            if all(second.outputs[k].shape == v.shape for k, v in seen.cotangents.items()):
                backward(second, -2, retain=False)
            steps.append((_copy(Answer({}, gradients)), "overwritten", _OVERWRITTEN))
            steps.append((Answer({}, backward(first, 1, retain=False)), "twice", _TWICE))
        except Exception as error:
            rig.note(f"Repeated or interleaved calls are refused: {one_line(error)}")
    for step in steps:
        if defects := differences(*step):
            yield from defects
            return


_OVERWRITTEN = "is overwritten by a later call"
_INTERLEAVED = "changes if another forward runs before the backward"
_TWICE = "changes in a second backward through the same graph"


def _copy(answer: Answer) -> Answer:
    return Answer(
        {name: each.clone() for name, each in answer.outputs.items()},
        {name: None if each is None else each.clone() for name, each in answer.gradients.items()},
    )
