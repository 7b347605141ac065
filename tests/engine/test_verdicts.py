"""Kinks, jumps, noise and refusals: what must not be called a failure, and what still must."""

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance import Domain, Operator
from conformance.search.trials import run_trial
from conformance.trial import Pin, Trial
from tests.engine.kernels import (
    assert_accepts,
    assert_passes,
    at,
    checks_failed,
    failing,
    kernel,
    quick,
    randn,
    sine,
    wrong_if,
)

X = randn(3, 5)


def rectifier(slope_at_zero):
    step = kernel(F.relu, lambda g, x: g * torch.where(x == 0, slope_at_zero, (x > 0).to(g)))
    return lambda x: step(x)


@pytest.mark.parametrize("reference", [F.relu, None])
@pytest.mark.parametrize("slope", [0.0, 0.5, 1.0, 2.0, -1.0, float("nan")])
def test_at_a_kink_exactly_the_subgradients_pass(slope, reference):
    result = at({"values of x": "zero in places"}, rectifier(slope), X, reference=reference)
    assert not result.refusals and bool(result.findings) == (not 0 <= slope <= 1), str(result)


def test_a_convention_between_the_sides_excuses_nothing_outside_them():
    def steep(x):
        return x.abs() + 3 * (x - x.detach()) * (x == 0)

    assert at({"values of x": "zero in places"}, steep, X, reference=torch.abs).findings


def test_an_honest_formula_passes_where_every_entry_is_in_a_tail():
    fn = kernel(F.logsigmoid, lambda g, x: g * (1 - x.sigmoid()))
    assert_passes(at({"values of x": "offset"}, lambda x: fn(x), X, reference=F.logsigmoid))


def test_autocast_is_judged_at_the_precision_of_its_output():
    def product(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ w

    assert any("autocast" in note for note in assert_passes(quick(product, X, randn(5, 4))).notes)


@pytest.mark.parametrize("reference", [lambda x: x.amax(-1), None])
@pytest.mark.parametrize("pattern", ["tied", "all equal", "whole-numbered"])
def test_tied_maxima_must_share_one_gradient(pattern, reference):
    def all_of_it(g, x):
        return g[..., None] * (x == x.amax(-1, keepdim=True))

    greedy = kernel(lambda x: x.amax(-1), all_of_it)
    choices = {"values of x": pattern, "x.shape[1]": 13}
    assert at(choices, lambda x: greedy(x), X, reference=reference).findings
    assert_accepts(at(choices, lambda x: x.max(-1).values, X, reference=reference))


@pytest.mark.parametrize("cotangent", ["normal", "one-hot"])
def test_another_order_of_tied_entries_passes(cotangent):
    def unstable(x):
        values, indices = x.flip(-1).sort(stable=True)
        return values, x.shape[-1] - 1 - indices

    choices = {"values of x": "tied", "x.shape[1]": 65, "values of the cotangent": cotangent}
    assert_accepts(at(choices, unstable, X, reference=lambda x: x.sort(stable=True)))


def test_nothing_is_judged_at_a_pole():
    def backward(g, y, x):
        return g * x / (x * x + y * y), -g * y / (x * x + y * y)

    for reference in (torch.atan2, None):
        fn = kernel(torch.atan2, backward)
        result = at(
            {"values of every input": "zero"}, fn, X, randn(3, 5, seed=1), reference=reference
        )
        assert assert_accepts(result).verdict == "inconclusive"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_across_a_branch_is_no_fault(dtype):
    def layer(x, w):
        return F.relu(x @ w - 0.1).square().amax(-1)

    example = X.to(dtype), randn(5, 4, dtype=dtype)
    choices = {"x.shape[0]": 1025, "w.shape[1]": 13}
    assert_passes(at(choices, layer, *example, reference=lambda x, w: layer(x, w)))


def test_a_sum_may_run_term_after_term_in_float32():
    def lookup(x):
        return x.index_select(0, torch.zeros(65536, dtype=torch.long))

    choices = {"values of the cotangent": "all equal", "x.shape[1]": 1}
    result = at(choices, lookup, X, reference=lambda x: x[:1].expand(65536, -1))
    assert not result.findings and result.judged


def test_a_surrogate_gradient_needs_its_reference():
    straight = kernel(torch.round, lambda g, x: g)
    outcome = quick(straight, X, reference=lambda x: x + (x.round() - x).detach())
    assert any("surrogate" in note for note in assert_passes(outcome).notes)
    assert failing(straight, X) == {"gradient"}


@pytest.mark.parametrize(
    ("fn", "cause"),
    [(torch.sign, "all-zero"), (lambda x: x.argmax(-1), "no differentiable output")],
)
def test_nothing_judged_is_never_a_pass(fn, cause):
    outcome = quick(fn, X)
    assert outcome.verdict == "inconclusive" and any(cause in note for note in outcome.notes)
    with pytest.raises(conformance.ConformanceError, match=cause):
        conformance.assert_conforms(fn, X, profile="quick")


def test_a_detached_output_fails():
    assert "missing" in quick(lambda x: x.detach().sin(), X).findings[0].message


def only_in(dtype, fn):
    def strict(x):
        assert x.dtype == dtype, "wrong dtype"
        return fn(x)

    return strict


def test_no_float64_and_no_reference():
    assert_passes(quick(only_in(torch.float32, sine()), X))
    wrong = only_in(torch.float32, sine(lambda g, x: g * x.cos() * 1.01))
    assert failing(wrong, X) == {"gradient"}


def test_half_precision_alone_says_how_little_it_resolves():
    outcome = quick(only_in(torch.float16, sine()), X.half())
    assert outcome.verdict != "fail" and any("reference=" in note for note in outcome.notes)


def test_raising_is_a_refusal_unless_the_domain_was_stated():
    def short_only(x):
        assert x.shape[-1] <= 8, "too long"
        return x.sin()

    result = assert_passes(quick(short_only, X)).results[0]
    assert "too long" in result.refusals[0].reason
    assert "declared domain" in quick(short_only, X, domain=Domain(x="a b")).findings[0].message


def test_a_refused_dtype_is_unsupported_and_an_absent_device_skipped():
    outcome = quick(only_in(torch.float32, sine()), X, dtypes=["float32", "float64"])
    assert [each.verdict for each in outcome.results] == ["pass", "unsupported"]
    assert quick(sine(), X, devices="cuda:99").verdict == "skipped"


def test_the_odd_oracle_out_is_named():
    def analytic(input):
        import numpy as np

        return np.sin(input), lambda g: {"input": g * np.cos(input)}

    wrong = sine(lambda g, x: g)
    operator = Operator(
        "sine",
        torch.sin,
        domain=Domain(input="a"),
        analytic=analytic,
        framework=lambda input: wrong(input),
    )
    outcome = assert_passes(conformance.check_operator(operator, dtypes="float64", profile="quick"))
    oracles = outcome.results[0].oracles
    assert oracles["framework"].disagreed and not oracles["analytic"].disagreed
    assert oracles["numerical"].agreed and "torch is the odd one out" in outcome.notes[0]


def test_a_pinned_failure_is_known_until_it_is_fixed():
    def trial(backward, pins=()):
        fn = sine(backward)
        operator = Operator("sine", lambda x: fn(x), domain=Domain(x="a"))
        return run_trial(Trial(operator, "cpu", torch.float64, "quick", pins=pins))

    finding = trial(lambda g, x: g).findings[0]
    pins = (Pin(finding.check, finding.target, finding.case_id, "reported"),)
    known, fixed = trial(lambda g, x: g, pins), trial(lambda g, x: g * x.cos(), pins)
    assert (known.verdict, known.known[0].reason) == ("known", "reported")
    assert (fixed.verdict, len(fixed.fixed)) == ("pass", 1)


def test_a_constant_of_ones_does_not_hide_a_forgotten_factor():
    forgetful = kernel(torch.mul, lambda g, x, w: (g, None))
    outcome = quick(forgetful, X.clone().requires_grad_(), torch.ones(5), reference=torch.mul)
    assert checks_failed(outcome) == {"gradient"}


def test_a_kernel_may_write_grad_itself():
    def backward(g, x):
        x.grad = g * x.cos()

    assert_passes(quick(sine(backward), X, reference=torch.sin))


def test_a_fast_path_that_forgets_the_weight():
    def scale(x, w):
        return x * (w if x.requires_grad else w.detach())

    assert failing(scale, X, X + 1) == {"subset"}


def test_randomness_that_no_seed_reaches_is_inconclusive():
    private = torch.Generator().manual_seed(0)
    outcome = quick(lambda x: x * torch.rand(x.shape, generator=private).round(), X)
    assert outcome.verdict == "inconclusive" and "call to call" in outcome.notes[0]


def test_two_approximations_in_float64_agree():
    def shortened(x):
        return x * 0.7978845608

    outcome = quick(shortened, X.double(), reference=lambda x: x * (2 / torch.pi) ** 0.5)
    assert any("approximations" in note for note in assert_passes(outcome).notes)


@pytest.mark.parametrize("longest_right", [0, 64])
def test_a_fault_in_a_large_example_is_shown_on_a_small_case(longest_right):
    wrong = sine(lambda g, x: g * x.cos() * (1 + (x.shape[-1] > longest_right)))
    finding = quick(wrong, randn(200, 300), reference=torch.sin).findings[0]
    assert f"(1, {max(longest_right + 1, 3)})" in finding.case


def test_a_gradient_lost_to_overflow_fails_with_no_reference():
    naive = kernel(F.softplus, lambda g, x: g * x.exp() / (1 + x.exp()))
    result = at({"values of x": "very large"}, lambda x: naive(x), X)
    assert result.findings[0].check == "gradient" and "It is NaN" in result.findings[0].message


def test_saturated_values_may_all_round_the_same_way():
    def saturated(x, w):
        return (x * w + 4).tanh()

    example = X.abs().bfloat16() / 8, X[0].abs().bfloat16() / 8
    choices = {"x.shape[0]": 65537, "x.shape[1]": 1, "values of the cotangent": "same-signed"}
    assert_accepts(at(choices, saturated, *example, reference=lambda x, w: saturated(x, w)))


def router(scores_of, backward=lambda g, x: g * x.cos()):
    """Keeps the best few tokens."""

    def route(x):
        kept = scores_of(x).topk(x.shape[-1] // 64 + 1).indices
        return sine(backward)(x) * torch.zeros_like(x).scatter(-1, kept, 1)

    return route


def saturated(x):
    """In float32 the best scores are all exactly 1, and in float64 half of them are."""
    return (30 + 10 * x.detach().sign()).sigmoid() * (x.abs() > 1)


def test_a_top_k_may_break_the_ties_that_rounding_makes():
    fn = router(saturated)
    assert_accepts(at({"x.shape[1]": 1025}, fn, randn(3, 8), reference=fn))
    steep = router(saturated, lambda g, x: 1.01 * g * x.cos())
    assert failing(steep, randn(3, 8), reference=fn) == {"gradient"}


@pytest.mark.parametrize("reference", [None, router(torch.sigmoid)])
def test_ties_that_a_narrower_dtype_makes_are_no_excuse(reference):
    def coarse(x):
        return (x if x.dtype == torch.float64 else x.bfloat16().float()).sigmoid()

    assert at({"x.shape[1]": 4097}, router(coarse), randn(3, 8), reference=reference).findings


def test_an_axis_keeps_room_for_a_held_index_that_torch_does_not_check():
    labels, classes = torch.tensor([[2]]), set()

    def loss(scores):
        classes.add(scores.shape[-1])
        assert scores.shape[-1] > 2  # or torch would corrupt the heap
        return wrong_if(True, F.ctc_loss(scores.log_softmax(-1), labels, [len(scores)], [1]))

    assert checks_failed(quick(loss, randn(6, 1, 5), isolate=False)) == {"gradient"}
    assert min(classes) == 3


def test_a_held_index_that_torch_checks_narrows_nothing():
    columns = torch.tensor([0, 3])
    assert quick(lambda x: wrong_if(len(x) < 3, x)[:, columns], randn(6, 5)).verdict == "fail"


def test_an_inference_path_need_not_define_a_row_that_our_mask_hides():
    def attend(x, hidden):
        if x.requires_grad:
            return x.masked_fill(hidden, -1e4).softmax(-1) * ~hidden
        return x.masked_fill(hidden, -torch.inf).softmax(-1)

    hidden = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    assert assert_passes(quick(attend, X, hidden)).results[0].rules["not_finite"]
