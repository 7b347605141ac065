"""An error of ours is never a verdict, an error of the user's stays theirs, and ids are exact."""

import pytest
import torch

import conformance
from conformance import Domain, Floats, InternalError, Operator, UsageError
from conformance.generator.recipe import Recipe
from conformance.search.trials import run_trial
from conformance.trial import Pin, Trial
from tests.engine.kernels import at, quick, randn, sine

X = randn(3, 5)


def broken(*args, **kwargs):
    raise AttributeError("planted")


def wrong_when_wide(x):
    return x.sin() + (x.shape[-1] > 32)


@pytest.mark.parametrize(
    "place",
    [
        "oracles.neighbourhood.moved",
        "oracles.differences.moved",
        "oracles.rounding.Rounding.intercept",
        "oracles.rounding.value_noise",
        "oracles.allowance.parts",
        "execution.dispatch.Poison.intercept",
        "execution.torch_function.seed_generators",
        "checks.diagnosis.same_values",
        "inference.example.map_leaves",
        "reproducer.steps._assert_entry",
    ],
)
def test_a_bug_of_ours_is_raised_as_ours(place, monkeypatch):
    monkeypatch.setattr(f"conformance.{place}", broken)
    with pytest.raises(InternalError, match="bug in gradconform.*planted"):
        conformance.check(wrong_when_wide, X, reference=torch.sin)


def test_it_is_raised_through_a_kernel_that_catches_everything(monkeypatch):
    def forgiving(x):
        try:
            return x.sin()
        except Exception:
            return x

    monkeypatch.setattr("conformance.oracles.rounding.Rounding.intercept", broken)
    with pytest.raises(InternalError, match="planted"):
        quick(forgiving, X)


def test_it_is_raised_through_a_backward(monkeypatch):
    monkeypatch.setattr("conformance.execution.observation.RawBackward._inspect", broken)
    with pytest.raises(InternalError, match="planted"):
        quick(sine(), X)


def test_it_is_raised_by_the_drop_in(monkeypatch):
    monkeypatch.setattr("conformance.oracles.numerical.step_scales", broken)
    with pytest.raises(InternalError, match="planted"):
        conformance.gradcheck(torch.sin, X.double().requires_grad_(), raise_exception=False)


@pytest.mark.parametrize("domain", [broken, Domain(input=Floats(transform=broken))])
def test_an_error_in_a_declaration_stays_the_users(domain):
    with pytest.raises(AttributeError, match="planted"):
        quick(torch.sin, X, domain=domain)


@pytest.mark.parametrize(
    "choices",
    [
        {"layout of input": "twisted"},
        {"layout of y": "transposed"},
        {"values of input": "prime"},
        {"values of the cotangent": "prime"},
        {"input.shape[7]": 3},
        {"input.shape[0]": "long"},
        {"the rank": "nine higher"},
        {"gradients for": "only y"},
        {"call": "another"},
        {"colour": "red"},
    ],
    ids=str,
)
def test_an_unknown_label_in_a_case_id_is_an_error(choices):
    with pytest.raises(UsageError, match="sets '.*' to .*, which sin has not"):
        at(choices, torch.sin, X)


def test_a_known_failure_with_an_unknown_label_does_not_count_as_fixed():
    operator = Operator("sine", torch.sin, domain=Domain(input="a", out=[None]))
    pin = Pin("gradient", "input", Recipe(0, {"out": "renamed"}).id, "reported")
    with pytest.raises(UsageError, match="'renamed'"):
        run_trial(Trial(operator, "cpu", torch.float64, "quick", pins=(pin,)))


def test_a_choice_that_a_neighbouring_call_offers_is_known():
    operator = Operator("sine", torch.sin, domain=Domain(input="... a"))
    case_id = Recipe(0, {"batch.shape[2]": 7}).id
    assert run_trial(Trial(operator, "cpu", torch.float64, only_case=case_id)).verdict == "pass"
