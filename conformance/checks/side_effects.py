"""The checks `mutation`, `memory` and `contract`: what a kernel does besides giving values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation, holds
from conformance.declaration.operator import Contract
from conformance.dtypes import is_inexact
from conformance.execution.function import floating, same_values
from conformance.execution.observation import Observation, observe
from conformance.execution.torch_function import TorchFunction
from conformance.facts import Fact
from conformance.generator.layouts import SELF_OVERLAPPING

_OVERWRITTEN = "Whatever else uses that tensor, such as a skip connection, then goes wrong."
# Rebuilding an input amplifies rounding without bound, but not to a third of float64's digits.
_REFILL_ERROR = 2**-16

Breach = tuple[str, str]  # a failure's target and claim


def check_writes(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a failure for each write to a given tensor or next to any, and each Triton hazard."""
    for hazard in evaluation.seen.triton.hazards:
        claim = f"{hazard.claim} at {hazard.line}"
        yield Failure("memory", hazard.target, claim, detail=hazard.detail)
    yield from _writes_out_of_bounds(evaluation.seen)
    yield from _mutations(evaluation)


def _writes_out_of_bounds(seen: Observation) -> Iterator[Failure]:
    """Yield the writes next to the tensors that the kernel was given, or has allocated."""
    for name in dict.fromkeys(seen.written_around):
        yield Failure("memory", name, f"Memory next to `{name}` is overwritten")
    one_per_target = {overrun.target: overrun for overrun in seen.overruns}
    for stage, side, target, shape in one_per_target.values():
        if not target:
            tensor = f"a tensor of shape {shape} that it allocates"
        elif target in seen.case.call.slots:
            tensor = f"the gradient of `{target}`"
        else:
            tensor = f"`{target}`"
        symptom = Symptom.IN_FORWARD if stage is Stage.FORWARD else Symptom.OTHER
        yield Failure("memory", target, f"The {stage} overwrites memory {side} {tensor}", symptom)


def _mutations(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield the writes to inputs, outputs and cotangents, with the facts that may excuse them."""
    seen, call = evaluation.seen, evaluation.case.call
    if not (seen.written_in_forward or seen.written_in_backward):
        return
    asked = Fact.of(ASKED_TO_OVERWRITE=call.asks_to_overwrite)
    for name in seen.written_in_forward:
        if not (evaluation.context.works_in_place and name in seen.returned):
            claim, facts = f"The forward overwrites `{name}`", asked | _purpose(evaluation, name)
            yield Failure("mutation", name, claim, Symptom.IN_FORWARD, facts=facts)
    for name in seen.written_in_backward:
        shown = f"`{name}`" if name in call.slots or name in seen.tracked else name
        claim = f"The backward overwrites {shown}"
        facts = asked | Fact.of(BUFFER=name in call.slots and call.slots[name].role == "buffer")
        yield Failure("mutation", name, claim, detail=_OVERWRITTEN, facts=facts)


def _purpose(evaluation: Evaluation, name: str) -> Fact:
    """Return what an input that the forward overwrites seems to be for."""
    case, context = evaluation.case, evaluation.context
    slot = case.call.slots[name]
    if slot.role == "buffer":
        return Fact.BUFFER
    if name in evaluation.seen.aliases:
        return Fact.IN_PLACE
    if name in context.operator.discovered.updated:
        return Fact.STATE
    if not context.operator.framework:
        is_statistic_or_counter = is_inexact(slot.dtype) or not slot.shape
        return Fact.of(STATE=not slot.is_differentiable and is_statistic_or_counter)
    reference = context.reference(case)
    before, after = reference.copies(case.inputs), reference.copies(case.inputs)
    with suppress(Raised):
        reference(after)
    return Fact.of(STATE=not same_values(before[name], after[name]))


def check_contract(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a failure for each broken promise, and for a gradient that autograd has repaired."""
    contract, raw = evaluation.context.operator.contract, evaluation.seen.raw
    if bad_returns := raw.repaired + raw.unneeded if contract else raw.repaired:
        yield Failure("contract", "backward", bad_returns[0], facts=Fact.REPAIRED)
    if contract:
        for target, claim in _breaches(contract, evaluation):
            yield Failure("contract", target, claim)


def _breaches(contract: Contract, evaluation: Evaluation) -> Iterator[Breach]:
    case, seen = evaluation.case, evaluation.seen
    if not holds(contract.differentiable, case) and seen.tracked:
        name = seen.tracked[0]
        yield name, f"`{name}` takes a gradient, against its contract"
    first = next(iter(case.inputs), None)
    if first is None:
        return
    if evaluation.context.works_in_place:
        yield from _of_returning(seen, first)
    else:
        yield from _of_view(contract, seen, first)
        if contract.in_place:
            yield from _of_variant(contract.in_place, evaluation, first)
    if case.inputs[first].numel():
        yield from _of_freeing(contract, seen, first)
    for name in contract.column_major:
        gradient = seen.answer.gradients.get(name)
        if gradient is not None and gradient.ndim == 2 and min(gradient.shape) > 1:
            column_major = (1, len(gradient))
            if case.layouts[name].strides == column_major and gradient.stride() != column_major:
                yield name, f"`{name}` is column-major, but its gradient is not"


def _of_view(contract: Contract, seen: Observation, first: str) -> Iterator[Breach]:
    """Yield a breach if an output is a view when it should not be, or the reverse."""
    should_be_view = holds(contract.view, seen.case)
    if should_be_view is None:
        return
    for name, output in seen.answer.outputs.items():
        is_view = name in seen.aliases.get(first, ())
        if output.numel() and is_view != should_be_view:
            should = "should" if should_be_view else "should not"
            yield name, f"`{name}` {should} share the storage of `{first}`"
            return


def _of_variant(fn: Callable[..., Any], evaluation: Evaluation, first: str) -> Iterator[Breach]:
    """Run the in-place variant, and yield the ways in which it is not the kernel in place."""
    case, problem = evaluation.case, evaluation.problem
    is_repeated = list(case.call.slot_of.values()).count(first) > 1
    if is_repeated or case.layouts[first].name in SELF_OVERLAPPING:
        return
    shapes = [output.shape for output in evaluation.seen.answer.outputs.values()]
    variant = observe(TorchFunction(fn, case.call), case)
    if variant.raised:
        if all(shape == case.inputs[first].shape for shape in shapes):  # the result would fit
            yield first, f"In the in-place variant, {variant.raised}"
        return
    if (
        shapes != [output.shape for output in variant.answer.outputs.values()]
        or problem.assess_outputs(variant.answer.outputs).wrong
        or problem.assess_gradients(variant.answer, case.wrt).wrong
    ):
        yield first, "The in-place variant answers differently from the plain one"
    others = set(variant.written_in_forward + variant.written_in_backward) - {first}
    for name in sorted(others) + variant.written_around:
        yield name, f"The in-place variant writes to or around `{name}`"
    yield from _of_returning(variant, first)


def _of_returning(in_place: Observation, first: str) -> Iterator[Breach]:
    """Yield a breach unless a run in place has returned the tensor that it overwrote."""
    if first not in in_place.returned:
        yield first, f"The in-place variant must return `{first}`, with its version bumped"


def _of_freeing(contract: Contract, seen: Observation, first: str) -> Iterator[Breach]:
    """Yield a breach unless the first input is freed as promised, and the backward refills it."""
    original, should_free = seen.case.inputs[first], bool(holds(contract.frees_input, seen.case))
    if should_free != (first in seen.freed):
        should = "should" if should_free else "should not"
        yield first, f"The storage of `{first}` {should} be freed"
    elif should_free and seen.tracked:
        refilled = seen.arguments[first].detach()
        if not refilled.untyped_storage().nbytes():
            yield first, f"The backward does not refill `{first}`"
        elif original.dtype == torch.float64:
            outputs = floating(seen.answer.outputs).values()
            scale = max(tensor.abs().max() for tensor in (original, *outputs))
            if (refilled - original).abs().max() > _REFILL_ERROR * scale:
                yield first, f"The backward refills `{first}` with other values"
