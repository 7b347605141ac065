"""A kernel that draws random numbers keeps its reference: by mask, or by distribution."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import conformance
from tests.engine.kernels import (
    assert_passes,
    at,
    failing,
    kernel,
    quick,
    randn,
    sine,
)

X = randn(4, 16)


def dropout(x):
    return F.dropout(x, 0.25)


def by_uniform(x, p=0.25, scale=4 / 3):
    """The same distribution as `dropout`, with another mask."""
    return x * (torch.rand(x.shape) >= p) * scale


def seeded(x, seed):
    keep = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) >= 0.25
    return x * keep / 0.75


def one_mask_for_all(x):
    return x * (torch.rand(()) >= 0.25) / 0.75


def unused_draw(fn):
    return lambda x: (torch.rand(()), fn(x))[1]


@pytest.mark.parametrize("fn", [by_uniform, unused_draw(dropout)])
def test_another_mask_passes(fn):
    assert assert_passes(quick(fn, X, reference=dropout)).results[0].rules["other_draws"]


def test_a_mask_that_follows_the_layout_passes():
    assert_passes(quick(dropout, X, reference=lambda x: dropout(x.contiguous())))


def test_a_kernel_that_takes_its_seed_is_compared_over_seeds():
    assert_passes(quick(seeded, X, 7, reference=lambda x, seed: dropout(x)))
    assert failing(seeded, X, 7, reference=lambda x, seed: F.dropout(x, 0.6))


def test_gaussian_noise_in_another_order_passes():
    def noisy(spread):
        return lambda x: x.sin() + spread * torch.randn(x.shape).flatten().flip(0).view(x.shape)

    assert_passes(quick(noisy(1), X, reference=lambda x: x.sin() + torch.randn_like(x)))
    assert failing(noisy(1.5), X, reference=lambda x: x.sin() + torch.randn_like(x))


WRONG_FORWARDS = {
    "no rescaling": lambda x: by_uniform(x, scale=1),
    "a slightly wrong scale": lambda x: by_uniform(x, scale=1.34),
    "another rate": lambda x: by_uniform(x, p=0.5, scale=2),
    "one mask for all entries": one_mask_for_all,
    "a bias under the same mask": lambda x: dropout(x) * 1.001,
    "no dropout at all": unused_draw(torch.clone),
    "a lost tail": lambda x: by_uniform(x * (torch.arange(x.shape[-1]) < 32)),
    "a misread layout": lambda x: by_uniform(x.as_strided(x.shape, torch.empty(x.shape).stride())),
}


@pytest.mark.parametrize("name", WRONG_FORWARDS)
def test_a_fault_cannot_hide_behind_another_mask(name):
    assert failing(WRONG_FORWARDS[name], X, reference=dropout) & {"forward", "layout"}


def test_the_gradient_is_still_judged_under_another_mask():
    redrawn = kernel(by_uniform, lambda g, x: by_uniform(g))
    assert "gradient" in failing(redrawn, X, reference=dropout)


def test_dropout_that_the_reference_lacks_is_named():
    outcome = quick(lambda x: F.dropout(x, 0.01), X, reference=torch.clone)
    assert "the reference does not" in outcome.findings[0].message


def test_a_number_that_is_not_used_excuses_nothing():
    wrong, reference = unused_draw(lambda x: 2 * x), unused_draw(torch.clone)
    assert failing(wrong, X, reference=reference) == {"forward"}


def test_with_no_reference_a_mask_may_follow_the_layout():
    result = assert_passes(conformance.check(dropout, X)).results[0]
    assert result.coverage["layout"]["transposed"] and not result.refusals


NOISES = {
    "randn_like": torch.randn_like,
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "a fixed seed": lambda x: torch.randn(
        x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(1)
    ),
    "exponential_": lambda x: torch.empty_like(x).exponential_(),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_wide_run_draws_the_same_noise_and_so_stays_sharp(noise):
    def noisy(x, slope=1.0):
        return kernel(torch.sin, lambda g, x: g * x.cos() * slope)(x) * noise(x.contiguous())

    x = randn(8, 5)
    (result,) = quick(noisy, x, reference=lambda x: x.sin() * noise(x.contiguous())).results
    assert result.verdict == "pass" and "other_draws" not in result.rules
    assert quick(lambda x: noisy(x), x).verdict == "pass"
    assert quick(lambda x: noisy(x, 1.0003), x).verdict == "fail"


@pytest.mark.parametrize("factor", [1, 2])
def test_a_random_forward_may_insist_on_a_graph(factor):
    def estimate(x):
        assert x.requires_grad
        return sine(lambda g, x: factor * g * x.cos())(x) * torch.randn_like(x)

    result = at({"layout of x": "transposed"}, estimate, randn(4, 6))
    assert [each.check for each in result.findings] == ["gradient"] * (factor - 1)
    assert result.judged or factor != 1


@pytest.mark.parametrize("factor", [1, 2])
def test_a_module_may_keep_its_own_generators(factor):
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gains, self.by_device = np.random.default_rng(0), {"cpu": torch.Generator()}

        def forward(self, x):
            noise = torch.rand(x.shape, generator=self.by_device["cpu"]) + self.gains.random()
            return sine(lambda g, x: factor * g * x.cos())(x) * noise

    module = Noisy()
    assert quick(module, randn(4, 6)).verdict == ("pass" if factor == 1 else "fail")
    assert module.gains.random() == np.random.default_rng(0).random()
    assert module.by_device["cpu"].get_state().equal(torch.Generator().get_state())
