"""The `contract` check: views, in-place variants, freed inputs and what a backward returns."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from conformance.checks.defects import Defect
from conformance.checks.rig import Rig
from conformance.checks.values import Problem
from conformance.declaration.operator import Contract
from conformance.execution.observation import (
    KernelRaised,
    Observation,
    observe,
    place_inputs,
    tensors_of,
)
from conformance.execution.program import Program, floating
from conformance.generator.case import Case
from conformance.generator.layouts import SELF_OVERLAPPING


def holds(promise: bool | None | Callable[..., Any], case: Case) -> bool | None:
    """A promise's value for this call. A predicate sees the tensors as the kernel gets them."""
    if not callable(promise):
        return promise
    found = promise(**case.outline.arguments(tensors_of(place_inputs(case))))
    return None if found is None else bool(found)


def breach(target: str, claim: str) -> Defect:
    return Defect("contract", target, claim, "contract")


def check_contract(rig: Rig, case: Case, seen: Observation, problem: Problem) -> Iterator[Defect]:
    contract = rig.operator.contract
    if contract is None:
        if seen.raw.repaired and not case.is_guess:
            rig.note(f"Autograd silently repairs a gradient: {seen.raw.repaired[0]}.")
        return
    yield from (breach("backward", text) for text in [*seen.raw.repaired, *seen.raw.unneeded][:1])
    if not holds(contract.differentiable, case) and seen.tracked:
        yield breach(seen.tracked[0], f"`{seen.tracked[0]}` takes a gradient, against its contract")
    first = next(iter(case.inputs), None)
    if first is None:
        return
    if contract.in_place is not rig.operator.implementation:
        yield from _check_view(contract, case, seen, first)
    if contract.in_place:
        yield from _check_in_place(contract.in_place, case, seen, problem, first)
    yield from _check_freeing(contract, case, seen, first)
    for name in contract.column_major:
        gradient = seen.answer.gradients.get(name)
        if gradient is not None and gradient.ndim == 2 and min(gradient.shape) > 1:
            column_major = (1, len(gradient))
            if case.layouts[name].strides == column_major != gradient.stride():
                yield breach(name, f"`{name}` is column-major, but its gradient is not")


def _check_view(contract: Contract, case: Case, seen: Observation, first: str) -> Iterator[Defect]:
    is_view = holds(contract.view, case)
    for name, output in seen.answer.outputs.items():
        shares = name in seen.aliases.get(first, ())
        if is_view is not None and output.numel() and shares != is_view:
            should = "should" if is_view else "should not"
            yield breach(name, f"`{name}` {should} share the storage of `{first}`")
            return


def _check_in_place(
    variant: Callable[..., Any], case: Case, seen: Observation, problem: Problem, first: str
) -> Iterator[Defect]:
    places = list(case.outline.slot_of.values())
    if variant is not case.outline.operator.implementation:
        if case.layouts[first].name in SELF_OVERLAPPING or places.count(first) > 1:
            return
        plain = seen
        try:
            seen = observe(Program(variant, case.outline), case)
        except KernelRaised as raised:
            if all(
                each.shape == case.inputs[first].shape for each in plain.answer.outputs.values()
            ):
                yield breach(first, f"In the in-place variant, {raised}")
            return
        shapes = [[each.shape for each in run.answer.outputs.values()] for run in (seen, plain)]
        if (
            shapes[0] != shapes[1]
            or problem.judge_outputs(seen.answer.outputs).mismatches
            or problem.judge_gradients(seen.answer, case.wrt).mismatches
        ):
            yield breach(first, "The in-place variant answers differently from the plain one")
        others = set(seen.written_in_forward + seen.written_in_backward) - {first}
        for name in sorted(others) + seen.written_around:
            yield breach(name, f"The in-place variant writes to or around `{name}`")
    if first not in seen.returned:
        yield breach(first, f"The in-place variant must return `{first}`, with its version bumped")


def _check_freeing(
    contract: Contract, case: Case, seen: Observation, first: str
) -> Iterator[Defect]:
    original = case.inputs[first]
    if not original.numel():
        return
    should_free = bool(holds(contract.frees_input, case))
    if should_free != (first in seen.freed):
        yield breach(
            first, f"The storage of `{first}` should {'' if should_free else 'not '}be freed"
        )
    elif should_free and seen.tracked:
        refilled = seen.arguments[first].detach()
        if not refilled.untyped_storage().nbytes():
            yield breach(first, f"The backward does not refill `{first}`")
        elif original.dtype == torch.float64:
            # Rebuilding amplifies rounding without bound, but not to half of float64's digits.
            sizes = [each.abs().max() for each in floating(seen.answer.outputs).values()]
            if (refilled - original).abs().max() > 2**-16 * max([original.abs().max(), *sizes]):
                yield breach(first, f"The backward refills `{first}` with other values")
