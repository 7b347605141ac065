import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from reference_impls.convolution import conv2d
from reference_impls.loss_scaling import (
    MissingScale,
    SanityLog,
    SanityRecord,
    ScaleChooser,
    carried_scale,
    choose_loss_scale,
    keep_scale,
    loss_scale,
    loss_scale_sanity_check,
    scaled_branch,
    scaled_conv2d,
    unscale,
    with_scale,
)
from tests.catalogue.scaled_stack import gradients, lost_share, make_stack

ESTIMATING = ["approx_range", "abs_range", "element_wise_range"]


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def pixel(value, dtype=torch.float16):
    return torch.full((1, 1, 1, 1), value, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("g", "weight", "scale", "options", "factor"),
    [
        (2**-20, 1, 1, {}, 16),
        (2**-16, 1, 1, {}, 4),
        (2**-20, 1, 256, {}, 4),
        (0, 1, 1, {}, 1),
        (2**15, 4, 1, {}, 1 / 4),
        (0, 1, 4096, {}, 1 / 4),
        (2**-20, 1, 1024, {}, 1),
        (2**-20, 1, 4096, {"bounded": False}, 64),
        (2**-20, 1, 1, {"max_factor": 40}, 32),
        (2**-20, 1, 4, {"max_scale": 8}, 2),
        (2**-20, 1, 1, {"n_uf": 0.01}, 4),
        (2**-20, 1, 1, {"u_max": 2**-19}, 2),
        (2**-16, 1, 1, {"power_of_two": False}, pytest.approx(4.437, rel=1e-3)),
        (math.inf, 1, 1, {}, 1),
        (math.nan, 1, 1, {}, 1),
        (2**-24, 2**-10, 4096, {"rule": "abs_range"}, 1024),
        (0, 1, 1, {"rule": "abs_range"}, 1),
        (1, 0, 1, {"rule": "abs_range"}, 1),
        (2**15, 4, 1, {"rule": "abs_range"}, 1 / 4),
        (2**-24, 2**-10, 4096, {"rule": "element_wise_range"}, 1024),
        (2**15, 4, 1, {"rule": "element_wise_range"}, 1 / 4),
        (1, 1, 4096, {"rule": "fixed", "constant": 100}, 64),
        (1, 1, 1, {"rule": "fixed", "constant": 100, "power_of_two": False}, 100),
    ],
)
def test_factors_of_single_entries(g, weight, scale, options, factor):
    assert choose_loss_scale(half(g), half(weight), scale, **options) == factor


def test_float32_has_its_own_limits_and_its_squares_do_not_underflow():
    one = torch.ones(1)
    assert choose_loss_scale(one * 2**-20, one, 1) == 1
    assert choose_loss_scale(one * 1e-30, one, 1) == 16
    assert choose_loss_scale(one * 1e24, one, 1) == 1 / 16
    assert choose_loss_scale(one * 1e-20, one, 1, "abs_range", u_min=1e-12) == 512  # m = 1e-15


def by_definition(rule, g, weight):
    g, weight = g.double().abs(), weight.double().abs()
    terms = weight[:, 0].numel()
    products = torch.einsum("boij,ocuv->obijcuv", g, weight)
    if rule == "element_wise_range":
        return min(max(1, 6e-8 / products[products > 0].min()), 65504 / (terms * products.max()))
    sigma = (g.square().mean() * weight.square().mean() * terms / 2).sqrt()
    floor = sigma * 2**0.5 * torch.erfinv(torch.tensor(1e-3, dtype=torch.float64))
    if rule == "abs_range":
        floor = terms * max(1e-15, g[g > 0].min() * weight[weight > 0].min())
    return min(max(1, 6e-8 / floor), 65504 / (terms * g.max() * weight.max()))


@pytest.mark.parametrize("rule", ESTIMATING)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 999), st.integers(-20, 13), st.integers(-12, 6))
def test_rules_follow_their_definitions(rule, seed, g_exponent, weight_exponent):
    torch.manual_seed(seed)
    g = (torch.randn(2, 3, 2, 2) * (torch.rand(2, 3, 2, 2) < 0.7) * 2.0**g_exponent).half()
    weight = (torch.randn(3, 5, 2, 1) * 2.0**weight_exponent).half()
    exact = choose_loss_scale(g, weight, 1, rule, bounded=False, power_of_two=False)
    assert exact == pytest.approx(float(by_definition(rule, g, weight)), rel=1e-5)
    rounded = choose_loss_scale(g, weight, 1, rule, bounded=False)
    assert math.log2(rounded).is_integer() and rounded <= exact < 2 * rounded


@pytest.mark.parametrize(
    ("g", "weight", "message"),
    [
        (half([math.nan, 1]), half([1], [1]), "cotangent holds NaN"),
        (half([1, 1]), half([1], [math.nan]), "weight holds NaN"),
        (half([1, 0]), half([0], [1]), "no nonzero product"),
    ],
)
def test_element_wise_range_raises(g, weight, message):
    with pytest.raises(ValueError, match=message):
        choose_loss_scale(g, weight, 1, "element_wise_range")


def test_a_stale_estimate_is_bounded_afresh():
    chooser = ScaleChooser(refresh_every=3)
    calls = [(2**-20, 1), (1, 1), (1, 256), (1, 1), (2**-20, 1)]
    assert [chooser(half(g), half(1), scale) for g, scale in calls] == [16, 16, 4, 1, 1]


@pytest.mark.parametrize("order", ["early", "late"])
@pytest.mark.parametrize(("x", "g", "expected"), [(1024, 2**-20, 2**-20), (256, 256, 64)])
def test_the_weight_gradient_is_divided_in_float32(order, x, g, expected):
    weight = pixel(1)
    scaled_conv2d(pixel(x), weight, order=order).backward(with_scale(pixel(g).detach(), 1024))
    assert weight.grad.item() == expected


@pytest.mark.parametrize("order", ["early", "late"])
def test_a_weight_gradient_that_overflows_only_while_it_is_scaled_is_finite(order):
    x, cotangent = pixel(256).double(), pixel(1).detach().double() * 2.0**1020
    weight = pixel(1).detach().double().requires_grad_()
    scaled_conv2d(x.detach(), weight, order=order).backward(with_scale(cotangent, 1024))
    assert weight.grad.item() == 2.0**1018


def test_the_factor_reaches_dx_alone():
    x, weight, bias = pixel(2), pixel(3), half(0).requires_grad_()
    y = scaled_conv2d(x, weight, bias, chooser=ScaleChooser("fixed", constant=4))
    grads = torch.autograd.grad(y, (x, weight, bias), with_scale(pixel(8).detach(), 2))
    assert [each.item() for each in grads] == [96, 8, 4]
    assert carried_scale(grads[0]) == 8


def test_a_scale_that_float32_cannot_hold_still_divides_out():
    x = pixel(1, torch.float32)
    y = scaled_conv2d(unscale(x), pixel(1, x.dtype), chooser=ScaleChooser("fixed", constant=2**60))
    y.backward(with_scale(torch.full_like(y, 2**40), 2.0**120))
    assert x.grad.item() == 2**-80
    assert choose_loss_scale(half(1), half(1), 2.0**1000, "fixed", constant=2.0**100) == 2**22


@pytest.mark.parametrize("rule", ESTIMATING)
def test_a_dead_layer_passes_zeros_on(rule):
    x = pixel(1)
    y = scaled_conv2d(unscale(x), pixel(1), chooser=ScaleChooser(rule))
    loss_scale(y, 8).backward(torch.zeros_like(y))
    assert x.grad.item() == 0


@pytest.mark.parametrize("order", ["early", "late"])
def test_the_scale_travels_through_a_float16_stack(order):
    stack, log = make_stack(depth=5, channels=8, size=6), SanityLog()
    true = gradients(stack, torch.float32)[0]
    adaptive = gradients(stack, torch.float16, scale=1, order=order, log=log)[0]
    assert lost_share(gradients(stack, torch.float16)[0], true) > 1 / 3
    assert lost_share(adaptive, true) < 0.01
    assert (adaptive - true).norm() < 0.05 * true.norm()
    scales = [record.scale for record in log.records]
    assert [record.call for record in log.records] == list(range(5))
    assert scales == sorted(scales) and len(set(scales)) > 2


def test_float32_parameters_keep_a_gradient_that_float16_cannot_hold():
    weight, bias = pixel(1, torch.float32), torch.zeros(1, requires_grad=True)
    y = scaled_conv2d(pixel(2), weight, bias)
    y.backward(with_scale(pixel(2**-20).detach(), 1024))
    assert (y.dtype, weight.grad.item(), bias.grad.item()) == (torch.float16, 2**-29, 2**-30)


def test_a_residual_block_sums_branches_of_different_scales():
    torch.manual_seed(0)
    x, weight = (torch.randn(2, 2, 3, 3).double().requires_grad_() for _ in range(2))
    skip, main = scaled_branch(unscale(x), 2)
    main = scaled_conv2d(main, weight, padding=1, chooser=ScaleChooser("fixed", constant=8))
    y = skip + keep_scale(nn.ReLU(inplace=True), main)
    got = torch.autograd.grad(loss_scale(y, 4), (x, weight), x.detach())
    plain = x + conv2d(x, weight, padding=1).relu()
    assert_close(got, torch.autograd.grad(plain, (x, weight), x.detach()))


def merged(*branches):
    x = half(0).requires_grad_()
    cotangents = [with_scale(half(g), scale) for g, scale in branches]
    (grad,) = torch.autograd.grad(scaled_branch(x, len(branches) + 1)[1:], x, cotangents)
    return grad.item(), carried_scale(grad)


@pytest.mark.parametrize(
    ("branches", "expected"),
    [
        ([(1, 1), (4, 4)], (8, 4)),
        ([(1024, 1), (256, 128), (0, 8)], (8208, 8)),
        ([(65504, 2)], (32752, 1)),
        ([(65504, 1 / 8)], (32752, 1 / 16)),
        ([(0, 1), (0, 2**20)], (0, 2**20)),
    ],
)
def test_branches_meet_at_the_largest_scale_that_fits(branches, expected):
    assert merged(*branches) == expected


@pytest.mark.parametrize("branch", [(65504, 1 / 16), (math.inf, 8), (math.nan, 8)])
def test_branches_that_fit_at_no_scale_raise(branch):
    with pytest.raises(OverflowError, match="no common scale down to 0.0625"):
        merged((1, 1), branch)


@pytest.mark.parametrize(
    "network",
    [
        lambda x: scaled_conv2d(x, pixel(1)),
        lambda x: scaled_branch(x, 1)[0],
        lambda x: loss_scale(scaled_conv2d(x, pixel(1)).relu(), 2),
        lambda x: loss_scale(x := unscale(x), 2) + loss_scale(x, 4),
    ],
    ids=["no start", "no start of a branch", "a stock layer", "a plain fork"],
)
def test_a_missing_scale_raises(network):
    with pytest.raises(MissingScale, match="carries no loss scale"):
        network(pixel(1)).backward()


def test_a_cotangent_that_was_added_to_loses_its_scale():
    with pytest.raises(MissingScale):
        carried_scale(with_scale(half(1), 2).add_(1))


def test_the_sanity_check_counts_underflow():
    g, weight, log = half([2**-20], [2**-24], [1], [0]), half([2**-6]), SanityLog()
    record = loss_scale_sanity_check(g, weight, 4, 2, log)
    assert log.records == [record] == [SanityRecord(0, 0, 8, 2, 1, 3, -25, -50)]


def test_the_sanity_check_keeps_its_period_and_skips_nan():
    log = SanityLog(period=2)
    for log.iteration in range(4):
        for g, factor in [(1, 1), (1, 1), (math.nan, 1), (60000, 2)]:  # the last gives inf*0
            loss_scale_sanity_check(half([g]), half([0]), factor, 1, log)
    assert [(each.iteration, each.call) for each in log.records] == [(0, 0), (0, 1), (2, 0), (2, 1)]


def test_the_sanity_check_changes_no_gradient():
    stack = make_stack(depth=2, channels=2, size=3)
    logged = gradients(stack, torch.float16, scale=1, log=SanityLog())
    assert_close(logged, gradients(stack, torch.float16, scale=1), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: loss_scale(half(1), 0), "scale must be positive and finite"),
        (lambda: choose_loss_scale(half(1), half(1), math.inf), "prev_scale must be positive"),
        (lambda: ScaleChooser("range"), "unknown rule 'range'"),
        (lambda: ScaleChooser("fixed"), "needs a constant"),
        (lambda: ScaleChooser(n_uf=1), "n_uf must lie"),
        (lambda: ScaleChooser(refresh_every=0), "refresh_every must be positive"),
        (lambda: SanityLog(period=0), "period must be at least 1"),
        (lambda: scaled_conv2d(pixel(1), pixel(1), order="never"), "'early' or 'late'"),
        (lambda: scaled_branch(half(1), 0), "n must be at least 1"),
        (lambda: keep_scale(nn.PReLU(), half(1)), "PReLU has trainable parameters"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_scale_survives_compilation():
    x = torch.ones(3, requires_grad=True)
    torch.compile(lambda x: loss_scale(unscale(x), 128.0), backend="aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
