"""`conformance.gradcheck` on a float64 layer norm: its speed, its memory and what it can see.

pytest benchmarks/test_gradcheck_speed.py -s
"""

from statistics import median

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError

from benchmarks.measuring import peak_bytes, seconds
from conformance import gradcheck
from tests.dropin.kernels import altered, layer_norm, normal, scaled

LARGE = (1024, 1024)


def median_seconds(call, rounds):
    call()  # warms up
    return median(seconds(call) for _ in range(rounds))


def test_a_thousand_times_faster_than_torch():
    x = normal(32, 128)
    ours = median_seconds(lambda: gradcheck(layer_norm, x), 50)
    torch.autograd.gradcheck(layer_norm, normal(2, 3))
    theirs = seconds(torch.autograd.gradcheck, layer_norm, x)
    print(f"\n4,096 elements: {ours * 1e3:.2f} ms, torch's {theirs:.2f} s: {theirs / ours:,.0f}x")
    assert theirs / ours >= 1000


def test_a_million_elements_cost_at_most_fifty_forwards_and_backwards():
    x, cotangent = normal(*LARGE), normal(*LARGE, seed=1).detach()
    once = median_seconds(lambda: torch.autograd.grad(layer_norm(x), x, cotangent), 30)
    ours = median_seconds(lambda: gradcheck(layer_norm, x), 15)
    print(f"\n2^20 elements: {ours * 1e3:.0f} ms, {ours / once:.1f}x one forward and backward")
    assert ours / once <= 50


def test_memory_is_linear():
    copies = []
    for rows in (64, 256, 1024):
        x = normal(rows, 1024)
        copies.append(peak_bytes(lambda x=x: gradcheck(layer_norm, x)) / x.nbytes)
        print(f"\n{x.numel():,} elements: a peak of {copies[-1]:.1f} copies of the input", end="")
    assert max(copies) <= 1.25 * min(copies)


def typical_entry_scaled(factor, chosen):
    """Alters the first entry of a row whose size is the median, and notes it in `chosen`."""

    def alter(gradient, *_):
        if not chosen:
            chosen.extend([700, int(gradient[700].abs().median(0).indices)])
        gradient = gradient.clone()
        gradient[tuple(chosen)] *= factor
        return gradient

    return altered(layer_norm, alter)


def smallest_seen(make):
    x, errors = normal(*LARGE), [10.0**-exponent for exponent in range(4, 9)]
    assert gradcheck(make(1.0), x)
    for smallest, error in zip([None, *errors], errors, strict=False):
        if gradcheck(make(1 + error), x, raise_exception=False):
            return smallest
    return errors[-1]


def test_one_entry_among_a_million_is_seen_and_named():
    chosen = []
    with pytest.raises(GradcheckError) as raised:
        gradcheck(typical_entry_scaled(1 + 1e-4, chosen), normal(*LARGE))
    assert f"entry {chosen} of input 0" in str(raised.value)
    smallest = smallest_seen(lambda factor: typical_entry_scaled(factor, []))
    print(f"\nOne typical entry of 2^20 is seen when off by {smallest:.0e}")


def test_all_entries_off_by_one_in_ten_million_are_seen():
    smallest = smallest_seen(lambda factor: scaled(layer_norm, factor))
    print(f"\nAll 2^20 entries are seen when off by {smallest:.0e}")
    assert smallest <= 1e-7
