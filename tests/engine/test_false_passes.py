"""Wrong kernels that could hide behind an excuse, or beyond what their example shows."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance import Domain, Floats
from conformance.checks.context import Context
from conformance.declaration.draw import EXAMPLE
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.inference.declare import declare
from conformance.oracles.choices import Chosen, FreeChoices
from conformance.search.trials import run_trial
from conformance.trial import Trial
from tests.engine.kernels import (
    assert_passes,
    at,
    checks_failed,
    failing,
    kernel,
    quick,
    randn,
    sine,
    spy,
    wrong_if,
)
from tests.reproducer.conftest import fork_server, run_script  # noqa: F401

X, W = randn(4, 6), randn(4, 6, seed=1)
ZEROS = {"values of x": "zero in one place"}


@pytest.fixture
def reproduces(run_script):  # noqa: F811
    return lambda finding: "AssertionError" in run_script(finding.reproducer, absent=())


# An excuse covers only what it explains


def magnitude(at_zero):
    return kernel(torch.abs, lambda g, x: g * x.sign().where(x != 0, at_zero))


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize(
    ("join", "at_zero"),
    [(tuple, 100.0), (tuple, torch.nan), (torch.cat, 100.0)],
    ids=["another output", "a NaN", "another entry"],
)
def test_a_jump_excuses_no_gradient_that_passes_beside_it(join, at_zero, has_reference):
    def both(own):
        return lambda x: join([own(x), x.sign()])

    reference = both(torch.abs) if has_reference else None
    assert at(ZEROS, both(magnitude(at_zero)), X, reference=reference).findings
    assert not at(ZEROS, both(magnitude(0.5)), X, reference=reference).findings


def test_the_gradient_is_judged_where_an_output_takes_the_other_side_of_a_jump():
    def gated(own, gate):
        return lambda x: (own(x), gate(x, 0))

    reference = gated(torch.abs, torch.gt)
    assert at(ZEROS, gated(magnitude(100.0), torch.ge), X, reference=reference).findings
    assert at(ZEROS, gated(magnitude(0.0), torch.ge), X, reference=reference).judged


def test_a_nan_at_a_jump_is_no_fault_where_the_slope_around_it_is_flat():
    def backward(g, x):
        return g * (x - x) / (x * x)

    angle = kernel(lambda x: torch.atan2(x, x), backward)
    assert not at(ZEROS, angle, X, reference=lambda x: torch.atan2(x, x)).findings


def test_a_small_kink_excuses_no_large_error():
    def products(x):
        return x.cumprod(-1), x.abs() / 64

    def blind_at_zero(x):
        return kernel(torch.clone, lambda g, x: g * (x != 0))(x).cumprod(-1), x.abs() / 64

    assert at(ZEROS, blind_at_zero, X, reference=products).findings


@pytest.mark.parametrize("unrelated", [torch.linalg.qr, torch.linalg.svd, torch.linalg.eigh])
def test_a_factorisation_frees_no_other_sign(unrelated):
    def signed(x):
        unrelated(torch.eye(2))
        return x.sin() if x.is_contiguous() else -x.sin()

    assert failing(signed, X) == {"layout"}


@pytest.mark.parametrize(
    "factorise",
    [torch.linalg.qr, torch.linalg.eigh, lambda x: torch.linalg.svd(x, full_matrices=False)],
    ids=["qr", "eigh", "svd"],
)
def test_an_oracle_turns_the_vectors_of_a_factorisation_and_keeps_its_product(factorise):
    def product(x):
        first, *rest = factorise(x)
        if factorise is torch.linalg.eigh:
            return rest[0], rest[0] * first @ rest[0].mT
        return first, first * rest[0] @ rest[1] if len(rest) == 2 else first @ rest[0]

    x = (X.T @ X + torch.eye(6)).double()
    operator = declare(product, (x,), {})
    case = build_case(operator, Recipe(0, EXAMPLE), x.dtype, "cpu")
    turned = product(x)[0] * torch.tensor([1, -1, -1, 1, -1, 1])
    problem = FreeChoices({Chosen.VECTORS: [turned]}).followed_in(
        Context(operator, "cpu", x.dtype).own_problem(case, 0)
    )
    torch.testing.assert_close(list(problem.truth.outputs.values()), [turned, x])


def test_a_factorisation_of_a_singular_matrix_is_no_fault():
    assert not at(
        {"layout of A": "expanded over rows"}, lambda A: torch.linalg.qr(A)[0], randn(4, 4)
    ).findings


# Other ranks


def mean_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, -2), target.flatten())


@pytest.mark.parametrize(
    ("wrong", "reference", "example"),
    [
        (lambda x: x / x.shape[1], lambda x: x / x.shape[-1], [X]),
        (lambda x: x.square().sum() / len(x), lambda x: x.square().sum(-1).mean(), [X]),
        (lambda a, b: a @ b / len(a), lambda a, b: a @ b / a.shape[-2], [randn(4, 4), randn(4, 4)]),
        (lambda x, w: x * w * (x.numel() == w.numel()), torch.mul, [X, W]),
    ],
    ids=["a wrong axis", "a mean over the first axis", "a batch of matrices", "a broadcast"],
)
def test_a_reference_that_takes_a_batch_says_what_another_rank_gives(wrong, reference, example):
    assert "forward" in failing(wrong, *example, reference=reference, profile="default")


def test_a_reference_that_moves_its_axis_says_nothing_of_another_rank():
    logits, target = randn(4, 4), torch.tensor([1, 0, 3, 3])
    outcome = assert_passes(conformance.check(mean_loss, logits, target, reference=F.cross_entropy))
    assert outcome.results[0].rules["other_function"]


# Dtypes


@pytest.mark.parametrize("reference", [None, torch.sin])
@pytest.mark.parametrize("odd", [torch.float32, torch.float64])
def test_a_forward_that_is_another_function_in_one_dtype_fails(odd, reference):
    def waves(x):
        return x.cos() if x.dtype == odd else x.sin()

    assert "forward" in failing(waves, X, reference=reference)


def test_a_random_forward_that_is_another_function_in_one_dtype_fails():
    def noisy(x, factor):
        return (
            x * torch.rand(x.shape) if x.dtype == torch.float32 else x * torch.rand_like(x) * factor
        )

    assert failing(lambda x: noisy(x, 3), X) == {"forward"}
    assert_passes(quick(lambda x: noisy(x, 1), X))


def test_a_generator_of_its_own_may_give_other_numbers_in_another_dtype():
    def noisy(x):
        return x + torch.normal(0 * x.detach(), 1, generator=torch.Generator().manual_seed(0))

    assert_passes(quick(noisy, X))


@pytest.mark.parametrize("order", [0, 1])
def test_a_check_that_could_not_have_seen_a_quarter_is_no_pass(order):
    outcome = quick(sine(), X, reference=torch.sin, approximate=0.3, order=order)
    assert outcome.verdict == "inconclusive" and "less than 30%" in outcome.notes[0]
    assert_passes(quick(sine(), X, reference=torch.sin, approximate=0.2, order=order))


SLIGHT = sine(lambda g, x: (g.float() * x.float().cos() * 1.002).to(g.dtype))


@pytest.mark.parametrize("reference", [None, torch.sin])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_example_is_checked_in_float32_too(dtype, reference):
    (result,) = quick(SLIGHT, X.to(dtype), reference=reference).results
    (finding,) = result.findings
    assert result.dtype in str(dtype) and "float32" in finding.message
    operator = declare(SLIGHT, (X.to(dtype),), {}, reference)
    replayed = run_trial(Trial(operator, "cpu", dtype, only_case=finding.case_id))
    assert replayed.findings and replayed.dtype == result.dtype


def test_a_kernel_that_takes_only_half_precision_passes_even_under_strict():
    def halves(x):
        assert x.dtype == torch.bfloat16
        return x.sin()

    assert_passes(quick(halves, X.bfloat16(), reference=torch.sin, strict=True))


def test_half_precision_excuses_no_larger_error_in_float32():
    def waves(x):
        return x.sin() * (1.2 if x.dtype == torch.float32 else 1)

    assert quick(waves, X.bfloat16(), reference=torch.sin).verdict == "fail"


def test_float32_is_not_searched_twice():
    half, _ = quick(SLIGHT, X.bfloat16(), dtypes=["bfloat16", "float32"]).results
    assert half.verdict == "pass"


# Options


@pytest.mark.parametrize("usual", [0.5, 1e-5, -3.5, 2, 3, 64, torch.inf, (2, 2), [0.9, 0.99]])
def test_every_numeric_option_gets_another_value(usual):
    (finding,) = quick(lambda x, knob=usual: wrong_if(knob != usual, x), X).findings
    assert finding.trigger[0].startswith("knob is")


def test_a_backward_that_has_its_own_eps_fails():
    def root(x, eps=1e-8):
        return kernel(lambda x: (x * x + eps).sqrt(), lambda g, x: g * x / (x * x + 1e-8).sqrt())(x)

    assert failing(root, X, profile="default") == {"gradient"}


def test_only_whole_names_are_left_alone_and_they_are_listed():
    def logged(x, verbose=False, save_memory=False):
        assert not verbose
        return wrong_if(save_memory, x)

    assert quick(logged, X).findings[0].trigger == ["save_memory is True"]
    (result,) = quick(logged, X, domain=Domain(save_memory=[False]), strict=True).results
    assert result.verdict == "pass" and "other values of `verbose`" in result.unreached


# Sizes and bounds


@pytest.mark.parametrize(
    "is_wrong",
    [
        lambda m, n: min(m, n) > 128,
        lambda m, n: min(m, n) > 128 and (m - 1) // 128 != (n - 1) // 128,
    ],
    ids=["two blocks each", "unequally many blocks"],
)
def test_two_axes_are_long_at_once(is_wrong):
    outcome = conformance.check(
        lambda x: wrong_if(is_wrong(*x.shape[-2:]), x), X, profile="default"
    )
    assert checks_failed(outcome) == {"gradient"}


def test_a_size_in_the_source_lifts_the_profiles_limit_as_far_as_the_budget_goes():
    def chunked(x):
        return wrong_if(x.numel() > 1 << 19, x)

    (finding,) = conformance.check(chunked, X, reference=torch.clone).findings
    assert "is as large as 524289" in finding.message
    (result,) = conformance.check(chunked, X, reference=torch.clone, memory_budget=2**24).results
    assert "a size of 524,289, which the source suggests" in result.unreached


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.limit = 77

    def forward(self, x):
        return wrong_if(x.shape[-1] == self.limit, x)


def by_closure(limit=77):
    return lambda x: wrong_if(x.shape[-1] == limit, x)


def by_variable(x):
    limit = 7 * 11
    return wrong_if(x.shape[-1] == limit, x)


@pytest.mark.parametrize("fn", [Chunked(), by_closure(), by_variable])
def test_a_size_may_be_named_by_an_attribute_a_closure_or_a_variable(fn):
    assert quick(fn, X).findings[0].trigger == ["x.shape[1] is 77"]


LIMIT = 3000.0


@pytest.mark.parametrize(
    ("forward", "example"),
    [
        (lambda x: x.clamp(max=torch.finfo(torch.float8_e5m2).max), X),
        (lambda x: x.clamp(min=-LIMIT), X.sigmoid()),
        (lambda x: torch.from_numpy(x.detach().numpy().clip(-LIMIT, LIMIT)), X),
    ],
    ids=["computed", "below a positive example", "outside torch"],
)
def test_values_pass_a_bound_that_the_kernel_names(forward, example):
    (finding,) = quick(kernel(forward, lambda g, x: g), example).findings
    assert finding.check == "gradient" and "around" in finding.trigger[0]


# Signs


@pytest.mark.parametrize("options", [{}, {"domain": Domain(x="a b"), "strict": True}])
def test_the_identity_is_no_relu(options):
    outcome = quick(lambda x: x + 0, X.sigmoid(), reference=lambda x: x.relu(), order=0, **options)
    assert outcome.findings[0].trigger == ["`x` is of either sign"]


def test_one_input_turns_negative_where_another_cannot():
    def scaled(x, scale):
        return kernel(torch.abs, lambda g, x: g)(x) * scale.log()

    assert [each.target for each in quick(scaled, X.sigmoid(), W.sigmoid()).findings] == ["x"]


def test_a_softmax_of_uniform_numbers_meets_large_ones():
    def naive(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    assert quick(naive, X.sigmoid(), reference=lambda x: x.softmax(-1), order=0).findings


def test_a_share_passes_one_where_it_cannot_be_negative():
    capped = kernel(lambda x: x.log().clamp(max=0), lambda g, x: g / x)
    assert "above 1" in conformance.check(capped, X.sigmoid()).findings[0].trigger[0]


def test_signs_that_were_not_taken_are_listed_and_a_stated_range_is_kept():
    (result,) = assert_passes(quick(lambda x: x.log(), X.sigmoid())).results
    assert "negative values of `x`, as no case with them was taken" in result.unreached
    watched, calls = spy(lambda x: x.sin())
    assert_passes(conformance.check(watched, X.sigmoid(), domain=Domain(x=Floats(low=0))))
    assert all((x >= 0).all() for (x,) in calls)


# Unmarked inputs


def scaling(of_w):
    return lambda x, w: kernel(torch.mul, lambda g, x, w: (g * w, of_w(g * x)))(x, w)


@pytest.mark.parametrize("reference", [None, torch.mul, lambda x, w: x * w.detach()])
def test_an_unmarked_input_may_lack_a_gradient_but_not_have_a_wrong_one(reference):
    def check(of_w, **options):
        marked = X.clone().requires_grad_()
        return quick(scaling(of_w), marked, W, reference=reference, strict=True, **options)

    assert check(torch.neg).findings[0].trigger == ["`w` requires a gradient"]
    assert_passes(check(torch.neg, domain=Domain(w=Floats(constant=True))))
    assert not any("`w`" in each for each in assert_passes(check(torch.clone)).results[0].unreached)
    for missing in (lambda _: None, torch.zeros_like):
        assert any("`w`" in each for each in assert_passes(check(missing)).results[0].unreached)


def test_the_gradient_of_an_unmarked_input_is_checked_at_other_sizes():
    tail = scaling(lambda each: each * (torch.arange(each.shape[-1]) < 32))
    assert failing(tail, X.clone().requires_grad_(), W, profile="default") == {"gradient"}


@pytest.mark.parametrize("returns_it_too", [False, True])
def test_a_gradient_that_is_written_and_returned_counts_twice(returns_it_too, reproduces):
    class Writing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            gradient = g * ctx.x.detach().cos()
            ctx.x.grad = gradient.clone() + (0 if ctx.x.grad is None else ctx.x.grad)
            return gradient if returns_it_too else None

    findings = quick(Writing.apply, X).findings
    assert ["counted twice" in each.message for each in findings] == [True] * returns_it_too
    assert all(reproduces(each) for each in findings)


# Other paths through the kernel


@pytest.mark.parametrize("reference", [None, torch.sin])
def test_the_path_with_no_gradients_is_checked_at_other_sizes(reference):
    def short_in_inference(x):
        return x.sin() * (1 if x.requires_grad else torch.arange(x.shape[-1]) < 32)

    (finding,) = quick(short_in_inference, X, reference=reference).findings
    assert finding.check == "subset" and "if no input requires a gradient" in finding.message


def test_a_gradient_that_is_missing_only_on_the_very_first_call_fails():
    calls = itertools.count()
    lazy = sine(lambda g, x: g * x.cos() if next(calls) else None)
    assert failing(lazy, X, reference=torch.sin) == {"state"}


@pytest.mark.parametrize("place", ["diagnosis._wide_answer", "repeats._interleave"])
def test_a_wrong_answer_stands_though_memory_then_runs_out(place, monkeypatch):
    def exhausted(evaluation):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(f"conformance.checks.{place}", exhausted)
    assert checks_failed(at({}, lambda x: wrong_if(True, x), X, reference=torch.clone))


# Autocast


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_fault_under_autocast_is_found_unasked(dropout):
    def linear(x, w, factor):
        y = F.dropout(F.linear(x, w), dropout)
        return y * factor if torch.is_autocast_enabled("cpu") else y

    assert failing(lambda x, w: linear(x, w, 1.5), X, W) == {"autocast"}
    assert_passes(quick(lambda x, w: linear(x, w, 1), X, W))


def test_other_random_numbers_under_autocast_are_no_fault():
    def noisy(x, w):
        y = F.linear(x, w)
        return y * torch.randn(y.numel() + (y.dtype == torch.bfloat16))[-y.numel() :].view(y.shape)

    assert assert_passes(quick(noisy, X, W)).results[0].rules["other_draws"]


# What a call writes


class Norm(nn.Module):
    """A batch norm that replaces its buffers, and has no counter."""

    def __init__(self, momentum=0.1, updates_in_eval=False):
        super().__init__()
        self.momentum, self.updates_in_eval = momentum, updates_in_eval
        self.register_buffer("running_mean", torch.zeros(6))
        self.register_buffer("running_var", torch.ones(6))

    def forward(self, x):
        mean, var = self.running_mean.clone(), self.running_var.clone()
        y = F.batch_norm(x, mean, var, None, None, self.training, self.momentum)
        self.running_mean, self.running_var = mean, var
        if self.updates_in_eval and not self.training:
            self.running_mean = mean.lerp(x.detach().transpose(0, 1).flatten(1).mean(1), 0.1)
        return y


@pytest.mark.parametrize("training", [True, False])
def test_a_modules_buffers_are_compared_with_the_references(training):
    def check(**options):
        reference = nn.BatchNorm1d(6, affine=False).train(training)
        return quick(Norm(**options).train(training), X, reference=reference)

    assert_passes(check())
    assert check(momentum=0.9).findings[0].target == "self.running_mean"
    assert check(updates_in_eval=True).findings[0].target == "self.running_mean"


def test_a_reference_may_replace_its_buffers(reproduces):
    assert_passes(quick(nn.BatchNorm1d(6, affine=False), X, reference=Norm()))
    assert reproduces(quick(Norm(0.9), X, reference=Norm()).findings[0])


@torch.no_grad()
def adam(p, g, peak, amsgrad=False):
    if amsgrad:
        torch.maximum(peak, g.abs(), out=peak)
    p.sub_(g.sign(), alpha=0.01)


def forgetful_adam(p, g, peak, amsgrad=False):
    adam(p, g, peak.clone(), amsgrad)


def test_an_update_that_returns_nothing_is_judged_by_what_it_leaves(reproduces):
    example = X, W, randn(4, 6, seed=2)
    assert_passes(
        quick(lambda *args, amsgrad=False: adam(*args, amsgrad), *example, reference=adam, order=0)
    )
    (finding,) = quick(forgetful_adam, *example, reference=adam, order=0).findings
    assert "What the call leaves in `peak` is wrong when amsgrad is True" in finding.message
    assert reproduces(finding)
    assert (
        "`order=0`"
        in quick(lambda p, g, peak: adam(p, g, peak), *example, reference=adam).notes[-1]
    )


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_the_gradient_of_an_update_in_place_is_judged(factor, verdict):
    def squash(x):
        x.copy_(sine(lambda g, x: factor * g * x.cos())(x.clone()))

    def reference(x):
        x.sin_()

    assert quick(squash, X, reference=reference).verdict == verdict


@pytest.mark.parametrize(("momentum", "verdict"), [(0.1, "pass"), (0.9, "fail")])
def test_statistics_that_are_passed_as_arguments_are_compared(momentum, verdict):
    def norm(momentum):
        return lambda x, mean, var: F.batch_norm(x, mean, var, training=True, momentum=momentum)

    example = X.clone().requires_grad_(), torch.zeros(6), torch.ones(6)
    assert quick(norm(momentum), *example, reference=norm(0.1)).verdict == verdict


def test_a_reference_may_overwrite_an_argument_out_of_convenience():
    def sloppy(x, scale):
        return x * scale.mul_(2)

    assert_passes(
        quick(lambda x, scale: 2 * x * scale, X.clone().requires_grad_(), W, reference=sloppy)
    )
