"""A default check on two ranks, against the same function in one process.

pytest benchmarks/test_ranks_cost.py -s
"""

import time
from statistics import median

import pytest

import conformance
from benchmarks.measuring import seconds
from cases.frameworks.parallel import PARALLEL, ColumnParallelLinear, linear_gradients

LAYER = PARALLEL[0]


class Linear(ColumnParallelLinear):
    @staticmethod
    def backward(ctx, g):
        return linear_gradients(ctx, g)


def alone(reference):
    conformance.assert_conforms(Linear.apply, *LAYER.arguments(), reference=reference)


def on_two_ranks(reference):
    with LAYER.on_ranks(LAYER.repaired) as whole:
        conformance.assert_conforms(whole, *LAYER.arguments(), reference=reference)


@pytest.mark.parametrize("reference", [LAYER.reference, None], ids=["referenced", "alone"])
def test_two_ranks_take_at_most_five_times_as_long(reference):
    """Starting and stopping the ranks counts."""
    alone(reference)
    rounds = [
        [seconds(run, reference, clock=time.perf_counter) for run in (alone, on_two_ranks)]
        for _ in range(3)
    ]
    one, two = map(median, zip(*rounds, strict=True))
    print(f"\none process {one:.1f} s, two ranks {two:.1f} s: {two / one:.1f} times")
    assert two <= 5 * one
