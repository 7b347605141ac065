"""The part of the check `memory` that finds results which depend on undefined values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from conformance.checks.case_result import Failure, failure_of
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation
from conformance.execution.dispatch import Poison
from conformance.execution.observation import rerun
from conformance.oracles.mismatch import Key, Mismatch, index_of, parts

_UNWRITTEN = "Some entries come from a `torch.empty` that is never written there."
_MASKED = "Triton leaves their values undefined, though they are commonly zero."

Parts = Mapping[Key, torch.Tensor]


def check_uninitialised(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a failure for each result that is NaN only if what is undefined holds NaN."""
    if not evaluation.options.poison or evaluation.size > MEDIUM:
        return
    poison = evaluation.poison
    poisoned = _run(evaluation, poison)
    if not (poison.was_used and any(part.isnan().any() for part in poisoned.values())):
        return
    zeroed = _run(evaluation, Poison(0))
    leaks, of_lanes = _leaks(poisoned, zeroed), []
    if leaks and poison.masked_loads:
        of_lanes = _masked_lanes(evaluation, zeroed)
        poison = Poison(math.nan, nan_lines=[])
        leaks = _leaks(_run(evaluation, poison), zeroed)
    detail = _UNWRITTEN
    if poison.partial_store:
        detail += f" The store at {poison.partial_store} leaves some out."
    if poison.first_nan_load:
        detail += f" The first load of such an entry is at {poison.first_nan_load}."
    for leak in leaks:
        failure = failure_of("memory", leak, "holds uninitialised memory", detail=detail)
        yield replace(failure, is_final=True)
    yield from of_lanes  # the judged run has zeros in those, so the other checks can go on with it


def _run(evaluation: Evaluation, poison: Poison) -> Parts:
    return parts(rerun(evaluation.kernel(), evaluation.case, mode=poison))


def _leaks(poisoned: Parts, zeroed: Parts) -> list[Mismatch]:
    """Return a mismatch for each result that is NaN where it is not with zeroed memory."""
    leaks = []
    for key, tensor in poisoned.items():
        if key not in zeroed or zeroed[key].shape != tensor.shape:
            continue
        is_leaked = tensor.isnan() & ~zeroed[key].isnan()
        if is_leaked.any():
            index = index_of(int(is_leaked.flatten().nonzero()[0]), tensor.shape)
            expected = {"with zeroed memory": zeroed[key][index].item()}
            shares = torch.where(is_leaked, math.inf, 0.0)
            leaks.append(Mismatch(*key, tensor, index, expected, 0.0, shares=shares))
    return leaks


def _masked_lanes(evaluation: Evaluation, zeroed: Parts) -> list[Failure]:
    """Return one failure if results depend on a Triton load's masked lanes, found by bisection."""

    def leaks_from(lines: list[str]) -> list[Mismatch]:
        return _leaks(_run(evaluation, Poison(0, nan_lines=lines)), zeroed)

    lines = list(evaluation.poison.masked_loads)
    while len(lines) > 1:
        earlier, later = lines[: len(lines) // 2], lines[len(lines) // 2 :]
        lines = earlier if leaks_from(earlier) else later
    predicate = f"depends on masked lanes that are loaded without `other` at {lines[0]}"
    return [
        replace(failure_of("memory", leak, predicate, detail=_MASKED), target="masked lanes")
        for leak in leaks_from(lines)[:1]
    ]
