"""How often a check calls the kernel, its time budget, and what it shows meanwhile."""

import io
from types import SimpleNamespace

import pytest
import torch

import conformance
from conformance.search import clock
from tests.engine.kernels import kernel, randn

X = randn(4, 6)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def calls(monkeypatch):
    """The kernel's calls so far. By the engine's clock, each takes a second."""
    made = []
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: len(made)))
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
    assert outcome.findings[0].target == "arg0" and len(calls) <= 60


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
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: 0))
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    assert conformance.check(kernel(torch.sin, doubled), X).findings and not shown.getvalue()
