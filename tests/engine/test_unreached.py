"""A pass says what it left alone, and the kernel's own lines steer the search."""

import sys

import torch
import torch.nn.functional as F

import conformance
from tests.engine.kernels import assert_passes, failing, quick, randn, sine, wrong_if

X = randn(3, 5)


def with_a_branch(g, x):
    if x.ndim > 9:
        raise ValueError("a refusal needs no test")
    if x.is_cuda:
        g = g.float()
        return g * x.cos()
    return g * x.cos()


BRANCH = f"test_unreached.py:{with_a_branch.__code__.co_firstlineno + 4}-"


class Unused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g


def test_lines_that_never_ran_are_listed():
    (result,) = assert_passes(quick(sine(with_a_branch), X)).results
    (lines,) = result.unreached
    assert lines.startswith(BRANCH) and f"not checked: {lines}" in str(result)


def test_a_function_that_was_never_entered_is_listed():
    outcome = quick(lambda x: Unused.apply(x) if x.is_cuda else x.sin(), X)
    assert "`Unused.backward` at test_unreached.py:" in outcome.results[0].unreached[0]


def test_another_tracer_still_sees_every_case_and_the_cases_are_the_same():
    seen = set()

    def tracer(frame, event, _):
        if frame.f_code is with_a_branch.__code__:
            seen.add(tuple(frame.f_locals["x"].shape))

    options = {"reference": torch.sin}
    (alone,), other = quick(sine(with_a_branch), X, **options).results, sys.gettrace()
    sys.settrace(tracer)
    try:
        (traced,) = quick(sine(with_a_branch), X, **options).results
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(other)
    assert (traced.unreached, traced.cases_digest) == (alone.unreached, alone.cases_digest)
    assert any(129 in shape for shape in seen)


def test_a_choice_that_opens_new_lines_is_combined_further():
    def fn(x, weight):
        if x.requires_grad:
            return x * weight
        return x * wrong_if(x.shape[-1] > 100, weight)

    assert failing(fn, X, randn(5), reference=torch.mul, profile="default") == {"subset"}


def test_a_summary_is_brief():
    (result,) = quick(torch.sin, X).results
    result.unreached = list("abcdefg")
    assert str(result).count("not checked") == 5 and "3 more" in str(result)


def test_the_inferred_domain_can_be_pasted_as_a_promise():
    def loss(x, weight, target, reduction="mean"):
        assert x.ndim == 2 and x.shape[1] % 2 == 0 and len(x)
        return F.cross_entropy(F.linear(x, weight), target, reduction=reduction)

    example = randn(3, 8), randn(5, 8), torch.tensor([4, 0, 2])
    (result,) = assert_passes(quick(loss, *example)).results
    names = {name: getattr(conformance, name) for name in conformance.__all__}
    domain = eval(result.domain, names)
    assert domain.arguments["reduction"] == ["mean", "sum", "none"]
    assert domain.limits[domain.arguments["x"].shape[-1]].multiple_of == 2
    assert_passes(quick(loss, *example, domain=domain))


def test_the_inferred_domain_holds_an_example_that_is_off_its_steps():
    def fn(x):
        assert x.shape[1] == 15 or (x.shape[1] % 10 == 0 and x.shape[1] == 5 * len(x))
        return x.sin()

    (result,) = assert_passes(quick(fn, randn(3, 15))).results
    assert "multiple_of=10" not in result.domain
