"""Wrong kernels that a kink, a jump, a mask or another input could hide, beside right twins."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.engine.kernels import assert_accepts, at, checks_failed, kernel, quick, randn, sine

X, SQUARE = randn(4, 6), randn(6, 6, seed=1)


def one_entry_doubled(tensor):
    doubled = tensor.clone()
    doubled.view(-1)[-1] *= 2
    return doubled


STRUCTURES = {
    "symmetric": lambda a: (a + a.mT) / 2,
    "triangular": torch.tril,
}


@pytest.mark.parametrize("structure", STRUCTURES.values(), ids=STRUCTURES)
def test_a_reference_that_insists_on_a_structure_excuses_nothing(structure):
    def reference(x, a):
        assert torch.equal(a, structure(a))
        return x @ a

    def wrong_gradient(x, a):
        return reference(kernel(torch.clone, lambda g, _: one_entry_doubled(g))(x), a)

    def wrong_output(x, a):
        return one_entry_doubled(reference(x, a))

    example = X, structure(SQUARE)
    for wrong, check in ((wrong_gradient, "gradient"), (wrong_output, "forward")):
        assert checks_failed(at({}, wrong, *example, reference=reference)) == {check}


def test_a_kink_is_still_seen_beside_a_structure():
    def layer(activation):
        def forward(x, a):
            assert torch.equal(a, a.mT)
            return activation(x) @ a

        return forward

    other_slope = layer(lambda x: x.where(x >= 0, 0))
    zeros = {"values of x": "zero in places"}
    result = at(zeros, other_slope, X, SQUARE + SQUARE.T, reference=layer(F.relu))
    assert assert_accepts(result).rules["subgradient"]


def causal(fill):
    return lambda x: x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool).triu(1), fill)


@pytest.mark.parametrize("fill", [0.0, math.nan, math.inf])
def test_an_entry_that_the_reference_masks_must_be_masked(fill):
    assert checks_failed(quick(causal(fill), SQUARE, reference=causal(-math.inf))) == {"forward"}


def test_any_very_low_number_masks_and_a_pole_is_no_mask():
    assert not quick(causal(-1e4), SQUARE, reference=causal(-math.inf)).findings

    def guarded(x):
        return x.where(x != 0, 1).log()

    assert not quick(guarded, X.relu(), reference=torch.log).findings


def test_nan_is_no_side_of_a_jump():
    def reference(x):
        return x + x.sign()

    def by_dividing(x):
        return x + (x / x.abs()).detach()

    zeros = {"values of x": "zero in places"}
    assert checks_failed(at(zeros, by_dividing, X, reference=reference)) == {"forward"}
    assert_accepts(at(zeros, lambda x: x + torch.where(x >= 0, 1, -1), X, reference=reference))


doubled_sine = kernel(torch.sin, lambda g, w: 2 * g * w.cos())
PAIR = X.double(), randn(4, 6, seed=1).double()


def test_an_input_that_another_drowns_is_not_taken_for_resolved():
    assert quick(lambda x, w: x + 1e-12 * doubled_sine(w), *PAIR).verdict != "pass"


def test_a_faint_input_gets_differences_of_its_own():
    def beside_curvature(sine):
        return lambda x, w: (1000 * x).sin() + 1e-3 * sine(w)

    assert checks_failed(at({}, beside_curvature(doubled_sine), *PAIR)) == {"gradient"}
    assert_accepts(at({}, beside_curvature(torch.sin), *PAIR))


def test_a_mask_that_is_wrong_only_at_other_sizes_fails():
    def short_only(x):
        return causal(-math.inf if x.shape[-1] <= 32 else 0.0)(x)

    assert checks_failed(quick(short_only, X, reference=causal(-math.inf))) == {"forward"}


@pytest.mark.parametrize("period", [2, 11])
def test_a_gradient_that_is_wrong_now_and_then_is_no_kink(period):
    factors = itertools.cycle([1] * (period - 1) + [1.5])
    assert "state" in checks_failed(quick(sine(lambda g, x: g * x.cos() * next(factors)), X))


def test_sums_in_a_varying_order_may_differ_where_they_cancel():
    order = random.Random(0)

    def backward(g, x):
        terms = [g * x.cos(), 2**14 * g * x, -(2**14) * g * x]
        return sum(order.sample(terms, 3))

    assert not quick(sine(backward), X).findings


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_path_that_takes_no_wider_dtype_is_judged_in_its_own(factor):
    def dispatching(x):
        if x.shape[-1] <= 32:
            return x.sin()
        assert x.dtype == torch.float32
        return sine(lambda g, x: factor * g * x.cos())(x)

    (result,) = quick(dispatching, X).results
    assert not result.refusals
    assert {finding.check for finding in result.findings} == ({"gradient"} if factor > 1 else set())
