"""`contract`: views, in-place variants, freed inputs and what a backward returns."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from conformance.boundary import Stage, users_code
from conformance.checks.case_result import CaseResult, Failure, Symptom, result_of
from conformance.checks.evaluation import Evaluation
from conformance.declaration.operator import Contract
from conformance.execution.function import floating
from conformance.execution.observation import Observation, observe, place_inputs, tensors_of
from conformance.execution.torch_function import TorchFunction
from conformance.facts import Fact
from conformance.generator.case import Case
from conformance.generator.layouts import SELF_OVERLAPPING

# Rebuilding an input amplifies rounding without bound, but not to a third of float64's digits.
_REFILL_ERROR = 2**-16


def holds(promise: bool | None | Callable[..., Any], case: Case) -> bool | None:
    """A promise's value for this call. A predicate sees the tensors as the kernel gets them."""
    if not callable(promise):
        return promise
    arguments = case.call.arguments(tensors_of(place_inputs(case)))
    with users_code(Stage.DECLARATION):
        found = promise(**arguments)
        return None if found is None else bool(found)


def run(evaluation: Evaluation) -> CaseResult:
    contract, raw = evaluation.context.operator.contract, evaluation.seen.raw
    failures = [
        Failure("contract", "backward", str(each), Symptom.BAD_RETURN, facts=Fact.REPAIRED)
        for each in [*raw.repaired, *(raw.unneeded if contract else [])][:1]
    ]
    if contract:
        failures += [Failure("contract", *each) for each in _breaches(contract, evaluation)]
    return result_of(failures)


Breach = tuple[str, str, Symptom]  # with its target and its claim


def _breaches(contract: Contract, evaluation: Evaluation) -> Iterator[Breach]:
    case, seen = evaluation.case, evaluation.seen
    if not holds(contract.differentiable, case) and seen.tracked:
        name = seen.tracked[0]
        yield name, f"`{name}` takes a gradient, against its contract", Symptom.TRACKED
    first = next(iter(case.inputs), None)
    if first is None:
        return
    if contract.in_place is not case.call.operator.implementation:
        yield from _of_view(contract, seen, first)
    if contract.in_place:
        yield from _of_variant(contract.in_place, evaluation, first)
    if case.inputs[first].numel():
        yield from _of_freeing(contract, seen, first)
    for name in contract.column_major:
        gradient = seen.answer.gradients.get(name)
        if gradient is not None and gradient.ndim == 2 and min(gradient.shape) > 1:
            if case.layouts[name].strides == (1, len(gradient)) != gradient.stride():
                claim = f"`{name}` is column-major, but its gradient is not"
                yield name, claim, Symptom.COLUMN_MAJOR


def _of_view(contract: Contract, seen: Observation, first: str) -> Iterator[Breach]:
    is_view = holds(contract.view, seen.case)
    for name, output in seen.answer.outputs.items():
        shares = name in seen.aliases.get(first, ())
        if is_view is not None and output.numel() and shares != is_view:
            should = "should" if is_view else "should not"
            yield name, f"`{name}` {should} share the storage of `{first}`", Symptom.VIEW
            return


def _of_variant(fn: Callable[..., Any], evaluation: Evaluation, first: str) -> Iterator[Breach]:
    case, seen, problem = evaluation.case, evaluation.seen, evaluation.problem
    if fn is not case.call.operator.implementation:
        places = list(case.call.slot_of.values())
        if case.layouts[first].name in SELF_OVERLAPPING or places.count(first) > 1:
            return
        shapes = [each.shape for each in seen.answer.outputs.values()]
        seen = observe(TorchFunction(fn, case.call), case)
        if seen.raised:
            if all(each == case.inputs[first].shape for each in shapes):
                yield first, f"In the in-place variant, {seen.raised}", Symptom.VARIANT_ANSWER
            return
        if (
            shapes != [each.shape for each in seen.answer.outputs.values()]
            or problem.assess_outputs(seen.answer.outputs).wrong
            or problem.assess_gradients(seen.answer, case.wrt).wrong
        ):
            claim = "The in-place variant answers differently from the plain one"
            yield first, claim, Symptom.VARIANT_ANSWER
        others = set(seen.written_in_forward + seen.written_in_backward) - {first}
        for name in sorted(others) + seen.written_around:
            yield name, f"The in-place variant writes to or around `{name}`", Symptom.VARIANT_WRITES
    if first not in seen.returned:
        claim = f"The in-place variant must return `{first}`, with its version bumped"
        yield first, claim, Symptom.VARIANT_RETURN


def _of_freeing(contract: Contract, seen: Observation, first: str) -> Iterator[Breach]:
    original, should_free = seen.case.inputs[first], bool(holds(contract.frees_input, seen.case))
    if should_free != (first in seen.freed):
        should = "should" if should_free else "should not"
        yield first, f"The storage of `{first}` {should} be freed", Symptom.FREED
    elif should_free and seen.tracked:
        refilled = seen.arguments[first].detach()
        if not refilled.untyped_storage().nbytes():
            yield first, f"The backward does not refill `{first}`", Symptom.REFILL
        elif original.dtype == torch.float64:
            sizes = [
                each.abs().max() for each in (original, *floating(seen.answer.outputs).values())
            ]
            if (refilled - original).abs().max() > _REFILL_ERROR * max(sizes):
                yield first, f"The backward refills `{first}` with other values", Symptom.REFILL
