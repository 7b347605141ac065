"""No wrong answer that was seen ends in a pass, and a pass covers every input and output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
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

X, Y = randn(3, 5), randn(3, 5, seed=1)


def skew(x, factor=2):
    return kernel(torch.clone, lambda g, x: g * factor)(x)


def assert_inconclusive(outcome, reason):
    assert outcome.verdict == "inconclusive", str(outcome)
    assert any(reason in note for note in outcome.notes), outcome.notes


def undefined(x):
    """Zero, with a NaN gradient."""
    return (0 * x).sqrt()


@pytest.mark.parametrize("other", [Y.softmax(-1), F.normalize(Y), (Y > 0).float()])
def test_only_tables_and_masks_may_go_without_a_gradient(other):
    assert failing(lambda a, b: a * b.detach(), X, other) == {"gradient"}


def test_an_additive_mask_is_a_constant():
    mask = torch.zeros(3, 5).masked_fill(Y > 0.5, -torch.inf)
    assert (
        assert_passes(quick(lambda x, m: (x + m.detach()).softmax(-1), X, mask))
        .results[0]
        .unreached
    )


def test_a_backward_may_not_rely_on_the_examples_constant():
    inverse = kernel(torch.mul, lambda g, x, s: (g / s, None))
    assert failing(inverse, X.clone().requires_grad_(), Y.sign()) == {"gradient"}


def test_a_backward_may_refuse_strides_but_not_a_shape_that_its_forward_took():
    def picky(takes):
        return sine(lambda g, x: g * x.cos() if takes(x) else 1 / 0)

    assert_passes(quick(picky(torch.Tensor.is_contiguous), X))
    (finding,) = quick(picky(lambda x: x.numel() < 64), X).findings
    assert "after the forward has accepted" in finding.message


def test_strict_accepts_no_refusal_but_the_references():
    def short(x):
        assert x.shape[-1] <= 5, "too long"
        return x.sin()

    assert "too long" in assert_passes(quick(short, X)).results[0].refusals[0].reason
    assert (
        "refuses an input" in quick(short, X, reference=torch.sin, strict=True).findings[0].message
    )
    assert_passes(quick(short, X, reference=lambda x: short(x), strict=True))


def test_differences_judge_where_the_reference_cannot():
    for reference in (lambda x, y: x * y + undefined(x), lambda x, y: (x * y).detach()):
        assert_passes(quick(torch.mul, X, Y, reference=reference))
        outcome = quick(lambda x, y: skew(x) * y, X, Y, reference=reference)
        assert [each.target for each in outcome.findings] == ["x"]


def test_an_input_that_nothing_could_judge_is_no_pass():
    def fn(x, y):
        return x * y + undefined(x)

    assert_inconclusive(
        quick(fn, X, Y, reference=lambda x, y: fn(x, y)), "gradient of `x` be judged"
    )


def test_an_output_that_nothing_could_judge_is_no_pass():
    def fn(x):
        return x.sin(), torch.full((2,), torch.nan, dtype=torch.complex64)

    assert_inconclusive(quick(fn, X, reference=lambda x: fn(x)), "`output[1]` be judged")


def test_a_gradient_that_should_be_zero_is_judged_too():
    outcome = assert_passes(quick(lambda x, b: (x + b).softmax(-1), X, randn(3, 1)))
    assert "The gradient of `b` is zero, and should be." in outcome.notes
    leaking = kernel(lambda x, b: x.clone(), lambda g, x, b: (g, g.sum_to_size(b.shape) / 1000))
    assert failing(leaking, X, randn(3, 1)) == {"gradient"}


@pytest.mark.parametrize("reference", [None, lambda x: (x.sin(), x.cos())])
def test_a_detached_output_fails(reference):
    outcome = quick(lambda x: (x.sin(), x.cos().detach()), X, reference=reference)
    assert "No gradient flows from `output[1]`" in outcome.findings[0].message


def test_an_output_that_is_marked_non_differentiable_is_listed():
    class WithStatistic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(total := x.sum())
            return 2 * x, total

        @staticmethod
        def backward(ctx, g, _):
            return 2 * g

    assert "`output[1]`" in assert_passes(quick(WithStatistic.apply, X)).results[0].unreached[0]


def test_a_waiver_must_leave_something_to_judge():
    assert_inconclusive(quick(skew, X, allow="gradient"), "waived")
    assert_passes(quick(lambda x, y: skew(x) * y, X, Y, allow="gradient"))


def test_an_example_that_never_ran_is_no_pass():
    assert_inconclusive(quick(torch.sin, randn(100, 400), memory_budget=2**20), "did not run")


def rms_norm(x, slip=1):
    eps = torch.finfo(x.dtype).eps * 100

    def backward(g, x):
        scale = (x.square().mean(-1, keepdim=True) + slip * eps).rsqrt()
        return scale * g - x * scale**3 * (g * x).mean(-1, keepdim=True)

    return kernel(lambda x: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt(), backward)(x)


@pytest.mark.parametrize("reference", [None, lambda x: rms_norm(x)])
def test_eps_may_follow_the_dtype_if_the_backward_does_too(reference):
    small = {"values of x": "small"}
    assert_passes(at(small, rms_norm, X, reference=reference))
    slipping = at(small, lambda x: rms_norm(x, 1 + (x.dtype == X.dtype)), X, reference=reference)
    assert slipping.findings


@pytest.mark.parametrize("slope", [1.0, 1.05])
def test_a_threshold_may_be_a_tensor_that_follows_the_dtype(slope):
    def floored(x):
        least = torch.tensor(1e4 * torch.finfo(x.dtype).eps, dtype=x.dtype)
        return kernel(least.maximum, lambda g, x: g * (x > least) * slope)(x)

    assert quick(floored, X).verdict == ("pass" if slope == 1 else "fail")


def test_only_a_stock_formula_may_bend_beside_zero():
    def share(x):
        x = x.float()
        return x * x.abs() / (x.abs() + 1e-7)

    def guarded_square(x):
        return kernel(lambda x: x * (x + 1), lambda g, x: g * x * (2 * x + 1) / (x + 1e-12))(x)

    zeros = {"values of x": "zero in one place"}
    assert_accepts(at(zeros, lambda x: share(x) ** 2 + share(x).abs() * x.sign(), X))
    assert at(zeros, guarded_square, X).findings
    assert at(zeros, lambda x: x.where(x != 0, 0), X).findings
    both = {"values of every input": "zero"}
    assert at(both, lambda x, y: x.where(x != y, x.detach()), X, Y).findings


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_sign_that_only_rounding_samples_flip_hides_no_factor(factor):
    def side(x):
        x = x.double()
        return (x * (1 + 1e-12) / x - 1).sign()

    fn = kernel(
        lambda x: (side(x) * x.sin()).to(x.dtype),
        lambda g, x: (side(x) * g * x.cos() * factor).to(x.dtype),
    )
    assert bool(at({}, fn, X).findings) == (factor != 1)


def test_an_output_may_be_real_at_one_value_and_complex_around_it():
    def turned(x, turns):
        return x * turns if turns == turns.round() else x * turns * (2j * torch.pi * turns).exp()

    result = at({"values of turns": "whole-numbered"}, turned, X, torch.tensor(1.25))
    assert_accepts(result)


def test_a_guard_is_kept_beside_one_that_has_no_partner():
    def squashed(x, slope=1.0):
        margin, least = {torch.float32: (4e-3, 1e-6), torch.float64: (1e-5, 1e-12)}[x.dtype]
        assert not ((x.abs() < least) & (x.abs() < 1e-12)).all()
        return skew(x.tanh().clamp(max=1 - margin), slope)

    large = {"values of x": "large"}
    assert_accepts(at(large, lambda x: squashed(x), X))
    assert at(large, lambda x: squashed(x, 1.002 if x.dtype == X.dtype else 1), X).findings


def test_a_factor_may_not_follow_the_dtype():
    assert failing(lambda x: x * (1.0 if x.dtype == torch.float64 else 0.9), X)


def test_kinks_that_one_input_decides_may_each_take_a_side():
    def greedy(y):
        return kernel(lambda y: y.amax(-1), lambda g, y: g[..., None] * (y == y.amax(-1, True)))(y)

    example, zero = (randn(9, 6).abs() + 1, randn(1)), {"values of s": "zero"}
    assert_accepts(at(zero, lambda x, s: (x * s).max(-1).values, *example))
    assert at(
        zero | {"values of the cotangent": "same-signed"}, lambda x, s: greedy(x * s), *example
    ).findings


def test_two_stock_selections_may_choose_the_same_tied_entry():
    def ends(x):
        return torch.stack([x.min(-1).values, x.max(-1).values])

    def greedy(g, x):
        return g[0, :, None] * (x == x.min(-1, True)[0]) + g[1, :, None] * (x == x.max(-1, True)[0])

    example, ties = randn(16, 2), {"values of x": "all equal"}
    assert_accepts(at(ties, ends, example))
    assert at(ties, lambda x: kernel(ends, greedy)(x), example).findings
    assert at(ties, lambda x: ends(wrong_if(x.std() == 0, x)), example).findings


def test_a_gradient_may_be_right_only_along_a_constraint():
    def entropy(slope):
        return kernel(lambda p: -(p * p.log()).sum(-1), lambda g, p: -g[..., None] * slope(p))

    assert_passes(quick(entropy(torch.log), X.softmax(-1)))
    assert failing(entropy(lambda p: p.log() + p), X.softmax(-1)) == {"gradient"}
    assert failing(entropy(torch.log), X.sigmoid()) == {"gradient"}


def test_a_quantiser_may_take_the_other_step_but_not_another_scale():
    def quantised(scale):
        def linear(x, w):
            rounded = (x / 3).to(torch.float8_e4m3fn).to(x.dtype) * scale
            return (x + (rounded - x).detach()) @ w.T

        return linear

    long = {"x.shape[0]": 4097}
    assert_accepts(at(long, quantised(3), X, randn(7, 5), reference=quantised(3)))
    assert at(long, quantised(3.5), X, randn(7, 5), reference=quantised(3)).findings


def test_one_number_shows_no_domain():
    assert_passes(conformance.check(nn.ReLU(), torch.tensor(-0.7)))
    assert failing(kernel(torch.abs, lambda g, x: g), torch.tensor(0.7), profile="default")


@pytest.mark.parametrize(
    "fn", [lambda x: x.sum().item(), lambda x: (x, x.sum().item()), lambda x: None]
)
def test_the_drop_in_takes_only_tensors_as_outputs(fn):
    with pytest.raises(TypeError, match="needs tensors as outputs"):
        conformance.gradcheck(fn, X.double().requires_grad_())


def test_frozen_backend_flags_change_nothing(monkeypatch):
    # This is what `torch.backends.disable_global_flags` does, which nothing undoes.
    flags = torch.backends.disable_global_flags.__globals__
    monkeypatch.setitem(flags, "__allow_nonbracketed_mutation_flag", False)
    assert_passes(quick(lambda x: x.softmax(-1), randn(4, 16).bfloat16()))
    assert torch.backends.flags_frozen()


QUANTISERS = {
    "round": lambda x: (x * 2**15).round() / 2**15,
    "floor division": lambda x: torch.div(x, 2**-15, rounding_mode="floor") / 2**15,
    "a cast": lambda x: (x * 2**15).long().to(x.dtype) / 2**15,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_fine_steps_are_no_alarm_and_no_hiding_place(quantise, dtype):
    def forward(x):
        return quantise(x) + x.sin()

    x = randn(3, 5).to(dtype)
    for pattern in ("normal", "very large"):
        assert at({"values of x": pattern}, forward, x).findings == []
    for factor in (0, 1.001):
        wrong = kernel(forward, lambda g, x, factor=factor: g * x.cos() * factor)
        assert failing(wrong, x) == {"gradient"}


def test_a_narrow_forward_does_not_pass_for_a_quantiser():
    outcome = quick(lambda x: x.float().sin().double() + x.round(), randn(3, 5).double())
    assert "precision" in checks_failed(outcome)


def test_a_norm_of_infinite_order_is_judged():
    def largest(x):
        return x.norm(torch.inf, -1)

    assert quick(largest, randn(3, 5)).verdict == "pass"
    wrong = quick(lambda x: largest(kernel(torch.clone, lambda g, x: 1.01 * g)(x)), randn(3, 5))
    assert checks_failed(wrong) == {"gradient"}


def test_floating_labels_do_not_blunt_the_tolerance():
    def loss(x, labels, factor):
        wave = kernel(torch.sin, lambda g, x: g * x.cos() * factor)(x)
        return torch.where(labels == 1, wave, x.exp())

    x, labels = randn(3, 5).requires_grad_(), (randn(3, 5, seed=1) > 0).float()
    right, slightly_off = (lambda x, y: loss(x, y, 1)), (lambda x, y: loss(x, y, 1.001))
    assert quick(right, x, labels).verdict == "pass"
    wrong = quick(slightly_off, x, labels, reference=right)
    assert checks_failed(wrong) == {"gradient"}


def test_an_example_that_gives_nan_is_named_as_the_reason():
    outcome = quick(lambda x: (-1 - x * x).log().sum(), randn(3, 5))
    assert outcome.verdict == "inconclusive" and "own output is NaN" in str(outcome)


def by_stored_signs(g, x):
    return g * ((x >= 0).to(x.dtype) - (x < 0).to(x.dtype)).to(torch.int8)


def spectral_loss(x):
    return torch.fft.rfft(x).abs().log().sub(1).abs().mean()


# Each with the shape of its example.
SHARPLY_JUDGED = {
    "signs stored as integers": (kernel(torch.abs, by_stored_signs), (3, 5)),
    "a bound next to one": (lambda x: (1 - x.clamp(max=1 - 1e-7)).log(), (3, 5)),
    **{f"a strongly curved loss of {n}": (spectral_loss, (2, n)) for n in (16, 64, 256)},
}


@pytest.mark.parametrize(("fn", "shape"), SHARPLY_JUDGED.values(), ids=SHARPLY_JUDGED)
def test_a_right_kernel_passes_and_a_slight_factor_fails(fn, shape):
    assert not quick(fn, randn(*shape)).findings
    slight = kernel(torch.clone, lambda g, x: 1.002 * g)
    outcome = quick(lambda x: fn(slight(x)), randn(*shape))
    assert checks_failed(outcome) == {"gradient"} and not outcome.declaration


def test_a_slightly_wrong_backward_is_no_surrogate():
    outcome = quick(kernel(torch.sin, lambda g, x: g * (x.cos() + 2e-5)), randn(3, 5).double())
    assert checks_failed(outcome) == {"gradient"} and not outcome.declaration


def test_a_sparse_constant_is_passed_on():
    matrix, x = randn(4, 3).relu().to_sparse(), randn(3, 5).requires_grad_()
    assert quick(torch.sparse.mm, matrix, x).verdict == "pass"
    doubled = kernel(torch.clone, lambda g, x: 2 * g)
    outcome = quick(lambda matrix, x: torch.sparse.mm(matrix, doubled(x)), matrix, x)
    assert checks_failed(outcome) == {"gradient"}
    assert quick(torch.sparse.mm, matrix, x.detach()).verdict == "pass"


def test_a_backward_that_is_right_only_for_signs_fails():
    divides = kernel(torch.mul, lambda g, x, factor: (g / factor, None))
    example = randn(3, 5).requires_grad_(), randn(5).sign()
    assert failing(divides, *example, profile="default") == {"gradient"}


def eigh(x):
    """In float32 it reads the other triangle, and LAPACK then turns some vectors round."""
    return torch.linalg.eigh(x, "U" if x.dtype == torch.float32 else "L")


def eigenvectors(x, slope=1.0):
    return eigh(kernel(torch.clone, lambda g, x: g * slope)(x + x.mT))[1]


def test_an_eigenvector_may_point_either_way():
    x = randn(4, 4)
    (result,) = quick(lambda x: eigenvectors(x), x).results
    assert result.verdict == "pass" and result.rules["free_choice"] and "jump" not in result.rules
    assert failing(lambda x: eigenvectors(x, 1.01), x) == {"gradient"}


def test_a_sign_that_is_changed_after_the_factorisation_is_not_free():
    def first(x):
        return eigenvectors(x)[..., 0] * (-1 if x.dtype == torch.float32 else 1)

    assert failing(first, randn(4, 4)) == {"forward"}


def test_counts_that_a_kernel_adds_up_in_place_are_added_once():
    def segment_mean(x, index):
        seen = torch.zeros(4, dtype=torch.bool).index_put_((index,), torch.tensor(True))
        counts = torch.zeros(4, dtype=torch.long).index_add_(0, index, torch.ones_like(index))
        return x.new_zeros(4).index_add(0, index, x) / counts.clamp_min(1) * seen

    (result,) = quick(segment_mean, randn(40), torch.arange(40) % 4).results
    assert result.verdict == "pass" and result.resolution < 1e-4


def test_other_signs_are_not_free():
    def negated(x):
        return x.sin() * (-1 if x.dtype == torch.float32 and len(x) == 5 else 1)

    def scrambled(x):
        return eigenvectors(x) * (1 if x.is_contiguous() else torch.eye(len(x)) * -2 + 1)

    assert quick(negated, randn(4, 4)).verdict == "fail"
    assert "layout" in failing(scrambled, randn(4, 4))


def test_a_straight_through_gradient_shows_among_thousands_of_fine_steps():
    def fake_quantise(x):
        return x + ((x * 4096).round() / 4096 - x).detach()

    assert at({}, fake_quantise, randn(64, 256)).findings


def test_a_forward_that_insists_on_a_graph_is_judged():
    def insisting(x, slope=1.0):
        assert x.requires_grad
        return kernel(torch.sin, lambda g, x: g * x.cos() * slope)(x)

    assert quick(lambda x: insisting(x), randn(3, 5)).verdict == "pass"
    assert failing(lambda x: insisting(x, 1.01), randn(3, 5)) == {"gradient"}


def test_a_bad_choice_at_a_kink_is_no_surrogate():
    outcome = quick(lambda x: torch.where(x >= 0, x.relu(), x / 2), randn(3, 5))
    assert checks_failed(outcome) == {"gradient"} and not outcome.declaration


def test_a_tensor_that_refuses_torchs_functions_is_a_usage_error():
    class Guarded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ != "__get__":
                raise TypeError("use `.tensor`")
            return super().__torch_function__(func, types, args, kwargs)

    with pytest.raises(conformance.UsageError, match="Guarded, whose values cannot be varied"):
        quick(torch.sin, randn(3).as_subclass(Guarded))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_parameter_may_only_wrap_its_tensor(factor):
    class Wrapper(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ != "__get__":
                raise TypeError("use `.tensor`")
            return super().__torch_function__(func, types, args, {})

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = Wrapper()
            self.weight.tensor = nn.Parameter(randn(5))

        def forward(self, x):
            return x * skew(self.weight.tensor, factor)

    assert quick(Scaled(), X).verdict == ("pass" if factor == 1 else "fail")


def test_a_context_may_have_an_attribute_called_name():
    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.name = "double"
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g

    assert quick(Named.apply, randn(3, 5)).verdict == "pass"


def test_a_module_may_have_an_attribute_called_buffers():
    layer = nn.Linear(5, 2)
    layer.buffers = ()
    assert quick(layer, randn(3, 5)).verdict == "pass"


def with_a_float32_table(factor):
    table = randn(5, 4, seed=3)
    return kernel(lambda x: x.sin() @ table, lambda g, x: factor * (g @ table.T) * x.cos())


def test_a_float32_table_does_not_cost_the_wide_run():
    (result,) = assert_passes(quick(with_a_float32_table(1), X)).results
    assert result.resolution < 1e-4
    assert failing(with_a_float32_table(1.0001), X) == {"gradient"}


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (0, False), (1.1, False)])
def test_a_faint_branch_is_judged(factor, passes):
    def fn(x, weight):
        single = kernel(torch.clone, lambda g, w: g * (factor if w.dtype == torch.float32 else 1))
        return 3 * x.tanh() + 1e-5 * (x.tanh() * single(weight).tanh())

    assert (quick(fn, X, randn(5, seed=1)).verdict == "pass") == passes


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.linalg.cross(x[:, :3], x[:1, 2:]),
        lambda x: torch.vmap(lambda row: (1 + row[0]) * row)(x),
        lambda x: x.sin() * torch.empty(3, device="meta").add(1).numel(),
    ],
    ids=["a view that is not declared", "a cast of a plain number", "a meta tensor"],
)
def test_unusual_primitives_get_a_verdict(fn):
    assert_passes(quick(fn, X))
    assert failing(lambda x: fn(wrong_if(True, x)), X) == {"gradient"}


@pytest.mark.parametrize("factor", [1, -1])
def test_a_tangent_turns_with_its_eigenvector_and_no_further(factor):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g)
        jvp = staticmethod(lambda ctx, t: t * (factor if t.dtype == torch.float32 else 1))

    def first(x):
        return eigh(Scaled.apply(x + x.mT))[1]

    outcome = quick(first, randn(4, 4))
    assert [each.check for each in outcome.findings] == ["jvp"] * (factor < 0), str(outcome)


@pytest.mark.parametrize("slope", [0, 1])
def test_a_quantiser_is_judged_though_its_largest_entry_lies_on_a_step(slope):
    def layer(x, weight):
        scale = weight.abs().amax(-1, keepdim=True) / 7.5
        levels = kernel(torch.round, lambda g, _: slope * g)(weight / scale)
        return x @ (levels * scale).float().mT.to(x)

    result = at({}, layer, randn(4, 16), randn(6, 16, seed=1))
    assert [each.target for each in result.findings] == ["weight"] * slope, str(result)


def test_a_second_derivative_that_no_case_could_afford_is_inconclusive(monkeypatch):
    monkeypatch.setattr("conformance.checks.evaluation.MEDIUM", 0)
    monkeypatch.setattr("conformance.checks.evaluation.SMALL", 0)
    outcome = quick(sine(lambda g, x: (g * x.cos()).detach()), X, order=2)
    assert outcome.verdict == "inconclusive" and "small enough for a second" in str(outcome)
    assert "interleaved calls" in outcome.results[0].unreached[0]


def test_a_waiver_that_keeps_the_second_derivative_from_being_judged_is_no_pass():
    outcome = quick(lambda x, y: skew(x) * y, X, Y, allow="gradient", order=2)
    assert_inconclusive(outcome, "judge the second derivative")


@pytest.mark.parametrize(("factor", "failed"), [(1, []), (1.5, ["second_order"])])
def test_the_reference_judges_a_double_backward_that_takes_only_bfloat16(factor, failed):
    cosine = kernel(torch.cos, lambda h, x: -factor * h * x.sin())

    def halves(x):
        assert x.dtype == torch.bfloat16
        return sine(lambda g, x: g * cosine(x))(x)

    outcome = quick(halves, X.bfloat16(), reference=torch.sin, order=2)
    assert [each.check for each in outcome.findings] == failed
    if not failed:
        assert_inconclusive(quick(halves, X.bfloat16(), order=2), "cannot judge a second")


def test_a_backward_that_only_the_second_derivative_runs_counts_as_entered():
    class Cosine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.cos()

        @staticmethod
        def backward(ctx, h):
            return -h * ctx.saved_tensors[0].sin()

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * Cosine.apply(ctx.saved_tensors[0])

    for order, is_listed in ((1, True), (2, False)):
        (result,) = quick(Sine.apply, X, order=order).results
        assert any("never entered" in text for text in result.unreached) == is_listed


def test_a_declared_surrogate_need_not_have_the_true_second_derivative():
    def square(x):
        return (x + (x.round() - x).detach()).square()

    assert_passes(quick(square, X, surrogate=["x"], order=2))
