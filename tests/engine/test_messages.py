"""What a failure says. Each cause is named where it is true, and not on a near miss."""

import inspect
import itertools
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Literal

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance import Domain, Floats
from conformance.generator.recipe import Recipe
from conformance.inference.callables import name_of
from conformance.inference.declare import declare
from conformance.search.trials import run_trial
from conformance.trial import Pin, Trial
from tests.engine.kernels import kernel, quick, randn, sine, wrong_if

X, Y = randn(4, 6), randn(4, 6, seed=1)
HERE = Path(__file__).name
either_oracle = pytest.mark.parametrize("is_referenced", [True, False])


def first(fn, *args, reference=None, domain=None, seed=0):
    """Return the first finding of a quick check, which ends there."""
    operator = declare(fn, args, {}, reference, domain)
    result = run_trial(Trial(operator, "cpu", args[0].dtype, "quick", seed, until=bool))
    assert result.verdict == "fail", str(result)
    return result.findings[0]


def of(forward, backward, *args, is_referenced=True):
    reference = forward if is_referenced else None
    return first(kernel(forward, backward), *args or [X], reference=reference)


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"{HERE}:{start + next(i for i, each in enumerate(lines) if text in each)}"


# The example


@either_oracle
def test_a_failing_example_comes_first_with_its_relative_error(is_referenced):
    finding = of(torch.sin, lambda g, x: 1.25 * g * x.cos(), is_referenced=is_referenced)
    assert finding.message.startswith("The example itself fails, with a relative error of 0.25. ")
    assert "(4, 6)" in finding.example and not finding.trigger


def test_the_error_of_a_large_example_is_estimated_without_a_reference():
    finding = first(sine(lambda g, x: 1.2 * g * x.cos()), randn(16, 16))
    assert "with a relative error of about 0.2." in finding.message


def test_a_right_example_comes_first_too():
    finding = first(lambda x: wrong_if(x.ndim == 3, x).sin(), X)
    assert finding.message.startswith("The example itself is right. ") and not finding.example
    assert finding.trigger == ["`x` has rank 3"]


def test_an_example_with_another_fault_is_not_called_right():
    fn = kernel(torch.mul, lambda g, a, b: (2 * g * b, g * a * (1 + (g.shape[-1] > 32))))
    always, at_length = quick(fn, X, Y, reference=torch.mul).findings
    assert always.example and at_length.message.startswith("The example does not show this. ")


# Shrinking


def normalise(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def without_the_variance(g, x):
    return (g - g.mean(-1, keepdim=True)) * (x.var(-1, False, keepdim=True) + 1e-5).rsqrt()


@either_oracle
def test_a_norm_is_not_shrunk_to_a_width_at_which_its_gradient_vanishes(is_referenced):
    def uncentred(g, x):
        return g * (x.var(-1, False, keepdim=True) + 1e-5).rsqrt()

    finding = of(normalise, uncentred, randn(4, 16), is_referenced=is_referenced)
    assert 3 <= int(re.search(r"(\d+)\)$", finding.case)[1]) < 16


@pytest.mark.parametrize("seed", range(3))
def test_the_error_is_still_plain_in_the_smallest_case(seed):
    fn = sine(lambda g, x: g * (x.cos() + 0.002 * x**4))
    entry = first(fn, randn(4, 16), reference=torch.sin, seed=seed).entry
    assert abs(float(entry.got) / float(entry.expected["framework"]) - 1) > 0.01


# Triggers


def trigger(is_wrong, example=X, **options):
    def fn(x):
        return wrong_if(is_wrong(x), x).sin()

    return first(fn, example, reference=torch.sin, **options).trigger


def width(x):
    return x.shape[-1] if x.ndim > 1 else 8


def rows(x):
    return x.shape[:-1].numel()


@pytest.mark.parametrize(
    ("is_wrong", "words"),
    [
        (lambda n: n % 2, "is odd"),
        (lambda n: n == 33, "is 33"),
        (lambda n: n % 8, "is not a multiple of 8"),
        (lambda n: n & (n - 1), "is not a power of two"),
        (lambda n: n > 20, "is greater than 20"),
        (lambda n: n >= 32, "is at least 32"),
        (lambda n: n > 32 and n % 32, "is greater than 32 and not a multiple of 32"),
        (lambda n: n < 5, "is less than 5"),
        (lambda n: n != 8, "is not 8"),
    ],
)
def test_a_rule_of_sizes(is_wrong, words):
    assert trigger(lambda x: is_wrong(width(x)), randn(3, 8)) == [f"x.shape[1] {words}"]


def test_an_odd_example_is_told_that_even_lengths_are_right():
    assert trigger(lambda x: width(x) % 2, randn(4, 7)) == ["x.shape[1] is odd"]


@pytest.mark.parametrize(
    ("is_wrong", "shape", "words"),
    [
        (lambda x: x.ndim > 1 and width(x) % 5, (3, 10), "x.shape[1] is not a multiple of 5"),
        (lambda x: x.ndim > 1 and width(x) % 256, (2, 256), "x.shape[1] is not a multiple of 256"),
        (lambda x: x.numel() % 5, (3, 10), "the number of elements of `x` is not a multiple of 5"),
        (
            lambda x: x.ndim == 2 and len(x) and width(x) % len(x),
            (3, 6),
            "x.shape[1] is not a multiple of 3 while x.shape[0] is 3",
        ),
    ],
)
def test_a_block_that_divides_the_example(is_wrong, shape, words):
    assert trigger(is_wrong, randn(*shape)) == [words]


def test_sizes_that_follow_no_rule_are_listed():
    def fn(x):
        return wrong_if(width(x) in (1, 3, 9, 33), x).sin()

    finding = first(fn, randn(4, 8), reference=torch.sin)
    assert re.fullmatch(r"x.shape\[1\] is \d+", *finding.trigger)
    assert "Of the sizes tried for x.shape[1], it was wrong at" in finding.message


@pytest.mark.parametrize(
    ("is_wrong", "example", "words"),
    [
        (lambda x: rows(x) > 64, randn(2, 5, 4), "the number of rows of `x` is greater than 64"),
        (lambda x: rows(x) > 16, randn(9, 4), "x.shape[0] is greater than 16"),
        (lambda x: x.numel() > 100, X, "the number of elements of `x` is greater than 100"),
        (
            lambda x: x.numel() % 64,
            randn(4, 16),
            "the number of elements of `x` is not a multiple of 64",
        ),
        (
            lambda x: x.ndim == 3 and x.shape[1] > 64,
            randn(2, 5, 4),
            "x.shape[1] is greater than 64",
        ),
    ],
)
def test_a_threshold_names_what_passes_it(is_wrong, example, words):
    assert trigger(is_wrong, example) == [words]


def test_two_remainders_are_not_taken_for_that_of_a_product():
    words = trigger(lambda x: x.ndim == 2 and len(x) % 8 and width(x) % 8, randn(8, 8))
    assert not any("number of" in each for each in words)


def biased(is_affected):
    """A sine whose bfloat16 gradient is too large, by about as much as is allowed."""

    def backward(g, x):
        wide = torch.promote_types(x.dtype, torch.float32)
        factor = 1.03 if x.dtype == torch.bfloat16 and is_affected(x) else 1
        return (g.to(wide) * x.to(wide).cos() * factor).to(x.dtype)

    return sine(backward)


@pytest.mark.parametrize("shape", [pytest.param((4, 16), marks=pytest.mark.slow), (64, 32)])
def test_a_uniform_bias_is_not_blamed_on_the_size_at_which_it_happened_to_show(shape):
    outcome = conformance.check(
        biased(lambda x: True), randn(*shape).bfloat16(), reference=torch.sin
    )
    (finding,) = outcome.findings
    assert "too large, by 0.03" in finding.message and finding.trigger == []


def test_a_case_too_coarse_to_show_a_bias_is_not_called_right():
    def forward(x):
        assert x.dtype == torch.bfloat16
        return x.sin()

    fn = kernel(forward, lambda g, x: (1.15 * g.float() * x.float().cos()).to(x.dtype))
    (finding,) = conformance.check(fn, randn(8, 16).bfloat16()).findings
    assert finding.trigger == [] and "is right" not in finding.message


def test_a_slight_bias_keeps_the_trigger_that_it_has():
    fn = biased(lambda x: width(x) > 32)
    (finding,) = conformance.check(fn, randn(4, 16).bfloat16(), reference=torch.sin).findings
    assert [each.partition(" ")[0] for each in finding.trigger] == ["input.shape[1]"]


def test_two_extents_that_must_be_equal():
    (words,) = trigger(lambda x: x.ndim == 2 and x.shape[0] != x.shape[1], randn(4, 4))
    assert " differs from " in words


def strided(is_misread):
    def fn(x):
        return wrong_if(is_misread(x), x).sin()

    return first(fn, X, reference=torch.sin)


def test_a_fault_of_every_layout_is_not_blamed_on_one():
    assert strided(lambda x: not x.is_contiguous()).trigger == ["`x` is not contiguous"]


def test_a_fault_of_one_layout_is():
    finding = strided(lambda x: x.ndim == 2 and x.stride(0) == 1 < x.stride(1))
    assert finding.trigger == ["`x` is transposed"]
    assert "does not show in these layouts: stepped, padded, expanded" in finding.message


def test_a_layout_with_another_fault_is_not_called_right():
    def fn(x):
        if x.ndim == 2 and x.stride(0) == 1 < x.stride(1):
            x.detach().add_(1)
        return wrong_if(not x.is_contiguous(), x).sin()

    findings = {finding.check: finding for finding in quick(fn, X, reference=torch.sin).findings}
    assert findings.keys() == {"mutation", "layout"}
    assert "stepped" in findings["mutation"].message and "are right" not in str(findings)


def test_every_wrong_value_of_an_option_is_named():
    def fn(x, reduction: Literal["a", "b", "c", "d"] = "a"):
        return wrong_if(reduction in "bd", x).sin()

    assert first(fn, X).trigger == ["reduction is b or d"]


def test_the_one_other_number_that_was_tried_is_not_blamed():
    def fn(x, cap=5.0):
        return wrong_if(cap != 5, x).sin()

    assert first(fn, X).trigger == ["cap is changed from 5.0 to 2.5"]


@pytest.mark.parametrize("seed", range(4))
def test_what_cures_a_fault_by_luck_is_no_trigger(seed):
    """A third of all cases are wrong, by a digit of their first entry."""

    def is_unlucky(x):
        return x.numel() and int(x.flatten()[0].half().item() * 997 % 3) == 0

    example = next(each for n in itertools.count() if not is_unlucky(each := randn(4, 6, seed=n)))
    assert trigger(is_unlucky, example, seed=seed, domain=Domain(x=Floats(zeros=False))) == []


def test_an_output_whose_cotangent_is_dropped():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, g, _):
            return 2 * g

    finding = first(Both.apply, X)
    assert finding.trigger == ["output[1] has a cotangent"]
    assert "It drops the cotangent of `output[1]`." in finding.message


# Patterns


@either_oracle
@pytest.mark.parametrize(
    ("scale", "words"),
    [
        (lambda x: 1.5, "times a constant factor, 1.5."),
        (lambda x: -1, "It has the wrong sign."),
        (lambda x: -0.99, "times a constant factor, -0.99."),
        (lambda x: x.numel(), "times a factor that depends on the shapes: 3 at"),
        (lambda x: 2 + x.mean(), None),
        (lambda x: 3 + x.tanh() / 20, None),
    ],
)
def test_a_factor(scale, words, is_referenced):
    def backward(g, x):
        return g * x.cos() * torch.as_tensor(scale(x.detach()))

    message = of(torch.sin, backward, is_referenced=is_referenced).message
    assert words in message if words else "true value times" not in message


@either_oracle
@pytest.mark.parametrize(
    ("forward", "backward", "is_swapped"),
    [
        (torch.mul, lambda g, a, b: (g * a, g * b), True),
        (torch.mul, lambda g, a, b: (g * a, g * a), False),
        (torch.sub, lambda g, a, b: (-g, -g), False),
    ],
    ids=["swapped", "one is the other's", "a sign"],
)
def test_swapped(forward, backward, is_swapped, is_referenced):
    message = of(forward, backward, X, Y, is_referenced=is_referenced).message
    assert ("swapped" in message) == is_swapped


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (
            lambda a, b: (a + b).sin() + a * a,
            lambda g, a, b: (g * (a + b).cos(),) * 2,
            "It equals the true gradient of",
        ),
        (
            lambda a, b: a * b + a.sin(),
            lambda g, a, b: (g * b, g * a + g * a.cos()),
            "has the opposite error",
        ),
        (lambda a, b: a * b.sin(), lambda g, b, a: (g * b.sin(), g * a * b.cos()), "` exchanged."),
        (lambda a, b: a.sin() + b, lambda g, a, b: (g * b.cos(), g), "` in place of `"),
        (
            lambda a, b: a.sin() + b,
            lambda g, a, b: (g * (a.sin() + b).cos(), g),
            "`output` in place of `a`",
        ),
        (lambda a, b: a.sin() + b, lambda g, a, b: (1e-9 * g * a, g), ""),
    ],
    ids=[
        "one for both",
        "added to the other",
        "saved in turn",
        "the other saved",
        "output",
        "stale",
    ],
)
def test_buffers_that_are_mixed_up_are_no_missing_term(forward, backward, words):
    outcome = quick(kernel(forward, backward), X, Y, reference=forward)
    assert outcome.findings and words in str(outcome) and " term " not in str(outcome)


@either_oracle
def test_a_transposed_gradient(is_referenced):
    def backward(g, a, b):
        return g @ b.T, (g.T @ a).reshape(b.shape)

    finding = of(torch.mm, backward, X, randn(6, 5), is_referenced=is_referenced)
    assert "It holds the transpose of the true value." in finding.message


@pytest.mark.parametrize(
    ("start", "words"), [(32, "Only the tail block is wrong"), (-1, "Only the last entries")]
)
def test_a_lost_tail_is_told_from_a_lost_last_entry(start, words):
    def backward(g, x):
        gradient = g * x.cos()
        if width(x) > 32:
            gradient[..., start:] = 0
        return gradient

    assert words in of(torch.sin, backward).message


def test_the_opposite_errors_of_a_difference_are_no_mix_up():
    def backward(g, a, b):
        return g * (a - b).sigmoid(), -g * (a - b).sigmoid()

    assert "A term is missing" in of(lambda a, b: silu(a - b), backward, X, Y).message


def silu(x):
    return x * x.sigmoid()


def silu_backward(sign):
    def backward(g, x):
        s = x.sigmoid()
        return g * (s + sign * x * s * (1 - s))

    return backward


@either_oracle
@pytest.mark.parametrize(
    ("sign", "words"),
    [
        (-1, "A term has the wrong sign: negating the right operand of a `+` at {}"),
        (0.5, "wrong coefficient: multiplying the right operand of a `+` at {} by 2"),
        (0, "A term is missing: the one that flows through `sigmoid` in the {1}"),
    ],
)
def test_one_wrong_term(sign, words, is_referenced):
    message = of(silu, silu_backward(sign), is_referenced=is_referenced).message
    source = "reference" if is_referenced else "forward"
    assert words.format(line_of(silu_backward, "return g *"), source) in message


def test_the_error_of_a_symmetric_example_is_that_of_its_symmetric_part():
    root = randn(4, 4)
    lower = kernel(torch.tril, lambda g, x: 1.5 * g.tril())
    (finding,) = quick(lower, root @ root.T + torch.eye(4)).findings
    assert "a relative error of 0.5." in finding.message


def test_a_term_too_many():
    assert "a term too many" in of(torch.sin, lambda g, x: g * x.cos() + g * x).message


def test_a_missing_term_inside_a_fused_forward_and_in_a_reduction():
    assert "`sigmoid` inside `silu`" in of(F.silu, lambda g, x: g * x.sigmoid()).message
    message = of(normalise, without_the_variance).message
    assert "A term is missing" in message and "`rsqrt`" in message


def test_a_wrong_sign_in_a_backward_that_is_out_of_sight():
    def in_numpy(g, x):
        g, x, s = (each.detach().numpy() for each in (g, x, x.sigmoid()))
        return torch.as_tensor(g * (s - x * s * (1 - s)))

    assert "wrong sign: the one that flows through `sigmoid`" in of(silu, in_numpy).message


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, x: g * (x.sigmoid() + x * x.sigmoid() * (1 - x.tanh())),
        lambda g, x: g * (1.01 * x).sigmoid(),
    ],
    ids=["another function in a term", "nearly a missing term"],
)
def test_no_term_is_blamed_unless_it_accounts_for_the_whole_error(backward):
    assert " term " not in of(silu, backward).message


def test_an_option_that_the_backward_ignores():
    def check(used):
        def fn(x, power: float = 1.0):
            return kernel(lambda x: (power * x).sin(), lambda g, x: g * (used(power) * x).cos())(x)

        return first(fn, X).message

    assert "the backward ignores `power`" in check(lambda power: 1.0)
    assert "ignores" not in check(lambda power: power**2)


def test_contributions_that_overwrite_each_other():
    def lookup(accumulate, factor):
        def backward(g, table, index):
            return torch.zeros_like(table).index_put_((index,), g * factor(g), accumulate), None

        return of(lambda t, i: t[i], backward, X, torch.tensor([2, 1, 2])).message

    assert "Contributions are lost" in lookup(False, lambda g: 1)
    assert "Contributions" not in lookup(True, torch.cos)


def test_what_holds_only_at_the_smallest_size_is_no_pattern():
    def exclusive(g, x):
        return g.flip(-1).cumsum(-1).flip(-1) - g

    assert "Contributions" not in of(lambda x: x.cumsum(-1), exclusive).message


def masked_sine(backward):
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.state = torch.get_rng_state()
            return x.sin() * torch.rand(x.shape)

        @staticmethod
        def backward(ctx, g):
            return backward(ctx, g * ctx.saved_tensors[0].cos())

    return Masked.apply


def restored(ctx, gradient):
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(ctx.state)
        return gradient * torch.rand(gradient.shape).square()


@pytest.mark.parametrize(
    ("backward", "is_random"),
    [
        (lambda ctx, each: each * torch.rand(each.shape), True),
        (restored, False),
        (lambda ctx, each: restored(ctx, each) * (1 + torch.rand(each.shape) / 1e4), False),
    ],
    ids=["draws again", "restores the state", "rounds at random"],
)
def test_a_backward_that_draws_random_numbers(backward, is_random):
    assert ("draws random numbers" in first(masked_sine(backward), X).message) == is_random


def wrong_once(key):
    seen = set()

    def backward(g, x):
        is_new = (name := key(x)) not in seen
        seen.add(name)
        return g * x.cos() * (1 + is_new)

    return sine(backward)


@either_oracle
@pytest.mark.parametrize("key", [lambda x: x.shape, lambda x: (x.shape[-1:], x.dtype)])
def test_wrong_only_on_the_first_call_at_a_shape(key, is_referenced):
    finding = first(wrong_once(key), X, reference=torch.sin if is_referenced else None)
    assert finding.trigger == ["the call is the first at its shape"]


def test_other_faults_that_come_and_go_are_given_no_trigger():
    calls = itertools.count()
    every_seventh = sine(lambda g, x: g * x.cos() * (1 + (next(calls) % 7 == 0)))
    by_values = wrong_once(lambda x: (x.shape, x.sum().item()))
    for fn in (wrong_once(lambda x: None), every_seventh, by_values):
        assert first(fn, X, reference=torch.sin).trigger == []


# Beside a known failure


def with_pin(is_known, is_new, example=X, **options):
    """Return the result for a kernel with two faults, of which the first is a known failure."""
    pinned = first(lambda x: wrong_if(is_known(x), x).sin(), example, reference=torch.sin)
    pin = Pin(pinned.check, pinned.target, pinned.case_id, "known", pinned.control_id)
    operator = declare(
        lambda x: wrong_if(is_known(x) or is_new(x), x).sin(), [example], {}, torch.sin
    )
    return run_trial(Trial(operator, "cpu", example.dtype, "quick", pins=(pin,), **options))


def test_a_new_fault_is_not_shrunk_into_a_known_one():
    (finding,) = with_pin(lambda x: width(x) % 2, lambda x: width(x) > 20).findings
    assert finding.trigger == ["x.shape[1] is greater than 20"] and finding.control_id


@pytest.mark.parametrize(("has_spread", "verdict"), [(True, "fail"), (False, "known")])
def test_a_known_failure_covers_only_its_own_fault_when_the_time_is_up(has_spread, verdict):
    example = randn(4, 16 if has_spread else 40)
    result = with_pin(lambda x: width(x) > 32, lambda x: has_spread, example, time_budget=1e-6)
    assert result.verdict == verdict


def test_no_declaration_is_offered_that_leaves_out_the_case_of_a_known_failure():
    def fn(x, w):
        return wrong_if(not w.requires_grad, x).sin() * w.detach()

    operator = declare(fn, [X, Y], {}, lambda x, w: x.sin() * w)
    pin = Pin("subset", "x", Recipe(0, {"gradients for": "only x"}).id, "known")
    (finding,) = run_trial(Trial(operator, "cpu", X.dtype, "quick", pins=(pin,))).findings
    assert (finding.target, finding.declaration) == ("w", "")


# Devices and dtypes


def ten_bits(x):
    if x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def test_tf32_is_named_only_on_a_device_that_has_it(monkeypatch):
    fn = sine(lambda g, x: ten_bits(g * x.cos()))
    finding = first(fn, X, reference=torch.sin)
    assert "ten bits" in finding.message and "tf32" not in str(finding).lower()
    monkeypatch.setattr("conformance.checks.context.has_tf32", lambda _: True)
    assert "looks like TF32" in first(fn, X, reference=torch.sin).message


def test_a_case_in_another_dtype_than_its_heading_says_so():
    finding = first(sine(lambda g, x: g * x.cos() * (1 + (g.dtype == torch.float64))), X)
    assert finding.case.endswith("; in float64") and "fails in float64" in finding.message
    assert "float64" not in str(first(sine(lambda g, x: 2 * g * x.cos()), X))


# Places and names


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return g


def place(function):
    return f"{HERE}:{function.__code__.co_firstlineno}"


def test_the_backward_on_the_way_to_the_wrong_gradient_is_pointed_at():
    finding = first(lambda a, b: Doubled.apply(a) + sine()(b), X, Y)
    assert finding.code == f"Doubled.backward at {place(Doubled.backward)}"
    assert finding.code in str(finding)


def test_a_wrong_output_points_at_the_forward_and_stock_code_nowhere():
    assert first(Doubled.apply, X, reference=torch.sin).code.endswith(place(Doubled.forward))
    assert first(lambda x: x * x.detach(), X).code == ""


def test_the_backward_of_a_custom_operator_is_pointed_at():
    @torch.library.custom_op("messages::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def backward(ctx, g):
        return g

    double.register_autograd(backward)
    assert first(double, X).code == f"backward at {place(backward)}"


def test_a_wrapped_backward_is_pointed_at_in_place_of_its_wrapper():
    def theirs(g):
        return g

    class Wrapper(Doubled):
        @staticmethod
        def forward(ctx, x):
            ctx.users_backward = theirs
            return 2 * x

    assert first(Wrapper.apply, X).code == f"theirs at {place(theirs)}"


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_an_exception_keeps_its_whole_text_and_its_place(stage):
    def launch(*_):
        raise RuntimeError("launch failed\n" + "x" * 400 + "\nthe grid is empty")

    finding = first(launch if stage == "forward" else sine(launch), X)
    assert line_of(launch, "raise") in finding.message and "\n" not in finding.message
    assert finding.exception.endswith("x" * 400 + "\nthe grid is empty")
    assert "the grid is empty" in str(finding) and "torch_function.py" not in str(finding)


@pytest.mark.parametrize("fn", [lambda x: sys.exit(3), sine(lambda g, x: sys.exit(3))])
def test_a_kernel_that_exits_fails(fn):
    assert "SystemExit: 3" in first(fn, X).message


LAYER = torch.nn.Linear(6, 6)


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: F.gelu(x), "gelu (lambda)"),
        (lambda x: torch.cat([Doubled.apply(x), x]), "Doubled (lambda)"),
        (lambda x: silu(x.float()).sum(), "silu (lambda)"),
        (lambda x: LAYER(x), "Linear (lambda)"),
        (lambda x: torch.ops.aten.sin(x), "sin (lambda)"),
        (lambda x: x.T.cumsum(0), "cumsum (lambda)"),
        (lambda x: x * torch.pi, "<lambda>"),
    ],
)
def test_a_lambda_is_named_after_what_it_calls(fn, name):
    assert name_of(fn) == name


# Counts


@either_oracle
def test_the_counts_of_a_failure_add_up(is_referenced):
    reference = torch.sin if is_referenced else None
    (result,) = quick(sine(lambda g, x: 2 * g * x.cos()), X, reference=reference).results
    refused = sum(each.count for each in result.refusals)
    assert result.judged == 1 == result.tried - refused - sum(result.unjudged.values())
    assert {(each.agreed, each.disagreed) for each in result.oracles.values()} == {(0, 1)}


def test_an_oracle_does_not_agree_with_a_kernel_whose_wrong_gradient_was_left_out():
    fn = kernel(torch.mul, lambda g, a, b: (2 * g * b, g * a))
    (result,) = quick(fn, X, Y, reference=torch.mul).results
    only_b = result.coverage["subset"]["only other"]
    assert result.judged > 10 and result.oracles["framework"].agreed == only_b


@pytest.mark.parametrize(
    ("budget", "why"),
    [
        (2**32, "is over the size limit of the profile `default`"),
        (2**22, "needs more than the memory budget"),
    ],
)
def test_growth_names_the_limit_that_ended_it(budget, why):
    outcome = conformance.check(lambda x: torch.outer(x, x).sum(0), randn(5), memory_budget=budget)
    assert [each for each in outcome.notes if "grew" in each][0].endswith(f"{why}.")


def test_a_constant_in_a_sum_is_not_said_to_stand_on_the_right():
    finding = of(lambda x: x + x.sin(), lambda g, x: g * (3 + x.cos()))
    assert "multiplying the constant operand of a `+`" in finding.message


def test_a_mask_that_is_wrong_on_first_calls_is_explained():
    calls = Counter()

    def fn(x):
        calls[x.shape] += 1
        return x.sin(), x > 0 if calls[x.shape] > 1 else x < 0

    assert first(fn, X, reference=lambda x: (x.sin(), x > 0)).target == "output[1]"


def test_a_factor_is_not_put_down_to_a_narrow_dtype_that_the_kernel_happens_to_use():
    fn = kernel(lambda x: (x.bfloat16(), x.sin())[1], lambda g, x: 1.01 * g * x.cos())
    finding = quick(fn, X, reference=torch.sin).findings[0]
    assert (finding.check, finding.declaration) == ("gradient", "")
