"""The checks `mutation` and `memory`: what a kernel overwrites, and what it leaves unwritten."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import (
    CaseResult,
    Failure,
    Passed,
    Symptom,
    failure_of,
    result_of,
)
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import is_inexact
from conformance.execution.dispatch import Poison
from conformance.execution.observation import Observation, rerun, same_values
from conformance.facts import Fact
from conformance.oracles.mismatch import Mismatch, index_of, parts

_OVERWRITTEN = "Whatever else uses that tensor, such as a skip connection, then goes wrong."
_UNWRITTEN = "Some entries come from a `torch.empty` that is never written there."


def check_writes(evaluation: Evaluation) -> CaseResult:
    """Return a failure for each write that the run made to a given tensor, or next to any."""
    return result_of([*_writes_out_of_bounds(evaluation.seen), *_mutations(evaluation)])


def check_uninitialised(evaluation: Evaluation) -> CaseResult:
    """Return a failure for each result that is NaN only if `torch.empty` returns NaN."""
    if not evaluation.options.poison or evaluation.size > MEDIUM:
        return Passed()
    case, kernel = evaluation.case, evaluation.kernel()
    poisoned = parts(rerun(kernel, case, mode=evaluation.poison))
    if not (evaluation.poison.was_used and any(part.isnan().any() for part in poisoned.values())):
        return Passed()
    zeroed, failures = parts(rerun(kernel, case, mode=Poison(0))), []
    for key, tensor in poisoned.items():
        if key not in zeroed or zeroed[key].shape != tensor.shape:
            continue
        is_leaked = tensor.isnan() & ~zeroed[key].isnan()
        if is_leaked.any():
            part, name = key
            index = index_of(int(is_leaked.flatten().nonzero()[0]), tensor.shape)
            expected = {"with zeroed memory": zeroed[key][index].item()}
            shares = torch.where(is_leaked, math.inf, 0.0)
            mismatch = Mismatch(part, name, tensor, index, expected, 0.0, shares=shares)
            predicate = "holds uninitialised memory"
            failures.append(failure_of("memory", mismatch, predicate, detail=_UNWRITTEN))
    return result_of(failures, is_final=True)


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
