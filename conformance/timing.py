"""The quick timing pass after a run. `gradconform bench` is the thorough one."""

import time
from collections.abc import Sequence

import torch

from conformance.bench.sizes import Sizer
from conformance.bench.workload import NotTimed, Workload, workloads
from conformance.declaration.operator import Operator
from conformance.results import Timing

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200


def time_operator(
    operator: Operator,
    device: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    seconds: float = 0.012,
) -> list[Timing]:
    """Time the kernel and its torch twin for about `seconds` at each size that it takes.

    Raises NotTimed if it takes none of them.
    """
    timings: dict[tuple[int, str], Timing] = {}  # two sizes may lead to the same call
    refusals = []
    sizer = Sizer(operator, device, dtype)
    for elements in sizes:
        try:
            with workloads(sizer, elements) as ready:
                timings |= {(t.elements, t.subject): t for t in _take_turns(ready, seconds)}
        except NotTimed as refusal:
            refusals.append(refusal)
    if refusals and not timings:
        raise refusals[0]
    return list(timings.values())


def _take_turns(ready: list[Workload], seconds: float) -> list[Timing]:
    """Rounds alternate, so that a busy moment on the machine slows both sides alike."""
    deadline = time.perf_counter() + seconds
    rounds: list[list[tuple[float, float]]] = []
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        rounds.append([workload.time_round() for workload in ready])
    return [
        workload.timing([each[at][0] for each in rounds], [each[at][1] for each in rounds])
        for at, workload in enumerate(ready)
    ]
