"""Each check, with a kernel that fails it and the message that names the cause."""

import itertools

import pytest
import torch

import conformance
from conformance import Contract, Domain, Operator
from conformance.checks.context import Context
from conformance.checks.evaluation import CheckOptions
from conformance.checks.judge import judge_case
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from tests.engine.kernels import (
    assert_passes,
    at,
    checks_failed,
    failing,
    kernel,
    quick,
    randn,
    sine,
)

X, Y = randn(3, 5), randn(3, 5, seed=1)


def only_finding(outcome, check):
    assert checks_failed(outcome) == {check}, str(outcome)
    return outcome.findings[0]


@pytest.mark.parametrize("reference", [torch.sin, None])
@pytest.mark.parametrize(
    ("backward", "form"),
    [
        (lambda g, x: -g * x.cos(), "wrong sign"),
        (lambda g, x: 1.5 * g * x.cos(), "constant factor, 1.5"),
        (lambda g, x: g * (1 + 64 * 2**-24) * x.cos(), "constant factor, 1 + "),
        (lambda g, x: x.cos(), "ignores the cotangent"),
        (lambda g, x: None, "is missing"),
    ],
)
def test_gradient(backward, form, reference):
    finding = only_finding(quick(sine(backward), X, reference=reference), "gradient")
    assert form in finding.message


def test_swapped_arguments_and_a_missing_conjugate():
    swapped = kernel(torch.mul, lambda g, a, b: (g * a, g * b))
    assert "swapped" in quick(swapped, X, Y, reference=torch.mul).findings[0].message
    unconjugated = kernel(torch.mul, lambda g, a, b: (g * b, g * a))
    a, b = randn(3, dtype=torch.complex64), randn(3, dtype=torch.complex64, seed=1)
    assert "conjugate" in quick(unconjugated, a, b, reference=torch.mul).findings[0].message


@pytest.mark.parametrize("reference", [torch.sin, None])
def test_a_tail_block_shrinks_to_just_past_the_block(reference):
    def backward(g, x):
        gradient = g * x.cos()
        if x.ndim and x.shape[-1] > 64:
            gradient[..., x.shape[-1] // 64 * 64 :] = 0
        return gradient

    finding = only_finding(quick(sine(backward), X, reference=reference), "gradient")
    assert "(1, 65)" in finding.case and "is greater than 64" in finding.message
    assert "tail block" in finding.message


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.sin() + 0.01, "The output is wrong"),
        (lambda x: x.sin().flatten(), "of shape"),
        (lambda x: x.sin().double(), "has dtype torch.float64"),
        (lambda x: (x.sin(), x.cos()), "returns output[0], output[1]"),
        (lambda x: x[10], "fails on its own example"),
    ],
)
def test_forward(fn, message):
    assert message in only_finding(quick(fn, X, reference=torch.sin), "forward").message


@pytest.mark.parametrize(
    "reference", [lambda x, b: x + b, pytest.param(None, marks=pytest.mark.slow)]
)
def test_precision(reference):
    def backward(g, x, bias):
        total = torch.zeros_like(bias)
        for row in g.reshape(g.shape[:-1].numel(), g.shape[-1]):
            total += row.sum_to_size(bias.shape[-1:])
        return g, total

    example = X.bfloat16(), randn(5, dtype=torch.bfloat16)
    outcome = conformance.check(kernel(torch.add, backward), *example, reference=reference)
    assert "so the cause is rounding" in only_finding(outcome, "precision").message


def test_a_wrong_formula_for_one_dtype_is_not_called_sound():
    fn = sine(lambda g, x: g * (x.cos() if x.dtype == torch.float64 else x.sin()))
    (finding,) = quick(fn, X, reference=torch.sin).findings
    assert "a path that only the narrower dtype takes" in finding.message


def test_tf32_is_named_and_can_be_declared(monkeypatch):
    monkeypatch.setattr("conformance.checks.context.has_tf32", lambda _: True)

    def rounded(t):
        bits = (t.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF
        return bits.view(torch.float32) if t.dtype == torch.float32 else t

    def product(a, b):
        return rounded(a) @ rounded(b) if a.dtype == torch.float32 else a @ b

    fn = kernel(product, lambda g, a, b: (product(g, b.mT), product(a.mT, g)))
    example = X, randn(5, 4)
    outcome = quick(fn, *example, reference=torch.mm)
    assert "looks like TF32" in only_finding(outcome, "precision").message
    assert_passes(quick(fn, *example, reference=torch.mm, tf32=True))


@pytest.mark.parametrize("reference", [torch.sin, None])
def test_float64_is_held_to_its_precision_only_if_it_is_the_example(reference):
    def narrow(x):
        return x.float().sin().to(x.dtype)

    assert failing(narrow, X.double(), reference=reference) == {"precision"}
    outcome = assert_passes(quick(narrow, X, reference=reference, dtypes="float64"))
    assert any("judged at" in note for note in outcome.notes)


def test_layout():
    def backward(g, x):
        return g * x.as_strided(x.shape, torch.empty(x.shape).stride()).cos()

    finding = only_finding(quick(sine(backward), X), "layout")
    assert finding.trigger == ["`arg0` is not contiguous"] and "strides (1, " in finding.case


def test_a_forward_fault_in_the_examples_own_layout():
    def dense(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()).sin()

    assert failing(dense, X.T) == {"layout"}


def test_subset():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return (g * b, g * a) if ctx.needs_input_grad[0] else (None, None)

    finding = only_finding(quick(Product.apply, X, Y), "subset")
    assert finding.trigger == ["only `b` requires a gradient"]


def test_mutation_is_seen_without_a_version_bump():
    def backward(g, x):
        gradient = g * x.cos()
        x.data.zero_()
        return gradient

    assert "mutation" in failing(sine(backward), X)


def test_memory():
    def unwritten(g, x):
        gradient = torch.empty(x.shape, dtype=x.dtype)
        gradient.view(-1)[:40] = (g * x.cos()).flatten()[:40]
        return gradient

    def overrun(g, x):
        x.data.as_strided((1,), (1,), x.untyped_storage().nbytes() // x.itemsize - 1).fill_(0)
        return g * x.cos()

    assert "uninitialised" in only_finding(quick(sine(unwritten), X), "memory").message
    assert "memory" in failing(sine(overrun), X, reference=torch.sin)


def test_state_kept_between_forward_and_backward():
    latest = []
    fn = kernel(lambda x: (latest.append(x), x.sin())[1], lambda g, x: g * latest[-1].cos())
    assert "another forward" in only_finding(quick(fn, X), "state").message


def test_state_of_a_reused_gradient_buffer():
    buffers = {}

    def backward(g, x):
        return buffers.setdefault((x.shape, x.dtype), x.new_zeros(x.shape)).copy_(g * x.cos())

    outcome = quick(sine(backward), X, reference=torch.sin)
    assert "overwritten by a later call" in only_finding(outcome, "state").message


def test_a_failure_that_comes_and_goes_is_a_finding():
    calls = itertools.count()
    flaky = sine(lambda g, x: g * x.cos() * (2 if next(calls) % 7 == 0 else 1))
    assert "state" in failing(flaky, X, reference=torch.sin)


def test_second_order_is_checked_only_when_asked_for():
    frozen = sine(lambda g, x: g * x.detach().cos())
    assert_passes(quick(frozen, X))
    assert "silently zero" in only_finding(quick(frozen, X, order=2), "second_order").message
    assert_passes(quick(sine(), X, order=2))
    detached = sine(lambda g, x: (g * x.cos()).detach())
    assert not assert_passes(quick(detached, X)).notes


def broadcast_back(g, x):
    return (g * x.cos())[None]


@pytest.mark.parametrize(
    ("implementation", "contract", "message"),
    [
        (torch.sin, Contract(view=True), "should share the storage"),
        (torch.sin, Contract(in_place=lambda input: input.sin()), "must return `input`"),
        (torch.sin, Contract(in_place=lambda input: input.cos_()), "answers differently"),
        (torch.sin, Contract(differentiable=False), "takes a gradient"),
        (torch.sin, Contract(refuses=lambda input: True), "its contract refuses"),
        (torch.sin, Contract(frees_input=lambda input: True), "should be freed"),
        (lambda input: input.float().sin().to(input.dtype), Contract(), "accurate to float32"),
        (lambda input: sine(broadcast_back)(input), Contract(), "which autograd turns into"),
        (
            lambda input: sine(lambda g, x: (g * x.cos()).contiguous())(input),
            Contract(column_major=("input",)),
            "column-major",
        ),
    ],
)
def test_contract(implementation, contract, message):
    operator = Operator(
        "sine", implementation, domain=Domain(input="a b"), framework=torch.sin, contract=contract
    )
    outcome = conformance.check_operator(operator, dtypes="float64", profile="quick")
    assert message in only_finding(outcome, "contract").message


def test_a_repaired_shape_is_only_a_note_outside_the_catalogue():
    outcome = assert_passes(quick(sine(broadcast_back), X))
    assert any("autograd turns" in note for note in outcome.notes)


def test_a_waived_check_is_still_reported():
    outcome = quick(sine(lambda g, x: g.copy_(g * x.cos())), X, allow="mutation")
    assert_passes(outcome)
    assert [each.check for each in outcome.results[0].waived] == ["mutation"]
    assert "WAIVED" in str(outcome)


def test_a_small_error_in_long_rows_is_found_without_float64():
    def backward(g, x):
        p = x.softmax(-1)
        return p * (g - (g * p)[..., :1024].sum(-1, keepdim=True))

    def single_only(x):
        assert x.dtype == torch.float32
        return kernel(lambda x: x.softmax(-1), backward)(x)

    outcome = conformance.check(single_only, X, reference=lambda x: x.softmax(-1))
    assert checks_failed(outcome) & {"gradient", "precision"}


def test_a_backward_that_rounds_to_half_precision_is_found_with_no_reference():
    rounded = sine(lambda g, x: g * x.cos().bfloat16().to(g))
    assert "through bfloat16" in only_finding(quick(rounded, X), "precision").message


def test_rounding_that_large_values_magnify_is_no_second_fault():
    def saving(factor):
        return sine(lambda g, x: factor * g * x.bfloat16().to(x).cos())

    large = at({"values of input": "very large"}, saving(1), X, reference=torch.sin)
    assert checks_failed(large) == failing(saving(1), X, profile="default") == {"precision"}
    assert checks_failed(at({}, saving(1.2), X)) == {"gradient"}


def counting(calls):
    def reference(x):
        calls.append(x.dtype)
        return x.sin()

    return reference


def test_the_reference_runs_about_once_for_each_case():
    calls = []
    (result,) = assert_passes(conformance.check(sine(), X, reference=counting(calls))).results
    assert len(calls) < 1.5 * result.tried


def test_a_wrong_dtype_is_found_after_cases_with_the_right_one():
    def wide_when_long(x):
        return x.sin().double() if x.numel() > 32 else x.sin()

    outcome = quick(wide_when_long, X, reference=torch.sin)
    assert "has dtype torch.float64" in only_finding(outcome, "forward").message


def test_the_kernels_run_does_not_disturb_a_reference_whose_backward_draws():
    noisy = sine(lambda g, x: g * x.cos() * torch.rand((), dtype=torch.float32))
    assert_passes(quick(lambda x: noisy(x), X, reference=noisy, allow="state"))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # as a whole check does
def test_cases_with_the_same_values_share_one_answer_of_the_reference():
    calls = []
    operator = Operator(
        "sine", lambda x: x.sin(), domain=Domain(x="a b"), framework=counting(calls)
    )
    context = Context(operator, "cpu", torch.float32)

    def reference_calls(seed, choices):
        nonlocal context
        calls.clear()
        case = build_case(operator, Recipe(seed, choices), torch.float32, "cpu")
        evaluation = judge_case(context, case, CheckOptions())
        assert evaluation.is_clean and evaluation.is_judged
        context = evaluation.context
        return len(calls)

    reference_calls(0, {})  # this one calibrates
    assert reference_calls(0, {"layout of x": "transposed"}) == 0
    assert reference_calls(0, {"layout of x": "overlapping"}) == 1  # that changes the values
    assert reference_calls(8, {"layout of x": "transposed"}) == 1
