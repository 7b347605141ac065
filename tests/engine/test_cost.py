"""How often a check calls the kernel, its time budget, and what it shows meanwhile."""

import io
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import conformance
from conformance.oracles import allowance
from conformance.plan import budget
from conformance.profiles import PROFILES
from tests.engine.kernels import at, kernel, randn, wrong_if
from tests.engine.unexplained import unexplained

X = randn(4, 6)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def calls(monkeypatch):
    """The kernel's calls so far. By the engine's clock, each takes a second."""
    made = []
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: len(made)))
    return made


def counted(calls, backward=lambda g, x: g * x.cos(), forward=torch.sin):
    return kernel(lambda x: calls.append(1) or forward(x), backward)


def doubled(g, x):
    return 2 * g * x.cos()


@pytest.mark.parametrize(
    ("factor", "reference", "most"), [(1, torch.sin, 400), (1, None, 1000), (2, None, 600)]
)
def test_kernel_calls(calls, factor, reference, most):
    sine = counted(calls, lambda g, x: factor * g * x.cos())
    assert bool(conformance.check(sine, X, reference=reference).findings) == (factor != 1)
    assert len(calls) <= most


def test_a_pass_says_how_far_it_got(calls):
    (result,) = conformance.check(counted(calls), X, time_budget=150).results
    assert result.verdict == "pass" and len(calls) < 175
    assert result.unreached == [
        f"the cases after the first {result.tried}, as the time budget of 150 s ran out"
    ]


def test_an_ample_budget_changes_nothing(calls):
    limited, free = (
        conformance.check(counted(calls), X, profile="quick", time_budget=each).results[0]
        for each in (10_000, None)
    )
    assert limited.cases_digest == free.cases_digest and not limited.unreached


def test_the_example_is_judged_however_short_the_budget(calls):
    outcome = conformance.check(counted(calls, doubled), X, time_budget=0.5)
    assert outcome.findings[0].target == "arg0" and len(calls) <= 64


def test_the_dtypes_share_the_budget(calls):
    conformance.check(counted(calls), X, dtypes=["float32", "float64"], time_budget=200)
    assert 200 < len(calls) < 250


def test_a_declaration_that_was_not_rerun_in_full_is_not_offered(calls):
    through = counted(calls, lambda g, x: g, torch.round)
    assert conformance.check(through, X).declaration
    budget = len(calls) - 100
    outcome = conformance.check(through, X, time_budget=budget)
    assert not outcome.declaration and "ran out before surrogate=" in str(outcome)


@pytest.mark.parametrize("budget", [0, -1, "5", True, float("nan")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(conformance.UsageError, match="time_budget must be"):
        conformance.check(torch.sin, X, time_budget=budget)


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_and_findings_show_on_a_terminal_alone(calls, monkeypatch, stream):
    monkeypatch.setattr("sys.stderr", shown := stream())
    conformance.check(counted(calls, doubled), X, name="sine")
    text = shown.getvalue()
    if stream is Terminal:
        assert text.index("found in sine cpu float32, gradient") < text.rindex("checking sine")
        assert text.endswith("\r\033[K")
    else:
        assert text == ""


def test_a_short_check_shows_nothing(monkeypatch):
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: 0))
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    assert conformance.check(kernel(torch.sin, doubled), X).findings and not shown.getvalue()


def test_rounding_samples_do_not_keep_a_loop_from_settling():
    steps = []

    def root(a):
        x = torch.ones_like(a)
        for step in range(3000):  # noqa: B007
            x, before = (x + a / x) / 2, x
            if ((x - before).abs() <= 1e-14 * x).all():
                break
        steps.append(step)
        return x

    def newton(factor):
        return kernel(root, lambda g, a: factor * g / root(a) / 2)

    assert at({}, newton(1), X.abs() + 1).verdict == "pass"
    assert at({}, newton(1.0001), X.abs() + 1).verdict == "fail"
    assert max(steps) < 300


def test_a_loop_that_rounding_makes_endless_is_broken_off():
    steps = []

    def integrate(x):
        time, total = x.new_zeros(()), torch.zeros_like(x)
        steps.append(0)
        while (time.item() != 0.1 + 0.1 + 0.1 or time.dtype != torch.float64) and steps[-1] < 5000:
            steps[-1] += 1
            time, total = time.double() * (time > 0) + 0.1, total + x.softmax(-1)
        return total

    assert at({}, integrate, X).verdict == "pass"
    assert at({}, lambda x: integrate(wrong_if(True, x)), X).verdict == "fail"
    assert 3 < max(steps) < 500


@pytest.mark.parametrize(
    ("fn", "example", "reason"),
    [
        (lambda x: sum((k * x).sin() for k in range(20)), [X], "one call runs"),
        (torch.add, [X, X + 1], "the call has 2 tensors"),
    ],
)
def test_a_costly_kernel_gets_fewer_variations_and_says_so(fn, example, reason, monkeypatch):
    monkeypatch.setitem(PROFILES, "default", replace(PROFILES["default"], primitives=2000))
    (result,) = conformance.check(fn, *example).results
    assert result.verdict == "pass"
    pattern = rf"the variations after the first \d\d, as {reason}"
    assert any(re.match(pattern, each) for each in result.unreached), result.unreached


def test_outputs_and_intermediates_count_towards_the_memory_budget():
    largest = []

    def outer(x, y):
        largest.append(x.numel() * y.numel())
        return x.flatten()[:, None] * y.flatten()

    example, budget = (randn(300), randn(200)), 2**19
    for fn in (outer, lambda x, y: outer(x, y).tanh().square().sum(0)):
        largest.clear()
        outcome = conformance.check(fn, *example, profile="quick", memory_budget=budget)
        assert outcome.verdict == "inconclusive" and sum(n >= 60_000 for n in largest) <= 4
    assert conformance.check(outer, *example, profile="quick").verdict == "pass"


@pytest.mark.parametrize(("factor", "steps", "grid"), [(1, 2000, 1), (2, 2000, 1), (1, 4, 2**19)])
def test_a_costly_case_is_left_unjudged(monkeypatch, factor, steps, grid):
    monkeypatch.setitem(PROFILES, "quick", replace(PROFILES["quick"], primitives=5000))
    stalled = []

    def solve(x):
        if x.shape[-1:] == (33,):
            stalled.append([torch.ones(grid).cumsum(0).sum() for _ in range(steps)])
        return x.sin()

    solver = kernel(solve, lambda g, x: factor * g * x.cos())
    (result,) = conformance.check(solver, X, profile="quick").results
    assert result.verdict == ("pass" if factor == 1 else "fail")
    assert 0 < len(stalled) <= 4
    assert any("over 500 primitives" in each for each in result.unreached)


@pytest.mark.parametrize("patience", range(1, 12, 2))
def test_a_rounding_sample_may_be_broken_off_anywhere(monkeypatch, patience):
    monkeypatch.setattr(allowance, "_LONG_RUN", patience)
    assert at({}, torch.sin, X).verdict == "pass"


def test_a_costly_kernel_gets_fewer_cases_and_still_passes_a_block(monkeypatch):
    def slow(is_wrong):
        def loop(x):
            for _ in range(20):
                x = x + x.sin() / 64
            return wrong_if(is_wrong(x.shape[-1]), x)

        return unexplained(loop, X, profile="default").results[0]

    monkeypatch.setitem(PROFILES, "default", replace(PROFILES["default"], primitives=1000))
    result = slow(lambda _: False)
    assert result.verdict == "pass" and result.tried < 45
    assert any(each.startswith("further sizes") for each in result.unreached)
    assert slow(lambda width: width == 32).findings
