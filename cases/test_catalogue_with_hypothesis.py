"""Hypothesis draws calls from every catalogue operator's domain, and the engine judges each."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings, strategies

from cases.test_catalogue_faults import FAULTS, with_fault
from conformance.catalogue import load_operators
from conformance.checks.context import Context
from conformance.checks.evaluation import CheckOptions
from conformance.checks.judge import judge_case
from conformance.execution.isolation import isolated
from conformance.strategies import cases

OPERATORS = load_operators()
MOST_ELEMENTS = 2**10
JUDGED_CALLS = 10  # for each operator


def judge_drawn_calls(operator, dtypes, shrinks=True):
    """Return the evaluation of each drawn call. Raises AssertionError if one has a failure."""
    evaluations = []
    by_dtype = [
        cases(operator, dtype, "cpu", MOST_ELEMENTS, varies_cotangents=True) for dtype in dtypes
    ]

    @seed(operator.name)  # or all operators would get the same departures
    @settings(
        max_examples=JUDGED_CALLS,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(strategies.one_of(by_dtype))
    def agrees_with_the_oracles(case):
        dtype = case.call.draw.dtype
        with isolated("cpu"):
            evaluation = judge_case(Context(operator, "cpu", dtype), case, CheckOptions())
        claims = [failure.claim for failure in evaluation.failures]
        assert not claims, f"{claims} in {dtype} for {case.describe()} ({case.recipe.id})"
        evaluations.append(evaluation)
        assume(evaluation.is_judged)  # an empty call, say, proves little, so another is drawn

    agrees_with_the_oracles()
    return evaluations


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_drawn_calls_agree_with_the_oracles(operator):
    evaluations = judge_drawn_calls(operator, operator.dtypes)
    judged = [evaluation for evaluation in evaluations if evaluation.is_judged]
    assert len(judged) == JUDGED_CALLS > len(evaluations) / 2
    assert any(evaluation.case.effective for evaluation in judged), "only plain calls were judged"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_wrong_gradient_fails(fault):
    faulty = with_fault(OPERATORS["softmax"], "x", FAULTS[fault])
    with pytest.raises(AssertionError, match="The gradient of `x` is wrong"):
        judge_drawn_calls(faulty, [torch.float32], shrinks=False)
