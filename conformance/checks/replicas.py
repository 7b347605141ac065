"""Results that exist on several ranks: whether their replicas agree, and which rank is wrong."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure, Symptom, failure_of
from conformance.checks.evaluation import Evaluation, departure, filled_parts
from conformance.checks.in_modes import in_place_of_kernel
from conformance.execution.function import Answer
from conformance.execution.observation import rerun
from conformance.execution.wrapping import reading_replica
from conformance.facts import Fact
from conformance.frameworks.adapter import Adapter, adapter_of
from conformance.frameworks.ranks.placements import Placement, shard_sizes
from conformance.frameworks.ranks.whole import OnRanks
from conformance.oracles.mismatch import Mismatch, Part, parts
from conformance.oracles.problem import Problem
from conformance.trees import tensors_among

_CURED = 1 / 64  # the share of an error that may be left in a sum that counts as right


def check_replicas(evaluation: Evaluation) -> list[Failure]:
    """Return a failure for each output or gradient whose replicas are not all the same."""
    failures: dict[str, Failure] = {}
    for adapter, number, answer in _differing_replicas(evaluation):
        problem, other = evaluation.problem, filled_parts(evaluation.problem, answer)
        here, there = adapter.replica_name(number), adapter.replica_name(0)
        for key, first in filled_parts(problem, evaluation.seen.answer).items():
            if key in other and (mismatch := departure(problem, key, other[key], first, there)):
                predicate = f"is not the same {here} as {there}"
                failure = failure_of("replicas", mismatch, predicate, Symptom.VALUE)
                facts = Fact.of(FORWARD=mismatch.part is Part.OUTPUT)
                failures.setdefault(failure.target, failure.having(facts))
    for adapter in evaluation.context.operator.discovered.adapters:
        adapter.differing.clear()
    return [failures[name] for name in failures if name not in evaluation.wrong]


def describe_ranks(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> str:
    """Return sentences that name the ranks on which a value is wrong, if the kernel has ranks."""
    operator = evaluation.context.operator
    adapters = operator.discovered.adapters
    on_ranks = next((adapter for adapter in adapters if isinstance(adapter, OnRanks)), None)
    if on_ranks is None or mismatch.got is None:
        return ""
    with suppress(Raised):
        if words := _describe_disagreement(evaluation, problem, mismatch, on_ranks):
            return words
    if adapter_of(operator.implementation) is not on_ranks:
        return ""
    placement, sizes = _placement(evaluation, mismatch, on_ranks)
    if placement is None:
        return ""
    if placement.is_replicate():
        return "That is rank 0's replica, and the other ranks agree with it."
    if placement.is_partial():
        return "That is its sum over the ranks."
    extent = mismatch.got.shape[placement.dim]
    if not sizes or sum(sizes) != extent:
        sizes = shard_sizes(extent, on_ranks.ranks)
    return _describe_shard(mismatch, placement.dim, sizes)


def _differing_replicas(evaluation: Evaluation) -> Iterator[tuple[Adapter, int, Answer]]:
    """Yield each replica that an adapter has seen to differ, by number, with its answer."""
    operator = evaluation.context.operator
    for adapter in operator.discovered.adapters:
        for number in sorted(adapter.differing):
            fn = reading_replica(operator.implementation, adapter.function, number)
            yield adapter, number, rerun(in_place_of_kernel(evaluation, fn), evaluation.case)


def _describe_disagreement(
    evaluation: Evaluation, problem: Problem, mismatch: Mismatch, on_ranks: OnRanks
) -> str:
    """Return which ranks have another value than rank 0, and whether their sum would be right."""
    key = mismatch.part, mismatch.name
    first = parts(evaluation.seen.answer).get(key)
    if first is None:
        return ""
    by_rank = {
        rank: parts(answer).get(key, 0 * first)
        for adapter, rank, answer in _differing_replicas(evaluation)
        if adapter is on_ranks
    }
    odd = [rank for rank in by_rank if problem.compare(key, by_rank[rank], first).is_wrong]
    if not odd:
        return ""
    listed = ", ".join(map(str, odd))
    others = f"rank {listed} has" if len(odd) == 1 else f"ranks {listed} have"
    words = f"That is rank 0's replica, and {others} another."
    total = sum(by_rank.get(rank, first) for rank in range(on_ranks.ranks))
    assert isinstance(total, torch.Tensor)
    if mismatch.truth is not None:
        is_sum_right = not problem.compare(key, total, mismatch.truth).is_wrong
    else:
        error = abs(total[mismatch.index].item() - next(iter(mismatch.expected.values())))
        is_sum_right = error < _CURED * mismatch.error and mismatch.bias is None
    return f"{words} Their sum is right, so an all-reduce is missing." if is_sum_right else words


def _placement(
    evaluation: Evaluation, mismatch: Mismatch, on_ranks: OnRanks
) -> tuple[Placement | None, list[int]]:
    """Return the wrong tensor's placement, and its shards' lengths if the ranks chose them."""
    if mismatch.part is Part.OUTPUT:
        return on_ranks.output_parts.get(mismatch.name, (None, []))
    case = evaluation.case
    keywords = case.call.arguments(case.inputs)
    args = tuple(keywords[name] for name in case.call.operator.positional)
    placements = on_ranks.gradient_placements((args, {}))
    for tensor, placement in zip(tensors_among(args), placements, strict=True):
        if tensor is case.inputs[mismatch.name]:
            return placement, []
    return None, []


def _describe_shard(mismatch: Mismatch, axis: int, sizes: list[int]) -> str:
    """Return a sentence that names the rank whose shard holds the worst entry."""
    position = mismatch.index[axis]
    holder = next(rank for rank in range(len(sizes)) if position < sum(sizes[: rank + 1]))
    words = f"The entry shown is in the shard of rank {holder}"
    if mismatch.shares is not None:
        shards = [shard for shard in mismatch.shares.split(sizes, axis) if shard.shape[axis]]
        wrong_shards = [shard for shard in shards if (shard > 1).any()]
        if len(wrong_shards) == 1 and len(shards) > 1:
            words = f"Only the shard of rank {holder} is wrong"
    if len(set(sizes)) > 1:
        words += f", where the shards have lengths {', '.join(map(str, sizes))}"
    return f"{words}."
