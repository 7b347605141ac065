"""Results that exist more than once, as on several ranks: their replicas, and who holds what."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import wrapped
from conformance.execution.function import Answer
from conformance.execution.observation import rerun
from conformance.execution.wrapping import Wrapping, reading_replica
from conformance.frameworks.adapter import Adapter, adapter_of
from conformance.frameworks.ranks.placements import Placement, shard_sizes
from conformance.frameworks.ranks.whole import OnRanks
from conformance.oracles.mismatch import Mismatch, Part, parts
from conformance.oracles.problem import Problem
from conformance.trees import tensors_among


class Replica(NamedTuple):
    adapter: Adapter
    number: int
    wrapping: Wrapping
    answer: Answer


def other_replicas(evaluation: Evaluation) -> Iterator[Replica]:
    """The case's answer by each replica that a call has lately seen to differ."""
    for adapter in evaluation.context.operator.discovered.adapters:
        for number in sorted(adapter.differing):
            wrapping = Wrapping(reading_replica, (adapter.function, number))
            answer = rerun(wrapped(evaluation, wrapping), evaluation.case)
            yield Replica(adapter, number, wrapping, answer)


def whereabouts(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> str:
    """Sentences that name the ranks on which a value is wrong."""
    operator = evaluation.context.operator
    whole = next((each for each in operator.discovered.adapters if isinstance(each, OnRanks)), None)
    if whole is None or mismatch.got is None:
        return ""
    with suppress(Raised):
        if words := _disagreement(evaluation, problem, mismatch, whole):
            return words
    if adapter_of(operator.implementation) is not whole:
        return ""
    placement, sizes = _placement(evaluation, mismatch, whole)
    if placement is None or placement.is_replicate():
        return "That is rank 0's replica, and the other ranks agree with it." if placement else ""
    if placement.is_partial():
        return "That is its sum over the ranks."
    extent = mismatch.got.shape[placement.dim]
    sizes = sizes if sizes and sum(sizes) == extent else shard_sizes(extent, whole.ranks)
    return _shards(mismatch, placement.dim, sizes)


def _disagreement(
    evaluation: Evaluation, problem: Problem, mismatch: Mismatch, whole: OnRanks
) -> str:
    key, first = (mismatch.part, mismatch.name), parts(evaluation.seen.answer)
    others = {
        each.number: parts(each.answer).get(key, 0 * first[key])
        for each in other_replicas(evaluation)
        if each.adapter is whole and key in first
    }
    odd = [k for k, v in others.items() if problem.compare(key, v, first[key]).is_wrong]
    if not odd:
        return ""
    words = f"That is rank 0's replica, and {_ranks(odd)} another."
    total = sum(others.get(rank, first[key]) for rank in range(whole.ranks))
    assert isinstance(total, torch.Tensor)
    if mismatch.truth is not None:
        is_sum = not problem.compare(key, total, mismatch.truth).is_wrong
    else:
        error = abs(total[mismatch.index].item() - next(iter(mismatch.expected.values())))
        is_sum = error < mismatch.error / 64 and mismatch.bias is None
    return words + " Their sum is right, so an all-reduce is missing." * is_sum


def _ranks(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers))
    return f"rank {listed} has" if len(numbers) == 1 else f"ranks {listed} have"


def _placement(
    evaluation: Evaluation, mismatch: Mismatch, whole: OnRanks
) -> tuple[Placement | None, list[int]]:
    """With the lengths of its shards, where the ranks have chosen them."""
    if mismatch.part is Part.OUTPUT:
        return whole.output_parts.get(mismatch.name, (None, []))
    case = evaluation.case
    keywords = case.call.arguments(case.inputs)
    args = tuple(keywords[name] for name in case.call.operator.positional)
    pairs = zip(tensors_among(args), whole.gradient_placements((args, {})), strict=True)
    return next((where for each, where in pairs if each is case.inputs[mismatch.name]), None), []


def _shards(mismatch: Mismatch, axis: int, sizes: list[int]) -> str:
    position = mismatch.index[axis]
    holder = next(rank for rank in range(len(sizes)) if position < sum(sizes[: rank + 1]))
    words = f"The entry shown is in the shard of rank {holder}"
    if mismatch.shares is not None:
        shards = mismatch.shares.split(sizes, axis)
        if sum(bool((each > 1).any()) for each in shards) == 1 < sum(map(bool, sizes)):
            words = f"Only the shard of rank {holder} is wrong"
    uneven = f", where the shards have lengths {', '.join(map(str, sizes))}"
    return words + uneven * (len(set(sizes)) > 1) + "."
