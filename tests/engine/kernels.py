"""Small kernels for the engine's tests."""

import functools
from dataclasses import replace
from unittest.mock import patch

import torch

import conformance
from conformance.generator.recipe import Recipe
from conformance.inference.declare import declare
from conformance.search.statistics import Statistics
from conformance.search.trials import run_trial
from conformance.trial import Trial


def kernel(forward, backward):
    """A Function whose backward is `backward(cotangent, *inputs)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, cotangent):
            return backward(cotangent, *ctx.saved_tensors)

    return Kernel.apply


def sine(backward=lambda g, x: g * x.cos()):
    return kernel(torch.sin, backward)


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def quick(fn, *args, **options):
    return conformance.check(fn, *args, profile="quick", **options)


def run_and_list_cases(trial):
    """The result and the cases that it counted. Its coverage has only the judged ones."""
    with patch.object(Statistics, "count", autospec=True, side_effect=Statistics.count) as count:
        return run_trial(trial), [call.args[1].case for call in count.call_args_list]


def at(choices, fn, *args, reference=None, order=1):
    """The result of one generated case, in which every one of the choices took effect."""
    operator = declare(fn, args, {}, reference, None, None, order, False)
    trial = Trial(operator, "cpu", args[0].dtype, only_case=Recipe(3, choices).id)
    result, cases = run_and_list_cases(trial)
    assert result.refusals or sum(len(case.effective) for case in cases) == len(choices)
    return result


def assert_accepts(result):
    """The case ran and nothing failed, though it may have proved nothing."""
    assert result.tried and not result.refusals and not result.findings, str(result)
    return result


def checks_failed(outcome):
    assert outcome.verdict == "fail", str(outcome)
    return {finding.check for finding in outcome.findings}


def run_unexplained(trials, until=None):
    """The results of trials whose failures are not shrunk, and are offered no declaration."""
    results = []
    for trial in trials:
        operator = trial.operator.with_discovered(redeclare=None)
        results.append(run_trial(replace(trial, operator=operator, is_tentative=True, until=until)))
    return results


def failing(fn, *args, profile="quick", **options):
    """The checks that a kernel fails. This saves the time that explaining them takes."""
    with patch("conformance.trial.supervisor", run_unexplained):
        return checks_failed(conformance.check(fn, *args, profile=profile, **options))


def assert_passes(outcome):
    assert outcome.verdict == "pass", str(outcome)
    return outcome


def spy(fn):
    """`fn`, and a list that gets a copy of the arguments of each call that tracks gradients."""
    calls = []

    @functools.wraps(fn)
    def watched(*args, **kwargs):
        if any(getattr(each, "requires_grad", False) for each in args):
            copies = [a.detach().clone() if isinstance(a, torch.Tensor) else a for a in args]
            calls.append([*copies, *kwargs.values()])
        return fn(*args, **kwargs)

    return watched, calls


def pasted(outcome):
    """The keyword arguments that a failure offers, as a user would paste them."""
    names = {name: getattr(conformance, name) for name in conformance.__all__}
    return eval(f"dict({outcome.declaration})", {"torch": torch, **names})


def wrong_if(condition, x):
    """`x`, with a gradient that is a tenth too large if the condition holds."""
    return kernel(torch.clone, lambda g, _: g * (1.1 if condition else 1))(x)
